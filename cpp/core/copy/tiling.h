// Chooses the tiles for a copy whose source and target run along different axes.
#pragma once

#include <optional>

#include "core/copy/job.h"

namespace interop {

struct Tiling {
    kernel::Tiled arguments;
    unsigned blocks, shared_bytes;
};

// For a job that fits one launch. Nothing where the direct kernel does as well.
std::optional<Tiling> plan_tiles(const Job& job);

}  // namespace interop
