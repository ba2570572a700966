#include "core/resources/adaptor.h"

#include <algorithm>
#include <chrono>
#include <map>

namespace interop {
namespace {

double now() {
    using namespace std::chrono;
    return duration<double>(steady_clock::now().time_since_epoch()).count();
}

}  // namespace

Adaptor::Adaptor(Resource& upstream, size_t limit, bool tracing)
    : Resource(upstream.code),
      upstream_(&upstream),
      limit_(limit),
      tracing_(tracing),
      born_(now()) {
    tracers += tracing;
}

void Adaptor::reserve(size_t size) {
    size_t used = reserved_;
    do {
        if (used > limit_ || size > limit_ - used) {
            fail<OutOfMemory>(format_bytes(used), " of the limit of ", format_bytes(limit_),
                              " is in use");
        }
    } while (!reserved_.compare_exchange_weak(used, used + size));
}

void Adaptor::book(const Block& block, bool freed) {
    const size_t change = freed ? -block.size : block.size;
    live_bytes_ += change;
    const bool is_peak = live_bytes_ > peak_bytes_;
    if (is_peak) peak_bytes_ = live_bytes_.load();
    if (!tracing_) return;
    Tally& tally = tallies_[uint64_t(block.site) << 8 | int(block.library)];
    if (std::exchange(tally.peak, peaks_) != peaks_) tally.at_peak = tally.now;
    tally.now = {block.site, block.library, tally.now.blocks + (freed ? -1 : 1) * bool(block.size),
                 tally.now.bytes + change};
    peaks_ += is_peak;
    if (changes_.size() == max_changes) changes_.pop_front();
    library_bytes_[int(block.library)] += change;
    changes_.push_back({block, freed, now() - born_, library_bytes_[int(block.library)]});
}

Ref<Allocation> Adaptor::allocate(size_t size, Stream* stream) {
    const uint32_t site = tracing_ ? embedder->call_site() : 0;
    reserve(size);
    Ref<Allocation> block;
    try {
        block = upstream_->allocate(size, stream);
    } catch (...) {
        reserved_ -= size;
        throw;
    }
    reserved_ += block->size - size;
    Owner source =
        std::exchange(block->owner, Owner::resource(*this, block->owner.stream_ordered()));
    // Whoever keeps this adaptor alive keeps its upstream alive.
    if (source.resource() == upstream_.get()) source.keep_alive({});
    const Block facts{block->pointer, block->size, block->library(), site};
    Lock lock(ledger_mutex);
    entries_.emplace(facts.pointer, Entry{facts, ++serial_, std::move(source)});
    book(facts, false);
    return block;
}

void Adaptor::deallocate(void* pointer, size_t size, Stream* stream) {
    decltype(entries_)::node_type node;
    {
        Lock lock(ledger_mutex);
        node = entries_.extract(pointer);
    }
    if (!node) fail(pointer, " is not a live block of this resource");
    try {
        node.mapped().source.resource()->deallocate(pointer, size, stream);
    } catch (...) {
        // A block that could not be freed stays on the books.
        Lock lock(ledger_mutex);
        entries_.insert(std::move(node));
        throw;
    }
    Lock lock(ledger_mutex);
    book(node.mapped().block, true);
    reserved_ -= node.mapped().block.size;
}

// In the timeline, the block ends and a larger one begins.
void Adaptor::book_growth(void* pointer, size_t more, const std::function<void()>& grow) {
    Entry* entry;
    {
        Lock lock(ledger_mutex);
        const auto found = entries_.find(pointer);
        if (found == entries_.end()) fail(pointer, " is not a live block of this resource");
        entry = &found->second;
    }
    reserve(more);
    try {
        entry->source.resource()->book_growth(pointer, more, grow);
    } catch (...) {
        reserved_ -= more;
        throw;
    }
    Lock lock(ledger_mutex);
    book(entry->block, true);
    entry->block.size += more;
    book(entry->block, false);
}

std::vector<Adaptor::Block> Adaptor::live() const {
    std::map<uint64_t, Block> by_age;
    {
        Lock lock(ledger_mutex);
        for (auto& [pointer, entry] : entries_) by_age[entry.serial] = entry.block;
    }
    std::vector<Block> blocks;
    for (auto& [serial, block] : by_age) blocks.push_back(block);
    return blocks;
}

std::vector<Adaptor::Share> Adaptor::at_peak() const {
    std::vector<Share> shares;
    Lock lock(ledger_mutex);
    for (const auto& [_, tally] : tallies_) {
        const Share& share = tally.peak == peaks_ ? tally.at_peak : tally.now;
        if (share.bytes) shares.push_back(share);
    }
    return shares;
}

std::vector<Adaptor::Change> Adaptor::changes() const {
    Lock lock(ledger_mutex);
    return {changes_.begin(), changes_.end()};
}

}  // namespace interop
