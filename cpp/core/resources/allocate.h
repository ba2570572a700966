// Allocating from any resource, and the resources that the whole process shares.
#pragma once

#include "core/block/resource.h"
#include "core/release/releases.h"

namespace interop {

void require_same_gpu(const Stream& stream, int device);

// Runs `attempt`, which asks `resource` for `size` bytes on GPU `device` (-1 for none). While it
// runs out of memory, drains, collects garbage and trims.
void recovering(Resource& resource, size_t size, int device, const std::function<void()>& attempt);
// Allocates from any resource, with what all of them share: captures, and recovery from exhaustion.
Ref<Allocation> allocate_or_wait(Resource& resource, size_t size, Stream* stream);
inline Ref<Allocation> allocate(Resource& resource, size_t size, Stream* stream) {
    releases::poll();
    if (stream) releases::before_allocation(*stream, size);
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
