// The resource that serves each GPU when the caller names none, and allocation on a library's
// behalf.
#pragma once

#include "bindings/resources/resource.h"

namespace interop {

// Decided in interop/resources/default.py, and remembered until that changes its mind.
nb::object default_resource(int device);

// A block from any resource object, which it keeps alive. A null stream asks for a settled block.
Ref<Allocation> allocate_for(Requester library, nb::handle resource, size_t size, Context& context,
                             Stream* stream);

}  // namespace interop
