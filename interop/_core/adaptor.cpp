#include "adaptor.h"

#include <algorithm>
#include <map>

namespace interop {

Ref<Allocation> Adaptor::allocate(size_t size, Stream* stream) {
    Ref<Allocation> block = upstream_->allocate(size, stream);
    Owner object = std::move(block->object);
    // Whoever keeps this adaptor alive keeps its upstream alive.
    if (block->resource.get() == upstream_.get()) object = {};
    Lock lock(ledger_mutex);
    entries_.emplace(
        block->pointer,
        Entry{block->size, ++serial_, std::exchange(block->resource, this), std::move(object)});
    live_bytes_ += block->size;
    peak_bytes_ = std::max<size_t>(peak_bytes_, live_bytes_);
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
        node.mapped().source->deallocate(pointer, size, stream);
    } catch (...) {
        // A block that could not be freed stays on the books.
        Lock lock(ledger_mutex);
        entries_.insert(std::move(node));
        throw;
    }
    Lock lock(ledger_mutex);
    live_bytes_ -= size;
}

std::vector<Adaptor::Block> Adaptor::live() const {
    std::map<uint64_t, Block> by_age;
    {
        Lock lock(ledger_mutex);
        for (auto& [pointer, entry] : entries_) by_age[entry.serial] = {pointer, entry.size};
    }
    std::vector<Block> blocks;
    for (auto& [serial, block] : by_age) blocks.push_back(block);
    return blocks;
}

}  // namespace interop
