#include "bindings/resources/defaults.h"

#include "core/resources/pool.h"

namespace interop {
namespace {

auto& defaults = *new std::vector<nb::object>;
uint64_t generation = 0;

Requester to_library(nb::handle name) {
    for (size_t i = 0; i < std::size(library_names); ++i) {
        if (library_names[i] && !PyUnicode_CompareWithASCIIString(name.ptr(), library_names[i]))
            return Requester(i);
    }
    fail("unknown library");
}

}  // namespace

nb::object default_resource(int device) {
    if (size_t(device) < defaults.size() && defaults[device]) return defaults[device];
    const uint64_t asked_in = generation;
    nb::object resource = hook(NAME("default_resource"), nb::int_(device));
    to_resource(resource);
    if (asked_in == generation) {
        defaults.resize(std::max<size_t>(defaults.size(), device + 1));
        if (!defaults[device]) defaults[device] = resource;
    }
    return resource;
}

Ref<Allocation> allocate_for(Requester library, nb::handle resource, size_t size, Context& context,
                             Stream* stream) {
    const Serving serving(library);
    ResourceBase& base = *nb::inst_ptr<ResourceBase>(resource);
    Ref<Allocation> block =
        stream ? allocate(*base.face, size, stream) : allocate_settled(*base.face, size, context);
    if (!base.is_bridged()) block->owner.keep_alive(own(resource));
    if (!block->context) fail(class_of(resource), " returned memory that a GPU cannot use");
    return block;
}

void bind_defaults(nb::module_& module) {
    module.def("forget_defaults", [] {
        ++generation;
        std::vector<nb::object>().swap(defaults);
    });
    module.def(
        "allocate_settled",
        [](nb::handle resource, size_t size, int device, nb::str library) {
            Context& context = Context::on(device);
            nb::object chosen =
                resource.is_none() ? default_resource(context.device) : nb::borrow(resource);
            to_resource(chosen);
            Ref<Allocation> block =
                allocate_for(to_library(library), chosen, size, context, nullptr);
            block->show_range();
            block->add_user(*context.anyone, Access::write);
            return make_buffer(std::move(block), size);
        },
        "resource"_a.none(), "size"_a, "device"_a, "library"_a,
        "A block for a library that names no stream: ready on all of them, and freed after a "
        "fence.");
    module.def(
        "share_pools", [] { pools_are_shared = true; },
        "Another library now draws on the driver's pools too.");
    module.def("replace_pool", [](uintptr_t old, uintptr_t next, int device) {
        Pool::establish(reinterpret_cast<CUmemoryPool>(old), device)
            .draw_from(reinterpret_cast<CUmemoryPool>(next));
    });
    module.def("release_settled", [](Buffer& buffer) {
        Ref<Allocation> block = buffer.peek().block;
        buffer.close();
        release_settled(std::move(block));
    });
}

}  // namespace interop
