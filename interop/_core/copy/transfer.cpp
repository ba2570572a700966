// Copies and fills, with the driver's memcpy and memset alone.
#include <algorithm>
#include <cstring>
#include <memory>

#include "_core/block/view.h"

namespace interop {
namespace {

struct Axis {
    int64_t length, to, from;
};

// Two layouts of one shape, reduced to a run of contiguous bytes that repeats along `axes`.
struct Plan {
    Plan(const Layout& to, const Layout& from) : run(to.dtype->itemsize) {
        SmallVector<Axis, 4> all;
        for (size_t i = 0; i < to.shape.size(); ++i) {
            Axis axis{to.shape[i], to.strides[i], from.strides[i]};
            if (axis.length == 1 || (!axis.to && !axis.from)) continue;
            if (axis.to < 0 && axis.from < 0) {  // walk both backwards
                to_offset += (axis.length - 1) * axis.to;
                from_offset += (axis.length - 1) * axis.from;
                axis = {axis.length, -axis.to, -axis.from};
            }
            all.push_back(axis);
        }
        std::sort(all.begin(), all.end(), [](const Axis& a, const Axis& b) { return a.to < b.to; });
        for (const Axis& axis : all) {
            if (axes.empty() && axis.to == run && axis.from == run) {
                run *= axis.length;
            } else if (!axes.empty() && axis.to == axes.back().to * axes.back().length &&
                       axis.from == axes.back().from * axes.back().length) {
                axes.back().length *= axis.length;
            } else {
                axes.push_back(axis);
            }
        }
    }

    Axis rows() const { return axes.empty() ? Axis{1, run, run} : axes[0]; }
    bool is_pitched() const { return axes.size() <= 1 && rows().to >= run && rows().from >= run; }

