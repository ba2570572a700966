// interop.wrap(). Each type has an importer, chosen once in interop/adapters.
#include <unordered_map>

#include "bindings/buffer/buffer.h"
#include "bindings/runtime/docstrings.h"
#include "core/cuda/waits.h"
#include "core/release/releases.h"
#include "core/resources/adaptor.h"

namespace interop {
namespace {

struct Route {
    nb::object importer, reader;
    Importer native;
};

struct Known {
    Route route;
    nb::object watch;  // a weak reference to the type, which takes the route out at its end
};

auto& routes = *new std::unordered_map<PyTypeObject*, Known>;

PyObject* forget_route(PyObject* type, PyObject* reference) {
    const nb::object kept = nb::borrow(reference);
    const auto route = routes.extract(static_cast<PyTypeObject*>(PyLong_AsVoidPtr(type)));
    Py_RETURN_NONE;
}

// A copy, since register_adapter() can empty the table during any call into Python.
Route route_for(nb::handle object) {
    PyTypeObject* type = Py_TYPE(object.ptr());
    if (auto found = routes.find(type); found != routes.end()) return found->second.route;
    const nb::object answer = hook(NAME("route_for"), object.type());
    const nb::object native = answer.attr("native");
    static PyMethodDef forget{"interop_forget_route", forget_route, METH_O, nullptr};
    const nb::object callback = checked(PyCFunction_New(&forget, from_pointer(type).ptr()));
    const Route route{answer.attr("importer"), answer.attr("reader"),
                      native.is_none()
                          ? nullptr
                          : reinterpret_cast<Importer>(nb::borrow<nb::capsule>(native).data())};
    routes.try_emplace(
        type, Known{route, checked(PyWeakref_NewRef(object.type().ptr(), callback.ptr()))});
    return route;
}

}  // namespace

View adopt(Described&& array, nb::handle stream, Owner owner) {
    const auto over = [&](Stream* first) {
        View view = View::over(array.first, std::move(array.layout), array.place, first,
                               array.readonly, std::move(owner));
        if (Adaptor::tracers.load(std::memory_order_relaxed)) view.block->site = find_call_site();
        return view;
    };
    if (array.place.kind == Kind::host) {
        require_no_stream(stream);
        return over(nullptr);
    }
    Stream* source = array.producer.get();
    Ref<Stream> recorded = !stream.is_none() ? to_stream(stream, &array.context())
                           : source          ? source
                                             : array.context().legacy;
    const bool is_from_library = array.place.kind != Kind::pinned;
    std::optional<ByteCounts> counts_at_wrap;
    if (is_from_library)
        counts_at_wrap =
            releases::before_wrap(recorded->tied() ? *recorded : *recorded->context.legacy,
                                  array.layout.high - array.layout.low);
    View view = over(source ? source : recorded.get());
    view.block->is_from_library.store(is_from_library, std::memory_order_relaxed);
    if (!source && stream.is_none() && !array.ready)
        view.block->add_user(*recorded->context.anyone, Access::write);
    if (source && !recorded->same_as(*source)) {
        follow(*recorded, *source);
        view.block->set_stream(*recorded);
    }
    if (stream.is_none() && !array.readonly && (!source || source->is_default()))
        view.block->rejoins.store(true, std::memory_order_relaxed);
    view.block->counts_at_wrap = counts_at_wrap;
    if (!stream.is_none()) view.block->order_after_others(*recorded);
    return view;
}

View wrap(nb::handle object, nb::handle stream) {
    releases::poll();
    if (const Buffer* buffer = as_buffer(object)) {
        View view = buffer->open();
        if (stream.is_none()) return view;
        const Ref<Stream> recorded = stream_for(view, stream);
        view.block->order(*recorded, Access::write);
        view.block->set_stream(*recorded);
        return view;
    }
    if (PyCapsule_CheckExact(object.ptr())) return import_capsule(object, nb::none(), stream);
    const Route route = route_for(object);
    if (View view; route.native && route.native(object, stream, view)) return view;
    return as_buffer(call(route.importer, object, stream))->open();
}

View wrap_to_read(nb::handle object) {
    const nb::object reader =
        PyCapsule_CheckExact(object.ptr()) ? nb::none() : route_for(object).reader;
    return reader.is_none() ? wrap(object, nb::none()) : as_buffer(call(reader, object))->open();
}

void bind_wrap(nb::module_& module) {
    module.def(
        "wrap",
        [](nb::handle object, nb::handle stream) {
            BufferObject made = make_buffer(wrap(object, stream));
            as_buffer(made)->has_polled = true;
            return made;
        },
        "obj"_a.none(), nb::kw_only(), "stream"_a = nb::none(), doc::wrap);

    // The weak references go with them, so no callback follows.
    module.def("forget_routes", [] { std::exchange(routes, {}); });

    // For the importers.
    module.def(
        "import_capsule",
        [](nb::handle capsule, nb::handle producer, nb::handle stream, bool readonly) {
            View view = import_capsule(capsule, producer, stream);
            view.readonly |= readonly;
            if (readonly) view.block->rejoins = false;
            return make_buffer(std::move(view));
        },
        "capsule"_a.none(), "producer"_a.none(), "stream"_a.none(), "readonly"_a = false);
    module.def(
        "is_read_only",
        [](nb::handle capsule) {
            if (!PyCapsule_IsValid(capsule.ptr(), "dltensor_versioned")) return false;
            const auto* managed = static_cast<DLManagedTensorVersioned*>(
                PyCapsule_GetPointer(capsule.ptr(), "dltensor_versioned"));
            return bool(managed->flags & DLPACK_FLAG_BITMASK_READ_ONLY);
        },
        "Whether an unused DLPack capsule says so.");
    module.def(
        "set_witness",
        [](const Buffer& imported, nb::handle array) {
            imported.peek().block->owner.set_witness(own(array));
        },
        "For a Buffer just made from the capsule of `array`: tells us when the program drops "
        "that.");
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
