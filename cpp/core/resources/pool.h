// Device memory: the driver's stream-ordered pool, with a bounded cache for each stream in front.
#pragma once

#include <unordered_map>
#include <vector>

#include "core/resources/allocate.h"

namespace interop {

class Pool final : public Resource {
public:
    static constexpr size_t largest_cached = size_t(32) << 20;
    static constexpr size_t cache_budget = size_t(256) << 20;
    static constexpr size_t max_streams = 256;
    // A stream that is freed on but never allocated from would otherwise fill the cache.
    static constexpr size_t max_blocks_of_a_size = 256;

    // The one Pool in front of this pool of the driver's, which the caller keeps alive for good.
    static Pool& establish(CUmemoryPool pool, int device);
    // A GPU has up to two: a private one, and one that other processes can open.
    static std::vector<Pool*> on(int device);

    Ref<Allocation> allocate(size_t size, Stream* stream) override;
    void deallocate(void* pointer, size_t size, Stream* stream) override;
    Ref<Allocation> try_allocate(size_t size, Stream& stream) override;
    bool try_deallocate(void* pointer, size_t size, Stream& stream) override;
    void trim() override;
    bool is_shared_pool() const override { return pools_are_shared; }

    // New blocks come from another of the driver's pools. A free finds the block's own by itself.
    void draw_from(CUmemoryPool pool) { pool_ = pool; }

    size_t cached_bytes() const { return cached_bytes_; }
    // The cache, and what the driver's pool keeps behind it.
    size_t unused_bytes() const;

private:
    Pool(CUmemoryPool pool, int device) : pool_(pool), device_(device) { make_immortal(); }

    // A cached block may still have work pending, so it serves only the stream it was freed on.
    // The shelf keeps that stream alive, in order to free the block there later.
    struct Shelf {
        struct Bin {
            size_t bytes = 0;
            std::vector<void*> blocks;
        };
        Ref<Stream> stream;
        std::vector<Bin> bins;
    };

    // Both under the lock.
    Shelf* find_shelf(const Stream& stream);
    bool put_on(Shelf& shelf, void* pointer, size_t size);
    Ref<Allocation> hand_out_on(Stream& stream, void* pointer, size_t size);
    std::vector<Ref<Stream>> flush(Stream& spare, bool only_abandoned);

    std::atomic<CUmemoryPool> pool_;
    const int device_;
    SpinLock mutex_;
    std::unordered_map<const Stream*, Shelf> shelves_;
    Shelf* latest_ = nullptr;
    std::atomic<size_t> cached_bytes_{0};
    // About how much has gone to the driver, and not come back, since the last large free.
    std::atomic<size_t> freed_of_late_{0};
};

}  // namespace interop
