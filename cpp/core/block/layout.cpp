#include "core/block/layout.h"

#include "core/base/error.h"

namespace interop {
namespace {

// The number of elements.
int64_t check_shape(const DType& dtype, const Dims& shape) {
    if (shape.size() > max_dimensions) {
        fail("too many dimensions: ", shape.size(), ", where the limit is ", max_dimensions);
    }
    int64_t count = 1, bytes = dtype.itemsize;
    for (int64_t length : shape) {
        if (length < 0) fail("shape ", describe(shape), " has a negative length");
        if (length && __builtin_mul_overflow(bytes, length, &bytes)) {
            fail("the size of shape ", describe(shape), " of ", dtype.name, " overflows 64 bits");
        }
        count *= length;
    }
    return count;
}

}  // namespace

Layout Layout::contiguous(const DType& dtype, Dims shape) {
    const int64_t count = check_shape(dtype, shape);
    Dims strides = shape;
    int64_t step = dtype.itemsize;
    for (size_t axis = shape.size(); axis--;) {
        strides[axis] = step;
        if (shape[axis]) step *= shape[axis];
    }
    return {&dtype, std::move(shape), std::move(strides), count, 0, count * dtype.itemsize};
}

Layout Layout::strided(const DType& dtype, Dims shape, Dims strides) {
    const int64_t count = check_shape(dtype, shape);
    if (strides.size() != shape.size()) {
        fail("strides ", describe(strides), " do not match shape ", describe(shape));
    }
    int64_t low = 0, high = count ? dtype.itemsize : 0;
    for (size_t axis = 0; count && axis < shape.size(); ++axis) {
        int64_t reach, span;
        int64_t& end = strides[axis] < 0 ? low : high;
        if (__builtin_mul_overflow(shape[axis] - 1, strides[axis], &reach) ||
            __builtin_add_overflow(end, reach, &end) || __builtin_sub_overflow(high, low, &span)) {
            fail("the extent of shape ", describe(shape), " with strides ", describe(strides),
                 " overflows 64 bits");
        }
    }
    return {&dtype, std::move(shape), std::move(strides), count, low, high};
}

bool Layout::is_c_contiguous() const {
    int64_t step = dtype->itemsize;
    for (size_t axis = shape.size(); count && axis--;) {
        if (shape[axis] != 1 && strides[axis] != step) return false;
        step *= shape[axis];
    }
    return true;
}

std::string describe(const Dims& dims) {
    std::string out = "(";
    for (size_t i = 0; i < dims.size(); ++i) out += (i ? ", " : "") + std::to_string(dims[i]);
    return out + (dims.size() == 1 ? ",)" : ")");
}

}  // namespace interop
