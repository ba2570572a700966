// Blocks for a library whose allocator hooks deal in bare pointers.
#pragma once

#include <map>
#include <unordered_map>

#include "_core/resources/resource.h"

namespace interop {

class RawAllocator {
public:
    // Takes over a block that was just allocated on `stream`.
    void* lend(Ref<Allocation> block, Stream& stream);
    // A block of this size that the capture open on `stream` has finished with, or null. Without
    // this, a graph would keep every temporary that it ever had.
    void* reuse_in_capture(size_t size, Stream& stream);
    // These two ignore pointers that are not ours.
    void record_stream(void* pointer, Stream& stream);
    void take_back(void* pointer);
    void forget_ended_captures();

private:
    struct Loan {
        Ref<Allocation> block;
        // Set while the block was allocated in this capture, and has been used on one stream only.
        cuuint64_t capture;
    };
    struct Spares {
        Ref<Stream> stream;
        std::multimap<size_t, Ref<Allocation>> by_size;
    };

    std::mutex mutex_;
    std::unordered_map<void*, Loan> loans_;
    std::map<std::pair<cuuint64_t, const Stream*>, Spares> spares_;
    std::atomic<bool> has_spares_{false};
};

}  // namespace interop
