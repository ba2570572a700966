// The stacks from which tracked memory was asked for. Each is known by a number, from 1.
#ifdef INTEROP_READS_FRAMES
#include "common/frames.h"
#else
#include "bindings/resources/public_frames.h"
#endif
// After Python's own headers.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <pthread.h>

#include <map>

#include "bindings/resources/resource.h"

namespace interop {
namespace {

constexpr size_t max_depth = 12;
using Stack = std::vector<std::pair<frames::Reader::File, int>>;

struct Stacks {
    frames::Reader reader;
    std::map<Stack, uint32_t> numbers;
    std::vector<const Stack*> by_number;
    Stack scratch;
};

std::mutex mutex;

Stacks& stacks() {
    static auto& made = *new Stacks;
    return made;
}

void unlock() { mutex.unlock(); }
[[maybe_unused]] const int fork_handlers = pthread_atfork([] { mutex.lock(); }, unlock, unlock);

Any stack_of(uint32_t number) {
    const Stack* stack = nullptr;
    if (Lock lock(mutex); number) stack = stacks().by_number.at(number - 1);
    nb::list lines;
    for (const auto& [file, line] : stack ? *stack : Stack()) {
        const nb::object name =
            checked(PyUnicode_DecodeUTF8(file->data(), file->size(), "surrogatepass"));
        lines.append(nb::str("{}:{}").format(name, line));
    }
    return nb::tuple(lines);
}

}  // namespace

uint32_t find_call_site() {
    Lock lock(mutex);
    auto& [reader, numbers, by_number, stack] = stacks();
    stack.clear();
    reader.for_each([&stack = stack](frames::Reader::File file, int line) {
        stack.emplace_back(file, line);
        return stack.size() < max_depth;
    });
    if (stack.empty()) return 0;
    const auto [entry, is_new] = numbers.try_emplace(stack, by_number.size() + 1);
    if (is_new) by_number.push_back(&entry->first);
    return entry->second;
}

void bind_stacks(nb::module_& module) {
    module.attr("STACK_DEPTH") = max_depth;
    module.def("stack_of", stack_of, "Its lines as file:line, innermost first. 0 has none.");
    module.def("set_library_paths", [](std::vector<std::string> paths) {
        Lock lock(mutex);
        stacks().reader.set_library_paths(std::move(paths));
    });
}

}  // namespace interop
