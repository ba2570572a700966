// The streams that use a block.
#pragma once

#include "core/base/small_vector.h"
#include "core/cuda/fence.h"
#include "core/cuda/stream.h"

namespace interop {

// What a user may do, and so what must wait for it.
enum class Access : uint8_t {
    keep,   // only the free
    read,   // writes too
    write,  // everything
};

struct User {
    Ref<Stream> stream;
    Access access;
};
using Users = SmallVector<User, 2>;
// Past this many, further streams are left to the context fence.
constexpr size_t max_users = 16;

// Whether we wait for it at all: with ordering="declared", one on an unknown stream is the
// caller's.
inline bool is_covered(const Stream& stream) {
    return stream.tied() || ordering != Ordering::declared;
}

// Whether one of these users can only be covered by this context's fence. The fence then stands in
// for all of them, which matters for the legacy stream: an event recorded there would make every
// blocking stream wait for every other.
bool needs_fence(const Users& users, const Context& context, const Stream* except = nullptr);

// Makes `consumer`, or the host, wait for the work that these users have queued.
void wait_for(const Users& users, Stream& consumer);
void wait_on_host(const Users& users);
// Marks behind those that have not finished. Nothing if a capture or a deferral is in the way, or
// it takes a fence that blocks and may not.
std::optional<Marks> mark_now(const Users& users, bool may_block);

}  // namespace interop
