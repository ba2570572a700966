#include "bindings/resources/resource.h"

#include <nanobind/stl/optional.h>

#include "core/resources/adaptor.h"
#include "core/resources/pool.h"
#include "core/release/releases.h"
#include "core/resources/virtual_resource.h"
#include "bindings/resources/defaults.h"
#include "bindings/runtime/docstrings.h"

namespace interop {
namespace {

using Self = nb::pointer_and_handle<ResourceBase>;

Resource& native_of(Self self, const char* method) {
    if (!self.p->native)
        raise(PyExc_NotImplementedError, class_of(self.h), " does not define ", method, "()");
    return *self.p->native;
}

bool says(nb::handle object, PyObject* property) { return truth(attribute(object, property)); }

// A block that the native resource makes goes back through the object's own deallocate().
[[gnu::always_inline]] inline Ref<Allocation> allocate_native(Self self, size_t size,
                                                              nb::handle stream) {
    Resource& native = native_of(self, "allocate");
    Ref<Allocation> block = allocate(native, size, allocation_stream(self.h, stream).get());
    if (self.p->is_bridged()) {
        const bool ordered = block->owner.stream_ordered();
        const bool stays_ordered = ordered && says(self.h, NAME("is_stream_ordered"));
        self.p->given_up.emplace(std::pair(block->pointer, block->size), ordered);
        block->owner = Owner::resource(*self.p->face, stays_ordered);
    }
    block->owner.keep_alive(own(self.h));
    return block;
}

BufferObject allocate_bytes(Self self, nb::handle size_argument, nb::handle stream) {
    const size_t size = to_bytes(size_argument, "size");
    return make_buffer(allocate_native(self, size, stream), size);
}

auto find_given_up(Self self, void* pointer, size_t size) {
    auto entry = self.p->given_up.find({pointer, size});
    if (entry == self.p->given_up.end()) {
        fail(size, " bytes at ", pointer, " are not a block of this ", class_of(self.h),
             " that Buffer.release() gave up, or they have been given back already");
    }
    return entry;
}

// Goes the way of any release, since the stream may be capturing, untied or still busy.
void deallocate(Self self, nb::handle pointer_argument, nb::handle size_argument,
                nb::handle stream_argument) {
    Resource& native = native_of(self, "deallocate");
    void* pointer = to_pointer(pointer_argument, "ptr");
    const size_t size = to_size(size_argument, "size");
    const Ref<Stream> stream = allocation_stream(self.h, stream_argument);
    const auto entry = find_given_up(self, pointer, size);
    Ref<Allocation> block =
        Allocation::make(pointer, size, {stream ? Kind::device : Kind::host}, stream.get(),
                         Serving::now, Owner::resource(native, entry->second, own(self.h)));
    self.p->given_up.erase(entry);
}

Place place_of(void* pointer, size_t size, nb::handle resource, nb::handle stream) {
    const void* probe = size ? pointer : nullptr;
    const bool on_gpu = !resource.is_none() && says(resource, NAME("is_device_accessible"));
    const bool on_host = !resource.is_none() && says(resource, NAME("is_host_accessible"));
    if (on_host && !on_gpu) return {};
    if (!on_gpu) return probe || stream.is_none() ? locate(probe) : Place{Kind::device};
    Place place = locate_on_gpu(probe, to_device(attribute(resource, NAME("device_id"))));
    if (!probe && on_host) place.kind = place.device < 0 ? Kind::pinned : Kind::managed;
    return place;
}

nb::object resource_for(nb::handle device_id, nb::handle stream) {
    if (!device_id.is_none()) return default_resource(Context::on(to_device(device_id)).device);
    if (!stream.is_none()) return default_resource(to_stream(stream, nullptr)->context.device);
    return device_count() ? default_resource(Context::on(-1).device)
                          : hook(NAME("default_resource"));
}

void attach(Self self, Ref<Resource> native, bool on_gpu, int device) {
    if (self.p->native) fail<std::runtime_error>("a memory resource can be initialised only once");
    self.p->native = std::move(native);
    self.p->on_gpu = on_gpu;
    self.p->device = device;
    if (!says(self.h, NAME("_has_python_methods"))) self.p->face = self.p->native;
}

BufferObject grow(Self self, const Buffer& buffer, size_t size) {
    auto& resource = dynamic_cast<VirtualResource&>(native_of(self, "grow"));
    const View old = buffer.open();
    if (!resource.made(*old.block))
        fail("the buffer's memory did not come from this VirtualMemoryResource");
    if (!resource.starts(*old.block, old.data))
        fail(
            "the buffer does not start at its block's first byte. Grow the one that it is a view "
            "of");
    char* data = static_cast<char*>(resource.grow(*old.block, size));
    return make_buffer({old.block, data, byte_layout(size), old.readonly});
}

void bind_attachments(nb::class_<ResourceBase>& type) {
    type.def("_attach_host", [](Self self) { attach(self, &host_resource(), false, -1); })
        .def("_attach_virtual",
             [](Self self, int device, size_t reserve) {
                 attach(self, Ref<Resource>::adopt(new VirtualResource(device, reserve)), true,
                        device);
             })
        .def("_attach_callbacks",
             [](Self self, int device, nb::handle take, nb::handle give_back, nb::handle trim,
                nb::handle exhausted) {
                 attach(self, callback_resource(device, take, give_back, trim, exhausted), true,
                        device);
             })
        .def("_attach_pinned", [](Self self) { attach(self, &pinned_resource(), true, -1); })
        .def("_attach_managed",
             [](Self self, int device) { attach(self, &managed_resource(), true, device); })
        .def("_attach_unpooled",
             [](Self self, int device) { attach(self, &unpooled_resource(device), true, device); })
        .def("_attach_pool",
             [](Self self, uintptr_t handle, int device) {
                 attach(self, &Pool::establish(reinterpret_cast<CUmemoryPool>(handle), device),
                        true, device);
             })
        .def(
            "_attach_adaptor",
            [](Self self, nb::handle upstream, std::optional<size_t> limit, bool tracing) {
                auto* adaptor =
                    new Adaptor(*to_resource(upstream).face, limit.value_or(~size_t(0)), tracing);
                attach(self, Ref<Resource>::adopt(adaptor), false, -1);
                self.p->upstream = upstream;
            },
            "upstream"_a.none(), "limit"_a.none(), "tracing"_a);
}

}  // namespace

BufferObject empty(nb::handle shape, nb::handle dtype, nb::handle stream, nb::handle mr,
                   nb::handle device_id) {
    Layout layout = Layout::contiguous(to_dtype(dtype), to_dims(shape, "shape"));
    nb::object resource = mr.is_none() ? resource_for(device_id, stream) : nb::borrow(mr);
    ResourceBase& base =
        mr.is_none() ? *nb::inst_ptr<ResourceBase>(resource) : to_resource(resource);
    if (!mr.is_none() && !device_id.is_none()) {
        nb::object own_device = attribute(resource, NAME("device_id"));
        if (to_device(own_device) != to_device(device_id)) {
            fail("device_id is ", to_device(device_id), ", but the resource's is ",
                 repr_of(own_device));
        }
    }
    Ref<Allocation> block =
        base.is_bridged()
            ? allocate(*base.face, layout.nbytes(), allocation_stream(resource, stream).get())
            : allocate_native({&base, resource}, layout.nbytes(), stream);
    return make_buffer(View::of(std::move(block), std::move(layout)));
}

ResourceBase& to_resource(nb::handle object) {
    ResourceBase* base = nullptr;
    if (!nb::try_cast(object, base) || !base) {
        if (PyType_Check(object.ptr()))
            raise(PyExc_TypeError,
                  "expected an interop.MemoryResource, not a class. Call it, to make one");
        raise(PyExc_TypeError, "expected an interop.MemoryResource, not ", class_of(object),
              ". interop.as_resource() makes one of another library's allocator");
    }
    return *base;
}

Ref<Stream> allocation_stream(nb::handle object, nb::handle stream) {
    const ResourceBase& base = *nb::inst_ptr<ResourceBase>(object);
    if (base.upstream) return allocation_stream(base.upstream, stream);
    if (base.native) {
        if (base.on_gpu) return stream_for_device(stream, base.device);
    } else if (says(object, NAME("is_device_accessible"))) {
        return stream_for_device(stream, to_device(attribute(object, NAME("device_id"))));
    } else if (!stream.is_none() && !says(object, NAME("is_host_accessible"))) {
        return to_stream(stream, nullptr);  // it has not said what it serves
    }
    require_no_stream(stream);
    return {};
}

BufferObject from_handle(nb::handle pointer_argument, nb::handle size_argument, nb::handle resource,
                         nb::handle owner, nb::handle stream_argument) {
    void* pointer = to_pointer(pointer_argument, "ptr");
    const size_t size = to_size(size_argument, "size");
    if (!resource.is_none() && !owner.is_none()) {
        fail(
            "pass either mr, which takes the memory back, or owner, which keeps it alive, but not "
            "both");
    }
    ResourceBase* base = resource.is_none() ? nullptr : &to_resource(resource);
    const Place place = place_of(pointer, size, resource, stream_argument);
    Ref<Stream> stream;
    if (place.kind == Kind::host) {
        require_no_stream(stream_argument);
    } else {
        stream = stream_for_device(stream_argument, place.device);
    }
    const bool stream_ordered = base && stream && says(resource, NAME("is_stream_ordered"));
    View view = View::over(pointer, byte_layout(size), place, stream.get(), false);
    BufferObject buffer = make_buffer(view);
    if (base) {
        if (!base->is_bridged())
            base->given_up.erase(find_given_up({base, resource}, pointer, size));
        view.block->owner = Owner::resource(*base->face, stream_ordered, own(resource));
        view.block->charge(Serving::now);
    } else if (!owner.is_none()) {
        view.block->owner = Owner::object(own(owner));
    }
    return buffer;
}

void hand_over(Allocation& block) {
    ResourceBase& base = to_resource(held_by(block.owner));
    if (!base.is_bridged())
        base.given_up.emplace(std::pair(block.pointer, block.size), block.owner.stream_ordered());
    block.disown();
}

void bind_resources(nb::module_& module) {
    nb::class_<ResourceBase> type(module, "ResourceBase", "The native part of MemoryResource.");
    type.def("__init__",
             [](Self self) {
                 new (self.p) ResourceBase;
                 self.p->face = bridge_to(self.h);
             })
        .def("allocate", allocate_bytes, "size"_a, nb::kw_only(), "stream"_a = nb::none(),
             doc::allocate)
        .def("deallocate", deallocate, "ptr"_a, "size"_a, nb::kw_only(), "stream"_a = nb::none(),
             doc::deallocate)
        .def(
            "trim",
            [](ResourceBase& self) {
                releases::poll_all();
                if (self.native) self.native->trim();
            },
            "Return unused memory to the system. May block.");
    type.def("_grow", grow);
    bind_attachments(type);
    bind_inspection(module, type);

    module.def("empty", empty, "shape"_a.none(), "dtype"_a.none(), nb::kw_only(),
               "stream"_a = nb::none(), "mr"_a = nb::none(), "device_id"_a = nb::none(),
               doc::empty);
}

}  // namespace interop
