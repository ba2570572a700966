// The helper thread, which finishes what no call of the program's would. It starts when first
// needed, and sleeps while there is nothing to watch.
#pragma once

namespace interop::helper {

// Has it run the queued tasks.
void wake() noexcept;
// Has it call `round` every few milliseconds, until that has answered false for a while.
void watch(bool (*round)() noexcept) noexcept;
// Once `exiting` is set, it starts nothing more.
void wait_until_idle() noexcept;

}  // namespace interop::helper
