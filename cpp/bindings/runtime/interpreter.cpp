// CPython as the core's embedder: the GIL, queued tasks, and shutdown.
#include "bindings/runtime/python.h"
#include "core/cuda/capture_hooks.h"
#include "core/cuda/exclusion.h"

#include <pthread.h>
#include <unistd.h>

#include "bindings/runtime/interrupts.h"
#include "core/base/helper.h"

namespace interop {

void sleep_forever() {
    for (;;) pause();
}

namespace {

std::thread::id main_thread;

// Runs at the main thread's next bytecode. That thread may be blocked for good.
class PendingCall {
public:
    bool request(void (*work)()) noexcept {
        if (work_.exchange(work)) return true;
        const auto pick_up = [](void* self) {
            if (const auto work = static_cast<PendingCall*>(self)->work_.exchange(nullptr)) work();
            return 0;
        };
        if (!Py_AddPendingCall(pick_up, this)) return true;
        forget();
        return false;
    }
    void forget() noexcept { work_ = nullptr; }

private:
    std::atomic<void (*)()> work_{nullptr};
} pending_tasks, pending_fence;

bool has_frames(const PyThreadState& state) {
#if PY_VERSION_HEX < 0x030D0000
    return state.cframe->current_frame;
#else
    return state.current_frame;
#endif
}

PyThreadState* attached_thread() {
#if PY_VERSION_HEX >= 0x030D0000
    return PyThreadState_GetUnchecked();
#else
    return _PyThreadState_UncheckedGet();
#endif
}

struct Python final : Embedder {
    bool holds_lock() noexcept override {
        PyThreadState* holder = attached_thread();
        return holder && holder == PyGILState_GetThisThreadState();
    }

    void wake() noexcept override {
        if (!on_main_thread() || !pending_tasks.request(run_tasks)) helper::wake();
    }

    void enter(void (*work)(void*), void* argument) noexcept override {
        const PyGILState_STATE state = parked_at_shutdown(PyGILState_Ensure);
        work(argument);
        PyGILState_Release(state);
    }

    bool will_relock() noexcept override {
        if (exiting || in_foreign_hook || holds_lock()) return false;
        const PyThreadState* own = PyGILState_GetThisThreadState();
        return own && has_frames(*own);
    }

    size_t references(const void* object) noexcept override {
#ifdef Py_GIL_DISABLED
        return Py_REFCNT(static_cast<PyObject*>(const_cast<void*>(object)));
#else
        return __atomic_load_n(&static_cast<const PyObject*>(object)->ob_refcnt, __ATOMIC_RELAXED);
#endif
    }

    uint32_t call_site() override { return find_call_site(); }

    bool drop_if_shared(void* held) noexcept override {
        auto* object = static_cast<PyObject*>(held);
        if (!holds_lock() || Py_REFCNT(object) < 2) return false;
        Py_DECREF(object);
        return true;
    }

    void* unlock() noexcept override { return entered() ? PyEval_SaveThread() : nullptr; }

    void relock(void* state) noexcept override {
        parked_at_shutdown([&] { PyEval_RestoreThread(static_cast<PyThreadState*>(state)); });
    }

    void run(void (*work)(void*), void* argument) noexcept override {
        PyObject *type, *value, *traceback;  // a release may happen while an exception propagates
        PyErr_Fetch(&type, &value, &traceback);
        // An owner's finalizer may call CUDA, at a moment that the program did not choose.
        const RelaxedIfStarted relaxed;
        interrupts::begin_cleanup();
        work(argument);
        interrupts::end_cleanup();
        PyErr_Restore(type, value, traceback);
    }

    bool keep_interrupt() noexcept override { return interrupts::keep_current(); }
    bool is_interrupted() noexcept override { return entered() && interrupts::is_pending(); }
    void hold_interrupts() noexcept override { interrupts::hold(); }
    void allow_interrupts() noexcept override { interrupts::allow(); }

    bool is_view_in_use(const void* witness) override {
        const nb::object object = nb::borrow(static_cast<PyObject*>(const_cast<void*>(witness)));
        return PyObject_HasAttr(object.type().ptr(), NAME("_interop_is_in_use")) &&
               truth(call_method(NAME("_interop_is_in_use"), {object.ptr()}));
    }

    void collect_garbage() override {
        call(nb::module_::import_("gc").attr("collect"));
        // A library's cache is freed with calls that a capture forbids.
        if (!deferring() && !Exclusion::any(Exclusion::capture)) hook(NAME("empty_caches"));
    }

    void warn(const std::string& message) noexcept override {
        const auto issue = [&] {
            return PyErr_WarnFormat(cleanup_warning, 1, "%s", message.c_str());
        };
        if (parked_at_shutdown(issue) && !interrupts::keep_raised()) PyErr_WriteUnraisable(nullptr);
    }

    void caution(const char* message) override {
        if (!entered()) return report_failure(message);
        if (parked_at_shutdown([&] { return PyErr_WarnEx(PyExc_RuntimeWarning, message, 1); }))
            throw nb::python_error();
    }

    bool library_is_capturing(int device) override {
        return truth(hook(NAME("library_is_capturing"), nb::int_(device)));
    }

    // Between two bytecodes, the main thread is inside no library's call. A fence there is as safe
    // as those that its own calls take.
    void fence_unasked(void (*fence)(), std::thread::id caller) override {
        if (intercepts_every_capture() || !truth(hook(NAME("library_hides_captures"))))
            return fence();
        if (caller == main_thread) pending_fence.request(fence);
    }
} python;

}  // namespace

bool on_main_thread() noexcept { return std::this_thread::get_id() == main_thread; }

void bind_interpreter(nb::module_& module) {
    embedder = &python;
    main_thread = std::thread::id(
        nb::cast<pthread_t>(nb::module_::import_("threading").attr("main_thread")().attr("ident")));
    pthread_atfork(nullptr, nullptr, [] {
        main_thread = std::this_thread::get_id();
        pending_tasks.forget();
        pending_fence.forget();
    });

    module.def("connect", [scope = nb::handle(module)](nb::handle callbacks) {
        hooks = callbacks.inc_ref().ptr();
        show_builtins(scope);
    });
    module.def("shut_down", [] {
        run_tasks();
        exiting = true;
        helper::wait_until_idle();
    });
    module.def(
        "call_paused",
        [](nb::handle function, nb::typed<nb::tuple, nb::object, nb::ellipsis> arguments,
           nb::typed<nb::dict, nb::str, nb::object> keywords) -> Any {
            const Paused paused;
            return checked(parked_at_shutdown(
                [&] { return PyObject_Call(function.ptr(), arguments.ptr(), keywords.ptr()); }));
        },
        "Calls it, while this thread's releases only queue their Python work.");
}

}  // namespace interop
