// CPython as the core's embedder: the GIL, queued tasks, and shutdown.
#include "_bindings/runtime/python.h"

#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <unistd.h>

namespace interop {

void sleep_forever() {
    for (;;) pause();
}

namespace {

// Pending calls run on the main thread alone, which may be blocked for good. So work that another
// thread queues goes to a helper thread, started when first needed.
class Helper {
public:
    void wake() noexcept {
        if (!started_.exchange(true) && !start()) started_ = false;
        if (!wanted_.exchange(true)) sem_post(&signal_);
    }

    void reset() noexcept {
        started_ = wanted_ = busy_ = false;
        sem_init(&signal_, 0, 0);
    }

    // Once `exiting` is set, the helper takes the GIL no more.
    void wait_until_idle() noexcept {
        for (int waited = 0; busy_ && waited < 1000; ++waited)
            blocking([] { return usleep(1000); });
    }

private:
    bool start() noexcept {
        sigset_t all, old;
        sigfillset(&all);
        pthread_sigmask(SIG_SETMASK, &all, &old);
        pthread_t thread;
        const auto main = [](void* self) -> void* { static_cast<Helper*>(self)->serve(); };
        const bool started = !pthread_create(&thread, nullptr, main, this);
        pthread_sigmask(SIG_SETMASK, &old, nullptr);
        if (started) pthread_detach(thread);
        return started;
    }

    [[noreturn]] void serve() {
        for (;;) {
            if (sem_wait(&signal_)) continue;
            busy_ = true;
            wanted_ = false;
            if (!exiting && !tasks.empty()) {
                PyGILState_STATE state = parked_at_shutdown(PyGILState_Ensure);
                run_tasks();
                PyGILState_Release(state);
            }
            busy_ = false;
        }
    }

    sem_t signal_;
    std::atomic<bool> started_{false}, wanted_{false}, busy_{false};
} helper;

pthread_t main_thread;
std::atomic<bool> call_pending{false};

struct Python final : Embedder {
    bool holds_lock() noexcept override {
        PyThreadState* holder = _PyThreadState_UncheckedGet();
        return holder && holder == PyGILState_GetThisThreadState();
    }

    void wake() noexcept override {
        if (!pthread_equal(pthread_self(), main_thread)) return helper.wake();
        if (call_pending.exchange(true)) return;
        const auto pick_up = [](void*) { return call_pending = false, run_tasks(), 0; };
        if (Py_AddPendingCall(pick_up, nullptr)) {
            call_pending = false;
            helper.wake();
        }
    }

    void wake_elsewhere() noexcept override { helper.wake(); }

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
        work(argument);
        PyErr_Restore(type, value, traceback);
    }

    void collect_garbage() override { call(nb::module_::import_("gc").attr("collect")); }

    void warn(const std::string& message) noexcept override {
        const auto issue = [&] {
            return PyErr_WarnFormat(cleanup_warning, 1, "%s", message.c_str());
        };
        if (parked_at_shutdown(issue)) PyErr_WriteUnraisable(nullptr);
    }

    bool library_is_capturing(int device) override {
        return truth(hook(NAME("library_is_capturing"), nb::int_(device)));
    }
} python;

}  // namespace

void bind_interpreter(nb::module_& module) {
    embedder = &python;
    helper.reset();
    main_thread =
        nb::cast<pthread_t>(nb::module_::import_("threading").attr("main_thread")().attr("ident"));
    pthread_atfork(nullptr, nullptr, [] {
        helper.reset();
        main_thread = pthread_self();
        call_pending = false;
    });

    module.def("connect", [scope = nb::handle(module)](nb::handle callbacks) {
        hooks = callbacks.inc_ref().ptr();
        install_shortcuts(scope);
    });
    module.def("shut_down", [] {
        run_tasks();
        exiting = true;
        helper.wait_until_idle();
    });
    module.def(
        "call_paused",
        [](nb::handle function, nb::tuple arguments, nb::dict keywords) -> Any {
            const Paused paused;
            return checked(parked_at_shutdown(
                [&] { return PyObject_Call(function.ptr(), arguments.ptr(), keywords.ptr()); }));
        },
        "Calls it, while this thread's releases only queue their Python work.");
}

}  // namespace interop
