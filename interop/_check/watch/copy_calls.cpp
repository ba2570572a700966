// Copies and fills, whose bytes and direction are known exactly.
#include "_check/watch/calls.h"

namespace check {
namespace {

struct Shape {
    size_t row_bytes, rows = 1, slices = 1;
};

// One end of a copy.
struct End {
    uintptr_t start;
    size_t pitch = 0, slice_pitch = 0;
};

void add_touch(Work& work, End end, Shape shape, Effect effect) {
    const size_t bytes = shape.row_bytes * shape.rows * shape.slices;
    if (!bytes || !end.start) return;
    const size_t span =
        (shape.slices - 1) * end.slice_pitch + (shape.rows - 1) * end.pitch + shape.row_bytes;
    work.touches.push_back({{end.start, end.start + span}, effect, span == bytes});
}

Work work_of(Name name) {
    const Operation* operation = current_operation();
    return {name, operation ? name_of(*operation) : nullptr};
}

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
    return {target, source, shape};
}

// 0 for pageable memory.
unsigned memory_type(uintptr_t start) {
    unsigned type = start ? 0 : CU_MEMORYTYPE_DEVICE;
    CUpointer_attribute attribute = CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
    void* answer = &type;
    if (start) DRIVER(cuPointerGetAttributes, 1, &attribute, &answer, start);
    return type;
}

bool is_pageable(uintptr_t start) {
    const bool is_known = Watched()->memory.block_at(start);
    return !is_known && !memory_type(start);
}

// With no stream, a copy is over when it returns unless it is between devices. With one, it is
// over if it went to pageable memory.
void copied(const Call& call, End target, End source, Shape shape,
            std::optional<CUstream> stream = {}) {
    submit(call, stream.value_or(nullptr), copy_between(call.name, target, source, shape));
    const bool is_over = stream ? is_pageable(target.start)
                                : memory_type(target.start) != CU_MEMORYTYPE_DEVICE ||
                                      memory_type(source.start) != CU_MEMORYTYPE_DEVICE;
    if (!is_over || !shape.row_bytes) return;
    if (const std::optional<Key> key = running_stream(call, stream.value_or(nullptr))) {
        const Watched engine;
        if (const Order::Stream* ran = engine->order.find(*key)) engine->order.learn(ran->clock);
    }
}

void copied_batch(const Call& call, CUdeviceptr* targets, CUdeviceptr* sources, size_t* sizes,
                  size_t count, CUstream stream) {
    for (size_t index = 0; index < count; ++index)
        copied(call, {targets[index]}, {sources[index]}, {sizes[index]}, stream);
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
        copied(call, {uintptr_t(target)}, {uintptr_t(source)}, {bytes}, stream...);
    };
    ON(cuMemcpy, after_success, linear);
    ON(cuMemcpyAsync, after_success, linear);
    ON(cuMemcpyHtoD, after_success, linear);
    ON(cuMemcpyHtoDAsync, after_success, linear);
    ON(cuMemcpyDtoH, after_success, linear);
    ON(cuMemcpyDtoHAsync, after_success, linear);
    ON(cuMemcpyDtoD, after_success, linear);
    ON(cuMemcpyDtoDAsync, after_success, linear);

    const auto peer = [](const Call& call, CUdeviceptr target, CUcontext, CUdeviceptr source,
                         CUcontext, size_t bytes,
                         auto... stream) { copied(call, {target}, {source}, {bytes}, stream...); };
    ON(cuMemcpyPeer, after_success, peer);
    ON(cuMemcpyPeerAsync, after_success, peer);

    const auto boxed = [](const Call& call, const auto* copy, auto... stream) {
        const auto [target, source, shape] = describe(*copy);
        copied(call, target, source, shape, stream...);
    };
    ON(cuMemcpy2D, after_success, boxed);
    ON(cuMemcpy2DUnaligned, after_success, boxed);
    ON(cuMemcpy2DAsync, after_success, boxed);
    ON(cuMemcpy3D, after_success, boxed);
    ON(cuMemcpy3DAsync, after_success, boxed);
    ON(cuMemcpy3DPeer, after_success, boxed);
    ON(cuMemcpy3DPeerAsync, after_success, boxed);

    ON(cuMemcpyBatchAsync, after_success,
       [](const Call& call, CUdeviceptr* targets, CUdeviceptr* sources, size_t* sizes, size_t count,
          CUmemcpyAttributes*, size_t*, size_t,
          CUstream stream) { copied_batch(call, targets, sources, sizes, count, stream); });

    const auto fill = [](const Call& call, CUdeviceptr start, auto value, size_t count,
                         auto... stream) {
        submit(call, CUstream(stream...), fill_work(call.name, start, count * sizeof value));
    };
    ON(cuMemsetD8, after_success, fill);
    ON(cuMemsetD8Async, after_success, fill);
    ON(cuMemsetD16, after_success, fill);
    ON(cuMemsetD16Async, after_success, fill);
    ON(cuMemsetD32, after_success, fill);
    ON(cuMemsetD32Async, after_success, fill);

    const auto fill_rows = [](const Call& call, CUdeviceptr start, size_t pitch, auto value,
                              size_t width, size_t rows, auto... stream) {
        submit(call, CUstream(stream...),
               fill_work(call.name, start, width * sizeof value, rows, pitch));
    };
    ON(cuMemsetD2D8, after_success, fill_rows);
    ON(cuMemsetD2D8Async, after_success, fill_rows);
    ON(cuMemsetD2D16, after_success, fill_rows);
    ON(cuMemsetD2D16Async, after_success, fill_rows);
    ON(cuMemsetD2D32, after_success, fill_rows);
    ON(cuMemsetD2D32Async, after_success, fill_rows);
}

}  // namespace check
