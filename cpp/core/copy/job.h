// A copy or fill as the kernels see it.
#pragma once

#include <functional>

#include "core/copy/arguments.h"
#include "core/copy/plan.h"

namespace interop {

// Units of 1 to 16 bytes, as large as the addresses allow.
struct Job {
    Job(char* to, const char* from, const Plan& plan);

    int64_t elements() const;
    // Cuts it into parts that each fit one launch.
    void for_each_part(const std::function<void(const Job&)>& visit) const;
    kernel::Direct direct() const;

    char* to;
    const char* from;
    int unit;
    SmallVector<Axis, 6> axes;
};

kernel::Divisor divisor(int64_t value);

}  // namespace interop
