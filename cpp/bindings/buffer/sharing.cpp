// The steps from which interop/sharing builds its handles and its rings.
#include <nanobind/stl/pair.h>

#include "common/observer.h"
#include "core/block/names.h"
#include "core/block/signals.h"
#include "core/block/words.h"
#include "core/release/releases.h"
#include "bindings/buffer/buffer.h"

namespace interop {
namespace {

std::string to_string(const nb::bytes& name) { return {name.c_str(), name.size()}; }

struct Memory {
    nb::object keeper;
};
// Its bases end in reverse, so the memory outlasts the word.
struct KeptWord : Memory, Word {
    KeptWord(uintptr_t address, uint64_t now, uint32_t later, nb::object keeper)
        : Memory{std::move(keeper)}, Word(reinterpret_cast<uint64_t*>(address), now, later) {}
};

// No Python code runs in these, so Ctrl-C cannot leave a word unwritten or a lock held.
void bind_words(nb::module_& module) {
    nb::class_<KeptWord>(module, "Word",
                         "A shared word that is `now` at once, and `later` at write() or its end.")
        .def(nb::init<uintptr_t, uint64_t, uint32_t, nb::object>(), "address"_a, "now"_a, "later"_a,
             "keeper"_a)
        .def_prop_rw(
            "later", [](const KeptWord& self) { return self.later; },
            [](KeptWord& self, uint32_t value) { self.later = value; })
        .def(
            "write",
            [](KeptWord& self, const PyStream* on) { self.write(on ? &*on->open() : nullptr); },
            "stream"_a.none() = nb::none());
    nb::class_<SharedLock>(module, "SharedLock", "A lock in 64 bytes of shared memory.")
        .def(
            "__init__",
            [](SharedLock* self, uintptr_t address, bool is_new) {
                new (self) SharedLock(reinterpret_cast<void*>(address), is_new);
            },
            "address"_a, "is_new"_a)
        .def("__enter__", &SharedLock::lock)
        .def(
            "__exit__", [](SharedLock& self, nb::args) { self.unlock(); },
            nb::sig("def __exit__(self, *args: object) -> None"));
    module.def(
        "saw_word",
        [](uintptr_t address, uint32_t value) {
            observe(Sight::saw_word, reinterpret_cast<void*>(address), value);
        },
        "Tells the checker that the host has seen a stream write this value.");
    module.def("poll", [] { releases::poll(); }, "Hands back what has finished.");
}

}  // namespace

void bind_sharing(nb::module_& module) {
    bind_words(module);
    module.def(
        "name_block",
        [](const Buffer& buffer, nb::bytes proposed) {
            const std::string name = name_block(*buffer.peek().block, to_string(proposed));
            return nb::bytes(name.data(), name.size());
        },
        "The name under which find_named() gives this memory for as long as it has a share.");
    module.def("find_named", [](nb::bytes name) -> Any {
        Ref<Allocation> block = find_named(to_string(name));
        if (!block) return nb::none();
        const size_t size = block->size;
        return make_buffer(std::move(block), size);
    });
    module.def("board_descriptor", board_descriptor);
    module.def("signal_after_writers", [](const Buffer& buffer) {
        const View view = buffer.open();
        releases::poll();
        const Signal signal = signal_after_writers(*view.block);
        return std::pair(signal.slot, signal.value);
    });
    module.def("await_signal", [](const Buffer& buffer, const PyStream& stream, int board,
                                  std::pair<uint32_t, uint32_t> signal, int peer) {
        await_signal(*buffer.open().block, *stream.open(), board, {signal.first, signal.second},
                     peer);
    });
}

}  // namespace interop