    int64_t run, to_offset = 0, from_offset = 0;
    SmallVector<Axis, 4> axes;  // innermost first
};

void copy_runs(const Plan& plan, size_t depth, char* to, const char* from) {
    if (!depth) return void(std::memcpy(to, from, plan.run));
    const Axis& axis = plan.axes[depth - 1];
    for (int64_t i = 0; i < axis.length; ++i) {
        copy_runs(plan, depth - 1, to + i * axis.to, from + i * axis.from);
    }
}

void copy_on_host(char* to, const Layout& to_layout, const char* from, const Layout& from_layout) {
    const Plan plan(to_layout, from_layout);
    const auto work = [&] {
        return copy_runs(plan, plan.axes.size(), to + plan.to_offset, from + plan.from_offset), 0;
    };
    to_layout.nbytes() > 65536 ? blocking(work) : work();
}

bool on_host_side(const View& view) {
    return view.kind() == Kind::host || view.kind() == Kind::pinned;
}

bool overlap(const View& a, const View& b) {
    return a.data + a.layout.low < b.data + b.layout.high &&
           b.data + b.layout.low < a.data + a.layout.high;
}

[[noreturn]] void needs_kernel(const char* what, const Layout& layout,
                               const std::string& more = "") {
    fail<BufferError>(what, " shape ", describe(layout.shape), " with strides ",
                      describe(layout.strides), more,
                      " needs a kernel. Export it, and use an array library");
}

// Once the recorded stream waits for a write, later users need not wait for its stream as well.
template <class Enqueue>
void write_on(Stream& stream, const View& to, Enqueue enqueue) {
    to.begin_use(stream, true);
    ContextScope scope(stream.context);
    if (to.kind() == Kind::host) return enqueue();
    try {
        enqueue();
        if (to.block->publish(stream)) return;
    } catch (...) {
        to.block->add_user(stream, Access::write);
        throw;
    }
    to.block->add_user(stream, Access::write);
}

void copy_rows(const View& to, const View& from, const Plan& plan, CUstream stream) {
    RelaxedCapture relaxed;
    const CUdeviceptr target = device_address(to.data + plan.to_offset);
    const CUdeviceptr source = device_address(from.data + plan.from_offset);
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

// Sets `height` rows of `width` units, each unit being the first `unit` bytes of `value`.
void set_rows(char* to, size_t pitch, const char* value, size_t unit, size_t width, size_t height,
              CUstream stream) {
    const CUdeviceptr at = device_address(to);
    uint32_t word = 0;
    std::memcpy(&word, value, unit);
    if (height == 1) {
        if (unit == 4) return CU(cuMemsetD32Async, at, word, width, stream);
        if (unit == 2) return CU(cuMemsetD16Async, at, word, width, stream);
        return CU(cuMemsetD8Async, at, word, width, stream);
    }
    if (unit == 4) return CU(cuMemsetD2D32Async, at, pitch, word, width, height, stream);
    if (unit == 2) return CU(cuMemsetD2D16Async, at, pitch, word, width, height, stream);
    CU(cuMemsetD2D8Async, at, pitch, word, width, height, stream);
}

void fill_rows(const View& to, const char* element, const Plan& plan, CUstream stream) {
    char* first = to.data + plan.to_offset;
    const Axis rows = plan.rows();
    const int64_t itemsize = to.layout.dtype->itemsize;
    const uint64_t bits = device_address(first) | itemsize | rows.to;
    const int64_t unit = bits % 4 == 0 ? 4 : bits % 2 == 0 ? 2 : 1;
    if (!std::memcmp(element, element + unit, itemsize - unit)) {
        set_rows(first, rows.to, element, unit, plan.run / unit, rows.length, stream);
    } else {
        // A memset repeats at most 4 bytes, so each part of the element gets a strided pass.
        Axis inner{plan.run / itemsize, itemsize, 0}, outer = rows;
        if (inner.length < outer.length) std::swap(inner, outer);
        for (int64_t line = 0; line < outer.length; ++line) {
            for (int64_t part = 0; part < itemsize; part += unit) {
                set_rows(first + line * outer.to + part, inner.to, element + part, unit, 1,
                         inner.length, stream);
            }
        }
    }
}

}  // namespace

bool can_copy_without_kernel(const Layout& to, const Layout& from) {
    return !to.count || Plan(to, from).is_pitched();
}

void copy(const View& to, const View& from, Stream* stream) {
    to.require_writable();
    const Dims &shape = to.layout.shape, &other = from.layout.shape;
    if (to.layout.dtype != from.layout.dtype ||
        !std::equal(shape.begin(), shape.end(), other.begin(), other.end())) {
        fail("cannot copy ", from.layout.dtype->name, " of shape ", describe(other), " to ",
             to.layout.dtype->name, " of shape ", describe(shape),
             ". A copy does not convert: cast or reshape the array first");
    }
    if (!to.layout.count) return;
    if (!stream) {
        if (!overlap(to, from)) return copy_on_host(to.data, to.layout, from.data, from.layout);
        const Layout packed = Layout::contiguous(*to.layout.dtype, shape);
        std::unique_ptr<char[]> spare(new char[packed.nbytes()]);
        copy_on_host(spare.get(), packed, from.data, from.layout);
        return copy_on_host(to.data, to.layout, spare.get(), packed);
    }
    const Plan plan(to.layout, from.layout);
    if (!plan.is_pitched())
        needs_kernel("copying", from.layout, " to strides " + describe(to.layout.strides));
    if (overlap(to, from))
        fail<BufferError>("a GPU copy needs a source and a destination that do not overlap");
    const bool on_host = to.kind() == Kind::host || from.kind() == Kind::host;
    if (on_host && stream->capture()) {
        fail<BufferError>(
            "a graph capture cannot copy pageable host memory. Use PinnedMemoryResource");
    }
    from.begin_use(*stream, false);
    write_on(*stream, to, [&] { copy_rows(to, from, plan, stream->handle); });
    // Its own library knows nothing of our read, and may overwrite it on the recorded stream.
    if (from.block->library() == Library::wrapped && !on_host_side(from))
        from.block->publish(*stream);
    // Host memory has no stream to order later uses, so we must be done with it when we return.
    // The driver has already staged a source that is really pageable.
    if (to.kind() == Kind::host || (on_host && locate(from.data).kind != Kind::host))
        stream->sync();
    from.block->require_whole();
}

void fill(const View& to, const char* element, Stream* stream) {
    to.require_writable();
    const Layout& layout = to.layout;
    if (!layout.count) return;
    if (!stream) {
        Layout repeated = layout;
        std::fill(repeated.strides.begin(), repeated.strides.end(), 0);
        return copy_on_host(to.data, layout, element, repeated);
    }
    const Plan plan(layout, layout);
    if (!plan.is_pitched()) needs_kernel("filling", layout);
    write_on(*stream, to, [&] { fill_rows(to, element, plan, stream->handle); });
}

}  // namespace interop
