// The functions behind RMM's CallbackMemoryResource.
#include "_bindings/libraries/libraries.h"
#include "_bindings/resources/defaults.h"

namespace interop {
namespace {

RawAllocator& blocks = *new RawAllocator;

nb::object allocate_block(int device, size_t size, nb::handle named) {
    if (!size) return from_pointer(nullptr);
    const Ref<Stream> stream = stream_for_device(named, device);
    void* pointer = blocks.reuse_in_capture(size, *stream);
    if (!pointer)
        pointer = blocks.lend(allocate_for(rmm_account, default_resource(device), size,
                                           stream->context, stream.get()),
                              *stream);
    return from_pointer(pointer);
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
