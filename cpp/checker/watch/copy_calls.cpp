// Copies and fills, whose bytes and direction are known exactly.
#include "checker/watch/calls.h"

namespace check {
namespace {

struct Shape {
    size_t row_bytes, rows = 1, slices = 1;
};

// One end of a copy.
struct End {
    uintptr_t start;
    size_t pitch = 0, slice_pitch = 0;
    bool is_called_host = false;  // by the call's name, or its parameters
};

End end_at(CUdeviceptr start) { return {start}; }
End end_at(const void* start) { return {key_of(start), 0, 0, true}; }

void add_touch(Work& work, End end, Shape shape, Effect effect) {
    const size_t bytes = shape.row_bytes * shape.rows * shape.slices;
    if (!bytes || !end.start) return;
    const size_t span =
        (shape.slices - 1) * end.slice_pitch + (shape.rows - 1) * end.pitch + shape.row_bytes;
    work.touches.push_back({{end.start, end.start + span}, effect, span == bytes});
}

Work work_of(Name name) { return begin_work(name, current_operation()); }

Work copy_between(Name name, End target, End source, Shape shape) {
    Work work = work_of(name);
    add_touch(work, source, shape, Effect::reads);
    add_touch(work, target, shape, Effect::writes);
    return work;
}

// 0 for a CUDA array, which has no address.
uintptr_t address(CUmemorytype type, const void* host, CUdeviceptr device, size_t offset) {
    if (type == CU_MEMORYTYPE_ARRAY) return 0;
    return (type == CU_MEMORYTYPE_HOST ? key_of(host) : device) + offset;
}

template <class Copy>
std::tuple<End, End, Shape> describe(const Copy& copy) {
    End target{0, copy.dstPitch}, source{0, copy.srcPitch};
    Shape shape{copy.WidthInBytes, copy.Height};
    size_t into = copy.dstXInBytes + copy.dstY * copy.dstPitch;
    size_t from = copy.srcXInBytes + copy.srcY * copy.srcPitch;
    if constexpr (!std::is_same_v<Copy, CUDA_MEMCPY2D>) {
        shape.slices = copy.Depth;
        into += copy.dstZ * (target.slice_pitch = copy.dstPitch * copy.dstHeight);
        from += copy.srcZ * (source.slice_pitch = copy.srcPitch * copy.srcHeight);
    }
    target.start = address(copy.dstMemoryType, copy.dstHost, copy.dstDevice, into);
    source.start = address(copy.srcMemoryType, copy.srcHost, copy.srcDevice, from);
    target.is_called_host = copy.dstMemoryType == CU_MEMORYTYPE_HOST;
    source.is_called_host = copy.srcMemoryType == CU_MEMORYTYPE_HOST;
    return {target, source, shape};
}

enum class Place { device, managed, pinned, pageable };

bool is_shared(Place place) { return place == Place::pinned || place == Place::managed; }

// A CUDA array has no address.
Place place_of(uintptr_t start) {
    if (!start) return Place::device;
    {
        const Watched engine;
        if (const Block* block = engine->memory.block_at(start)) {
            if (block->host == Host::managed) return Place::managed;
            return block->host == Host::none ? Place::device : Place::pinned;
        }
    }
    unsigned type = 0;
    CUpointer_attribute attribute = CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
    void* answer = &type;
    DRIVER(cuPointerGetAttributes, 1, &attribute, &answer, start);
    return !type ? Place::pageable : type == CU_MEMORYTYPE_HOST ? Place::pinned : Place::device;
}

// The driver finishes such a copy before it returns, even on a stream.
bool is_managed_as_host(End end) {
    if (!end.is_called_host) return false;
    const Watched engine;
    const Block* block = engine->memory.block_at(end.start);
    return block && block->host == Host::managed;
}

// With or without a stream, a copy is over when it returns if it goes to pageable memory or stays
// on the host. With none, so is any other to or from pinned or managed memory. One from pageable
// memory waits for the work before it, but its own bytes may still be on their way.
void copied(const Call& call, End target, End source, Shape shape,
            std::optional<CUstream> stream = {}) {
    const Place to = place_of(target.start);
    const Place from = stream && to == Place::device ? to : place_of(source.start);
    const bool is_from_host = from == Place::pinned || from == Place::pageable;
    Work work = copy_between(call.name, target, source, shape);
    work.is_awaited = to == Place::pageable || (to == Place::pinned && is_from_host) ||
                      (!stream && (is_shared(to) || is_shared(from)));
    work.is_awaited |= is_managed_as_host(target) || is_managed_as_host(source);
    work.is_awaited &= !work.touches.empty();
    if (!stream && from == Place::pageable && !work.touches.empty()) {
        if (!call.result) return before_work(call, nullptr, true);
        on_stream(call, nullptr, [](Engine& engine, Order::Stream& on) {
            engine.order.step(on);
            engine.learn(on.clock);
        });
    }
    submit(call, stream.value_or(nullptr), std::move(work));
}

// One piece of work, as it is one node in a graph. Each attribute holds from its index on.
void copied_batch(const Call& call, CUdeviceptr* targets, CUdeviceptr* sources, size_t* sizes,
                  size_t count, CUmemcpyAttributes* attributes, size_t* indices, size_t kinds,
                  CUstream stream) {
    Work work = work_of(call.name);
    for (size_t index = 0, kind = 0; index < count; ++index) {
        while (kind + 1 < kinds && indices[kind + 1] <= index) ++kind;
        if (!kinds || attributes[kind].srcAccessOrder != CU_MEMCPY_SRC_ACCESS_ORDER_DURING_API_CALL)
            add_touch(work, {sources[index]}, {sizes[index]}, Effect::reads);
        add_touch(work, {targets[index]}, {sizes[index]}, Effect::writes);
    }
    submit(call, stream, std::move(work));
}

// With no stream, a fill of pinned or managed memory is over when it returns.
void filled(const Call& call, Work work, std::optional<CUstream> stream = {}) {
    work.is_awaited =
        !stream && !work.touches.empty() && is_shared(place_of(work.touches[0].range.begin));
    submit(call, stream.value_or(nullptr), std::move(work));
}

}  // namespace

Work copy_work(Name name, const CUDA_MEMCPY3D& copy) {
    const auto [target, source, shape] = describe(copy);
    return copy_between(name, target, source, shape);
}

Work fill_work(Name name, CUdeviceptr start, size_t row_bytes, size_t rows, size_t pitch) {
    Work work = work_of(name);
    add_touch(work, {start, pitch}, {row_bytes, rows}, Effect::writes);
    return work;
}

void add_copy_handlers(Handlers& handlers) {
    const auto linear = [](const Call& call, auto target, auto source, size_t bytes,
                           auto... stream) {
        copied(call, end_at(target), end_at(source), {bytes}, stream...);
    };
    ON(cuMemcpy, for_work, linear);
    ON(cuMemcpyAsync, for_work, linear);
    ON(cuMemcpyHtoD, for_work, linear);
    ON(cuMemcpyHtoDAsync, for_work, linear);
    ON(cuMemcpyDtoH, for_work, linear);
    ON(cuMemcpyDtoHAsync, for_work, linear);
    ON(cuMemcpyDtoD, for_work, linear);
    ON(cuMemcpyDtoDAsync, for_work, linear);

    const auto peer = [](const Call& call, CUdeviceptr target, CUcontext, CUdeviceptr source,
                         CUcontext, size_t bytes,
                         auto... stream) { copied(call, {target}, {source}, {bytes}, stream...); };
    ON(cuMemcpyPeer, for_work, peer);
    ON(cuMemcpyPeerAsync, for_work, peer);

    const auto boxed = [](const Call& call, const auto* copy, auto... stream) {
        const auto [target, source, shape] = describe(*copy);
        copied(call, target, source, shape, stream...);
    };
    ON(cuMemcpy2D, for_work, boxed);
    ON(cuMemcpy2DUnaligned, for_work, boxed);
    ON(cuMemcpy2DAsync, for_work, boxed);
    ON(cuMemcpy3D, for_work, boxed);
    ON(cuMemcpy3DAsync, for_work, boxed);
    ON(cuMemcpy3DPeer, for_work, boxed);
    ON(cuMemcpy3DPeerAsync, for_work, boxed);

    ON(cuMemcpyBatchAsync, for_work, copied_batch);
    ON_SYMBOL("cuMemcpyBatchAsync",
              (CUdeviceptr*, CUdeviceptr*, size_t*, size_t, CUmemcpyAttributes*, size_t*, size_t,
               size_t*, CUstream),
              for_work,
              [](const Call& call, auto targets, auto sources, auto sizes, auto count,
                 auto attributes, auto indices, auto kinds, size_t* /* failed */, CUstream stream) {
                  copied_batch(call, targets, sources, sizes, count, attributes, indices, kinds,
                               stream);
              });

    const auto fill = [](const Call& call, CUdeviceptr start, auto value, size_t count,
                         auto... stream) {
        filled(call, fill_work(call.name, start, count * sizeof value), stream...);
    };
    ON(cuMemsetD8, for_work, fill);
    ON(cuMemsetD8Async, for_work, fill);
    ON(cuMemsetD16, for_work, fill);
    ON(cuMemsetD16Async, for_work, fill);
    ON(cuMemsetD32, for_work, fill);
    ON(cuMemsetD32Async, for_work, fill);

    const auto fill_rows = [](const Call& call, CUdeviceptr start, size_t pitch, auto value,
                              size_t width, size_t rows, auto... stream) {
        filled(call, fill_work(call.name, start, width * sizeof value, rows, pitch), stream...);
    };
    ON(cuMemsetD2D8, for_work, fill_rows);
    ON(cuMemsetD2D8Async, for_work, fill_rows);
    ON(cuMemsetD2D16, for_work, fill_rows);
    ON(cuMemsetD2D16Async, for_work, fill_rows);
    ON(cuMemsetD2D32, for_work, fill_rows);
    ON(cuMemsetD2D32Async, for_work, fill_rows);
}

}  // namespace check
