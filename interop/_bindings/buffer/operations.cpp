// A Buffer's own work: use(), copies, fill() and sync().
#include "_core/cuda/waits.h"
#include "_core/release/queue.h"
#include "_bindings/buffer/buffer.h"

namespace interop {
namespace {

void note_write(const View& view) {
    const Owner& owner = view.block->owner;
    if (owner.lender()) owner.lender()->note_write(owner);
}

struct Use {
    uintptr_t enter() {
        const View opened = as_buffer(buffer)->open();
        if (view.block) fail<std::runtime_error>("this use() block is already open");
        if (write) opened.require_writable();
        releases.poll();
        Ref<Stream> chosen = stream_for(opened, stream_argument);
        if (chosen) {
            opened.begin_use(*chosen, write);
            if (write) opened.block->add_user(*chosen, Access::write);
        }
        if (write) note_write(opened);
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

// A foreign array's library knows nothing of our copy. The copy itself has made a recorded stream
// wait. Here another named stream does, and the host does where there is none.
void make_safe_to_use(const View& array, const Users& producers, Stream& copier) {
    if (array.kind() == Kind::pinned) return copier.sync();
    if (array.kind() == Kind::host || copier.capture()) return;
    // DLPack does not show the producer's stream.
    if (!array.block->owner.object() && !array.readonly) return copier.sync();
    for (const User& producer : producers) {
        if (producer.stream->tied()) continue;
        producer.stream->handle ? follow(*producer.stream, copier) : copier.sync();
    }
}

void transfer(const Buffer& self, nb::handle other, nb::handle stream_argument, bool inward) {
    const View mine = self.open();
    releases.poll();
    const Buffer* buffer = as_buffer(other);
    const View theirs = buffer ? buffer->open() : wrap(other, nb::none());
    const Ref<Stream> stream =
        stream_for(mine.kind() == Kind::host ? theirs : mine, stream_argument);
    const Users producers = buffer || !theirs.block->context ? Users() : theirs.block->producers();
    const View& target = inward ? mine : theirs;
    copy(target, inward ? theirs : mine, stream.get());
    note_write(target);
    if (!buffer && stream) make_safe_to_use(theirs, producers, *stream);
    if (!inward) mine.block->require_whole();
}

void fill_with(const Buffer& self, nb::handle value, nb::handle stream) {
    const View view = self.open();
    releases.poll();
    nb::object element = hook(NAME("element_bytes"), value, numpy_dtype(*view.layout.dtype));
    fill(view, PyBytes_AS_STRING(element.ptr()), stream_for(view, stream).get());
    note_write(view);
}

}  // namespace

void bind_operations(nb::module_& module, nb::class_<Buffer>& type) {
    nb::class_<Use>(module, "Use", "The with-block that Buffer.use() returns.")
        .def("__enter__", &Use::enter)
        .def("__exit__", &Use::exit, exit_signature);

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
            "copy_from",
            [](const Buffer& self, nb::handle src, nb::handle on) {
                transfer(self, src, on, true);
            },
            "src"_a.none(), nb::kw_only(), stream,
            "Copy from a Buffer or array of the same shape and dtype.")
        .def(
            "copy_to",
            [](const Buffer& self, nb::handle dst, nb::handle on) {
                transfer(self, dst, on, false);
            },
            "dst"_a.none(), nb::kw_only(), stream,
            "Copy to a Buffer or array of the same shape and dtype.")
        .def("fill", fill_with, "value"_a.none(), nb::kw_only(), stream,
             "Set every element to `value`.")
        .def(
            "sync",
            [](const Buffer& self) {
                self.open().block->wait_on_host(Access::keep);
                releases.poll_all();
            },
            "Block until the work queued on every stream that uses this memory has finished.");
}

}  // namespace interop
