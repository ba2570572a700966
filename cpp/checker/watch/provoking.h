// Puts the engine's gates on the program's streams.
#pragma once

#include "checker/engine/gates.h"
#include "checker/watch/calls.h"

namespace check {

void start_provoking(std::vector<Target> targets);
// Opens every gate. Returns the targets, with their counts.
std::vector<Target> finish_provoking();

}  // namespace check
