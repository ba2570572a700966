// Makes a stream in one process wait for work in another.
//
// The exporter's stream raises a counter on a *board*, which is host memory that importers can map.
// A thread of the importer watches it, and then raises a counter for which its own stream waits.
//
// CUDA's IPC events would be simpler, but a stream that waits for one hangs for good if the other
// process dies first.
#pragma once

#include "core/block/allocation.h"

namespace interop {

// Given once the board's counter in `slot` has reached `value`.
struct Signal {
    uint32_t slot, value;
};

// The descriptor of this process's board.
int board_descriptor();

// A signal that follows the work now queued on the block's writers.
Signal signal_after_writers(Allocation& block);

// Holds `stream` until the signal is given on `board`. If `peer`, a socket to the board's process,
// hangs up first, the stream goes on and the block is abandoned. Both descriptors stay the
// caller's.
void await_signal(Allocation& block, Stream& stream, int board, Signal signal, int peer);

}  // namespace interop
