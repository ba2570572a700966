// The steps from which interop/sharing builds Buffer.share() and SharedHandle.open().
#include <nanobind/stl/pair.h>

#include "core/block/signals.h"
#include "core/block/names.h"
#include "core/release/releases.h"
#include "bindings/buffer/buffer.h"

namespace interop {
namespace {

std::string to_string(const nb::bytes& name) { return {name.c_str(), name.size()}; }

}  // namespace

void bind_sharing(nb::module_& module) {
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
