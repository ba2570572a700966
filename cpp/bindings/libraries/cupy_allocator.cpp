// The C functions of CuPy's CFunctionAllocator. CuPy calls both with the GIL.
#include "bindings/libraries/libraries.h"

namespace interop {
namespace {

// `raise_exhausted(size, message)` raises CuPy's own error. CuPy passes Python's error on only if
// it catches a C++ exception.
void* allocate_array(void* raise_exhausted, size_t size, int device) {
    try {
        const Ref<Stream> stream = current_cupy_stream(Context::on(device));
        try {
            return issue_block(cupy_blocks, cupy_account, size, device, *stream);
        } catch (const OutOfMemory& error) {
            call(static_cast<PyObject*>(raise_exhausted), nb::int_(size), nb::str(error.what()));
            throw;
        }
    } catch (abi::__forced_unwind&) {
        sleep_forever();
    } catch (...) {
        raise_current_exception();
    }
    throw std::runtime_error("interop could not allocate");
}

void deallocate_array(void*, void* pointer, int) noexcept {
    if (exiting || forked) return;
    try {
        cupy_blocks.take_back(pointer);
    } catch (const std::exception& error) {
        report_failure(error.what());
    }
}

}  // namespace

void bind_cupy_allocator(nb::module_& module) {
    module.def(
        "cupy_hooks",
        [](nb::handle raise_exhausted) -> Any {
            return nb::make_tuple(from_pointer(raise_exhausted.inc_ref().ptr()),
                                  reinterpret_cast<uintptr_t>(allocate_array),
                                  reinterpret_cast<uintptr_t>(deallocate_array));
        },
        "The first three arguments of a CFunctionAllocator.");
}

}  // namespace interop
