// use() and sync().
#include "_core/release/queue.h"
#include "_bindings/buffer/buffer.h"

namespace interop {
namespace {

struct Use {
    uintptr_t enter() {
        const View opened = as_buffer(buffer)->open();
        if (view.block) fail<std::runtime_error>("this use() block is already open");
        releases.poll();
        Ref<Stream> chosen = stream_for(opened, stream_argument);
        begin_work(opened, chosen.get(), write);
        view = opened;
        stream = chosen;
        return reinterpret_cast<uintptr_t>(view.data);
    }

    void exit(nb::args) {
        const View ended = std::exchange(view, {});
        const Ref<Stream> used = std::exchange(stream, {});
        if (used && write) ended.block->publish(*used);
    }

    nb::object buffer, stream_argument;
    bool write;
    // While the block is open.
    View view = {};
    Ref<Stream> stream = {};
};

}  // namespace

void begin_work(const View& view, Stream* stream, bool write) {
    if (write) view.require_writable();
    if (stream) {
        view.begin_use(*stream, write);
        if (write) view.block->add_user(*stream, Access::write);
    }
    if (write) note_write(view);
}

void bind_operations(nb::module_& module, nb::class_<Buffer>& type) {
    nb::class_<Use>(module, "Use", "The with-block that Buffer.use() returns.")
        .def("__enter__", &Use::enter)
        .def("__exit__", &Use::exit, exit_signature);

    bind_body(module);
    const auto stream = "stream"_a = nb::none();
    type.def(
            "use",
            [](nb::pointer_and_handle<Buffer> self, nb::object stream, bool write) {
                self.p->peek();
                return Use{nb::borrow(self.h), std::move(stream), write};
            },
            stream, nb::kw_only(), "write"_a = false,
            "A with-block that yields the pointer, for kernels launched on `stream` inside it.")
        .def(
            "sync",
            [](const Buffer& self) {
                self.open().block->wait_on_host(Access::keep);
                releases.poll_all();
            },
            "Block until the work queued on every stream that uses this memory has finished.");
}

}  // namespace interop
