// Copies and fills, for any layouts and any kinds of memory.
#pragma once

#include <functional>

#include "core/block/view.h"

namespace interop {

// Temporary memory on the stream's GPU, ready on that stream.
using Scratch = std::function<Ref<Allocation>(size_t, Stream&)>;

// `stream` is null only if both are host memory. If they overlap, the source is read first.
void copy(const View& to, const View& from, Stream* stream, const Scratch& scratch);

struct Copy {
    View to, from;
    Ref<Stream> stream;
};
// Each target is new memory of its source's shape and dtype.
void copy_all(std::vector<Copy> copies, const Scratch& scratch);

// `element` has the view's itemsize.
void fill(const View& to, const char* element, Stream* stream);

}  // namespace interop
