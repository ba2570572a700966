// Hears of every graph capture in the process, whoever makes it.
//
// CUDA has no way to ask whether any capture is open, and a fence ruins all that are. But each of
// the driver's entry points calls through a pointer in its data, and we replace those of the calls
// that begin and end one. Where the driver is built otherwise, only the libraries' word is left.
#pragma once

namespace interop {

// `library` is the driver's handle from dlopen().
void hook_captures(void* library) noexcept;
// Of those that began after that call.
bool intercepts_every_capture() noexcept;

}  // namespace interop
