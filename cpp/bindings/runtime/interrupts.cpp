#include "bindings/runtime/interrupts.h"

#include <signal.h>

namespace interop::interrupts {
namespace {

// Only the main thread touches these.
PyObject* kept = nullptr;
int cleanups = 0, holds = 0;
struct sigaction programs_handler;
volatile sig_atomic_t struck = false;

void raise_soon() noexcept {
    const auto raise_kept = [](void*) {
        if (cleanups || !kept) return 0;
        const nb::object error = nb::steal(std::exchange(kept, nullptr));
        PyErr_SetObject(reinterpret_cast<PyObject*>(Py_TYPE(error.ptr())), error.ptr());
        return -1;
    };
    if (kept && !cleanups) Py_AddPendingCall(raise_kept, nullptr);
}

void keep_any(const nb::python_error& error) noexcept {
    if (!kept) kept = error.value().inc_ref().ptr();
    raise_soon();
}

// Whatever a signal's handler raises is meant for the program.
void run_signal_handlers() noexcept {
    if (parked_at_shutdown(PyErr_CheckSignals)) keep_any(nb::python_error());
}

void note_ctrl_c(int) {
    struck = true;
    sigaction(SIGINT, &programs_handler, nullptr);
}

}  // namespace

bool keep(const nb::python_error& error) noexcept {
    if (!on_main_thread() || !embedder->holds_lock() || error.matches(PyExc_Exception))
        return false;
    keep_any(error);
    return true;
}

bool keep_current() noexcept {
    try {
        throw;
    } catch (const nb::python_error& error) {
        return keep(error);
    } catch (...) {
        return false;
    }
}

bool keep_raised() noexcept {
    nb::python_error error;
    if (keep(error)) return true;
    error.restore();
    return false;
}

bool is_pending() noexcept {
    if (!on_main_thread()) return false;
    const nb::error_scope propagating;
    run_signal_handlers();
    return kept;
}

void begin_cleanup() noexcept { cleanups += on_main_thread(); }

void end_cleanup() noexcept {
    if (!on_main_thread() || !cleanups) return;
    --cleanups;
    raise_soon();
}

void hold() noexcept {
    if (!on_main_thread() || holds++) return;
    struct sigaction ours{};
    ours.sa_handler = note_ctrl_c;
    ours.sa_flags = SA_RESTART | SA_ONSTACK;
    sigaction(SIGINT, &ours, &programs_handler);
    run_signal_handlers();
}

void allow() noexcept {
    if (!on_main_thread() || !holds || --holds) return;
    struct sigaction found;
    sigaction(SIGINT, &programs_handler, &found);
    if (found.sa_handler != note_ctrl_c) sigaction(SIGINT, &found, nullptr);  // it has a new one
    if (!struck) return;
    struck = false;
    ::raise(SIGINT);
    run_signal_handlers();
}

}  // namespace interop::interrupts
