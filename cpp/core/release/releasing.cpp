#include "core/block/releasing.h"

#include "core/release/queue.h"

namespace interop::releasing {

void begin(Allocation& block) noexcept { releases.release(block); }
void begin_later(Allocation& block) noexcept { releases.release_later(block); }
void resume(Allocation& block) noexcept { releases.resume_queued(block); }
void skip_users(Allocation& block) { releases.skip_users(block); }

}  // namespace interop::releasing
