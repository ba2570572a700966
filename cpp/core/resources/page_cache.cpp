// Pinned and managed memory, and that of a GPU with no pools. The driver's frees for these wait for
// the whole device, so a release only caches the block; trim() frees, and so does an allocation
// that finds the cache too full.
#include <map>
#include <unordered_map>

#include "core/cuda/fence.h"
#include "core/release/queue.h"
#include "core/resources/allocate.h"

namespace interop {
namespace {

constexpr size_t cache_budget = size_t(1) << 30, largest_coarse = size_t(256) << 20;

class PageCache final : public Resource {
public:
    explicit PageCache(Kind kind, int device = -1) : kind_(kind), device_(device) {}
    size_t cached_bytes() const { return cached_bytes_; }

private:
    // This memory dies with the context that made it.
    using Key = std::pair<Context*, size_t>;

    Ref<Allocation> allocate(size_t size, Stream* stream) override {
        void* pointer = nullptr;
        if (kind_ == Kind::device) require_same_gpu(*stream, device_);
        if (size) {
            Key key{&stream->context, rounded(size)};
            pointer = take_cached(key);
            // Waiting a moment for a released block costs far less than pinning another.
            if (!pointer && kind_ != Kind::managed && release_queue.settle_soon())
                pointer = take_cached(key);
            if (!pointer) pointer = take_new(key);
            Lock lock(mutex_);
            live_[pointer] = key;
            live_bytes_ += key.second;
            most_live_bytes_ = std::max<size_t>(most_live_bytes_, live_bytes_);
        }
        return hand_out(pointer, size, {kind_}, stream);
    }

    void deallocate(void* pointer, size_t, Stream*) override {
        Lock lock(mutex_);
        if (auto node = live_.extract(pointer)) {
            live_bytes_ -= node.mapped().second;
            cache(node.mapped(), pointer);
        }
    }

    void trim() override {
        std::multimap<Key, void*> blocks;
        {
            Lock lock(mutex_);
            blocks.swap(cached_);
            cached_bytes_ = 0;
            most_live_bytes_ = live_bytes_;
        }
        std::exception_ptr failure;
        for (auto [key, pointer] : blocks) {
            try {
                if (return_to_driver(*key.first, pointer)) continue;
            } catch (...) {
                failure = std::current_exception();
            }
            Lock lock(mutex_);
            cache(key, pointer);
        }
        if (failure) std::rethrow_exception(failure);
    }

    void cache(Key key, void* pointer) {
        cached_.emplace(key, pointer);
        cached_bytes_ += key.second;
    }

    // Pinning takes milliseconds, so sizes that vary must share few classes.
    size_t rounded(size_t size) const {
        const size_t fine = SizeClass(size).bytes;
        return kind_ == Kind::pinned && fine <= largest_coarse
                   ? size_t(1) << (64 - __builtin_clzll(fine - 1))
                   : fine;
    }

    // A pinned block may be up to twice as large as `key` asks, which is then raised to match.
    void* take_cached(Key& key) {
        const Key largest{key.first, kind_ == Kind::pinned ? 2 * key.second : key.second};
        Lock lock(mutex_);
        auto found = cached_.lower_bound(key);
        if (found == cached_.end() || found->first > largest) return nullptr;
        key = found->first;
        cached_bytes_ -= key.second;
        return cached_.extract(found).mapped();
    }

    void* take_new(Key key) {
        if (cached_bytes_ >
            std::max(cache_budget, kind_ == Kind::pinned ? 2 * most_live_bytes_ : 0))
            trim();
        ContextScope scope(*key.first);
        RelaxedCapture relaxed;
        if (kind_ == Kind::pinned) {
            void* pointer;
            CU_BLOCKING(cuMemHostAlloc, &pointer, key.second,
                        CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP);
            return pointer;
        }
        CUdeviceptr address;
        if (kind_ == Kind::device) {
            CU_BLOCKING(cuMemAlloc, &address, key.second);
        } else {
            CU_BLOCKING(cuMemAllocManaged, &address, key.second, CU_MEM_ATTACH_GLOBAL);
        }
        return reinterpret_cast<void*>(address);
    }

    bool return_to_driver(Context& context, void* pointer) {
        if (!context.alive()) return true;
        const NoCapture granted(context);
        if (!granted) return false;
        ContextScope scope(context);
        RelaxedCapture relaxed;
        if (kind_ == Kind::pinned) {
            CU_BLOCKING(cuMemFreeHost, pointer);
        } else {
            CU_BLOCKING(cuMemFree, device_address(pointer));
        }
        return true;
    }

    const Kind kind_;
    const int device_;
    std::mutex mutex_;
    std::unordered_map<void*, Key> live_;
    std::multimap<Key, void*> cached_;
    size_t live_bytes_ = 0;
    // The second is since the last trim.
    std::atomic<size_t> cached_bytes_{0}, most_live_bytes_{0};
};

std::atomic<PageCache*> unpooled[Accounts<int>::max_gpus];

}  // namespace

Resource& unpooled_resource(int device) {
    if (size_t(device) >= std::size(unpooled)) fail("there is no GPU ", device);
    Lock lock(ledger_mutex);
    if (!unpooled[device]) unpooled[device] = new PageCache(Kind::device, device);
    return *unpooled[device];
}

size_t cached_unpooled_bytes(int device) {
    const PageCache* cache = device < 0 ? nullptr : unpooled[device].load();
    return cache ? cache->cached_bytes() : 0;
}

Resource& pinned_resource() {
    static Resource* const resource = new PageCache(Kind::pinned);
    return *resource;
}

size_t cached_page_bytes(Kind kind) {
    return static_cast<PageCache&>(kind == Kind::pinned ? pinned_resource() : managed_resource())
        .cached_bytes();
}

Resource& managed_resource() {
    static Resource* const resource = new PageCache(Kind::managed);
    return *resource;
}

}  // namespace interop
