// A source of memory, as a block and the release queue see it.
#pragma once

#include <functional>

#include "common/observer.h"
#include "core/block/allocation.h"

namespace interop {

// Streams are null for host memory, and only for that.
class Resource : public Counted {
public:
    // The stream is not capturing. Throws OutOfMemory rather than return nothing.
    virtual Ref<Allocation> allocate(size_t size, Stream* stream) = 0;
    // The stream is tied and not capturing, and its context is current. Unless the block is
    // stream-ordered, all work on it has finished. Must not block.
    virtual void deallocate(void* pointer, size_t size, Stream* stream) = 0;
    // The fast ways, which make no driver call, and may decline. try_allocate() is for a stream
    // that is not capturing; try_deallocate() takes a stream-ordered block on any tied stream.
    virtual Ref<Allocation> try_allocate(size_t, Stream&) { return {}; }
    virtual bool try_deallocate(void*, size_t, Stream&) { return false; }
    // Returns unused memory to the system. May block.
    virtual void trim() = 0;
    // For a resource that has called ReleaseQueue::let_linger(). Any thread may ask whether it has
    // been used since the last time of asking. The other call has the interpreter's lock.
    virtual bool was_used() { return false; }
    virtual void return_lingering() noexcept {}
    virtual bool draws_on(const Resource& other) const { return this == &other; }
    // Whether another library allocates from it too, and so cannot ask us for what we hold.
    virtual bool is_shared_pool() const { return false; }
    // Runs `grow`, which adds `more` bytes to a live block, unless a limit on the way forbids it.
    // Does not call the interpreter.
    virtual void book_growth(void*, size_t /*more*/, const std::function<void()>& grow) { grow(); }

    // What deallocate() runs: our own code, a call into the interpreter that is harmless to an open
    // graph capture, or whatever a user wrote.
    enum class Code { native, harmless, unknown };
    const Code code;
    bool needs_interpreter() const { return code != Code::native; }

protected:
    explicit Resource(Code code = Code::native) : code(code) {}
    Ref<Allocation> hand_out(void* pointer, size_t size, Place place, Stream* stream,
                             bool stream_ordered = false) {
        if (stream) observe(Sight::allocated, pointer, size);
        return Allocation::make(pointer, size, place, stream, Serving::now,
                                Owner::resource(*this, stream_ordered));
    }
};

}  // namespace interop
