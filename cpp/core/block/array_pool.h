// What an array library's pool can do for its own arrays, so that we need not keep their memory.
#pragma once

#include "core/base/foreign.h"
#include "core/base/ref.h"
#include "core/cuda/stream.h"

namespace interop {

class Allocation;
class Owner;

// Hears of the end of one of the interpreter's objects.
struct Watcher {
    virtual void object_ended() noexcept = 0;

protected:
    ~Watcher() = default;
};

// Called only with the interpreter's lock, and while the owner has its array. An answer holds for
// that moment alone: an array can get other memory between two hand-overs.
class ArrayPool {
public:
    // The block of ours that the array is on, if it is on one.
    virtual Ref<Allocation> block_under(const Owner&) const = 0;
    // Whether record_stream() works for this array.
    virtual bool records_streams(const Owner&) const { return false; }
    // Has the pool keep the memory from reuse until the work queued on a lasting stream by the
    // time of its free has finished.
    virtual void record_stream(const Owner&, Stream&) const {}
    // How much freed memory the pool is keeping from reuse in that way.
    virtual size_t bytes_waiting(int /*device*/) const { return 0; }

    // Until the result is dropped, the end of the owner's memory() is told to `watcher`. Only a
    // pool that records streams is asked.
    virtual Foreign watch(const Owner&, Watcher&) const { return {}; }
    // Whether the pool gives the freed memory to this stream alone, and so needs no word of it.
    virtual bool reuses_only_on(const Owner&, const Stream&) const { return false; }

    // Whether the program may have the array, or another on its memory.
    virtual bool is_in_use(const Owner&) const = 0;
    // If the owner's memory() alone keeps the bytes safe, how many that is. Otherwise 0.
    virtual size_t extent(const Owner&) const = 0;
    // Whether the memory was allocated in this capture, by a pool that keeps it for the graph and
    // reuses it only later on the same stream.
    virtual bool graph_keeps(const Owner&, Stream&, const Capture&) const = 0;
    // We have written to the array.
    virtual void note_write(const Owner&) const {}

protected:
    ~ArrayPool() = default;
};

}  // namespace interop
