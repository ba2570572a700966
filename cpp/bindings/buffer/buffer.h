// interop.Buffer.
#pragma once

#include <unordered_set>
#include <vector>

#include "bindings/runtime/stream.h"

namespace interop {

struct Buffer {
    const View& peek() const {
        if (closed)
            fail(
                "the Buffer is closed, by close(), release() or the end of its with-block. Take a "
                "view() or an array before that: those stay valid");
        if (view.block->borrowing_is_over())
            fail(
                "this Buffer was an argument of an op's body, and was valid only until the body "
                "returned. Keep the op's input or result instead, or a copy() made inside the "
                "body");
        return view;
    }
    bool is_closed() const { return closed || view.block->borrowing_is_over(); }
    // A share of its own, for a call during which another thread might close this Buffer.
    View open() const { return peek(); }
    void close() noexcept;
    ~Buffer() {
        if (!cai_streams.empty()) closed_but_sharing.erase(this);
    }

    static inline auto& closed_but_sharing = *new std::unordered_set<const Buffer*>;

    View view;
    bool closed = false;
    // wrap() made it, and has polled for its first export too: the two calls are one hand-over.
    mutable bool has_polled = false;
    // The streams that its CUDA Array Interface has named. Such consumers hold only this object,
    // so once there is one, the share and the streams stay until the object dies.
    std::vector<Ref<Stream>> cai_streams = {};
};

inline PyTypeObject* buffer_type = nullptr;

inline Buffer* as_buffer(nb::handle object) {
    return Py_TYPE(object.ptr()) == buffer_type && nb::inst_ready(object)
               ? nb::inst_ptr<Buffer>(object)
               : nullptr;
}

// A Buffer object, under that name in the stubs.
using BufferObject = nb::typed<nb::object, Buffer>;

inline Layout byte_layout(size_t size) {
    const int64_t length = size, one = 1;
    return {&byte_dtype(), Dims(&length, 1), Dims(&one, 1), length, 0, length};
}

// `make` returns the View, which is built in place: moving one costs a tenth of an allocation.
template <class Make>
BufferObject build_buffer(Make make) {
    nb::object object = nb::inst_alloc(reinterpret_cast<PyObject*>(buffer_type));
    new (nb::inst_ptr<Buffer>(object)) Buffer{make()};
    nb::inst_mark_ready(object);
    return nb::steal<BufferObject>(object.release());
}

inline BufferObject make_buffer(View view) {
    return build_buffer([&] { return std::move(view); });
}

// The first `size` bytes of the block.
inline BufferObject make_buffer(Ref<Allocation> block, size_t size) {
    return build_buffer([&] {
        char* data = static_cast<char*>(block->pointer);
        return View{std::move(block), data, byte_layout(size)};
    });
}

inline void note_write(const View& view) {
    const Owner& owner = view.block->owner;
    if (owner.pool()) owner.pool()->note_write(owner);
}

// collector.cpp
extern PyType_Slot buffer_slots[];
void collect_owner_cycles();

// A stream that was named, in which default handles mean those of the block's context.
Ref<Stream> stream_in(const Allocation& block, nb::handle stream);
// The argument as a stream, the recorded stream for None, and null for host memory.
Ref<Stream> stream_for(const View& view, nb::handle stream);

// wrap.cpp
View wrap(nb::handle object, nb::handle stream);
// The same values, to be read once. They may be in a temporary copy.
View wrap_to_read(nb::handle object);

// Wraps the arrays of one type without running Python. An adapter passes it on in a capsule.
// False leaves the array to the adapter.
using Importer = bool (*)(nb::handle array, nb::handle stream, View& view);
inline nb::object importer_capsule(Importer importer) {
    return nb::capsule(reinterpret_cast<void*>(importer), "interop importer");
}

// Someone else's array, as a protocol describes it.
struct Described {
    void* first;
    Layout layout;
    Place place;
    bool readonly = false;
    // The stream that may still be writing it, if one was named.
    Ref<Stream> producer = {};
    // With no producer: whether the data is ready, as it is if the protocol spoke of host memory.
    bool ready = false;

    Context& context() const { return Context::on(place.device); }
    // Takes a `stream=` argument, or None.
    void name_producer(nb::handle stream) {
        if (!ready && !stream.is_none()) producer = to_stream(stream, &context());
    }
};
// `stream`, unless None, becomes the recorded stream.
View adopt(Described&& array, nb::handle stream, Owner owner = {});

// watch.cpp, for ArrayPool::watch().
Foreign watch_object(nb::handle object, Watcher& watcher);
// Whether anything has a weak reference to it, and so may act on its end.
bool is_watched(nb::handle object);

// dlpack_import.cpp. The memory's stream is `producer`.
View import_capsule(nb::handle capsule, nb::handle producer, nb::handle stream);
Described describe_tensor(const DLTensor& tensor, uint64_t flags);
const DLPackExchangeAPI& exchange_api(nb::handle capsule);

// dlpack_export.cpp
void require_expressible(const View& view, bool versioned);
DLDevice dlpack_device(const View& view);
Any export_dlpack(const Buffer& self, nb::handle stream, nb::handle max_version,
                  nb::handle dl_device, nb::handle copy);
// These two do no ordering.
nb::object make_capsule(const View& view, DLDevice device, bool versioned, bool copied = false);
nb::object export_exchange(const View& view, DLDevice device, const DLPackExchangeAPI& api);
inline DLDevice plain_device(const View& view, bool on_host) {
    return on_host ? DLDevice{kDLCPU, 0} : DLDevice{kDLCUDA, view.block->place.device};
}

// lending.cpp. A share, if a GPU can use the memory.
View open_for_gpu(const Buffer& buffer);

// cai.cpp
nb::dict export_cai(Buffer& self);

// operations.cpp. Before launching on `stream`, which is null for host memory.
void begin_work(const View& view, Stream* stream, bool write);
void bind_operations(nb::module_& module, nb::class_<Buffer>& type);

// body.cpp
void bind_body(nb::module_& module);

// copies.cpp
Ref<Allocation> scratch(size_t size, Stream& stream);
// The argument, or else that of `side`. But the host waits for a download, which so goes past any
// later work that is queued behind a ready source.
Ref<Stream> copying_stream(const View& to, const View& from, const View& side, nb::handle argument);
// A foreign array's library knows nothing of our work on it, once its recorded stream has been made
// to wait. Here any other stream of `producers` does, and the host does where there is none, if it
// `may_block`.
void make_safe_to_use(const View& array, const Users& producers, Stream& worker, bool may_block);
void bind_copies(nb::module_& module, nb::class_<Buffer>& type);
void transfer(const Buffer& self, nb::handle other, nb::handle stream, bool inward,
              bool non_blocking);
// A C-contiguous copy in memory from `resource`, made on `stream` unless that is None.
View duplicate(const View& source, nb::handle resource, nb::handle stream);

// indexing.cpp
void bind_indexing(nb::class_<Buffer>& type);

// resource.cpp
BufferObject from_handle(nb::handle pointer, nb::handle size, nb::handle resource, nb::handle owner,
                         nb::handle stream);
// Takes the block, which has a resource, out of our hands.
void hand_over(Allocation& block);

}  // namespace interop
