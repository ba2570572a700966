// The copies that the driver makes by itself: one run of bytes, or rows of one.
#pragma once

#include "core/block/view.h"
#include "core/copy/plan.h"

namespace interop {

inline bool is_between_gpus(const View& a, const View& b) {
    return a.kind() == Kind::device && b.kind() == Kind::device &&
           a.block->place.device != b.block->place.device;
}

// Not between GPUs. The caller is in relaxed capture mode.
void queue_rows(char* to, const char* from, int64_t run, Axis rows, CUstream stream);
// The plan is pitched.
void queue_by_driver(const View& to, const View& from, const Plan& plan, CUstream stream);

}  // namespace interop
