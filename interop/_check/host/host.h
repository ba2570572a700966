// Sees the host's accesses to pinned memory, through the protection that HostPages gives its pages.
// Managed memory counts as pinned here. A program that has no race must not notice.
#pragma once

#include "_check/watch/watch.h"

namespace check {

// Elsewhere we cannot step over an instruction.
#ifdef __x86_64__
inline constexpr bool can_watch_host = true;
#else
inline constexpr bool can_watch_host = false;
#endif

// watching.cpp. Nothing is set up until the program first pins memory.
void note_pinned(Range range);
bool has_pinned();
// Takes no lock. False only if none of the bytes was ever pinned.
bool may_be_pinned(Range range);
// Around each watched call of the driver, whose own accesses are in order.
void enter_driver();
void leave_driver();

// traps.cpp
inline thread_local bool is_in_driver = false;
// Puts our handlers in front of whichever the program has.
void take_signals();
// Protects the pages again that a trap has left open, for this thread's call of the driver or for a
// long run of harmless accesses.
void close_after_traps();

// The function that a library gets in place of one of the C library's, or null.
void* signal_call(std::string_view name);  // traps.cpp
void* system_call(std::string_view name);  // system_calls.cpp

}  // namespace check
