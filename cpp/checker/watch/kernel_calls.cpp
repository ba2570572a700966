// Launches. A kernel touches the blocks that the words of its parameters point into.
#include "checker/watch/calls.h"
#include "checker/watch/kernels.h"

namespace check {
namespace {

thread_local std::vector<Touch> foretold;

// A launch's arguments, which the caller has either packed or listed.
class Arguments {
public:
    Arguments(const Kernel& kernel, void** listed, void** extra)
        : kernel_(kernel), listed_(listed) {
        for (; !listed && extra && extra[0] != CU_LAUNCH_PARAM_END; extra += 2) {
            if (extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER) packed_ = static_cast<char*>(extra[1]);
        }
    }

    size_t count() const { return listed_ || packed_ ? kernel_.parameters.size() : 0; }

    // Up to eight bytes, from `at` bytes after a parameter's start. That may be in a later one.
    uint64_t word(size_t index, size_t at = 0) const {
        const size_t offset = kernel_.parameters[index].offset + at;
        while (index + 1 < count() && kernel_.parameters[index + 1].offset <= offset) ++index;
        const Kernel::Parameter& parameter = kernel_.parameters[index];
        const size_t skipped = offset - parameter.offset;
        if (skipped >= parameter.size) return 0;
        const char* start =
            packed_ ? packed_ + parameter.offset : static_cast<char*>(listed_[index]);
        uint64_t word = 0;
        parameter.size - skipped >= sizeof word
            ? std::memcpy(&word, start + skipped, sizeof word)
            : std::memcpy(&word, start + skipped, parameter.size - skipped);
        return word;
    }

private:
    const Kernel& kernel_;
    void** const listed_;
    const char* packed_ = nullptr;
};

bool could_be_address(uintptr_t word) { return word >> 24 && !(word >> 57); }
bool could_be_offset(int64_t word) { return word && word < int64_t(1) << 33; }

// The first counts only the numbers that may be offsets, and is 0 if there are none. The second
// counts the pointers too, for a kernel that reads its offsets from memory.
struct Shifts {
    Shifts(const Kernel& kernel, const Arguments& arguments) {
        const auto mix = [](uint64_t digest, uint64_t word) {
            return (digest ^ word) * 0x9E3779B97F4A7C15 | 1;
        };
        for (size_t index = 0; index < arguments.count(); ++index) {
            const auto& [_, size, role] = kernel.parameters[index];
            const uint64_t word = arguments.word(index);
            indirect = mix(indirect, word << 1);
            const bool is_number = role.kind == Role::opaque || role.kind == Role::number;
            if (is_number && size <= sizeof word && could_be_offset(word))
                direct = mix(direct, word << 1);
        }
    }

