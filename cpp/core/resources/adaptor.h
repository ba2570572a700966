// A resource that stands in front of another and keeps account of the blocks that pass.
#pragma once

#include <deque>
#include <unordered_map>
#include <vector>

#include "core/resources/allocate.h"

namespace interop {

class Adaptor final : public Resource {
public:
    static constexpr size_t max_changes = 100'000;

    struct Block {
        void* pointer;
        size_t size;
        Requester library;
        uint32_t site;  // from Embedder::call_site()
    };
    struct Change {
        Block block;
        bool freed;
        double seconds;     // since the adaptor was made
        size_t live_bytes;  // of the block's library, afterwards
    };

    struct Share {
        uint32_t site;
        Requester library;
        size_t blocks, bytes;
    };
    // How many with `tracing` exist.
    static inline std::atomic<int> tracers{0};

    // `tracing` also records where blocks are asked for, and the latest changes.
    Adaptor(Resource& upstream, size_t limit, bool tracing);
    ~Adaptor() override { tracers -= tracing_; }

    Ref<Allocation> allocate(size_t size, Stream* stream) override;
    void deallocate(void* pointer, size_t size, Stream* stream) override;
    void trim() override { upstream_->trim(); }
    bool draws_on(const Resource& other) const override { return upstream_->draws_on(other); }
    bool is_shared_pool() const override { return upstream_->is_shared_pool(); }
    void book_growth(void* pointer, size_t more, const std::function<void()>& grow) override;

    size_t live_bytes() const { return live_bytes_; }
    size_t peak_bytes() const { return peak_bytes_; }
    // Both oldest first.
    std::vector<Block> live() const;
    std::vector<Change> changes() const;
    // What was live when live_bytes() first reached peak_bytes().
    std::vector<Share> at_peak() const;

private:
    struct Entry {
        Block block;
        uint64_t serial;
        // The upstream, or a resource to which it passed the request on.
        Owner source;
    };

    // A new peak only raises `peaks_`. A site puts its share aside when it next changes.
    struct Tally {
        Share now, at_peak;
        uint64_t peak;
    };

    void reserve(size_t size);
    void book(const Block& block, bool freed);

    const Ref<Resource> upstream_;
    const size_t limit_;
    const bool tracing_;
    const double born_;
    // Includes allocations under way, so that threads cannot pass the limit together.
    std::atomic<size_t> reserved_{0};
    // The rest is written under ledger_mutex. Empty blocks share a pointer.
    std::unordered_multimap<void*, Entry> entries_;
    std::deque<Change> changes_;
    std::atomic<size_t> live_bytes_{0}, peak_bytes_{0};
    size_t library_bytes_[std::size(library_names)] = {};
    uint64_t serial_ = 0, peaks_ = 0;
    std::unordered_map<uint64_t, Tally> tallies_;
};

}  // namespace interop
