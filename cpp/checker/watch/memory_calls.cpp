// The driver's own blocks, which are Numba's arrays and every pool's segments.
#include "checker/engine/mappings.h"
#include "checker/host/host.h"
#include "checker/watch/calls.h"

namespace check {
namespace {

struct Allocation {
    size_t bytes;
    bool is_pooled;
};

auto& allocations = *new std::unordered_map<uintptr_t, Allocation>;  // under Watched

Block driver_block(uintptr_t start, size_t bytes, Site site) {
    static const Name pool = intern("the driver");
    Block block{{start, start + bytes}, pool, site};
    block.maybe_divided = true;
    return block;
}

void add(Block block, bool is_pooled = false) {
    const Range range = block.range;
    if (block.host == Host::none) note_torch_allocation(range);
    const Watched engine;
    allocations[range.begin] = {range.end - range.begin, is_pooled};
    engine->release(range, {});
    engine->allocate(std::move(block));
}

// With its cudaMallocAsync backend, torch has no pool but the driver's.
void allocated(uintptr_t start, size_t bytes, bool is_pooled = false) {
    static const Name torch = intern("torch");
    Block block = driver_block(start, bytes, current_site());
    if (is_pooled && is_in_torch()) block.pool = torch;
    add(std::move(block), is_pooled);
}

void shared(uintptr_t start, size_t bytes, Host host, Range pages, bool is_pooled = false) {
    Block block = driver_block(start, bytes, current_site());
    block.host = host;
    block.host_pages = pages;
    note_pinned(block.range);
    add(std::move(block), is_pooled);
}

struct Pointee {
    Range range;  // empty if the driver does not know the address
    Host host;
    bool is_pooled;
};

Pointee ask_driver(uintptr_t address) {
    unsigned type = 0, is_managed = 0;
    CUdeviceptr start = 0;
    size_t bytes = 0;
    CUmemoryPool pool = nullptr;
    CUpointer_attribute questions[] = {
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED,
        CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, CU_POINTER_ATTRIBUTE_RANGE_SIZE,
        CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE};
    void* answers[] = {&type, &is_managed, &start, &bytes, &pool};
    if (DRIVER(cuPointerGetAttributes, std::size(questions), questions, answers, address) || !type)
        return {};
    const Host host = is_managed                   ? Host::managed
                      : type == CU_MEMORYTYPE_HOST ? Host::pinned
                                                   : Host::none;
    return {{start, start + bytes}, host, pool != nullptr};
}

// The rest of its first and last page may be anyone's, even malloc()'s.
void registered(const Call&, void* pointer, size_t bytes, unsigned flags) {
    const uintptr_t start = key_of(pointer);
    const bool is_plain = !(flags & (CU_MEMHOSTREGISTER_IOMEMORY | CU_MEMHOSTREGISTER_READ_ONLY));
    shared(start, bytes, Host::registered,
           is_plain ? pages_within({start, start + bytes}) : Range());
}

// A graph may count on what is mapped at an address changing, so no block ends here.
void mapped(CUdeviceptr start, size_t bytes) {
    Block block = driver_block(start, bytes, current_site());
    block.uses = 2;  // its first use may have been at another address
    const Watched engine;
    engine->memory.forget(block.range);
    engine->allocate(std::move(block));
}

void allocated_on_stream(const Call& call, CUdeviceptr start, size_t bytes, CUstream handle) {
    const std::optional<Key> key = running_stream(call, handle);
    if (!key) return note_unseen("memory that a graph allocates for itself");
    const Host host = ask_driver(start).host;
    host == Host::none ? allocated(start, bytes, true)
                       : shared(start, bytes, host, pages_around({start, start + bytes}), true);
    const Site site = current_site();
    const Work work{call.name, nullptr, {{{start, start + bytes}, Effect::allocates, true}}};
    const Watched engine;
    if (Order::Stream* stream = engine->order.find(*key); stream && bytes) {
        engine->order.step(*stream);
        engine->memory.run(work, *stream, site, false);
    }
}

void freed_on_stream(const Call& call, CUdeviceptr start, CUstream handle) {
    discover(start);
    const Site site = current_site();
    on_stream(call, handle, [&](Engine& engine, Order::Stream& stream) {
        if (const auto node = allocations.extract(start))
            engine.free_on_stream(driver_block(start, node.mapped().bytes, {}), call.name, stream,
                                  site);
    });
}

}  // namespace

// The block goes before the call, after which another thread may get its address. Unless it is from
// a pool, the call waits for the whole context.
void freed(const Call& call, uintptr_t start) {
    static thread_local Clock awaited;
    if (call.result) return Watched()->learn(std::exchange(awaited, {}));
    discover(start);
    const Site site = current_site();
    {
        const Watched engine;
        const auto node = allocations.extract(start);
        if (node) engine->release({start, start + node.mapped().bytes}, site);
        const bool waits = start && !(node && node.mapped().is_pooled);
        awaited = waits ? engine->order.of_context(key_of(call.context)) : Clock();
    }
    before_host_wait(awaited);
}

Range driver_range_at(uintptr_t address) { return ask_driver(address).range; }

Range add_imported(uintptr_t start, bool is_pooled) {
    const Range range = driver_range_at(start);
    Block block = driver_block(range.begin, range.end - range.begin, current_site());
    block.uses = 2;  // its first use was in the other process
    if (range.has(start)) add(std::move(block), is_pooled);
    return range;
}

// Pinned memory may have been registered, and then only its whole pages are ours to protect.
void discover(uintptr_t address) {
    if (!Watched::is_late || Watched()->memory.block_at(address)) return;
    const auto [range, host, is_pooled] = ask_driver(address);
    if (!range.has(address)) return;
    Block block = driver_block(range.begin, range.end - range.begin, {});
    block.uses = 2;  // its first use is not still to come
    if (host != Host::none) {
        // The driver's own pinned memory is in a shared mapping, and malloc()'s never is.
        const std::optional<SharedMapping> mapping = shared_mapping_at(address);
        const bool has_own_pages = host == Host::managed || (mapping && mapping->is_writable);
        block.host = has_own_pages ? host : Host::registered;
        block.host_pages = (has_own_pages ? pages_around : pages_within)(range);
        note_pinned(range);
    }
    const Watched engine;
    allocations.try_emplace(range.begin, Allocation{range.end - range.begin, is_pooled});
    engine->memory.underlay(std::move(block));
}

void forget_allocations() {
    const Watched lock;
    allocations.clear();
}

void add_memory_handlers(Handlers& handlers) {
    ON(cuMemAlloc, after_success,
       [](const Call&, CUdeviceptr* start, size_t bytes) { allocated(*start, bytes); });
    ON(cuMemAllocPitch, after_success,
       [](const Call&, CUdeviceptr* start, size_t* pitch, size_t, size_t rows, unsigned) {
           allocated(*start, *pitch * rows);
       });
    ON(cuMemAllocManaged, after_success, [](const Call&, CUdeviceptr* start, size_t bytes, auto) {
        shared(*start, bytes, Host::managed, pages_around({*start, *start + bytes}));
    });
    const auto pinned = [](const Call&, void** pointer, size_t bytes, auto...) {
        const uintptr_t start = key_of(*pointer);
        shared(start, bytes, Host::pinned, pages_around({start, start + bytes}));
    };
    ON(cuMemAllocHost, after_success, pinned);
    ON(cuMemHostAlloc, after_success, pinned);
    ON(cuMemHostRegister, after_success, registered);
    const auto gone = [](const Call& call, auto start) { freed(call, uintptr_t(start)); };
    ON(cuMemFree, both, gone);
    ON(cuMemFreeHost, both, gone);
    ON(cuMemHostUnregister, both, gone);

    ON(cuMemMap, after_success,
       [](const Call&, CUdeviceptr start, size_t bytes, size_t, auto chunk, auto) {
           mapped(start, bytes);
           note_mapping(chunk, {start, start + bytes});
       });
    ON(cuMemUnmap, before, [](const Call&, uintptr_t start, size_t bytes) {
        Watched()->memory.forget({start, start + bytes});
        note_unmapping({start, start + bytes});
    });

    ON(cuMemAllocAsync, after_success,
       [](const Call& call, CUdeviceptr* start, size_t bytes, CUstream stream) {
           allocated_on_stream(call, *start, bytes, stream);
       });
    ON(cuMemAllocFromPoolAsync, after_success,
       [](const Call& call, CUdeviceptr* start, size_t bytes, CUmemoryPool, CUstream stream) {
           allocated_on_stream(call, *start, bytes, stream);
       });
    ON(cuMemFreeAsync, before, freed_on_stream);
}

}  // namespace check
