// Sees the host's accesses to pinned memory, through the protection that HostPages gives its pages.
// Managed memory counts as pinned here. A program that has no race must not notice.
#pragma once

#include "checker/watch/shared_object.h"
#include "checker/watch/watch.h"

namespace check {

// Elsewhere we cannot step over an instruction.
#ifdef __x86_64__
inline constexpr bool can_watch_host = true;
#else
inline constexpr bool can_watch_host = false;
#endif

// watching.cpp. Steps into the C library's calls that a protected page would disturb, for the rest
// of the process. Call it without the GIL. Returns as replace_everywhere() does.
std::vector<std::string> intercept_c_library();
// We take no signal until the program first pins memory.
void note_pinned(Range range);
bool has_pinned();
// Takes no lock. False only if none of the bytes was ever pinned.
bool may_be_pinned(Range range);
// Around each watched call of the driver, whose own accesses are in order.
void enter_driver();
void leave_driver();

// traps.cpp
inline thread_local bool is_in_driver = false;
// Puts our handlers in front of the program's.
void take_signals();
// Protects the pages again that a trap has left open, for this thread's call of the driver or for a
// long run of harmless accesses.
void close_after_traps();

// What libraries get in place of the C library's functions.
void add_signal_calls(std::vector<Replacement>& replacements);  // traps.cpp
void add_system_calls(std::vector<Replacement>& replacements);  // system_calls.cpp

}  // namespace check
