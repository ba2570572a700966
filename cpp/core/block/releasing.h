// All that a block asks of the release queue, which is above it. release/releases.cpp answers.
#pragma once

namespace interop {

class Allocation;

namespace releasing {

// Its last share is gone.
void begin(Allocation& block) noexcept;
// The same, on a thread that may not call the driver.
void begin_later(Allocation& block) noexcept;
// Its turn has come on a thread that has the interpreter.
void resume(Allocation& block) noexcept;
// Its release need not wait for anything.
void skip_users(Allocation& block);

}  // namespace releasing
}  // namespace interop
