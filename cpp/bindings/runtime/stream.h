// interop.Stream, and the `stream=` argument.
#pragma once

#include "bindings/runtime/python.h"

namespace interop {

struct PyStream {
    Ref<Stream> open() const;

    Ref<Stream> stream;  // null once closed
    // For equality and hashing, which closing must not change.
    uint64_t identity = stream->serial;
};

// Default streams are bound to `context`, which may be null for the current one.
Ref<Stream> to_stream(nb::handle value, Context* context);
// `source` is the object that gave the handle, if any did.
Ref<Stream> stream_from_handle(CUstream handle, Context* context, nb::handle source = nb::none());
// The stream for a new block on `device` (-1 for any). None is the legacy stream.
Ref<Stream> stream_for_device(nb::handle value, int device);
// None for null.
nb::object stream_object(Stream* stream);
void require_no_stream(nb::handle value);

}  // namespace interop
