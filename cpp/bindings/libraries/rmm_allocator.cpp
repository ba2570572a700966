// The functions behind RMM's CallbackMemoryResource.
#include "bindings/libraries/libraries.h"

namespace interop {
namespace {

RawAllocator& blocks = *new RawAllocator;

nb::object allocate_block(int device, size_t size, nb::handle named) {
    if (!size) return from_pointer(nullptr);
    return from_pointer(
        issue_block(blocks, rmm_account, size, device, *stream_for_device(named, device)));
}

// RMM frees on a stream of the caller's choice, which need not be that of the allocation.
void deallocate_block(int device, uintptr_t address, size_t, nb::handle named) {
    void* pointer = reinterpret_cast<void*>(address);
    if (exiting || forked) return;
    if (const Ref<Allocation> block = blocks.block_at(pointer)) {
        const Ref<Stream> stream = stream_for_device(named, device);
        if (stream.get() != block->stream().get()) blocks.record_stream(pointer, *stream);
    }
    blocks.take_back(pointer);
}

}  // namespace

void bind_rmm_allocator(nb::module_& module) {
    module.def("allocate_for_rmm", allocate_block);
    module.def("deallocate_for_rmm", deallocate_block);
}

}  // namespace interop
