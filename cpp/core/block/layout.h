// Shapes, strides and element types.
#pragma once

#include <dlpack/dlpack.h>

#include <string>

#include "core/base/small_vector.h"

namespace interop {

constexpr size_t max_dimensions = 64;  // as in NumPy
using Dims = SmallVector<int64_t, 4>;

// Interned by the bindings and never deleted, so addresses can be compared.
struct DType {
    std::string name;
    int64_t itemsize, alignment;
    DLDataType dlpack;  // no lanes if DLPack has no such type
    bool padded;        // narrower than the byte that holds it
};

struct Layout {
    // Both check every product for overflow. Strides are in bytes.
    static Layout contiguous(const DType& dtype, Dims shape);
    static Layout strided(const DType& dtype, Dims shape, Dims strides);

    int64_t nbytes() const { return count * dtype->itemsize; }
    bool is_c_contiguous() const;
    bool has_negative_stride() const { return low < 0; }

    const DType* dtype = nullptr;
    Dims shape, strides;
    int64_t count = 0;
    // The bytes touched, relative to the first element: [low, high).
    int64_t low = 0, high = 0;
};

std::string describe(const Dims& dims);

}  // namespace interop
