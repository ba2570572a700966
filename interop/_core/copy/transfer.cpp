// Copies. The driver does what it is good at, and a kernel the rest. Memory that the kernel cannot
// reach, on the host or another GPU, travels without its gaps and in its own order.
#include "_core/copy/transfer.h"

#include <algorithm>

#include "_core/copy/launch.h"
#include "_core/copy/writing.h"
#include "_core/cuda/waits.h"
#include "_core/resources/resource.h"

namespace interop {
namespace {

// The driver takes about as long for a row as for this many bytes.
constexpr int64_t wide_row = 512;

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

bool is_between_gpus(const View& a, const View& b) {
    return a.kind() == Kind::device && b.kind() == Kind::device &&
           a.block->place.device != b.block->place.device;
}

// Only these calls copy a pool's memory between GPUs that are not peers.
void copy_to_peer(const View& to, CUdeviceptr target, const View& from, CUdeviceptr source,
                  const Plan& plan, CUstream stream) {
    const CUcontext into = home_stream(to)->context.whole.handle;
    const CUcontext out_of = home_stream(from)->context.whole.handle;
    if (plan.axes.empty())
        return CU_BLOCKING(cuMemcpyPeerAsync, target, into, source, out_of, plan.run, stream);
    CUDA_MEMCPY3D_PEER rows{};
    rows.srcMemoryType = rows.dstMemoryType = CU_MEMORYTYPE_DEVICE;
    rows.srcDevice = source, rows.srcContext = out_of, rows.srcPitch = plan.rows().from;
    rows.dstDevice = target, rows.dstContext = into, rows.dstPitch = plan.rows().to;
    rows.WidthInBytes = plan.run;
    rows.Height = rows.srcHeight = rows.dstHeight = plan.rows().length;
    rows.Depth = 1;
    CU_BLOCKING(cuMemcpy3DPeerAsync, &rows, stream);
}

void copy_rows(const View& to, const View& from, const Plan& plan, CUstream stream) {
    RelaxedCapture relaxed;
    const CUdeviceptr target = device_address(to.data + plan.to_offset);
    const CUdeviceptr source = device_address(from.data + plan.from_offset);
    if (is_between_gpus(to, from)) return copy_to_peer(to, target, from, source, plan, stream);
    if (plan.axes.empty()) {
        CU_BLOCKING(cuMemcpyAsync, target, source, plan.run, stream);
    } else {
        CUDA_MEMCPY2D rows{};
        rows.srcMemoryType = rows.dstMemoryType = CU_MEMORYTYPE_UNIFIED;
        rows.srcDevice = source;
        rows.srcPitch = plan.rows().from;
        rows.dstDevice = target;
        rows.dstPitch = plan.rows().to;
        rows.WidthInBytes = plan.run;
        rows.Height = plan.rows().length;
        CU_BLOCKING(cuMemcpy2DAsync, &rows, stream);
    }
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
        const bool by_driver = suits_driver(plan, to, from, *stream);
        if (by_driver || (reaches_to && reaches_from))
            return enqueue(to, from, plan, by_driver, *stream);
        const View& far = reaches_from ? to : from;
        const Layout packed = without_gaps(far.layout);
        const Plan journey = reaches_from ? Plan(far.layout, packed) : Plan(packed, far.layout);
        if (is_few_rows(journey))
            return through(temporary(packed, stream), to, from, stream, stream);
        // Its gaps are taken out, or put in, on its own side.
        if (far.kind() == Kind::host) refuse_in_capture(stream);
        const Ref<Stream> home = far.kind() == Kind::host ? nullptr : home_stream(far);
        through(temporary(packed, home.get()), to, from, reaches_from ? stream : home.get(),
                reaches_from ? home.get() : stream);
    }

private:
    static bool is_few_rows(const Plan& plan) {
        return plan.is_pitched() && (plan.run >= wide_row || plan.rows().length <= 256);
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
        return is_few_rows(plan) && !(is_near(to) && is_near(from));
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

    static void enqueue(const View& to, const View& from, const Plan& plan, bool by_driver,
                        Stream& stream) {
        from.begin_use(stream, false);
        if (from.kind() == Kind::host) from.block->outlive_capture(stream);
        write_on(stream, to, [&] {
            by_driver ? copy_rows(to, from, plan, stream.handle)
                      : launch_copy(to.data, from.data, plan, stream);
        });
        // Its own library knows nothing of our read, and may overwrite it on the recorded stream.
        if (from.block->library() == Library::wrapped && !on_host_side(from))
            from.block->publish(stream);
        // Host memory has no stream to order later uses, so we must be done with it when we return.
        // The driver has already staged a source that is really pageable.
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

}  // namespace interop
