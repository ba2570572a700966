// Pinned and managed memory. The driver's frees for these wait for the whole device, so a release
// only caches the block; trim() frees, and so does an allocation that finds the cache too full.
#include <map>
#include <unordered_map>

#include "_core/cuda/fence.h"
#include "_core/resources/resource.h"

namespace interop {
namespace {

constexpr size_t cache_budget = size_t(1) << 30;

class PageCache final : public Resource {
public:
    explicit PageCache(Kind kind) : kind_(kind) {}
    size_t cached_bytes() const { return cached_bytes_; }

private:
    // This memory dies with the context that made it.
    using Key = std::pair<Context*, size_t>;

    Ref<Allocation> allocate(size_t size, Stream* stream) override {
        void* pointer = nullptr;
        if (size) {
            const Key key{&stream->context, SizeClass(size).bytes};
            pointer = take_cached(key);
            if (!pointer) pointer = take_new(key);
            Lock lock(mutex_);
            live_[pointer] = key;
        }
        return hand_out(pointer, size, {kind_}, stream);
    }

    void deallocate(void* pointer, size_t, Stream*) override {
        Lock lock(mutex_);
        if (auto node = live_.extract(pointer)) cache(node.mapped(), pointer);
    }

    void trim() override {
        std::multimap<Key, void*> blocks;
        {
            Lock lock(mutex_);
            blocks.swap(cached_);
            cached_bytes_ = 0;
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

    void* take_cached(Key key) {
        Lock lock(mutex_);
        auto found = cached_.find(key);
        if (found == cached_.end()) return nullptr;
        cached_bytes_ -= key.second;
        return cached_.extract(found).mapped();
    }

    void* take_new(Key key) {
        if (cached_bytes_ > cache_budget) trim();
        ContextScope scope(*key.first);
        RelaxedCapture relaxed;
        if (kind_ == Kind::pinned) {
            void* pointer;
            CU_BLOCKING(cuMemHostAlloc, &pointer, key.second,
                        CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP);
            return pointer;
        }
        CUdeviceptr address;
        CU_BLOCKING(cuMemAllocManaged, &address, key.second, CU_MEM_ATTACH_GLOBAL);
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
    std::mutex mutex_;
    std::unordered_map<void*, Key> live_;
    std::multimap<Key, void*> cached_;
    std::atomic<size_t> cached_bytes_{0};
};

}  // namespace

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
