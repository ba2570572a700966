// CuPy allocating from us.
#include "_bindings/libraries/libraries.h"
#include "_bindings/resources/defaults.h"

namespace interop {
namespace {

// What cupy.cuda.set_allocator() takes. It runs for every array, and so is native.
struct CupyAllocator {
    Any operator()(size_t size) const {
        Context& context = Context::on(-1);
        const nb::int_ device(context.device);
        const Ref<Stream> stream = current_cupy_stream(context);
        Ref<Allocation> block;
        try {
            block = allocate_for(cupy_account, default_resource(context.device), size, context,
                                 stream.get());
        } catch (const OutOfMemory& error) {
            return call(out_of_memory, nb::int_(size), nb::str(error.what()));
        }
        nb::object pointer = from_pointer(block->pointer);
        nb::object owner = make_buffer(std::move(block), size);
        return call(memory_pointer, call(unowned_memory, pointer, nb::int_(size), owner, device),
                    nb::int_(0));
    }

    nb::object unowned_memory, memory_pointer, out_of_memory;
};

}  // namespace

void bind_cupy_allocator(nb::module_& module) {
    nb::class_<CupyAllocator>(module, "CupyAllocator")
        .def(nb::init<nb::object, nb::object, nb::object>(), "unowned_memory"_a, "memory_pointer"_a,
             "out_of_memory"_a)
        .def("__call__", &CupyAllocator::operator());
}

}  // namespace interop
