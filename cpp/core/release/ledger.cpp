#include "core/release/ledger.h"

namespace interop {

Ledger& Ledger::of(Stream& stream) {
    if (!stream.ledger.load()) {
        auto made = Ref<Ledger>::adopt(new Ledger);
        Counted* none = nullptr;
        if (stream.ledger.compare_exchange_strong(none, made.get())) made.detach();
    }
    return *find(stream);
}

void Ledger::add_dropped(Dropped entry) {
    dropped_bytes_ += entry.bytes;
    dropped_.emplace_hint(dropped_.end(), entry.place, std::move(entry));
}

void Ledger::remove_dropped(uint64_t place) {
    const auto node = dropped_.extract(place);
    dropped_bytes_ -= node.mapped().bytes;
}

void Ledger::count_as_dropped(Array& array) {
    array.state = Array::dropped;
    array.place = ++places_;
    batches.note_drop(array.facts.bytes, array.facts.counts_at_wrap);
    add_dropped({array.place, array.facts.bytes, &array.facts, {}, nullptr});
}

void Ledger::add(Key key, const HeldArray& facts) {
    const auto [entry, is_new] =
        arrays_.try_emplace(facts.identity, Array{facts, {}, Array::shared, 0});
    Array& array = entry->second;
    array.keys.insert(key);
    if (is_new) bytes_ += facts.bytes;
    if (is_new && !facts.is_witness) return count_as_dropped(array);
    if (array.state == Array::dropped) return;
    shared_.erase(array.place);
    array.state = Array::shared;
    array.place = ++places_;
    shared_.emplace_hint(shared_.end(), array.place, &array);
}

void Ledger::remove(Key key, const void* identity) {
    const auto entry = arrays_.find(identity);
    Array& array = entry->second;
    array.keys.erase(key);
    if (!array.keys.empty()) return;
    bytes_ -= array.facts.bytes;
    if (array.state == Array::shared) shared_.erase(array.place);
    if (array.state == Array::dropped) remove_dropped(array.place);
    arrays_.erase(entry);
}

void Ledger::exempt(const void* identity) {
    const auto entry = arrays_.find(identity);
    if (entry == arrays_.end() || entry->second.state != Array::dropped) return;
    remove_dropped(entry->second.place);
    entry->second.state = Array::exempt;
}

bool Ledger::review(Shared::iterator entry) {
    Array& array = *entry->second;
    if (embedder->references(array.facts.identity) > array.keys.size()) return false;
    shared_.erase(entry);
    count_as_dropped(array);
    return true;
}

// A temporary is dropped soon after its release, so the newest come first. The rest take turns.
void Ledger::review() {
    constexpr size_t most_in_vain = 8;
    auto entry = shared_.end();
    for (size_t in_vain = 0; in_vain < most_in_vain && entry != shared_.begin();) {
        if (review(std::prev(entry))) continue;
        --entry;
        ++in_vain;
    }
    if (entry == shared_.begin()) return;
    entry = shared_.lower_bound(next_to_review_);
    for (size_t in_vain = 0; in_vain < most_in_vain && entry != shared_.end();)
        in_vain += !review(entry++);
    next_to_review_ = entry == shared_.end() ? 0 : entry->first;
}

bool Ledger::note_pooled(const void* identity, size_t bytes,
                         std::optional<ByteCounts> counts_at_wrap) {
    // Each view of one array reports its end, with no wrap in between.
    const std::pair latest(identity, batches.now().wrapped);
    if (std::exchange(latest_pooled_, latest) == latest) return false;
    batches.note_drop(bytes, counts_at_wrap);
    unmarked_bytes_ += bytes;
    return unmarked_bytes_ >= size_t(8) << 20;
}

void Ledger::add_pooled(Marks marks, const ArrayPool& pool) {
    const size_t bytes = std::exchange(unmarked_bytes_, 0);
    bytes_ += bytes;
    pooled_bytes_ += bytes;
    add_dropped({++places_, bytes, nullptr, std::move(marks), &pool});
}

void Ledger::remove_pooled(uint64_t place) {
    const auto entry = dropped_.find(place);
    if (entry == dropped_.end()) return;
    bytes_ -= entry->second.bytes;
    pooled_bytes_ -= entry->second.bytes;
    remove_dropped(place);
}

void Ledger::limit_pooled(size_t bytes) {
    for (auto entry = dropped_.begin(); pooled_bytes_ > bytes;) {
        const Dropped& each = (entry++)->second;
        if (each.pool) remove_pooled(each.place);
    }
}

}  // namespace interop
