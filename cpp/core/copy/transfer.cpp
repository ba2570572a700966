// Copies. The driver does what it is good at, and a kernel the rest. Memory that the kernel cannot
// reach, on the host or another GPU, travels without its gaps and in its own order.
#include "core/copy/transfer.h"

#include <algorithm>

#include "core/copy/driver_copies.h"
#include "core/copy/launch.h"
#include "core/copy/staging.h"
#include "core/copy/writing.h"
#include "core/cuda/waits.h"
#include "core/resources/allocate.h"

namespace interop {
namespace {

bool on_host_side(const View& view) {
    return view.kind() == Kind::host || view.kind() == Kind::pinned;
}

bool kernel_reaches(const View& view, const Stream& stream) {
    return view.kind() == Kind::device ? view.block->place.device == stream.context.device
                                       : view.kind() != Kind::host;
}

bool overlap(const View& a, const View& b) {
    return a.data + a.layout.low < b.data + b.layout.high &&
           b.data + b.layout.low < a.data + a.layout.high;
}

// For a copy in which the host has a part, which a graph could not repeat.
void refuse_in_capture(const Stream* stream) {
    if (stream && stream->capture())
        fail<BufferError>(
            "a graph capture cannot make this copy with pageable host memory. Use "
            "PinnedMemoryResource");
}

// A copy has waited for all the earlier work on its target's block. So if nothing else can write
// there, the copy's end is all that a consumer has to wait for.
void note_ready(const View& to, Stream& stream) {
    if (!to.block->is_private() || !to.block->context) return;
    const NoNewCapture pass;
    if (!pass || stream.capture()) return;
    readiness::Ready ready;
    ready.writes.push_back(Mark::behind(stream));
    to.block->mark_ready(to.block->all_bytes(), nullptr, readiness::Source::copy, std::move(ready));
}

class Copier {
public:
    explicit Copier(const Scratch& scratch) : scratch_(scratch) {}

    void copy(const View& to, const View& from, Stream* stream) const {
        // Any other copy of a GPU's memory is that GPU's work, after `stream`.
        if (const View& side = to.kind() == Kind::device ? to : from;
            side.kind() == Kind::device && !is_between_gpus(to, from) &&
            !kernel_reaches(side, *stream)) {
            const Ref<Stream> home = home_stream(side);
            follow(*home, *stream);
            copy(to, from, home.get());
            return follow(*stream, *home);
        }
        const Plan plan(to.layout, from.layout);
        if (overlap(to, from)) {
            const bool near = stream && to.kind() != Kind::host;
            return through(temporary(without_gaps(to.layout), near ? stream : nullptr), to, from,
                           stream, stream);
        }
        if (to.kind() == Kind::host && from.kind() == Kind::host)
            return copy_on_host(to, from.data, plan);
        const bool reaches_to = kernel_reaches(to, *stream),
                   reaches_from = kernel_reaches(from, *stream);
        if (Staging staging(*stream);
            Staging::is_worth(to.layout.nbytes()) && staging.add(to, from) && staging.prepare())
            return enqueue(to, from, *stream, [&] { staging.run(); });
        if (suits_driver(plan, to, from, *stream))
            return enqueue(to, from, *stream,
                           [&] { queue_by_driver(to, from, plan, stream->handle); });
        if (reaches_to && reaches_from)
            return enqueue(to, from, *stream,
                           [&] { launch_copy(to.data, from.data, plan, *stream); });
        const View& far = reaches_from ? to : from;
        const Layout packed = without_gaps(far.layout);
        const Plan journey = reaches_from ? Plan(far.layout, packed) : Plan(packed, far.layout);
        // Staging takes the gaps out as it goes, which leaves the change of order to the kernel.
        const bool is_for_staging =
            Staging::suits(far, *stream) &&
            !(reaches_from ? Plan(packed, from.layout) : Plan(to.layout, packed)).is_few_rows();
        if (journey.is_few_rows() || is_for_staging)
            return through(temporary(packed, stream), to, from, stream, stream);
        // Its gaps are taken out, or put in, on its own side.
        if (far.kind() == Kind::host) refuse_in_capture(stream);
        const Ref<Stream> home = far.kind() == Kind::host ? nullptr : home_stream(far);
        through(temporary(packed, home.get()), to, from, reaches_from ? stream : home.get(),
                reaches_from ? home.get() : stream);
    }

    // Those that gain by passing through the chunks together. It leaves the others in `copies`.
    static void stage_together(std::vector<Copy>& copies, Stream& stream) {
        Staging staging(stream);
        const auto staged = std::stable_partition(copies.begin(), copies.end(), [&](Copy& each) {
            return each.stream.get() != &stream || !staging.add(each.to, each.from);
        });
        if (staging.prepare()) enqueue_rest(copies, staged, stream, [&] { staging.run(); });
    }

