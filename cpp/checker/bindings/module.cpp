// interop._check._engine: what the Python side needs in order to watch this process.
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unordered_map.h>
#include <nanobind/stl/vector.h>
#include <pthread.h>

#include <utility>

#include "checker/host/host.h"
#include "checker/watch/calls.h"
#include "checker/watch/kernels.h"
#include "common/observer.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace check {

void bind_leases(nb::module_& module);
void bind_provoking(nb::module_& module);
void bind_trace(nb::module_& module);

namespace {

// There is one engine for the life of the process, since the driver's threads may still call it.
void make_engine() {
    Watched::engine = new Engine("");
    Watched::engine->pages.open(HostPages::everything);
    const auto unlock = [] { names_mutex.unlock(), Watched::mutex.unlock(); };
    pthread_atfork([] { Watched::mutex.lock(), names_mutex.lock(); }, unlock, unlock);
    pthread_atfork(nullptr, nullptr, [] {
        const Watched engine;
        engine->pages.drop(HostPages::everything);
        engine->others.restart();
    });
}

void restart(const std::string& folder) {
    Watched()->restart(folder);
    forget_allocations();
    forget_chunks();
    forget_graphs();
    forget_kernels(nullptr);
}

void start(const std::string& cupti, const std::string& kineto, const std::string& folder,
           std::map<std::string, Origin> origins, uintptr_t main_globals, bool is_late) {
    if (Watched::is_on) throw std::runtime_error("this process is being watched already");
    const std::vector<std::string> refused = start_callbacks(cupti, kineto);
    if (!Watched::engine) make_engine();
    set_origins({std::move(origins), main_globals});
    const std::vector<std::string> unpatched = intercept_c_library();
    Watched::is_late = is_late;
    // Before the restart: a thread may still be recording work from the last check, and we must
    // then see its wait for that work too.
    Watched::is_on = true;
    restart(folder);
    for (const std::string& call : refused) note_fault("the calls of " + call);
    for (const std::string& why : unpatched) {
        note_unseen("the system calls of " + why);
        Watched()->pages.spare_neighbours();
    }
    Watched()->pages.close(HostPages::everything);
}

void stop() {
    if (!Watched::is_on.exchange(false)) return;
    Watched::is_late = false;
    Watched()->pages.open(HostPages::everything);
    restart("");
}

Key as_libraries_know_it(Key stream) { return stream > 2 ? stream : default_stream; }

void allocated(uintptr_t start, size_t bytes, Name pool, Key home) {
    if (!Watched::is_on) return;
    discover(start);
    Block block{{start, start + bytes}, pool, current_site(), home};
    block.reused_on = home;
    note_torch_allocation(block.range);
    Watched()->allocate(std::move(block));
}

// A pool's block that may be older than the check.
void found(uintptr_t start, size_t bytes, const std::string& pool, std::optional<Key> stream) {
    if (!Watched::is_late) return;
    discover(start);
    Block block{{start, start + bytes}, intern(pool)};
    if (stream) block.reused_on = as_libraries_know_it(*stream);
    Watched()->memory.adopt(std::move(block));
}

void freed(uintptr_t start, const std::string& pool) {
    if (!Watched::is_on) return;
    const Site site = current_site();
    const Name name = intern(pool);
    Watched()->memory.free(start, name, site);
}

void handed_over(HandOver hand_over) {
    discover(hand_over.range.begin);
    hand_over.site = current_site();
    Watched()->memory.hand_over(hand_over);
}

// As on_stream(), outside any call of the driver. It does nothing if no context is current.
template <class Act>
void on_librarys_stream(Key handle, Act act) {
    CUcontext context = nullptr;
    if (DRIVER(cuCtxGetCurrent, &context) || !context) return;
    on_stream({nullptr, nullptr, context, false}, reinterpret_cast<CUstream>(handle), act);
}

void handed_over_by_library(uintptr_t start, size_t bytes, const std::string& producer,
                            const std::string& protocol, std::optional<std::string> consumer,
                            bool is_a_look, std::optional<Key> writer, std::vector<Key> readers) {
    HandOver made{{start, start + bytes}, {}, intern(producer), intern(protocol)};
    made.consumer = consumer ? intern(*consumer) : nullptr;
    made.is_a_look = is_a_look;
    for (const Key reader : readers) made.readers.push_back(as_libraries_know_it(reader));
    if (writer) {
        on_librarys_stream(*writer, [&](Engine& engine, const Order::Stream& stream) {
            made.written = std::make_shared<Clock>(engine.order.before_next(stream));
        });
    }
    handed_over(std::move(made));
}

// Its producer has just made `reader` wait for the work that is still writing the array.
void note_writer(uintptr_t start, size_t bytes, Key reader) {
    on_librarys_stream(reader, [&](Engine& engine, const Order::Stream& stream) {
        engine.memory.note_writer({start, start + bytes}, stream.clock);
    });
}

int current_device() {
    CUdevice device = 0;
    DRIVER(cuCtxGetDevice, &device);
    return device;
}

void observe_interop(interop::Sight sight, const void* start, size_t bytes,
                     bool has_gaps) noexcept {
    using interop::Sight;
    static const Name interop = intern("interop");
    const Range range{key_of(start), key_of(start) + bytes};
    if (!Watched::is_on) return;
    if (sight == Sight::allocated) return allocated(range.begin, bytes, interop, 0);
    if (sight == Sight::lent) return handed_over({range, {}, nullptr, interop});
    if (sight == Sight::saw_word) return Watched()->see_word(range.begin, bytes);
    if (sight == Sight::relays_word)
        return void(relayed_wait = {CounterStep::at_least, range.begin, bytes, false});
    foretell_touch({range, sight == Sight::will_read ? Effect::reads : Effect::writes, !has_gaps});
}

// _check/roles.py has these as Role.
using RoleFields = std::tuple<int, Effect, bool, int, size_t, size_t, bool>;

void describe(Key module, const std::string& symbol, const std::vector<RoleFields>& given) {
    std::vector<Role> roles;
    for (const auto& [kind, effect, is_indirect, ndim, axes_at, itemsize, is_whole] : given)
        roles.push_back({Role::Kind(kind), effect, is_indirect, ndim, axes_at, itemsize, is_whole});
    describe_kernel(module, symbol, std::move(roles));
}

void bind_watching(nb::module_& module) {
    nb::enum_<Origin>(module, "Origin")
        .value("program", Origin::program)
        .value("package", Origin::package)
        .value("plumbing", Origin::plumbing);
    module.def("start", start, "cupti"_a, "kineto"_a, "folder"_a, "origins"_a, "main_globals"_a,
               "is_late"_a, nb::call_guard<nb::gil_scoped_release>(),
               "Watches this process, and writes its journal in `folder`.");
    module.def("flush", [] { Watched()->flush(); });
    module.def("stop", stop);
    module.def("offer_cupti", offer_cupti, nb::call_guard<nb::gil_scoped_release>());
    module.def("spare_neighbours", [] { Watched()->pages.spare_neighbours(); });
    nb::class_<Site>(module, "Line")
        .def(
            "__init__", [](Site* self) { new (self) Site(current_site()); }, "This thread's.")
        .def("give_work", [](const Site& self) { given_by = self; }, "To this thread.");
    module.def("begin_backward", begin_backward);
    module.def(
        "vouch_for_inputs",
        [](std::optional<std::vector<uintptr_t>> addresses) {
            vouched_inputs = std::move(addresses);
        },
        "addresses"_a.none());
    module.def("watch_blas_workspaces", watch_blas_workspaces);
    module.def("watch_fft_workspaces", watch_fft_workspaces);
    module.def("watch_torch_pinned_blocks", watch_torch_pinned_blocks);
    module.def("note_writer", note_writer, "start"_a, "size"_a, "reader"_a);
    module.def("is_for_cuda_12", is_for_cuda_12);
    module.def("is_still_subscribed", is_still_subscribed);
    module.def("note_unseen", [](const std::string& what) { note_unseen(what); });
    module.def("note_fault", [](const std::string& what) { note_fault(what); });
    module.def("interop_observer", [] { return key_of<interop::Observer>(observe_interop); });
    module.def("describe_kernel", describe, "module"_a, "symbol"_a, "roles"_a);
    module.def("set_housekeeping",
               [](bool is_on) { return std::exchange(is_housekeeping, is_on); });
    module.def("reserve_for_graphs", [](uintptr_t start, size_t bytes) {
        Watched()->stale_graphs.reserve({start, start + bytes});
    });
    module.def("watch_torch_blocks", watch_torch_blocks);
    module.def("watch_torch_operations", watch_torch_operations);
    module.def("stop_watching_torch_operations", stop_watching_torch_operations);
    module.def("begin_torch_probe", begin_torch_probe);
    module.def("end_torch_probe", end_torch_probe);

    module.def(
        "allocated",
        [](uintptr_t start, size_t bytes, const std::string& pool, Key stream) {
            allocated(start, bytes, intern(pool), as_libraries_know_it(stream));
        },
        "start"_a, "size"_a, "pool"_a, "stream"_a);
    module.def("found", found, "start"_a, "size"_a, "pool"_a, "stream"_a = nb::none());
    module.def("freed", freed, "start"_a, "pool"_a);
    module.def("handed_over", handed_over_by_library, "start"_a, "size"_a, "producer"_a,
               "protocol"_a, "consumer"_a.none(), "is_a_look"_a, "writer"_a.none(), "readers"_a);
    module.def("current_device", current_device);
}

}  // namespace
}  // namespace check

NB_MODULE(_engine, module) {
    nb::set_leak_warnings(false);  // arrays that are alive at exit keep their leases
    check::bind_trace(module);
    check::bind_watching(module);
    check::bind_leases(module);
    check::bind_provoking(module);
}
