// What convert() needs: quick facts of a Buffer, and copies into arrays that a library has just
// made.
#include <sys/mman.h>

#include "bindings/buffer/buffer.h"
#include "core/copy/plan.h"
#include "core/copy/transfer.h"
#include "core/release/releases.h"

namespace interop {
namespace {

// The source's library knows nothing of a read on `reader`, and may write the source next.
void finish_reading(const View& source, Stream& reader) {
    Allocation& block = *source.block;
    if (source.kind() == Kind::host || reader.capture()) return;
    if (source.kind() == Kind::pinned) return reader.sync();
    if (block.is_private()) return;
    block.join_on_recorded(reader);
    const Users producers = block.producers();
    const auto is_unknown = [](const User& user) {
        return user.access == Access::write && !user.stream->tied();
    };
    // DLPack does not show the producer's stream.
    const bool is_hidden = block.is_from_library && block.owner && !block.owner.witness();
    if (is_hidden || std::any_of(producers.begin(), producers.end(), is_unknown)) reader.sync();
}

// Memory that nothing has touched yet is much quicker to fill in large pages.
void ask_for_large_pages(char* start, size_t size) {
    constexpr uintptr_t page = 2 << 20;
    const uintptr_t first = (reinterpret_cast<uintptr_t>(start) + page - 1) & -page;
    const uintptr_t last = (reinterpret_cast<uintptr_t>(start) + size) & -page;
    if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
}

// Its library has just allocated it on `stream`, and answers for its life and its history.
View new_array(void* address, const Layout& like, Stream* stream) {
    Layout layout =
        like.is_c_contiguous() ? Layout::contiguous(*like.dtype, like.shape) : in_same_order(like);
    if (!stream) ask_for_large_pages(static_cast<char*>(address), layout.nbytes());
    const Place place = stream ? Place{Kind::device, stream->context.device} : Place{};
    Ref<Allocation> block =
        Allocation::make(address, layout.nbytes(), place, stream, Requester::wrapped);
    block->begin_borrowing();
    return View::of(std::move(block), std::move(layout));
}

void copy_into(nb::typed<nb::list, Any> pairs, int device, nb::handle argument, bool must_finish) {
    const Ref<Stream> given = device < 0 ? nullptr : stream_for_device(argument, device);
    std::vector<Copy> copies;
    copies.reserve(pairs.size());
    for (size_t index = 0; index < pairs.size(); ++index) {
        View from = nb::cast<const Buffer&>(pairs[index][1]).open();
        const nb::object target = pairs[index][0];
        View to = PyLong_CheckExact(target.ptr())
                      ? new_array(to_pointer(target, "the address"), from.layout, given.get())
                      : wrap(target, nb::none());
        Ref<Stream> stream = given ? given : copying_stream(to, from, from, nb::none());
        copies.push_back({std::move(to), std::move(from), std::move(stream)});
    }
    copy_all(copies, scratch);
    for (size_t index = 0; index < copies.size(); ++index) {
        const Copy& done = copies[index];
        if (given && must_finish) finish_reading(done.from, *given);
        if (PyLong_CheckExact(nb::object(pairs[index][0]).ptr()) && done.to.block->unique())
            done.to.block->disown();
    }
}

}  // namespace

void bind_converting(nb::module_& module) {
    module.def(
        "facts",
        [](const Buffer& buffer) -> Any {
            const View& view = buffer.peek();
            const Kind kind = view.kind();
            const bool is_on_gpu = kind == Kind::device || kind == Kind::managed;
            return nb::make_tuple(is_on_gpu ? view.block->place.device : -1,
                                  kind == Kind::pinned || kind == Kind::managed, view.readonly,
                                  numpy_dtype(*view.layout.dtype));
        },
        "Its GPU or -1, whether both the host and a GPU reach it, whether it is read-only, and its "
        "dtype. Pinned memory is the host's, and managed memory a GPU's.");
    module.def(
        "as_host_memory",
        [](nb::handle share) {
            const View& view = nb::cast<const Buffer&>(share).peek();
            return make_buffer(View::over(view.data, Layout(view.layout), {}, nullptr,
                                          view.readonly, Owner::object(own(share))));
        },
        "For a share that has been lent to the host: the same memory, as if no GPU reached it.");
    module.def(
        "compact_form",
        [](const Buffer& buffer) -> Any {
            const Layout& layout = buffer.peek().layout;
            const bool is_plain = layout.is_c_contiguous();
            return nb::make_tuple(
                to_tuple(layout.shape), numpy_dtype(*layout.dtype),
                is_plain ? nb::none() : nb::object(to_tuple(in_same_order(layout).strides)),
                layout.nbytes());
        },
        "The shape, dtype, strides (None for C order) and bytes of a copy in the same order.");
    module.def(
        "copy_into", copy_into, "pairs"_a, "device"_a, "stream"_a.none(), "must_finish"_a,
        "Takes (target, source). A target is new: an array, or the address of one in its compact "
        "form. With `must_finish`, each source may be written when the call returns.");
    module.def(
        "finish_reading",
        [](const Buffer& source, nb::handle reader) {
            const View view = source.open();
            finish_reading(view, *stream_in(*view.block, reader));
        },
        "Orders the source's next use after the work now queued on `reader`.");
}

}  // namespace interop
