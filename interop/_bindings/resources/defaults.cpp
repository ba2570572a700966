#include "_bindings/resources/defaults.h"

namespace interop {
namespace {

auto& defaults = *new std::vector<nb::object>;
uint64_t generation = 0;

Library to_library(nb::handle name) {
    for (size_t i = 0; i < std::size(library_names); ++i) {
        if (!PyUnicode_CompareWithASCIIString(name.ptr(), library_names[i])) return Library(i);
    }
    fail("unknown library");
}

// What cupy.cuda.set_allocator() takes. It runs for every array, and so is native.
struct CupyAllocator {
    Any operator()(size_t size) const {
        Context& context = Context::on(-1);
        const nb::int_ device(context.device);
        const Ref<Stream> stream = current_cupy_stream(current_stream, context);
        Ref<Allocation> block;
        try {
            block = allocate_for(Library::cupy, default_resource(context.device), size, context,
                                 stream.get());
        } catch (const OutOfMemory& error) {
            return call(out_of_memory, nb::int_(size), nb::str(error.what()));
        }
        nb::object pointer = from_pointer(block->pointer);
        nb::object owner = make_buffer(std::move(block), size);
        return call(memory_pointer, call(unowned_memory, pointer, nb::int_(size), owner, device),
                    nb::int_(0));
    }

    nb::object current_stream, unowned_memory, memory_pointer, out_of_memory;
};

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

Ref<Allocation> allocate_for(Library library, nb::handle resource, size_t size, Context& context,
                             Stream* stream) {
    const Serving serving(library);
    ResourceBase& base = *nb::inst_ptr<ResourceBase>(resource);
    Ref<Allocation> block =
        stream ? allocate(*base.face, size, stream) : allocate_settled(*base.face, size, context);
    if (!base.is_bridged()) block->object = own(resource);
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
            block->add_user(*context.anyone, Access::write);
            return make_buffer(std::move(block), size);
        },
        "resource"_a.none(), "size"_a, "device"_a, "library"_a,
        "A block for a library that names no stream: ready on all of them, and freed after a "
        "fence.");
    nb::class_<CupyAllocator>(module, "CupyAllocator")
        .def(nb::init<nb::object, nb::object, nb::object, nb::object>(), "current_stream"_a,
             "unowned_memory"_a, "memory_pointer"_a, "out_of_memory"_a)
        .def("__call__", &CupyAllocator::operator());
}

}  // namespace interop
