// Ctrl-C during cleanup.
//
// Python raises KeyboardInterrupt in whatever code the main thread runs next. If that is cleanup,
// which has no caller to raise to, the interrupt is kept and raised again in the program's code.
#pragma once

#include "bindings/runtime/python.h"

namespace interop::interrupts {

// True if the error was an interrupt or an exit on the main thread, and has been kept.
bool keep(const nb::python_error& error) noexcept;
// The same for the exception that is being handled, of whatever type.
bool keep_current() noexcept;
// The same for Python's error indicator, which is then cleared.
bool keep_raised() noexcept;

// Runs the signals' handlers, and keeps what they raise. Whether anything is kept.
bool is_pending() noexcept;

// Around cleanup: a kept interrupt is not raised inside. Calls nest.
void begin_cleanup() noexcept;
void end_cleanup() noexcept;

// Around code that must run to its end: the first Ctrl-C waits, and a second gets through.
void hold() noexcept;
void allow() noexcept;

}  // namespace interop::interrupts
