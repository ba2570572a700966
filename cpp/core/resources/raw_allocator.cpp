#include "core/resources/raw_allocator.h"

namespace interop {

RawAllocator::RawAllocator() : next_(std::exchange(first_, this)) {}

void RawAllocator::show_ranges() {
    for (RawAllocator* allocator = forked ? nullptr : first_; allocator;
         allocator = allocator->next_) {
        Spin lock(allocator->mutex_);
        for (const auto& [pointer, entry] : allocator->entries_) entry.block->show_range();
    }
}

void RawAllocator::add_entry(void* pointer, Entry entry) {
    if (!spare_node_) {
        entries_.emplace(pointer, std::move(entry));
        return;
    }
    spare_node_.key() = pointer;
    spare_node_.mapped() = std::move(entry);
    entries_.insert(std::move(spare_node_));
}

void* RawAllocator::issue(Ref<Allocation> block, Stream& stream) {
    block->expose_to_library();
    void* pointer = block->pointer;
    const cuuint64_t capture = stream.tied() ? block->retained_by_capture() : 0;
    Spin lock(mutex_);
    add_entry(pointer, {std::move(block), capture});
    return pointer;
}

void* RawAllocator::take_spare(size_t size, Stream& stream) {
    std::vector<Spares> ended;  // their streams are dropped after the lock
    Spin lock(mutex_);
    void* pointer = nullptr;
    for (size_t i = spares_.size(); i--;) {
        Spares& spares = spares_[i];
        const Stream& home = *spares.stream;
        if (!home.context.alive() || home.capture().id != spares.capture) {
            ended.push_back(std::move(spares));
            spares_.erase(spares_.begin() + i);
            continue;
        }
        const auto best = spares.by_size.lower_bound(size);
        if (&home != &stream || best == spares.by_size.end() || best->first / 2 > size) continue;
        pointer = best->second->pointer;
        add_entry(pointer, {spares.by_size.extract(best).mapped(), spares.capture});
    }
    has_spares_ = !spares_.empty();
    return pointer;
}

Ref<Allocation> RawAllocator::block_at(void* pointer) {
    Spin lock(mutex_);
    const auto entry = entries_.find(pointer);
    return entry == entries_.end() ? nullptr : entry->second.block;
}

bool RawAllocator::is_temporary(void* pointer, const Stream& stream, const Capture& capture) {
    Spin lock(mutex_);
    const auto entry = entries_.find(pointer);
    return entry != entries_.end() && entry->second.capture == capture.id &&
           entry->second.block->stream().get() == &stream;
}

void RawAllocator::record_stream(void* pointer, Stream& stream) {
    Ref<Allocation> block;
    {
        Spin lock(mutex_);
        auto entry = entries_.find(pointer);
        if (entry == entries_.end()) return;
        entry->second.capture = 0;
        block = entry->second.block;
    }
    block->add_user(stream, Access::keep);
}

void RawAllocator::take_back(void* pointer) {
    Entry entry;  // released after the lock
    Spin lock(mutex_);
    Entries::node_type node = entries_.extract(pointer);
    if (!node) return;
    entry = std::move(node.mapped());
    spare_node_ = std::move(node);
    if (!entry.capture) return;
    const Ref<Stream> stream = entry.block->stream();
    if (!stream->context.alive() || stream->capture().id != entry.capture) return;
    auto spares = std::find_if(spares_.begin(), spares_.end(), [&](const Spares& one) {
        return one.capture == entry.capture && one.stream.get() == stream.get();
    });
    if (spares == spares_.end()) spares = spares_.insert(spares, {stream, entry.capture, {}});
    spares->by_size.emplace(entry.block->size, entry.block.get());
    has_spares_ = true;
}

}  // namespace interop