    uint64_t direct = 0, indirect = 0;
};

// An array's lengths, and then its strides in bytes, follow its pointer.
std::optional<Touch> array_touch(const Arguments& arguments, size_t index, const Role& role) {
    const uintptr_t start = arguments.word(index);
    Range range{start, start + role.itemsize};
    size_t bytes = role.itemsize;
    for (int axis = 0; axis < role.ndim; ++axis) {
        const int64_t length = arguments.word(index, role.axes_at + 8 * axis);
        const int64_t stride = arguments.word(index, role.axes_at + 8 * (role.ndim + axis));
        if (length <= 0) return {};
        (stride < 0 ? range.begin : range.end) += (length - 1) * stride;
        bytes *= stride ? length : 1;
    }
    Touch touch{range, role.effect, role.is_whole && range.end - range.begin <= bytes};
    // Its first element is then not its lowest.
    if (range.begin != start && !role.is_whole) touch.shift = start;
    return touch;
}

void add_pointer(Work& work, const Arguments& arguments, size_t index, const Role& role,
                 const Shifts& shifts) {
    const uintptr_t start = arguments.word(index);
    std::optional<Touch> touch = Touch{{start, start}, role.effect};
    if (role.ndim >= 0) touch = array_touch(arguments, index, role);
    if (role.length_index)
        touch = {
            {start, start + arguments.word(role.length_index) * role.itemsize}, role.effect, true};
    if (!touch) return;
    if (!role.is_whole) touch->shift += role.is_indirect ? shifts.indirect : shifts.direct;
    work.touches.push_back(*touch);
}

// What these two events stand for comes before the kernel's end. The first is recorded by the
// kernel when its results are ready, and the second only says that it has started.
void launched_with_events(const Call& call, const CUlaunchConfig& config, Work work) {
    const auto record = [&](CUlaunchAttributeID id) {
        for (const auto* each = config.attrs; each != config.attrs + config.numAttrs; ++each) {
            if (each->id != id) continue;
            const CUevent event = id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_EVENT
                                      ? each->value.programmaticEvent.event
                                      : each->value.launchCompletionEvent.event;
            record_event(call, event, config.hStream);
        }
    };
    record(CU_LAUNCH_ATTRIBUTE_LAUNCH_COMPLETION_EVENT);
    submit(call, config.hStream, std::move(work));
    record(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_EVENT);
}

}  // namespace

void foretell_touch(Touch touch) {
    // The last launch may not have been seen.
    if (touch.effect == Effect::writes && !foretold.empty() &&
        foretold.back().effect != touch.effect)
        foretold.clear();
    foretold.push_back(touch);
}

// Structs hold stale pointers in their unused parts. torch tells us which tensors are real; for
// other kernels, only a parameter's first word is beyond doubt.
Work kernel_work(CUfunction function, void** parameters, void** extra, Operation* operation) {
    const std::shared_ptr<const Kernel> kernel = kernel_of(function);
    Work work = begin_work(kernel->name, operation);
    work.code = key_of(function);
    if (!operation) work.maker = kernel->maker;
    if (!foretold.empty()) {
        work.touches = std::exchange(foretold, {});
        return work;
    }
    const Arguments arguments(*kernel, parameters, extra);
    const Shifts shifts(*kernel, arguments);
    work.touches.reserve(8);
    for (size_t index = 0; index < arguments.count(); ++index) {
        const auto& [_, size, role] = kernel->parameters[index];
        if (role.kind == Role::other || role.kind == Role::number) continue;
        const size_t end = role.kind == Role::opaque ? size : std::min<size_t>(size, 8);
        for (size_t at = 0; at + 8 <= end; at += 8) {
            const uintptr_t word = arguments.word(index, at);
            if (!could_be_address(word)) continue;
            if (operation && workspace_of(*operation).has(word)) {
                work.touches.push_back({{word, word}, Effect::writes});
                work.touches.back().is_workspace = true;
            }
            Touch operand = operation ? operand_at(*operation, word) : Touch();
            if (operand.range.end) {
                if (role.effect == Effect::reads) operand.effect = Effect::reads;
                work.touches.push_back(operand);
            } else if (!operation && !at) {
                add_pointer(work, arguments, index, role, shifts);
            } else if (!operation || size == 8) {
                work.touches.push_back({{word, word}, role.effect, false, false, shifts.direct});
            }
        }
    }
    return work;
}

void add_kernel_handlers(Handlers& handlers) {
    const auto launched = [](const Call& call, CUfunction function, unsigned, unsigned, unsigned,
                             unsigned, unsigned, unsigned, unsigned, CUstream stream,
                             void** parameters, auto... extra) {
        using Extra = void**;
        if (!call.result) return before_work(call, stream);
        submit(call, stream,
               kernel_work(function, parameters, Extra(extra...), current_operation()));
    };
    ON(cuLaunchKernel, for_work, launched);
    ON(cuLaunchCooperativeKernel, for_work, launched);
    ON(cuLaunchKernelEx, for_work,
       [](const Call& call, const CUlaunchConfig* config, CUfunction function, void** parameters,
          void** extra) {
           if (!call.result) return before_work(call, config ? config->hStream : nullptr);
           launched_with_events(call, *config,
                                kernel_work(function, parameters, extra, current_operation()));
       });

    ON(cuModuleUnload, both,
       [](const Call& call, CUmodule module) { forget_kernels(call.result ? nullptr : module); });
    ON(cuLibraryUnload, both, [](const Call&, CUlibrary) { forget_kernels(nullptr); });
}

}  // namespace check