    // Small arrays with no gaps, for which a call of the driver takes longer than the copy.
    static void launch_together(std::vector<Copy>& copies, Stream& stream) {
        const size_t fewest = kernels_are_loaded(stream.context) ? 3 : 32;
        if (copies.size() < fewest) return;
        const auto small = std::stable_partition(copies.begin(), copies.end(), [&](Copy& each) {
            return each.stream.get() != &stream || !is_small_run(each.to, each.from, stream);
        });
        if (size_t(copies.end() - small) < fewest) return;
        std::vector<kernel::Runs::Run> runs;
        for (auto each = small; each != copies.end(); ++each)
            runs.push_back({each->to.data, each->from.data, unsigned(each->to.layout.nbytes()), 0});
        enqueue_rest(copies, small, stream, [&] { launch_runs(runs, stream); });
    }

private:
    static bool is_small_run(const View& to, const View& from, const Stream& stream) {
        // A kernel that reads pinned memory keeps its cores for as long as the link takes.
        const int64_t most = from.kind() == Kind::device ? 1 << 20 : 64 << 10;
        return to.kind() == Kind::device && from.kind() != Kind::managed &&
               kernel_reaches(to, stream) && kernel_reaches(from, stream) && to.layout.count &&
               to.layout.nbytes() <= most && to.layout.is_c_contiguous() &&
               from.layout.is_c_contiguous() &&
               !((device_address(to.data) | device_address(from.data)) % 16);
    }

    // `queue` makes all the copies from `first` on, which are then taken out.
    template <class Queue>
    static void enqueue_rest(std::vector<Copy>& copies, std::vector<Copy>::iterator first,
                             Stream& stream, Queue queue) {
        for (auto each = first; each != copies.end(); ++each) {
            each->from.begin_use(stream, false);
            each->to.begin_use(stream, true);
        }
        const ContextScope scope(stream.context);
        queue();
        for (auto each = first; each != copies.end(); ++each) {
            enqueue(each->to, each->from, stream, [] {});
            each->from.block->require_whole();
        }
        copies.erase(first, copies.end());
    }

    static bool suits_driver(const Plan& plan, const View& to, const View& from,
                             const Stream& stream) {
        if (plan.axes.empty()) return true;
        if (!plan.is_pitched()) return false;
        if (to.layout.nbytes() <= small_transfer && !kernels_are_loaded(stream.context))
            return true;
        const auto is_near = [&](const View& view) {
            return kernel_reaches(view, stream) && !on_host_side(view);
        };
        return plan.is_few_rows() && !(is_near(to) && is_near(from));
    }

    // On the host, for no stream.
    View temporary(Layout layout, Stream* stream) const {
        const size_t bytes = layout.high - layout.low;
        Ref<Allocation> block =
            stream ? scratch_(bytes, *stream) : allocate(host_resource(), bytes, nullptr);
        char* first = static_cast<char*>(block->pointer) - layout.low;
        return {std::move(block), first, std::move(layout)};
    }

    void through(const View& middle, const View& to, const View& from, Stream* first,
                 Stream* second) const {
        copy(middle, from, first);
        copy(to, middle, second);
    }

    template <class Queue>
    static void enqueue(const View& to, const View& from, Stream& stream, Queue queue) {
        from.begin_use(stream, false);
        if (from.kind() == Kind::host) from.block->outlive_capture(stream);
        write_on(stream, to, queue);
        note_ready(to, stream);
        // Its own library knows nothing of our read, and may overwrite it on the recorded stream.
        if (from.block->library() == Requester::wrapped && !on_host_side(from))
            from.block->join_on_recorded(stream);
        // Host memory has no stream to order later uses, so we must be done with it when we return.
        // A source that is really pageable has been staged already, by us or by the driver.
        if (to.kind() == Kind::host ||
            (from.kind() == Kind::host && locate(from.data).kind != Kind::host))
            stream.sync();
    }

    const Scratch& scratch_;
};

}  // namespace

void copy(const View& to, const View& from, Stream* stream, const Scratch& scratch) {
    to.require_writable();
    const Dims &shape = to.layout.shape, &other = from.layout.shape;
    if (to.layout.dtype != from.layout.dtype ||
        !std::equal(shape.begin(), shape.end(), other.begin(), other.end())) {
        fail("cannot copy ", from.layout.dtype->name, " of shape ", describe(other), " to ",
             to.layout.dtype->name, " of shape ", describe(shape),
             ". A copy does not convert: cast or reshape the array first");
    }
    if (!to.layout.count) return;
    if (to.kind() == Kind::host) refuse_in_capture(stream);
    Copier(scratch).copy(to, from, stream);
    from.block->require_whole();
}

void copy_all(std::vector<Copy> copies, const Scratch& scratch) {
    int64_t bytes = 0;
    Ref<Stream> stream;
    for (const Copy& each : copies) {
        if (!each.stream) continue;
        bytes += each.to.layout.nbytes();
        stream = each.stream;
    }
    if (copies.size() > 1 && Staging::is_worth(bytes)) Copier::stage_together(copies, *stream);
    if (stream) Copier::launch_together(copies, *stream);
    for (const Copy& each : copies) copy(each.to, each.from, each.stream.get(), scratch);
}

}  // namespace interop
