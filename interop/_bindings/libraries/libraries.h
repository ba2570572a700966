// What the files of this folder share. No other part of the native module knows a library.
#pragma once

#include "_bindings/buffer/buffer.h"

namespace interop {

inline Library cupy_account, torch_account;

// Null objects until the library's adapter has exported that dtype once.
nb::object try_to_torch(const Buffer& buffer, nb::handle stream);
nb::object try_to_cupy(const Buffer& buffer, nb::handle stream);

Ref<Stream> current_cupy_stream(Context& context);
[[noreturn]] void refuse_negative_strides_for_torch(const Layout& layout);

void bind_cupy_arrays(nb::module_& module);
void bind_cupy_allocator(nb::module_& module);
void bind_torch_arrays(nb::module_& module);
void bind_torch_allocator(nb::module_& module);

}  // namespace interop
