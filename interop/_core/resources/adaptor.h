// A resource that stands in front of another and keeps account of the blocks that pass.
#pragma once

#include <deque>
#include <unordered_map>
#include <vector>

#include "_core/resources/resource.h"

namespace interop {

class Adaptor final : public Resource {
public:
    static constexpr size_t max_changes = 100'000;

    struct Block {
        void* pointer;
        size_t size;
        Library library;
        uint32_t site;  // from Embedder::call_site()
    };
    struct Change {
        Block block;
        bool freed;
        double seconds;     // since the adaptor was made
        size_t live_bytes;  // of the block's library, afterwards
    };

    // `tracing` also records where blocks are asked for, and the latest changes.
    Adaptor(Resource& upstream, size_t limit, bool tracing);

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

private:
    struct Entry {
        Block block;
        uint64_t serial;
        // The upstream, or a resource to which it passed the request on.
        Owner source;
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
    uint64_t serial_ = 0;
};

}  // namespace interop
