// use(), sync() and readiness.
#include "bindings/runtime/docstrings.h"
#include "core/release/releases.h"
#include "bindings/buffer/buffer.h"

namespace interop {
namespace {

struct Use {
    uintptr_t enter() {
        const View opened = as_buffer(buffer)->open();
        if (view.block) fail<std::runtime_error>("this use() block is already open");
        releases::poll();
        Ref<Stream> chosen = stream_for(opened, stream_argument);
        begin_work(opened, chosen.get(), write);
        view = opened;
        stream = chosen;
        return reinterpret_cast<uintptr_t>(view.data);
    }

    void exit(nb::args) {
        const View ended = std::exchange(view, {});
        const Ref<Stream> used = std::exchange(stream, {});
        if (used && write) ended.block->join_on_recorded(*used);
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
        if (write) view.add_user(*stream, Access::write);
        view.block->rejoins = false;
    }
    view.block->end_privacy();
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
            stream, nb::kw_only(), "write"_a = false, doc::use)
        .def(
            "sync",
            [](const Buffer& self) {
                self.open().sync();
                releases::poll_all();
            },
            "Block until the work queued on every stream that uses this memory has finished.")
        .def(
            "mark_ready",
            [](nb::pointer_and_handle<Buffer> self) {
                self.p->open().mark_ready();
                return nb::borrow<BufferObject>(self.h);
            },
            doc::mark_ready)
        .def_prop_ro(
            "is_ready", [](const Buffer& self) { return self.open().is_ready(); },
            "Whether the writes that an export would wait for have finished. It never blocks.");
}

}  // namespace interop
