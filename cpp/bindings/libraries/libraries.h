// What the files of this folder share. No other part of the native module knows a library.
#pragma once

#include "bindings/buffer/buffer.h"
#include "bindings/libraries/torch_internals.h"
#include "bindings/resources/defaults.h"
#include "core/resources/raw_allocator.h"

namespace interop {

inline Requester cupy_account, torch_account, rmm_account;
// The blocks that each has from us.
inline RawAllocator& cupy_blocks = *new RawAllocator;
inline RawAllocator& torch_blocks = *new RawAllocator;

// A bare pointer from the default resource, for a library that allocates through `blocks`.
inline void* issue_block(RawAllocator& blocks, Requester library, size_t size, int device,
                         Stream& stream) {
    if (void* spare = blocks.reuse_in_capture(size, stream)) return spare;
    return blocks.issue(
        allocate_for(library, default_resource(device), size, stream.context, &stream), stream);
}

// Null objects until the library's adapter has exported that dtype once.
nb::object try_data_ptr(const Buffer& buffer);
nb::object try_to_torch(const Buffer& buffer, nb::handle stream);
nb::object try_to_cupy(const Buffer& buffer, nb::handle stream);

// torch_pool.cpp
void register_torch_pool(nb::handle package);
const ArrayPool& torch_pool();
nb::object storage_of(nb::handle tensor);

Ref<Stream> current_cupy_stream(Context& context);
// Whether a shared library with this in its path called us, with only that many entries into the
// interpreter in between. A Python function that calls another makes no new entry.
bool native_caller_is(const char* path, int python_calls = 0);
[[noreturn]] void refuse_negative_strides_for_torch(const Layout& layout);

void bind_cupy_arrays(nb::module_& module);
void bind_cupy_allocator(nb::module_& module);
void bind_numpy_arrays(nb::module_& module);
void bind_rmm_allocator(nb::module_& module);
void bind_torch_arrays(nb::module_& module);
void bind_torch_allocator(nb::module_& module);

}  // namespace interop
