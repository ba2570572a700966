// interop.wrap(). Each type has an importer, chosen once in interop/adapters. CuPy arrays and plain
// tensors skip Python altogether.
#include <unordered_map>

#include "_core/release/release.h"
#include "_bindings/buffer/buffer.h"
#include "_bindings/runtime/getter.h"

namespace interop {
namespace {

struct Route {
    PyObject* importer = nullptr;
    const DLPackExchangeAPI* exchange = nullptr;  // torch's
    PyObject* current_stream = nullptr;           // CuPy's
};

const Route& route_for(nb::handle object) {
    static auto& routes = *new std::unordered_map<PyTypeObject*, Route>;
    PyTypeObject* type = Py_TYPE(object.ptr());
    static const std::pair<PyTypeObject* const, Route>* latest = nullptr;
    if (latest && latest->first == type) return latest->second;
    if (auto found = routes.find(type); found != routes.end()) return (latest = &*found)->second;
    nb::object answer = hook(NAME("route_for"), nb::handle(reinterpret_cast<PyObject*>(type)));
    nb::object exchange = answer.attr("exchange_api"), current = answer.attr("current_stream");
    const Route route{answer.attr("importer").inc_ref().ptr(),
                      exchange.is_none() ? nullptr : &exchange_api(exchange),
                      current.is_none() ? nullptr : current.release().ptr()};
    Py_INCREF(type);  // so that its address is never reused
    return routes[type] = route;
}

View import_tensor(nb::handle tensor, const DLPackExchangeAPI& api, nb::handle stream) {
    View view = import_exchange(tensor, api, stream);
    view.block->object = own(tensor);
    view.block->harmless_owner = view.block->counts_writes = true;
    return view;
}

// Takes the usual case, and leaves the rest, errors included, to the importer.
bool wrap_plain_tensor(nb::handle tensor, const Route& route, nb::handle stream, View& view) {
    if (truth(GET(tensor, "requires_grad")) || truth(call_method(NAME("is_neg"), {tensor.ptr()}))) {
        return false;
    }
    try {
        view = import_tensor(tensor, *route.exchange, stream);
    } catch (const std::exception&) {
        return false;
    }
    return view.layout.dtype->dlpack.code != kDLComplex ||
           !truth(call_method(NAME("is_conj"), {tensor.ptr()}));
}

// Its attributes are quicker to read than its capsule, and can name every dtype.
View wrap_cupy_array(nb::handle array, const Route& route, nb::handle stream) {
    const DType& dtype = to_dtype(GET(array, "dtype"));
    Dims shape = to_dims(GET(array, "shape"), "shape");
    Layout layout =
        truth(GET(array, "_c_contiguous"))
            ? Layout::contiguous(dtype, std::move(shape))
            : Layout::strided(dtype, std::move(shape), to_dims(GET(array, "strides"), "strides"));
    const nb::object data = GET(array, "data");
    void* first = to_pointer(GET(data, "ptr"), "the data pointer");
    const Place place = layout.count ? locate_on_gpu(first, -1)
                                     : locate_on_gpu(nullptr, to_device(GET(data, "device_id")));
    View view = adopt(first, std::move(layout), place, false, route.current_stream, stream, false);
    view.block->object = own(array);
    view.block->harmless_owner = true;
    return view;
}

}  // namespace

View adopt(void* first, Layout&& layout, Place place, bool readonly, nb::handle producer,
           nb::handle stream, bool host_described) {
    if (place.kind == Kind::host) {
        require_no_stream(stream);
        return View::over(first, std::move(layout), place, nullptr, readonly);
    }
    Context& context = Context::on(place.device);
    Ref<Stream> source;
    if (!host_described && !producer.is_none()) {
        const bool ask = PyCallable_Check(producer.ptr());
        source = ask ? current_cupy_stream(producer, context) : to_stream(producer, &context);
    }
    if (source && stream.is_none())
        return View::over(first, std::move(layout), place, source.get(), readonly);
    Ref<Stream> recorded = !stream.is_none() ? to_stream(stream, &context) : context.legacy;
    View view = View::over(first, std::move(layout), place, source ? source.get() : recorded.get(),
                           readonly);
    if (!source && stream.is_none() && !host_described)
        view.block->add_user(*context.anyone, Access::write);
    if (source && !recorded->same_as(*source)) {
        if (const Capture capture = recorded->capture();
            capture == source->capture() && capture.state != Capture::blocked) {
            recorded->wait(*source);
        }
        view.block->set_stream(*recorded);
    }
    return view;
}

View wrap(nb::handle object, nb::handle stream) {
    poll();
    if (const Buffer* buffer = as_buffer(object)) {
        View view = buffer->open();
        if (stream.is_none()) return view;
        const Ref<Stream> recorded = stream_for(view, stream);
        view.block->order(*recorded, Access::write);
        view.block->set_stream(*recorded);
        return view;
    }
    if (PyCapsule_CheckExact(object.ptr())) return import_capsule(object, nb::none(), stream);
    const Route& route = route_for(object);
    if (route.current_stream) return wrap_cupy_array(object, route, stream);
    if (View view; route.exchange && wrap_plain_tensor(object, route, stream, view)) return view;
    return as_buffer(call(route.importer, object, stream))->open();
}

void bind_wrap(nb::module_& module) {
    module.def(
        "wrap",
        [](nb::handle object, nb::handle stream) { return make_buffer(wrap(object, stream)); },
        "obj"_a.none(), nb::kw_only(), "stream"_a = nb::none(),
        "A Buffer on the memory of `obj`, which it keeps alive until every user has finished.\n\n"
        "Takes a DLPack object or capsule, the CUDA Array Interface or the buffer protocol, and "
        "never\n"
        "copies. `stream` becomes the recorded stream, ordered after the producer's.");

    // For the importers.
    module.def(
        "import_capsule",
        [](nb::handle capsule, nb::handle producer, nb::handle stream, bool readonly) {
            View view = import_capsule(capsule, producer, stream);
            view.readonly |= readonly;
            return make_buffer(std::move(view));
        },
        "capsule"_a.none(), "producer"_a.none(), "stream"_a.none(), "readonly"_a = false);
    module.def(
        "import_tensor",
        [](nb::handle tensor, nb::handle api, nb::handle stream) {
            return make_buffer(import_tensor(tensor, exchange_api(api), stream));
        },
        "tensor"_a, "api"_a, "stream"_a.none());
    module.def(
        "import_pointer",
        [](nb::handle pointer, nb::handle shape, nb::handle strides, nb::handle dtype_spec,
           bool readonly, nb::handle owner, bool on_host, nb::handle producer, nb::handle stream) {
            const DType& dtype = to_dtype(dtype_spec);
            Layout layout = strides.is_none() ? Layout::contiguous(dtype, to_dims(shape, "shape"))
                                              : Layout::strided(dtype, to_dims(shape, "shape"),
                                                                to_dims(strides, "strides"));
            void* first = to_pointer(pointer, "the data pointer");
            const void* probe = layout.count ? first : nullptr;
            const Place place = on_host ? locate_on_host(probe) : locate_on_gpu(probe, -1);
            View view = adopt(first, std::move(layout), place, readonly, producer, stream, on_host);
            view.block->object = own(owner);
            return make_buffer(std::move(view));
        },
        "pointer"_a.none(), "shape"_a.none(), "strides"_a.none(), "dtype"_a, nb::kw_only(),
        "readonly"_a, "owner"_a, "on_host"_a, "producer"_a.none(), "stream"_a.none());
    module.def(
        "resolve_stream",
        [](nb::handle stream, nb::handle device) {
            return PyStream{stream_for_device(stream, to_device(device))};
        },
        "stream"_a.none(), "device_id"_a.none());
}

}  // namespace interop
