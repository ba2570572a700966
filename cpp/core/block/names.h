// Blocks that another process may ask for by a secret name. A name does not keep its block alive.
#pragma once

#include <string>

#include "core/block/allocation.h"

namespace interop {

// The block's name, which is `proposed` unless it has one already.
std::string name_block(Allocation& block, const std::string& proposed);
// Null if there is no such name, or its block's last share has gone.
Ref<Allocation> find_named(const std::string& name);
void forget_name(const Allocation& block) noexcept;

}  // namespace interop
