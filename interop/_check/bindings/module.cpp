// interop._check._engine: what the Python side needs in order to watch this process.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/unordered_map.h>
#include <nanobind/stl/vector.h>
#include <pthread.h>

#include "_check/watch/watch.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace check {

void bind_leases(nb::module_& module);
void bind_trace(nb::module_& module);

namespace {

void start(const std::string& cupti, const std::string& folder,
           std::vector<std::string> libraries) {
    if (Watched::engine) throw std::runtime_error("this process is being watched already");
    subscribe(cupti);
    set_library_folders(std::move(libraries));
    Watched::engine = new Engine(folder);
    const auto unlock = [] { names_mutex.unlock(), Watched::mutex.unlock(); };
    pthread_atfork([] { Watched::mutex.lock(), names_mutex.lock(); }, unlock, unlock);
    Watched::is_on = true;
}

void allocated(uintptr_t start, size_t bytes, Name pool, Key home) {
    Block block{{start, start + bytes}, pool, current_site(), home};
    note_torch_allocation(block.range);
    Watched()->memory.allocate(std::move(block));
}

void handed_over(Range range, Name producer, Name protocol, Name consumer) {
    const HandOver hand_over{range, current_site(), producer, protocol, consumer};
    Watched()->memory.hand_over(hand_over);
}

// An interop::Observer.
void observe_interop(bool is_new, const void* start, size_t bytes) noexcept {
    static const Name interop = intern("interop");
    if (!Watched::is_on) return;
    is_new ? allocated(key_of(start), bytes, interop, 0)
           : handed_over({key_of(start), key_of(start) + bytes}, nullptr, interop, nullptr);
}

void bind_watching(nb::module_& module) {
    module.def("start", start, "cupti"_a, "folder"_a, "library_folders"_a,
               "Watches this process, and writes its journal in `folder`.");
    module.def("flush", [] { Watched()->journal.flush(); });
    module.def("stop", [] { Watched::is_on = false; });
    module.def("is_still_subscribed", is_still_subscribed);
    module.def("note_unseen", [](const std::string& what) { note_unseen(what); });
    module.def("interop_observer", [] { return key_of(observe_interop); });
    module.def("watch_torch_blocks", watch_torch_blocks);
    module.def("watch_torch_operations", watch_torch_operations);
    module.def("ignore_torch_operations", ignore_torch_operations);
    module.def("stop_ignoring_torch_operations", stop_ignoring_torch_operations);
    module.def("begin_torch_probe", begin_torch_probe);
    module.def("end_torch_probe", end_torch_probe);

    module.def(
        "allocated",
        [](uintptr_t start, size_t bytes, const std::string& pool, Key stream) {
            allocated(start, bytes, intern(pool), stream > 2 ? stream : default_stream);
        },
        "start"_a, "size"_a, "pool"_a, "stream"_a);
    module.def("freed", [](uintptr_t start, const std::string& pool) {
        const Site site = current_site();
        const Name name = intern(pool);
        Watched()->memory.free(start, name, site);
    });
    module.def("handed_over", [](uintptr_t start, size_t bytes, const std::string& producer,
                                 const std::string& protocol, std::optional<std::string> consumer) {
        handed_over({start, start + bytes}, intern(producer), intern(protocol),
                    consumer ? intern(*consumer) : nullptr);
    });
}

}  // namespace
}  // namespace check

NB_MODULE(_engine, module) {
    nb::set_leak_warnings(false);  // arrays that are alive at exit keep their leases
    check::bind_watching(module);
    check::bind_leases(module);
    check::bind_trace(module);
}
