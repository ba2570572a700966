// An engine that is fed by hand, so that it can be tested with no GPU.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "checker/engine/engine.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace check {
namespace {

Site at(int line) {
    static auto& frames = *new std::map<int, Frame>;
    const Name name = intern("trace");
    const Frame& frame =
        frames.try_emplace(line, nullptr, name, line, name, Origin::program).first->second;
    return {&frame, &frame};
}

Order::Stream& stream_of(Engine& engine, Key key) {
    if (Order::Stream* stream = engine.order.find(key)) return *stream;
    throw nb::key_error("the stream is not open");
}

// Each touch is (begin, end, effect, dense, sure).
using Touches = std::vector<std::tuple<uintptr_t, uintptr_t, Effect, bool, bool>>;

void run(Engine& self, Key stream, const std::string& name, int line, const Touches& touches,
         uint64_t call) {
    Work work{intern(name), nullptr, {}, call};
    for (const auto& [begin, end, effect, dense, sure] : touches)
        work.touches.push_back({{begin, end}, effect, dense, sure});
    self.run(work, stream_of(self, stream), at(line));
}

void allocate(Engine& self, uintptr_t start, size_t size, int line, Key home, bool maybe_divided,
              bool is_pinned) {
    self.memory.allocate({{start, start + size},
                          intern("trace"),
                          at(line),
                          home,
                          maybe_divided,
                          is_pinned ? Host::pinned : Host::none});
}

}  // namespace

void bind_trace(nb::module_& module) {
    nb::enum_<StreamKind>(module, "StreamKind")
        .value("legacy", StreamKind::legacy)
        .value("per_thread", StreamKind::per_thread)
        .value("blocking", StreamKind::blocking)
        .value("non_blocking", StreamKind::non_blocking);
    nb::enum_<Effect>(module, "Effect")
        .value("unknown", Effect::unknown)
        .value("reads", Effect::reads)
        .value("writes", Effect::writes)
        .value("allocates", Effect::allocates);

    nb::class_<Engine>(module, "Trace")
        .def(nb::init<std::string>(), "folder"_a)
        .def("open", [](Engine& self, Key stream, Key context,
                        StreamKind kind) { self.order.open(stream, context, kind); })
        .def("close", [](Engine& self, Key stream) { self.order.close(stream); })
        .def("record", [](Engine& self, Key event,
                          Key stream) { self.order.record(event, stream_of(self, stream)); })
        .def("wait", [](Engine& self, Key stream,
                        Key event) { self.order.wait(stream_of(self, stream), event); })
        .def("record_context", [](Engine& self, Key event,
                                  Key context) { self.order.record_context(event, context); })
        .def("wait_context",
             [](Engine& self, Key context, Key event) { self.order.wait_context(context, event); })
        .def("sync_stream",
             [](Engine& self, Key stream) {
                 self.learn(self.order.of_stream(stream_of(self, stream)));
             })
        .def("sync_event", [](Engine& self, Key event) { self.learn(self.order.of_event(event)); })
        .def("sync_context",
             [](Engine& self, Key context) { self.learn(self.order.of_context(context)); })
        .def("allocate", allocate, "start"_a, "size"_a, "line"_a, "home"_a = 0,
             "maybe_divided"_a = false, "is_pinned"_a = false)
        .def("adopt",
             [](Engine& self, uintptr_t start, size_t size) {
                 Block block{{start, start + size}, intern("trace")};
                 block.reused_unseen = true;
                 return self.memory.adopt(std::move(block));
             })
        .def("free", [](Engine& self, uintptr_t start,
                        int line) { self.memory.free(start, intern("trace"), at(line)); })
        .def("free_on_stream",
             [](Engine& self, uintptr_t start, size_t size, Key stream, int line) {
                 self.free_on_stream({{start, start + size}, intern("the driver")}, intern("free"),
                                     stream_of(self, stream), at(line));
             })
        .def("hand_over",
             [](Engine& self, uintptr_t start, size_t size, int line) {
                 self.memory.hand_over({{start, start + size},
                                        at(line),
                                        intern("cupy"),
                                        intern("DLPack"),
                                        intern("torch")});
             })
        .def("run", run, "stream"_a, "name"_a, "line"_a, "touches"_a, "call"_a = 0)
        .def("flush", [](Engine& self) { self.flush(); })
        .def("size", [](Engine& self) { return self.memory.records() + self.order.lanes(); });
}

}  // namespace check
