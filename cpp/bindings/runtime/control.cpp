// Process-wide settings and calls.
#include "common/observer.h"
#include "bindings/runtime/docstrings.h"
#include "core/copy/thread_pool.h"
#include "core/cuda/capture_hooks.h"
#include "core/cuda/capture_notice.h"
#include "core/cuda/fence.h"
#include "core/release/releases.h"
#include "bindings/runtime/python.h"

namespace interop {
namespace {

struct Deferral {
    std::optional<Exclusion> exclusion{Exclusion::deferral};
};

Ordering to_ordering(nb::handle name) {
    if (name.equal(nb::str("auto"))) return Ordering::automatic;
    if (name.equal(nb::str("context"))) return Ordering::context;
    if (name.equal(nb::str("declared"))) return Ordering::declared;
    fail("ordering must be 'auto', 'context' or 'declared', not ", repr_of(name));
}

bool is_auto(nb::handle value) {
    return PyUnicode_Check(value.ptr()) && value.equal(nb::str("auto"));
}

size_t to_threads(nb::handle threads) {
    if (is_auto(threads)) return usual_copy_threads;
    const size_t count = to_size(threads, "max_copy_threads");
    if (!count) fail("max_copy_threads must be at least 1, which is the calling thread");
    return count;
}

void configure(nb::handle order, nb::handle bytes, nb::handle threads) {
    const Ordering chosen = order.is_none() ? ordering.load() : to_ordering(order);
    const size_t copiers = threads.is_none() ? most_copy_threads.load() : to_threads(threads);
    if (!bytes.is_none()) releases::set_max_held_bytes(to_bytes(bytes, "max_held_bytes"));
    most_copy_threads = copiers;
    if (chosen != ordering) releases::poll_all();  // what has been released goes by the old rule
    ordering = chosen;
    releases::poll();
}

}  // namespace

void bind_control(nb::module_& module) {
    module.def("drain", [] { releases::drain(); }, doc::drain);
    module.def("configure", configure, nb::kw_only(), "ordering"_a = nb::none(),
               "max_held_bytes"_a = nb::none(), "max_copy_threads"_a = nb::none(), doc::configure);
    module.def("set_cpu_quota", [](size_t cores) {
        most_copy_threads = usual_copy_threads =
            std::clamp<size_t>(cores, 1, most_useful_copy_threads);
    });
    module.def("copy_threads", [] { return Cores().threads(); });
    nb::class_<Deferral>(module, "Deferral", "Defers cleanup until it is ended or dropped.")
        .def(nb::init<>())
        .def("end", [](Deferral& self) {
            self.exclusion.reset();
            if (!deferring()) releases::poll_all();
        });
    nb::class_<CaptureNotice>(module, "CaptureNotice", "Made just before a graph capture begins.")
        .def(nb::init<>())
        .def("begun", [](CaptureNotice& self,
                         uintptr_t stream) { self.begun(reinterpret_cast<CUstream>(stream)); })
        .def("end", &CaptureNotice::end);
    module.def(
        "set_observer", [](uintptr_t function) { observer = reinterpret_cast<Observer>(function); },
        "Takes the address of an interop::Observer.");
    module.def(
        "wait_for_gpu",
        [](int device) {
            const Event event(Context::on(device));
            {
                const NoCapture granted(event.context);
                if (!granted) return;
                record_fence(event, granted);
            }
            event.wait_on_host();
        },
        "Waits for all its queued work, unless a graph capture or defer_cleanup() forbids that.");
    module.def("intercepts_every_capture", intercepts_every_capture);
    module.def("event_count", [] { return events_created.load(); });
    module.def("unreturned", unreturned);
    module.def("device_count", device_count);
    module.def("why_gpu_is_unusable", [] { return nb::str(why_gpu_is_unusable().c_str()); });
    module.def("cuda_is_running", cuda_is_running);
    module.def("has_context", [] {
        CUcontext current = nullptr;
        if (cuda_is_running()) CU(cuCtxGetCurrent, &current);
        return current != nullptr;
    });
    module.def(
        "check_size", [](nb::handle size, const char* what) { return to_bytes(size, what); },
        "size"_a.none(), "what"_a = "size");
    module.def("require_gpu", load_driver);
    module.def(
        "current_device",
        [](nb::handle device_id) {
            const int device = to_device(device_id);
            return device < 0 ? Context::on(-1).device : require_device(device);
        },
        "device_id"_a = nb::none(), "Checks `device_id`, or finds the current device for None.");
}

}  // namespace interop
