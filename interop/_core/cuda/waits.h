// One stream's wait for other work, whatever graph captures are open.
//
// A plain wait may not cross a capture's boundary. Each of these finds another way, or else throws
// or warns: none skips a wait in silence.
#pragma once

#include "_core/cuda/stream.h"

namespace interop {

// `consumer` waits for the work now queued on `source`. Both handles are alive.
void follow(Stream& consumer, Stream& source);
// `consumer` waits for all work in a context.
void follow(Stream& consumer, Context& source);

}  // namespace interop
