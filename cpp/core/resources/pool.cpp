#include "core/resources/pool.h"

#include "core/cuda/fence.h"
#include "core/release/queue.h"
#include "core/cuda/side_streams.h"

namespace interop {
namespace {

auto& pools = *new std::vector<Pool*>;  // under ledger_mutex

}  // namespace

std::vector<Pool*> Pool::on(int device) {
    std::vector<Pool*> found;
    Lock lock(ledger_mutex);
    for (Pool* pool : pools) {
        if (pool->device_ == device) found.push_back(pool);
    }
    return found;
}

Pool& Pool::establish(CUmemoryPool handle, int device) {
    if (device >= Accounts<int>::max_gpus)
        fail("interop serves the first ", Accounts<int>::max_gpus, " GPUs only");
    Lock lock(ledger_mutex);
    for (Pool* pool : pools) {
        if (pool->pool_ == handle) return *pool;
    }
    return *pools.emplace_back(new Pool(handle, device));
}

size_t Pool::unused_bytes() const {
    RelaxedCapture relaxed;
    cuuint64_t reserved, used;
    CU(cuMemPoolGetAttribute, pool_, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, &reserved);
    CU(cuMemPoolGetAttribute, pool_, CU_MEMPOOL_ATTR_USED_MEM_CURRENT, &used);
    return cached_bytes_ + (reserved > used ? reserved - used : 0);
}

Pool::Shelf* Pool::find_shelf(const Stream& stream) {
    if (latest_ && latest_->stream.get() == &stream) return latest_;
    auto found = shelves_.find(&stream);
    if (found == shelves_.end()) return nullptr;
    latest_ = &found->second;
    return latest_;
}

bool Pool::put_on(Shelf& shelf, void* pointer, size_t size) {
    if (!size || size > largest_cached) return false;
    const SizeClass rounded(size);
    const size_t cached = cached_bytes_.load(std::memory_order_relaxed) + rounded.bytes;
    if (cached > cache_budget) return false;
    if (shelf.bins.size() <= rounded.index) shelf.bins.resize(rounded.index + 1);
    Shelf::Bin& bin = shelf.bins[rounded.index];
    if (bin.blocks.size() >= max_blocks_of_a_size) return false;
    bin.bytes = rounded.bytes;
    bin.blocks.push_back(pointer);
    cached_bytes_.store(cached, std::memory_order_relaxed);
    return true;
}

Ref<Allocation> Pool::hand_out_on(Stream& stream, void* pointer, size_t size) {
    return hand_out(pointer, size, {Kind::device, device_}, &stream, true);
}

[[gnu::flatten]] Ref<Allocation> Pool::try_allocate(size_t size, Stream& stream) {
    if (!size || size > largest_cached || stream.context.device != device_) return {};
    const SizeClass rounded(size);
    void* pointer;
    {
        Spin lock(mutex_);
        Shelf* shelf = find_shelf(stream);
        if (!shelf || rounded.index >= shelf->bins.size()) return {};
        auto& blocks = shelf->bins[rounded.index].blocks;
        if (blocks.empty()) return {};
        pointer = blocks.back();
        blocks.pop_back();
        cached_bytes_.store(cached_bytes_ - rounded.bytes, std::memory_order_relaxed);
    }
    return hand_out_on(stream, pointer, size);
}

Ref<Allocation> Pool::allocate(size_t size, Stream* stream) {
    require_same_gpu(*stream, device_);
    if (Ref<Allocation> cached = try_allocate(size, *stream)) return cached;
    // The driver would first take all the memory that there is, from every other process too.
    if (size > stream->context.device_bytes) {
        fail<OutOfMemory>("the GPU has only ", format_bytes(stream->context.device_bytes));
    }
    CUdeviceptr address = 0;
    if (size) {
        const size_t bytes = size > largest_cached ? size : SizeClass(size).bytes;
        ContextScope scope(stream->context);
        RelaxedCapture relaxed;
        CU_BLOCKING(cuMemAllocFromPoolAsync, &address, bytes, pool_, stream->handle);
        freed_of_late_ -= std::min<size_t>(freed_of_late_, bytes);
    }
    return hand_out_on(*stream, reinterpret_cast<void*>(address), size);
}

// Safe even while the stream captures, since a capture never allocates from the cache.
[[gnu::flatten]] bool Pool::try_deallocate(void* pointer, size_t size, Stream& stream) {
    Spin lock(mutex_);
    Shelf* shelf = find_shelf(stream);
    return shelf && put_on(*shelf, pointer, size);
}

void Pool::deallocate(void* pointer, size_t size, Stream* stream) {
    if (!size) return;
    {
        std::vector<Ref<Stream>> flushed;  // dropped after the lock
        Spin lock(mutex_);
        // Starting afresh costs one driver call for each block, as having no cache would, and
        // clears out the sizes and streams that are no longer in use.
        const bool full =
            size <= largest_cached && cached_bytes_ + SizeClass(size).bytes > cache_budget;
        if (full || shelves_.size() > max_streams) {
            flushed = flush(*stream, false);
        } else if (!find_shelf(*stream)) {
            // A program that makes a stream for each job would otherwise leave a shelf for each.
            flushed = flush(*stream, true);
        }
        // Even an empty shelf tells trim() that the stream may have frees pending.
        Shelf& shelf = shelves_[stream];
        if (!shelf.stream) shelf.stream = stream;
        if (put_on(shelf, pointer, size)) return;
    }
    RelaxedCapture relaxed;
    CU(cuMemFreeAsync, device_address(pointer), stream->handle);
    freed_of_late_ += size;
    if (freed_of_late_ >= stream->context.device_bytes / 16)
        release_queue.note_large_free(*stream, freed_of_late_.exchange(0));
}

// Frees the cached blocks of every stream that is not capturing, and returns those streams.
// Blocks whose own stream is lost are freed on `spare`.
std::vector<Ref<Stream>> Pool::flush(Stream& spare, bool only_abandoned) {
    std::vector<Ref<Stream>> flushed;
    const NoNewCapture pass;
    if (!pass) return flushed;
    latest_ = nullptr;
    RelaxedCapture relaxed;
    for (auto shelf = shelves_.begin(); shelf != shelves_.end();) {
        if (only_abandoned && !shelf->second.stream->abandoned(1)) {
            ++shelf;
            continue;
        }
        Ref<Stream> stream = shelf->second.stream;
        // Pool memory outlives a context, and a lost context has no work left to wait for.
        if (!stream->context.alive()) stream = &spare;
        if (stream->capture()) {
            ++shelf;
            continue;
        }
        ContextScope scope(stream->context);
        for (Shelf::Bin& bin : shelf->second.bins) {
            for (; !bin.blocks.empty(); bin.blocks.pop_back()) {
                CU(cuMemFreeAsync, device_address(bin.blocks.back()), stream->handle);
                cached_bytes_ -= bin.bytes;
            }
        }
        flushed.push_back(std::move(stream));
        shelf = shelves_.erase(shelf);
    }
    return flushed;
}

void Pool::trim() {
    if (deferring()) return;
    trim_side_streams();
    Context& context = Context::on(device_);
    ContextScope scope(context);
    Stream& spare = context.quiet();
    std::vector<Ref<Stream>> flushed;
    {
        Spin lock(mutex_);
        flushed = flush(spare, false);
    }
    // The driver keeps memory until the host has seen its free complete.
    for (const Ref<Stream>& stream : flushed) stream->sync_unless_capturing();
    RelaxedCapture relaxed;
    CU_BLOCKING(cuMemPoolTrimTo, pool_, 0);
}

}  // namespace interop
