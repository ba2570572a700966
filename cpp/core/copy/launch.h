// Runs the kernels of kernels.cu. The driver compiles their PTX when a context first needs one.
#pragma once

#include <vector>

#include "core/copy/arguments.h"
#include "core/copy/plan.h"
#include "core/cuda/stream.h"

namespace interop {

bool kernels_are_loaded(const Context& context);

// With the stream's context current.
void launch_copy(char* to, const char* from, const Plan& plan, const Stream& stream);
void launch_fill(char* to, const Layout& layout, const char* element, const Stream& stream);
void launch_runs(const std::vector<kernel::Runs::Run>& runs, const Stream& stream);

}  // namespace interop
