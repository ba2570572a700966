// What an export must do differently for the library that is asking.
#pragma once

#include "bindings/runtime/python.h"

namespace interop {

// These two throw if the layout would end the asking library's process.
void check_strides_for_dlpack(const Layout& layout);
void check_strides_for_cai(const Layout& layout);
// The name under which the asking library takes pinned or managed memory.
DLDevice device_for_consumer(const View& view, DLDevice standard);
bool consumer_never_writes();
// Before a GPU tensor gets out. torch may take it to other streams, and tells only its allocator.
void allow_for_new_streams(Allocation& block);

}  // namespace interop
