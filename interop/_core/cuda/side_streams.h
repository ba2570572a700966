// Streams on which several others are joined, so that none of those has to wait. There are few,
// since making a stream can wait for the work on others.
#pragma once

#include "_core/cuda/stream.h"

namespace interop {

// The one that `client` had last if it still has it, else an idle one, else the least recent.
Ref<Stream> side_stream(Context& context, const void* client);
// Lets go of those that nothing else has.
void trim_side_streams();

}  // namespace interop
