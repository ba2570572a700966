// What the kernels share: finding an element, and moving it.
#pragma once

#include "arguments.h"

namespace interop {
namespace kernel {

struct alignas(16) Bytes16 {
    unsigned long long low, high;
};
// clang-format off
template <int size> struct UnitOf;
template <> struct UnitOf<1> { using Type = unsigned char; };
template <> struct UnitOf<2> { using Type = unsigned short; };
template <> struct UnitOf<4> { using Type = unsigned; };
template <> struct UnitOf<8> { using Type = unsigned long long; };
template <> struct UnitOf<16> { using Type = Bytes16; };
// clang-format on

template <class T>
KERNEL_FUNCTION T& at(char* base, int offset) {
    return *reinterpret_cast<T*>(base + offset);
}
template <class T>
KERNEL_FUNCTION const T& at(const char* base, int offset) {
    return *reinterpret_cast<const T*>(base + offset);
}

// The two offsets of each of `count` flat indices, which are used up.
template <int count, int capacity>
KERNEL_FUNCTION void locate(const Axes<capacity>& axes, unsigned* index, int* first, int* second) {
#pragma unroll
    for (int j = 0; j < count; ++j) first[j] = second[j] = 0;
#pragma unroll 1
    for (int i = 0; i < axes.count; ++i) {
        const Axis axis = axes.axis[i];
#pragma unroll
        for (int j = 0; j < count; ++j) {
            const unsigned rest = axis.length.into(index[j]);
            const int step = index[j] - rest * axis.length.value;
            first[j] += step * axis.first;
            second[j] += step * axis.second;
            index[j] = rest;
        }
    }
}

}  // namespace kernel
}  // namespace interop
