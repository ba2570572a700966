// A typed, strided window that shares one allocation.
#pragma once

#include <optional>

#include "core/block/allocation.h"
#include "core/block/layout.h"

namespace interop {

struct View {
    // The start of `block`.
    static View of(Ref<Allocation> block, Layout layout);
    // Someone else's memory.
    static View over(void* first, Layout&& layout, Place place, Stream* stream, bool readonly,
                     Owner owner = {});

    // The same bytes seen differently. The result may not reach outside this view.
    View reinterpret(const DType& dtype, std::optional<Dims> shape, std::optional<Dims> strides,
                     int64_t offset) const;

    // Makes `stream` wait for the users of at least this access.
    void order(Stream& stream, Access at_least) const;
    // Makes the data current on `stream`, which becomes a user that may write unless read-only.
    void lend(Stream& stream) const;
    // Waits until the host may use the data.
    void lend_to_host() const;
    // Starts an operation on `stream`; a write also waits for readers.
    void begin_use(Stream& stream, bool write) const;

    void add_user(Stream& stream, Access access) const { block->add_user(stream, access, bytes()); }

    // Its writes have all been queued: see readiness.h.
    void mark_ready() const;
    // Where its writes end, if that is known.
    std::optional<readiness::Ready> ready() const;
    // Whether they have finished. It does not block.
    bool is_ready() const;
    // Waits for every user.
    void sync() const;

    void require_writable() const;
    // A misaligned access in a kernel is fatal for the whole context.
    bool is_aligned() const;
    void require_aligned() const;

    Kind kind() const { return block->place.kind; }
    Bytes bytes() const { return {data + layout.low, size_t(layout.high - layout.low)}; }
    Access lent_access() const { return readonly ? Access::read : Access::write; }
    // Whom an export waits for: one that may write waits for readers too.
    Access awaited_access() const { return readonly ? Access::write : Access::read; }

    Ref<Allocation> block;
    char* data = nullptr;
    Layout layout;
    bool readonly = false;
};

}  // namespace interop
