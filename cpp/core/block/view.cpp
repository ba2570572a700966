#include "core/block/view.h"

#include <algorithm>

namespace interop {
namespace {

// Replaces a length of -1 with whatever makes the shape cover `bytes`.
void infer_length(Dims& shape, const DType& dtype, int64_t bytes) {
    int64_t* open = std::find(shape.begin(), shape.end(), -1);
    if (open == shape.end()) return;
    *open = 1;
    const int64_t step = Layout::contiguous(dtype, shape).nbytes();
    *open = -1;
    if (!step || bytes % step) {
        fail(bytes, " bytes do not divide into shape ", describe(shape), " of ", dtype.name);
    }
    *open = bytes / step;
}

// As in NumPy, a new itemsize changes the length of the last axis.
Layout retyped(const Layout& old, const DType& dtype) {
    Dims shape = old.shape, strides = old.strides;
    if (dtype.itemsize != old.dtype->itemsize) {
        if (shape.empty() || (shape.back() > 1 && strides.back() != old.dtype->itemsize)) {
            fail("changing the itemsize needs a contiguous last axis; pass shape= and strides=");
        }
        const int64_t row = shape.back() * old.dtype->itemsize;
        if (row % dtype.itemsize) {
            fail("the last axis has ", row, " bytes, which do not divide into ", dtype.name);
        }
        shape.back() = row / dtype.itemsize;
        strides.back() = dtype.itemsize;
    }
    return Layout::strided(dtype, std::move(shape), std::move(strides));
}

}  // namespace

View View::of(Ref<Allocation> block, Layout layout) {
    char* data = static_cast<char*>(block->pointer);
    return {std::move(block), data, std::move(layout)};
}

View View::over(void* first, Layout&& layout, Place place, Stream* stream, bool readonly,
                Owner owner) {
    const auto address = reinterpret_cast<uintptr_t>(first);
    uintptr_t start, end;
    if (!first && layout.count) fail("the data pointer is null, but the array is not empty");
    if (__builtin_add_overflow(address, layout.low, &start) ||
        __builtin_add_overflow(address, layout.high, &end)) {
        fail("the extent of the array at ", first, " overflows the address space");
    }
    void* const lowest = reinterpret_cast<void*>(start);
    Ref<Allocation> block =
        Allocation::make(lowest, end - start, place, stream, Requester::wrapped, std::move(owner));
    block->expose();
    if (stream) block->outlive_capture(*stream);
    return {std::move(block), static_cast<char*>(first), std::move(layout), readonly};
}

View View::reinterpret(const DType& dtype, std::optional<Dims> shape, std::optional<Dims> strides,
                       int64_t offset) const {
    if (offset < layout.low || offset > layout.high) {
        fail("offset ", offset, " is out of bounds: the buffer has bytes ", layout.low, " to ",
             layout.high);
    }
    Layout next;
    if (strides) {
        next = Layout::strided(dtype, shape ? *shape : layout.shape, *strides);
    } else if (!shape && !offset) {
        next = retyped(layout, dtype);
    } else {
        if (!layout.is_c_contiguous())
            fail("the buffer is not C-contiguous, so the view needs strides=");
        if (!shape) shape.emplace().push_back(-1);
        infer_length(*shape, dtype, layout.high - offset);
        next = Layout::contiguous(dtype, *shape);
    }
    if (next.low < layout.low - offset || next.high > layout.high - offset) {
        fail("the view is out of bounds: at offset ", offset, " it reaches from ", next.low, " to ",
             next.high, ", but the buffer has bytes ", layout.low, " to ", layout.high);
    }
    return {block, data ? data + offset : nullptr, std::move(next), readonly};
}

void View::require_writable() const {
    if (readonly)
        fail("the buffer is read-only. Copy it into new memory with copy(), and write there");
}

bool View::is_aligned() const {
    auto bits = reinterpret_cast<uintptr_t>(data);
    for (size_t axis = 0; axis < layout.shape.size(); ++axis) {
        if (layout.shape[axis] > 1) bits |= layout.strides[axis];
    }
    return !layout.count || !(bits & (layout.dtype->alignment - 1));
}

void View::require_aligned() const {
    if (!is_aligned()) {
        fail<BufferError>("a GPU needs ", layout.dtype->name, " aligned to ",
                          layout.dtype->alignment, " bytes, but this view is at ",
                          static_cast<void*>(data), " with strides ", describe(layout.strides),
                          ". Use copy(), or pass copy=None to a to_*() method");
    }
}

}  // namespace interop
