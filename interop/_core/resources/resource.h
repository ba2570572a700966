// Sources of memory.
#pragma once

#include "_core/base/observer.h"
#include "_core/release/queue.h"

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
        if (stream) observe(true, pointer, size);
        return Allocation::make(pointer, size, place, stream, Serving::now,
                                Owner::resource(*this, stream_ordered));
    }
};

void require_same_gpu(const Stream& stream, int device);

// Runs `attempt`, which asks `resource` for `size` bytes on GPU `device` (-1 for none). While it
// runs out of memory, drains, collects garbage and trims.
void recovering(Resource& resource, size_t size, int device, const std::function<void()>& attempt);
// Allocates from any resource, with what all of them share: captures, and recovery from exhaustion.
Ref<Allocation> allocate_or_wait(Resource& resource, size_t size, Stream* stream);
inline Ref<Allocation> allocate(Resource& resource, size_t size, Stream* stream) {
    releases.poll();
    // The legacy stream cannot be captured.
    if (stream && stream->handle == CU_STREAM_LEGACY) {
        if (Ref<Allocation> cached = resource.try_allocate(size, *stream)) return cached;
    }
    return allocate_or_wait(resource, size, stream);
}
// A block with no work pending on it, which any stream may use at once.
Ref<Allocation> allocate_settled(Resource& resource, size_t size, Context& context);

// Ends such a block, in a call that may take the fence. Once much has been dropped and nothing
// allocated, a shared pool gets the block back at once, behind its users.
void release_settled(Ref<Allocation> block);

// Sizes share a class, and so cached blocks, in steps of an eighth of a power of two.
struct SizeClass {
    explicit SizeClass(size_t size) {
        const size_t last = (size - 1) >> 9;  // in units of 512 bytes
        const int shift = last < 16 ? 0 : 60 - __builtin_clzll(last);
        index = 8 * shift + (last >> shift);
        bytes = ((last >> shift) + 1) << (shift + 9);
    }
    size_t index, bytes;
};

Resource& host_resource();
// One cache of each kind serves the process.
Resource& pinned_resource();
Resource& managed_resource();
size_t cached_page_bytes(Kind kind);
// For a GPU that has no stream-ordered pools.
Resource& unpooled_resource(int device);
size_t cached_unpooled_bytes(int device);

// Another library allocates from the driver beside our pools, and cannot ask for what we hold.
inline std::atomic<bool> pools_are_shared{false};

}  // namespace interop
