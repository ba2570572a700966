// A resource that stands in front of another and keeps account of the blocks that pass.
#pragma once

#include <unordered_map>
#include <vector>

#include "resource.h"

namespace interop {

class Adaptor : public Resource {
public:
    struct Block {
        void* pointer;
        size_t size;
    };

    explicit Adaptor(Resource& upstream)
        : Resource(upstream.needs_interpreter), upstream_(&upstream) {}

    Ref<Allocation> allocate(size_t size, Stream* stream) override;
    void deallocate(void* pointer, size_t size, Stream* stream) override;
    void trim() override { upstream_->trim(); }

    size_t live_bytes() const { return live_bytes_; }
    size_t peak_bytes() const { return peak_bytes_; }
    // Oldest first.
    std::vector<Block> live() const;

private:
    struct Entry {
        size_t size;
        uint64_t serial;
        // The upstream may itself have passed the request on, to a resource that `object` keeps
        // alive.
        Ref<Resource> source;
        Owner object;
    };

    const Ref<Resource> upstream_;
    // Written under ledger_mutex. Empty blocks share a pointer.
    std::unordered_multimap<void*, Entry> entries_;
    std::atomic<size_t> live_bytes_{0}, peak_bytes_{0};
    uint64_t serial_ = 0;
};

}  // namespace interop
