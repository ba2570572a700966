// The driver's own blocks, which are Numba's arrays and every pool's segments.
#include "_check/watch/calls.h"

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

enum class Kind { device, pooled, host_visible, mapped };

void allocated(uintptr_t start, size_t bytes, Kind kind) {
    Block block = driver_block(start, bytes, current_site());
    block.written_elsewhere = kind == Kind::host_visible;
    block.uses = kind == Kind::mapped ? 2 : 0;  // its first use may have been at another address
    if (kind == Kind::device || kind == Kind::pooled) note_torch_allocation(block.range);
    const Watched engine;
    if (kind != Kind::mapped) allocations[start] = {bytes, kind == Kind::pooled};
    engine->memory.forget(block.range);
    engine->memory.allocate(std::move(block));
}

// The block goes before the call, after which another thread may get its address. Unless it is from
// a pool, the call waits for the whole context.
void freed(const Call& call, uintptr_t start) {
    static thread_local Clock awaited;
    const Watched engine;
    if (call.result) return engine->order.learn(awaited);
    awaited = {};
    const auto node = allocations.extract(start);
    if (node) engine->memory.forget({start, start + node.mapped().bytes});
    if (start && !(node && node.mapped().is_pooled))
        awaited = engine->order.of_context(key_of(call.context));
}

void allocated_on_stream(const Call& call, CUdeviceptr start, size_t bytes, CUstream handle) {
    const std::optional<Key> key = running_stream(call, handle);
    if (!key) return note_unseen("memory that a graph allocates for itself");
    allocated(start, bytes, Kind::pooled);
    const Site site = current_site();
    const Work work{call.name, nullptr, {{{start, start + bytes}, Effect::allocates, true}}};
    const Watched engine;
    if (Order::Stream* stream = engine->order.find(*key); stream && bytes) {
        engine->order.step(*stream);
        engine->memory.run(work, *stream, site, false);
    }
}

void freed_on_stream(const Call& call, CUdeviceptr start, CUstream handle) {
    const std::optional<Key> key = running_stream(call, handle);
    const Site site = current_site();
    const Watched engine;
    Order::Stream* stream = key ? engine->order.find(*key) : nullptr;
    if (!stream) return;
    if (const auto node = allocations.extract(start))
        engine->free_on_stream(driver_block(start, node.mapped().bytes, {}), call.name, *stream,
                               site);
}

}  // namespace

void add_memory_handlers(Handlers& handlers) {
    ON(cuMemAlloc, after_success, [](const Call&, CUdeviceptr* start, size_t bytes) {
        allocated(*start, bytes, Kind::device);
    });
    ON(cuMemAllocPitch, after_success,
       [](const Call&, CUdeviceptr* start, size_t* pitch, size_t, size_t rows, unsigned) {
           allocated(*start, *pitch * rows, Kind::device);
       });
    const auto shared = [](const Call&, auto* start, size_t bytes, auto...) {
        allocated(uintptr_t(*start), bytes, Kind::host_visible);
    };
    ON(cuMemAllocManaged, after_success, shared);
    ON(cuMemAllocHost, after_success, shared);
    ON(cuMemHostAlloc, after_success, shared);
    ON(cuMemHostRegister, after_success, [](const Call&, void* start, size_t bytes, unsigned) {
        allocated(key_of(start), bytes, Kind::host_visible);
    });
    const auto gone = [](const Call& call, auto start) { freed(call, uintptr_t(start)); };
    ON(cuMemFree, both, gone);
    ON(cuMemFreeHost, both, gone);
    ON(cuMemHostUnregister, both, gone);

    ON(cuMemMap, after_success, [](const Call&, CUdeviceptr start, size_t bytes, auto...) {
        allocated(start, bytes, Kind::mapped);
    });
    ON(cuMemUnmap, before, [](const Call&, uintptr_t start, size_t bytes) {
        Watched()->memory.forget({start, start + bytes});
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

    const auto imported = [](const Call&, auto...) {
        note_unseen("races with other processes, over memory that they share");
    };
    ON(cuIpcOpenMemHandle, after_success, imported);
    ON(cuMemPoolImportPointer, after_success, imported);
    ON(cuMemImportFromShareableHandle, after_success, imported);
}

}  // namespace check
