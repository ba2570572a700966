#include "bindings/runtime/stream.h"

#include <nanobind/stl/pair.h>

#include "bindings/runtime/docstrings.h"
#include "core/release/releases.h"

namespace interop {
namespace {

PyTypeObject* stream_type;

CUstream to_handle(nb::handle value) { return static_cast<CUstream>(to_pointer(value, "stream")); }

CUstream ask_for_handle(nb::handle value) {
    if (!PyObject_HasAttr(value.ptr(), NAME("__cuda_stream__"))) {
        if (PyIndex_Check(value.ptr())) return to_handle(value);
        raise(PyExc_TypeError,
              "stream: expected an object with __cuda_stream__ or an integer handle, not ",
              class_of(value));
    }
    nb::object answer = call_method(NAME("__cuda_stream__"), {value.ptr()});
    if (!PyTuple_Check(answer.ptr()) || PyTuple_GET_SIZE(answer.ptr()) != 2 ||
        to_integer(PyTuple_GET_ITEM(answer.ptr(), 0), "the __cuda_stream__ version") != 0) {
        raise(PyExc_TypeError, "__cuda_stream__() must return (0, handle), not ", repr_of(answer));
    }
    return to_handle(checked(PyNumber_Long(PyTuple_GET_ITEM(answer.ptr(), 1))));
}

uintptr_t handle_of(const PyStream& self) {
    return reinterpret_cast<uintptr_t>(self.open()->handle);
}

void wait(const PyStream& self, nb::handle other) {
    Ref<Stream> stream = self.open();
    stream->require_usable();
    stream->wait(*to_stream(other, &stream->context));
}

struct StreamContext {
    Context& context;
    std::optional<ContextScope> scope = {};
};

}  // namespace

Ref<Stream> stream_from_handle(CUstream handle, Context* context, nb::handle source) {
    if (Ref<Stream> known = Stream::without_keeper(handle, context)) return known;
    Context& where = Stream::context_of(handle);
    nb::object keeper =
        hook(NAME("stream_keeper"), source, from_pointer(handle), nb::int_(where.device));
    return keeper.is_none() ? Stream::borrow(handle, where) : Stream::tie(handle, own(keeper));
}

Ref<Stream> PyStream::open() const {
    if (!stream) fail("the Stream is closed. Make a new interop.Stream(), or close this one later");
    return stream;
}

Ref<Stream> to_stream(nb::handle value, Context* context) {
    if (Py_TYPE(value.ptr()) == stream_type && nb::inst_ready(value)) {
        Ref<Stream> stream = nb::inst_ptr<PyStream>(value)->open();
        stream->require_usable();
        return stream;
    }
    if (PyLong_CheckExact(value.ptr())) return stream_from_handle(to_handle(value), context);
    return stream_from_handle(ask_for_handle(value), context, value);
}

Ref<Stream> stream_for_device(nb::handle value, int device) {
    if (value.is_none()) return Context::on(device).legacy;
    return to_stream(value, device < 0 ? nullptr : &Context::on(device));
}

nb::object stream_object(Stream* stream) {
    return stream ? nb::cast(PyStream{stream}) : nb::none();
}

void require_no_stream(nb::handle value) {
    if (!value.is_none()) fail("host memory has no stream, so stream must be None");
}

void bind_stream(nb::module_& module) {
    nb::class_<PyStream> type(module, "Stream", nb::is_final(), nb::is_weak_referenceable(),
                              doc::stream);
    stream_type = reinterpret_cast<PyTypeObject*>(type.ptr());
    type.def(
            "__init__",
            [](PyStream* self, nb::handle device) {
                new (self) PyStream{Stream::create(Context::on(to_device(device)))};
            },
            "device_id"_a = nb::none())
        .def_prop_ro("handle", handle_of, "The CUstream. The legacy default stream is 1.")
        .def_prop_ro("device_id", [](const PyStream& self) { return self.open()->context.device; })
        .def("__cuda_stream__", [](const PyStream& self) { return std::pair(0, handle_of(self)); })
        .def("wait", wait, "other"_a, doc::wait)
        .def(
            "sync",
            [](const PyStream& self) {
                Ref<Stream> stream = self.open();
                stream->require_usable();
                stream->sync();
                releases::poll_all();
            },
            "Block until the work queued here has finished.")
        .def(
            "close", [](PyStream& self) { self.stream = {}; },
            "Drop this object's share of the stream.")
        .def("_keep_handle_valid", [](const PyStream& self) { self.open()->keep_handle_valid(); })
        .def(
            "__eq__",
            [](const PyStream& self, nb::handle other) {
                PyStream* stream = nullptr;
                return nb::try_cast(other, stream) && stream && self.identity == stream->identity;
            },
            "other"_a.none())
        .def("__hash__", [](const PyStream& self) { return self.identity; })
        .def("__repr__", [](const PyStream& self) {
            if (!self.stream) return nb::str("<interop.Stream, closed>");
            return nb::str(text("<interop.Stream ", self.stream->handle, " on GPU ",
                                self.stream->context.device, ">")
                               .c_str());
        });

    nb::class_<StreamContext>(module, "StreamContext",
                              "A with-block in which a stream's context is current.")
        .def("__init__",
             [](StreamContext* self, const PyStream& stream) {
                 new (self) StreamContext{stream.open()->context};
             })
        .def("__enter__", [](StreamContext& self) { self.scope.emplace(self.context); })
        .def("__exit__", [](StreamContext& self, nb::args) { self.scope.reset(); }, exit_signature);
    module.def(
        "tie_forever",
        [](nb::handle handle) { Stream::tie(to_handle(handle), {}).detach()->make_lasting(); },
        "Register a stream that nothing ever destroys.");
    module.def(
        "tie_stream",
        [](nb::handle handle, nb::handle keeper, int device) {
            const Ref<Stream> known =
                Stream::without_keeper(to_handle(handle), &Context::on(device));
            return PyStream{known ? known : Stream::tie(to_handle(handle), own(keeper))};
        },
        "A Stream for a handle that lives as long as `keeper`.");
    module.def(
        "is_capturing",
        [](nb::handle stream, nb::handle device) {
            return bool(stream_for_device(stream, to_device(device))->capture());
        },
        "stream"_a.none(), "device_id"_a);
}

}  // namespace interop
