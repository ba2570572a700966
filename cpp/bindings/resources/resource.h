// The native base of interop.MemoryResource.
#pragma once

#include <map>

#include "core/resources/allocate.h"
#include "bindings/buffer/buffer.h"

namespace interop {

struct ResourceBase {
    // Null for a resource written in Python.
    Ref<Resource> native;
    // What callers and blocks see: `native`, or a bridge to the object's Python methods. The bridge
    // does not own the object, so whoever holds it holds the object too.
    Ref<Resource> face;
    // For a native resource: whether its blocks have a stream, and their GPU (-1 for any).
    bool on_gpu = false;
    int device = -1;
    // For an adaptor, whose Python object holds this one.
    nb::handle upstream;
    // Blocks that have left our hands, and so may be passed to deallocate(). The value says whether
    // the block is stream-ordered. Anything else would corrupt a pool.
    std::multimap<std::pair<void*, size_t>, bool> given_up;

    bool is_bridged() const { return face.get() != native.get(); }
};

BufferObject empty(nb::handle shape, nb::handle dtype, nb::handle stream, nb::handle mr,
                   nb::handle device_id);
void bind_stacks(nb::module_& module);
void bind_inspection(nb::module_& module, nb::class_<ResourceBase>& type);
ResourceBase& to_resource(nb::handle object);
// The stream that `object` allocates on, given a `stream=` argument.
Ref<Stream> allocation_stream(nb::handle object, nb::handle stream);

// python_resource.cpp
Ref<Resource> bridge_to(nb::handle object);
// Inside a handler: throws the error on, as the core's OutOfMemory if it is a MemoryError.
[[noreturn]] void rethrow_exhaustion(const nb::python_error& error);

// callback_resource.cpp
Ref<Resource> callback_resource(int device, nb::handle take, nb::handle give_back, nb::handle trim,
                                nb::handle exhausted);

}  // namespace interop
