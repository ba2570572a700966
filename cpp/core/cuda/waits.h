// A stream's wait for other work, whatever graph captures are open, and the host's.
//
// A plain wait may not cross a capture's boundary. Each of these finds another way, or else throws.
#pragma once

#include "core/cuda/mark.h"

namespace interop {

// `consumer` waits for the work now queued on `source`. Both handles are alive.
void follow(Stream& consumer, Stream& source);
// `consumer` waits for all work in a context.
void follow(Stream& consumer, Context& source);
// `consumer` waits for a mark that was recorded outside any capture.
void follow(Stream& consumer, const Ref<Mark>& mark);

enum class Outcome { passed, timed_out, interrupted };
// The host waits for marks that have been recorded. Unlike the driver's waits, it ends on Ctrl-C.
Outcome wait_for_marks(const Marks& marks,
                       std::chrono::seconds patience = std::chrono::hours(24 * 365));

}  // namespace interop
