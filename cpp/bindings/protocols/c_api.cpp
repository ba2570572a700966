// The table that include/interop.h describes.
#include <thread>

#include "bindings/resources/defaults.h"
#include "core/release/releases.h"
#include "interop.h"

namespace interop {
namespace {

struct Taken : InteropTensor {
    View view;
    Ref<Stream> worker;
    bool writes;
    std::thread::id thread = std::this_thread::get_id();
    Dims element_strides = {};
};

template <class Call>
auto guarded(Call call) noexcept -> decltype(call()) {
    try {
        return call();
    } catch (abi::__forced_unwind&) {
        sleep_forever();
    } catch (...) {
        raise_current_exception();
        return nullptr;
    }
}

// Null for the host.
Ref<Stream> worker_for(const View& view, void* stream) {
    if (stream == INTEROP_OWN_STREAM) return stream_for(view, nb::none());
    if (stream == INTEROP_HOST) {
        if (view.kind() == Kind::device)
            fail<BufferError>("INTEROP_HOST was asked for, but the array is in device memory");
        return {};
    }
    if (view.kind() == Kind::host)
        fail<BufferError>(
            "a stream was named, but the array is in host memory, which a GPU cannot use");
    return stream_in(*view.block, from_pointer(stream));
}

InteropTensor* take(View&& view, Ref<Stream>&& worker, bool writes) {
    require_expressible(view, true);
    if (worker) {
        view.require_aligned();
    } else {
        view.lend_to_host();
    }
    begin_work(view, worker.get(), writes);
    auto* taken = new Taken{{}, std::move(view), std::move(worker), writes};
    Layout& layout = taken->view.layout;
    for (const int64_t stride : layout.strides)
        taken->element_strides.push_back(stride / layout.dtype->itemsize);
    taken->dl = {layout.count ? taken->view.data : nullptr,
                 plain_device(taken->view, !taken->worker),
                 int32_t(layout.shape.size()),
                 layout.dtype->dlpack,
                 layout.shape.begin(),
                 taken->element_strides.begin(),
                 0};
    taken->stream = taken->worker ? taken->worker->handle : INTEROP_HOST;
    return taken;
}

InteropTensor* acquire(PyObject* array, void* stream, uint32_t flags) noexcept {
    return guarded([&] {
        if (flags & ~(INTEROP_WRITE | INTEROP_CONTIGUOUS)) fail("acquire() has no flags ", flags);
        if (!array) fail("acquire() was given a null array");
        View view = wrap(array, nb::none());
        Ref<Stream> worker = worker_for(view, stream);
        if (flags & INTEROP_CONTIGUOUS && !view.layout.is_c_contiguous()) {
            if (flags & INTEROP_WRITE)
                fail<BufferError>(
                    "the array to be written must be C-contiguous, and its strides are ",
                    describe(view.layout.strides));
            view = duplicate(view, hook(NAME("resource_like"), make_buffer(view)),
                             stream_object(worker.get()));
            view.readonly = true;
        }
        return take(std::move(view), std::move(worker), flags & INTEROP_WRITE);
    });
}

void release(InteropTensor* tensor) noexcept {
    const std::unique_ptr<Taken> taken(static_cast<Taken*>(tensor));
    if (!taken || !taken->writes || !taken->worker || exiting || forked) return;
    Allocation& block = *taken->view.block;
    try {
        // Here that handle would be another thread's stream.
        const bool is_elsewhere =
            taken->stream == CU_STREAM_PER_THREAD && taken->thread != std::this_thread::get_id();
        if (is_elsewhere) {
            block.order(*block.stream(), Access::write);
        } else {
            block.join_on_recorded(*taken->worker);
        }
    } catch (const std::exception& error) {
        report_failure(text("an array's stream could not wait for a write to it: ", error.what()));
    }
}

nb::tuple shape_of(int32_t ndim, const int64_t* shape) {
    if (ndim < 0 || size_t(ndim) > max_dimensions || (ndim && !shape))
        fail("a shape needs 0 to ", max_dimensions, " lengths, and ndim is ", ndim);
    return to_tuple(Dims(shape, ndim));
}

nb::object dtype_of(DLDataType dtype) {
    return numpy_dtype(to_dtype(dtype, dtype.bits * dtype.lanes < 8));
}

InteropTensor* allocate_tensor(int32_t ndim, const int64_t* shape, DLDataType dtype,
                               void* stream) noexcept {
    return guarded([&] {
        if (stream == INTEROP_OWN_STREAM) fail("new memory has no stream of its own. Name one");
        Ref<Stream> worker;
        if (stream != INTEROP_HOST)
            worker = stream_from_handle(static_cast<CUstream>(stream), nullptr);
        const nb::object resource =
            worker ? default_resource(worker->context.device)
                   : hook(NAME("resource_for_kind"), nb::int_(int(kDLCPU)), nb::none());
        const BufferObject made = empty(shape_of(ndim, shape), dtype_of(dtype),
                                        stream_object(worker.get()), resource, nb::none());
        return take(as_buffer(made)->open(), std::move(worker), true);
    });
}

PyObject* to_buffer(const InteropTensor* tensor) noexcept {
    return guarded([&] {
        if (!tensor) fail("to_buffer() was given a null tensor");
        return make_buffer(static_cast<const Taken*>(tensor)->view).release().ptr();
    });
}

PyObject* empty_like(PyObject* like, int32_t ndim, const int64_t* shape,
                     DLDataType dtype) noexcept {
    return guarded([&] {
        if (!like) fail("empty_like() was given a null array");
        return hook(NAME("empty_like"), like, shape_of(ndim, shape), dtype_of(dtype))
            .release()
            .ptr();
    });
}

constexpr InteropAPI table{INTEROP_API_MAJOR, INTEROP_API_MINOR, acquire,   release,
                           allocate_tensor,   to_buffer,         empty_like};

}  // namespace

void bind_c_api(nb::module_& module) {
    module.attr("_C_API") = nb::capsule(&table, INTEROP_API_CAPSULE);
}

}  // namespace interop
