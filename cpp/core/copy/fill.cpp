// Fills: the driver's memset where the element repeats within 4 bytes, and otherwise a kernel.
#include <algorithm>
#include <cstring>

#include "core/copy/launch.h"
#include "core/copy/transfer.h"
#include "core/copy/writing.h"
#include "core/cuda/waits.h"

namespace interop {
namespace {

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

// False if a kernel is the better way.
bool fill_by_memset(const View& to, const char* element, const Stream& stream) {
    const Plan plan(to.layout, to.layout);
    if (!plan.is_pitched()) return false;
    char* first = to.data + plan.to_offset;
    const Axis rows = plan.rows();
    const int64_t itemsize = to.layout.dtype->itemsize;
    const uint64_t bits = device_address(first) | itemsize | rows.to;
    const int64_t unit = bits % 4 == 0 ? 4 : bits % 2 == 0 ? 2 : 1;
    const bool is_small =
        to.layout.nbytes() <= small_transfer && !kernels_are_loaded(stream.context);
    if (!std::memcmp(element, element + unit, itemsize - unit) && (rows.length == 1 || is_small)) {
        set_rows(first, rows.to, element, unit, plan.run / unit, rows.length, stream.handle);
        return true;
    }
    if (!is_small) return false;
    // Each part of the element gets a strided pass.
    Axis inner{plan.run / itemsize, itemsize, 0}, outer = rows;
    if (inner.length < outer.length) std::swap(inner, outer);
    for (int64_t line = 0; line < outer.length; ++line) {
        for (int64_t part = 0; part < itemsize; part += unit)
            set_rows(first + line * outer.to + part, inner.to, element + part, unit, 1,
                     inner.length, stream.handle);
    }
    return true;
}

}  // namespace

void fill(const View& to, const char* element, Stream* stream) {
    to.require_writable();
    if (!to.layout.count) return;
    if (!stream) {
        Layout repeated = to.layout;
        std::fill(repeated.strides.begin(), repeated.strides.end(), 0);
        return copy_on_host(to, element, Plan(to.layout, repeated));
    }
    // A kernel cannot reach another GPU's memory, so that GPU does the work, after `stream`.
    if (to.kind() == Kind::device && to.block->place.device != stream->context.device) {
        const Ref<Stream> home = home_stream(to);
        follow(*home, *stream);
        fill(to, element, home.get());
        return to.begin_use(*stream, false);
    }
    write_on(*stream, to, [&] {
        if (!fill_by_memset(to, element, *stream))
            launch_fill(to.data, to.layout, element, *stream);
    });
}

}  // namespace interop
