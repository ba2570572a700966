// interop.wrap(). Each type has an importer, chosen once in interop/adapters.
#include <unordered_map>

#include "_bindings/buffer/buffer.h"
#include "_core/release/queue.h"

namespace interop {
namespace {

struct Route {
    PyObject* importer = nullptr;
    Importer native = nullptr;
};

const Route& route_for(nb::handle object) {
    static auto& routes = *new std::unordered_map<PyTypeObject*, Route>;
    PyTypeObject* type = Py_TYPE(object.ptr());
    if (auto found = routes.find(type); found != routes.end()) return found->second;
    nb::object answer = hook(NAME("route_for"), nb::handle(reinterpret_cast<PyObject*>(type)));
    const nb::object native = answer.attr("native");
    const Route route{answer.attr("importer").inc_ref().ptr(),
                      native.is_none()
                          ? nullptr
                          : reinterpret_cast<Importer>(nb::borrow<nb::capsule>(native).data())};
    Py_INCREF(type);  // so that its address is never reused
    return routes[type] = route;
}

}  // namespace

View adopt(Described&& array, nb::handle stream, Owner owner) {
    const auto over = [&](Stream* recorded) {
        return View::over(array.first, std::move(array.layout), array.place, recorded,
                          array.readonly, std::move(owner));
    };
    if (array.place.kind == Kind::host) return require_no_stream(stream), over(nullptr);
    Stream* source = array.producer.get();
    if (source && stream.is_none()) return over(source);
    Context& context = array.context();
    Ref<Stream> recorded = !stream.is_none() ? to_stream(stream, &context) : context.legacy;
    View view = over(source ? source : recorded.get());
    if (!source && stream.is_none() && !array.ready)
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
    releases.poll();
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
    if (View view; route.native && route.native(object, stream, view)) return view;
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
            Described array{first, std::move(layout), place, readonly, {}, on_host};
            array.name_producer(producer);
            return make_buffer(adopt(std::move(array), stream, Owner::object(own(owner))));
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
