#include "_core/resources/raw_allocator.h"

namespace interop {

void* RawAllocator::lend(Ref<Allocation> block, Stream& stream) {
    void* pointer = block->pointer;
    const cuuint64_t capture = stream.tied() ? block->retained_by_capture() : 0;
    Lock lock(mutex_);
    loans_[pointer] = {std::move(block), capture};
    return pointer;
}

void* RawAllocator::reuse_in_capture(size_t size, Stream& stream) {
    if (!has_spares_) return nullptr;
    const cuuint64_t capture = stream.capture().id;
    if (!capture) return forget_ended_captures(), nullptr;
    Lock lock(mutex_);
    auto spares = spares_.find({capture, &stream});
    if (spares == spares_.end()) return nullptr;
    auto best = spares->second.by_size.lower_bound(size);
    if (best == spares->second.by_size.end() || best->first / 2 > size) return nullptr;
    void* pointer = best->second->pointer;
    loans_[pointer] = {std::move(spares->second.by_size.extract(best).mapped()), capture};
    return pointer;
}

void RawAllocator::record_stream(void* pointer, Stream& stream) {
    Ref<Allocation> block;
    {
        Lock lock(mutex_);
        auto loan = loans_.find(pointer);
        if (loan == loans_.end()) return;
        loan->second.capture = 0;
        block = loan->second.block;
    }
    block->add_user(stream, Access::keep);
}

void RawAllocator::take_back(void* pointer) {
    decltype(loans_)::node_type node;  // released after the lock
    Lock lock(mutex_);
    node = loans_.extract(pointer);
    if (!node || !node.mapped().capture) return;
    Loan& loan = node.mapped();
    const Ref<Stream> stream = loan.block->stream();
    if (!stream->context.alive() || stream->capture().id != loan.capture) return;
    Spares& spares = spares_[{loan.capture, stream.get()}];
    spares.stream = stream;
    spares.by_size.emplace(loan.block->size, loan.block);
    has_spares_ = true;
}

void RawAllocator::forget_ended_captures() {
    decltype(spares_) ended;  // released after the lock
    Lock lock(mutex_);
    for (auto entry = spares_.begin(); entry != spares_.end();) {
        const Stream& stream = *entry->second.stream;
        const bool open = stream.context.alive() && stream.capture().id == entry->first.first;
        open ? void(++entry) : void(ended.insert(spares_.extract(entry++)));
    }
    has_spares_ = !spares_.empty();
}

}  // namespace interop
