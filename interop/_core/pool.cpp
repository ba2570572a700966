#include "pool.h"

#include "fence.h"

namespace interop {
namespace {

std::atomic<Pool*> pools[Accounts<int>::max_gpus];

}  // namespace

Pool* Pool::of(int device) {
    return size_t(device) < std::size(pools) ? pools[device].load() : nullptr;
}

Pool& Pool::establish(CUmemoryPool pool, int device) {
    if (size_t(device) >= std::size(pools))
        fail("interop serves the first ", std::size(pools), " GPUs only");
    Lock lock(ledger_mutex);
    if (!pools[device]) pools[device] = new Pool(pool, device);
    return *pools[device];
}

size_t Pool::unused_bytes() const {
    RelaxedCapture relaxed;
    cuuint64_t reserved, used;
    CU(cuMemPoolGetAttribute, pool_, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, &reserved);
    CU(cuMemPoolGetAttribute, pool_, CU_MEMPOOL_ATTR_USED_MEM_CURRENT, &used);
    return cached_bytes_ + (reserved > used ? reserved - used : 0);
}

void* Pool::take_cached(const SizeClass& size, const Stream* stream) {
    Lock lock(mutex_);
    auto shelf = shelves_.find(stream);
    if (shelf == shelves_.end() || size.index >= shelf->second.bins.size()) return nullptr;
    auto& blocks = shelf->second.bins[size.index].blocks;
    if (blocks.empty()) return nullptr;
    void* pointer = blocks.back();
    blocks.pop_back();
    cached_bytes_.store(cached_bytes_ - size.bytes, std::memory_order_relaxed);
    return pointer;
}

Ref<Allocation> Pool::allocate(size_t size, Stream* stream) {
    if (stream->context.device != device_) {
        fail("the stream is on GPU ", stream->context.device, " but the resource on GPU ", device_);
    }
    void* pointer = nullptr;
    size_t bytes = size;
    if (size && size <= largest_cached) {
        const SizeClass rounded(size);
        bytes = rounded.bytes;
        pointer = take_cached(rounded, stream);
    }
    if (size && !pointer) {
        ContextScope scope(stream->context);
        RelaxedCapture relaxed;
        CUdeviceptr address;
        CU_BLOCKING(cuMemAllocFromPoolAsync, &address, bytes, pool_, stream->handle);
        pointer = reinterpret_cast<void*>(address);
    }
    Ref<Allocation> block = hand_out(pointer, size, {Kind::device, device_}, stream);
    block->stream_ordered = true;
    return block;
}

void Pool::deallocate(void* pointer, size_t size, Stream* stream) {
    if (!size) return;
    std::vector<Ref<Stream>> flushed;  // dropped after the lock
    Lock lock(mutex_);
    const SizeClass rounded(size);
    const auto fits = [&] { return cached_bytes_ + rounded.bytes <= cache_budget; };
    // Starting afresh costs one driver call for each block, as having no cache would, and clears
    // out the sizes and streams that are no longer in use.
    if ((size <= largest_cached && !fits()) || shelves_.size() > max_streams) {
        flushed = flush(*stream);
    }
    // Even an empty shelf tells trim() that the stream may have frees pending.
    Shelf& shelf = shelves_[stream];
    if (!shelf.stream) shelf.stream = stream;
    const bool crowded = rounded.index < shelf.bins.size() &&
                         shelf.bins[rounded.index].blocks.size() >= max_blocks_of_a_size;
    if (size > largest_cached || !fits() || crowded) {
        RelaxedCapture relaxed;
        return CU(cuMemFreeAsync, device_address(pointer), stream->handle);
    }
    if (shelf.bins.size() <= rounded.index) shelf.bins.resize(rounded.index + 1);
    shelf.bins[rounded.index].bytes = rounded.bytes;
    shelf.bins[rounded.index].blocks.push_back(pointer);
    cached_bytes_.store(cached_bytes_ + rounded.bytes, std::memory_order_relaxed);
}

// Frees the cached blocks of every stream that is not capturing, and returns those streams.
// Blocks whose own stream is lost are freed on `spare`.
std::vector<Ref<Stream>> Pool::flush(Stream& spare) {
    std::vector<Ref<Stream>> flushed;
    RelaxedCapture relaxed;
    for (auto shelf = shelves_.begin(); shelf != shelves_.end();) {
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
    if (deferrals) return;
    Context& context = Context::on(device_);
    ContextScope scope(context);
    Stream& spare = context.quiet();
    std::vector<Ref<Stream>> flushed;
    {
        Lock lock(mutex_);
        flushed = flush(spare);
    }
    // The driver keeps memory until the host has seen its free complete.
    for (const Ref<Stream>& stream : flushed) stream->sync();
    RelaxedCapture relaxed;
    CU_BLOCKING(cuMemPoolTrimTo, pool_, 0);
}

}  // namespace interop
