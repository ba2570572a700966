// A resource written in Python, as the core sees it.
#include <unistd.h>

#include "bindings/resources/resource.h"
#include "bindings/runtime/interrupts.h"

namespace interop {
namespace {

PyObject* stream_keyword() {
    static PyObject* const keywords = PyTuple_Pack(1, NAME("stream"));
    return keywords;
}

bool owns_its_block(const View& view) {
    return view.block->owner.resource() && view.data == view.block->pointer;
}

// Gives a profiler time to drop a frame that has another Buffer on the block.
bool becomes_unique(const Allocation& block) {
    for (int waited = 0; !block.unique() && waited < 100; ++waited)
        blocking([] { return usleep(1000); });
    return block.unique();
}

View call_allocate(nb::handle object, size_t size, nb::handle stream) {
    nb::object result = call_method(
        NAME("allocate"), {object.ptr(), nb::int_(size).ptr(), stream.ptr()}, stream_keyword());
    Buffer* buffer = as_buffer(result);
    if (!buffer)
        raise(PyExc_TypeError, class_of(object), ".allocate() must return a Buffer, not ",
              class_of(result));
    View view = buffer->open();
    if (size_t(view.layout.nbytes()) < size || !view.layout.is_c_contiguous() || view.readonly) {
        fail(class_of(object), ".allocate() must return ", size,
             " contiguous, writable bytes, not ", repr_of(result));
    }
    // A profiler or debugger that has seen the method's frame keeps its variables a while longer.
    if (owns_its_block(view)) buffer->close();
    return view;
}

class Bridge final : public Resource {
public:
    explicit Bridge(nb::handle object) : Resource(Code::unknown), object_(object.ptr()) {}

private:
    Ref<Allocation> allocate(size_t size, Stream* stream) override {
        View view;
        try {
            view = call_allocate(object_, size, stream_object(stream));
        } catch (const nb::python_error& error) {
            rethrow_exhaustion(error);
        }
        if (!owns_its_block(view) || !becomes_unique(*view.block)) {
            raise(
                PyExc_TypeError, class_of(object_),
                ".allocate() must return a Buffer that nothing else "
                "shares and that owns its memory, such as Buffer.from_handle(ptr, size, mr=self)");
        }
        if (stream) observe(Sight::allocated, view.block->pointer, view.block->size);
        return std::move(view.block);
    }

    void deallocate(void* pointer, size_t size, Stream* stream) override {
        try {
            call_method(NAME("deallocate"),
                        {object_, from_pointer(pointer).ptr(), nb::int_(size).ptr(),
                         stream_object(stream).ptr()},
                        stream_keyword());
        } catch (const nb::python_error& error) {
            if (interrupts::keep(error)) return;
            fail<std::runtime_error>(class_of(object_), ".deallocate() raised ",
                                     repr_of(error.value()));
        }
    }

    void trim() override { call_method(NAME("trim"), {object_}); }

    bool is_shared_pool() const override { return nb::hasattr(object_, "_is_shared_pool"); }

    PyObject* const object_;
};

}  // namespace

void rethrow_exhaustion(const nb::python_error& error) {
    if (error.matches(PyExc_MemoryError))
        throw OutOfMemory(str_of(error.value()), nb::hasattr(error.value(), "_has_summary"));
    throw;
}

Ref<Resource> bridge_to(nb::handle object) { return Ref<Resource>::adopt(new Bridge(object)); }

}  // namespace interop
