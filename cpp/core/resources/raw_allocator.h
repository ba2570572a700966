// Blocks for a library whose allocator hooks deal in bare pointers.
#pragma once

#include <map>
#include <unordered_map>

#include "core/resources/allocate.h"

namespace interop {

class RawAllocator {
public:
    // It is never deleted.
    RawAllocator();
    // Calls Allocation::show_range() on every block of every such allocator.
    static void show_ranges();

    // Takes over a block that was just allocated on `stream`.
    void* issue(Ref<Allocation> block, Stream& stream);
    // A block of this size that the capture open on `stream` has finished with, or null. Without
    // this, a graph would keep every temporary that it ever had.
    void* reuse_in_capture(size_t size, Stream& stream) {
        return has_spares_.load(std::memory_order_relaxed) ? take_spare(size, stream) : nullptr;
    }
    // The rest ignore pointers that are not ours.
    void record_stream(void* pointer, Stream& stream);
    void take_back(void* pointer);
    Ref<Allocation> block_at(void* pointer);
    // Whether it was allocated in this capture, on `stream`, and has been used nowhere else.
    bool is_temporary(void* pointer, const Stream& stream, const Capture& capture);

private:
    struct Entry {
        Ref<Allocation> block;
        // Set while the block was allocated in this capture, and has been used on one stream only.
        cuuint64_t capture;
    };
    // They have no shares, or they would outlive the graph. The graph's last while it is captured.
    struct Spares {
        Ref<Stream> stream;
        cuuint64_t capture;
        std::multimap<size_t, Allocation*> by_size;
    };

    void* take_spare(size_t size, Stream& stream);

    using Entries = std::unordered_map<void*, Entry>;
    void add_entry(void* pointer, Entry entry);

    static inline RawAllocator* first_ = nullptr;
    RawAllocator* const next_;
    SpinLock mutex_;
    Entries entries_;
    Entries::node_type spare_node_;  // the latest, since an allocation usually follows a free
    std::vector<Spares> spares_;
    std::atomic<bool> has_spares_{false};
};

}  // namespace interop
