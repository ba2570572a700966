// Streams on which several others are joined, so that none of those has to wait. There are few,
// since making a stream can wait for the work on others.
#pragma once

#include "core/cuda/mark.h"

namespace interop {

// The one that `client` had last if it still has it, else an idle one, else the least recent.
Ref<Stream> side_stream(Context& context, const void* client);
// One that is to wait for the mark. Those of one stream pass in order, and so can share it.
inline Ref<Stream> side_stream_behind(Context& context, const Mark& mark) {
    return side_stream(context, reinterpret_cast<const void*>(mark.lane));
}
// Lets go of those that nothing else has.
void trim_side_streams();

}  // namespace interop
