// Makes a stream in one process wait for work in another, through an eventfd.
//
// CUDA's own IPC events would do it, but a stream that waits for one hangs for good if the other
// process dies first. A host function that blocks would do it too, but the driver runs those one
// at a time, so two processes that wait for each other would deadlock.
#pragma once

#include "allocation.h"

namespace interop {

// An eventfd that becomes readable once the block's writers have finished what is queued now, or
// -1 if they have already. The caller closes it.
int signal_after_writers(Allocation& block);

// Holds `stream` until `signal` is readable. If `peer`, a socket to the process that signals,
// hangs up first, the stream goes on and the block is abandoned. Both descriptors stay the
// caller's.
void await_signal(Allocation& block, Stream& stream, int signal, int peer);

}  // namespace interop
