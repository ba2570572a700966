// Launches. A kernel touches the blocks that the words of its parameters point into.
#include <cxxabi.h>

#include "_check/watch/calls.h"

namespace check {
namespace {

struct Kernel {
    struct Parameter {
        size_t offset, size;
    };
    Name name;
    std::vector<Parameter> parameters;
};

auto& kernels =
    *new std::unordered_map<CUfunction, std::shared_ptr<const Kernel>>;  // under Watched

// Without its namespaces, template arguments, parameters and result.
std::string short_name(const char* symbol) {
    const std::unique_ptr<char, decltype(&std::free)> full(
        abi::__cxa_demangle(symbol, nullptr, nullptr, nullptr), std::free);
    if (std::strncmp(symbol, "_Z", 2) || !full) return symbol;
    std::string name;
    int depth = 0;
    for (const char* letter = full.get(); *letter; ++letter) {
        if (std::strchr("<([", *letter)) {
            ++depth;
        } else if (std::strchr(">)]", *letter)) {
            --depth;
        } else if (!depth) {
            std::strchr(" :", *letter) ? name.clear() : name.push_back(*letter);
        }
    }
    return name.empty() ? symbol : name;
}

// A launch takes a CUkernel too, in the guise of a CUfunction.
Kernel describe(CUfunction function) {
    const auto kernel = reinterpret_cast<CUkernel>(function);
    const char* symbol = "a kernel";
    const bool is_function = !DRIVER(cuFuncGetName, &symbol, function);
    if (!is_function) DRIVER(cuKernelGetName, &symbol, kernel);
    Kernel described{intern(short_name(symbol)), {}};
    for (size_t index = 0, offset, size;; ++index) {
        const CUresult status = is_function
                                    ? DRIVER(cuFuncGetParamInfo, function, index, &offset, &size)
                                    : DRIVER(cuKernelGetParamInfo, kernel, index, &offset, &size);
        if (status && status != CUDA_ERROR_INVALID_VALUE)
            note_unseen("the arguments of kernels that the driver would not describe");
        if (status) return described;
        described.parameters.push_back({offset, size});
    }
}

std::shared_ptr<const Kernel> kernel_of(CUfunction function) {
    {
        const Watched lock;
        if (const auto found = kernels.find(function); found != kernels.end()) return found->second;
    }
    auto kernel = std::make_shared<const Kernel>(describe(function));
    const Watched lock;
    return kernels[function] = std::move(kernel);
}

const char* packed_parameters(void** extra) {
    for (; extra && extra[0] != CU_LAUNCH_PARAM_END; extra += 2) {
        if (extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER) return static_cast<const char*>(extra[1]);
    }
    return nullptr;
}

bool could_be_address(uintptr_t word) { return word >> 24 && !(word >> 57); }

}  // namespace

// Structs hold stale pointers in their unused parts. torch tells us which tensors are real; for
// other kernels, only a parameter's first word is beyond doubt.
Work kernel_work(CUfunction function, void** parameters, void** extra, Operation* operation) {
    const std::shared_ptr<const Kernel> kernel = kernel_of(function);
    Work work{kernel->name, operation ? name_of(*operation) : nullptr};
    const char* packed = parameters ? nullptr : packed_parameters(extra);
    if (!parameters && !packed) return work;
    work.touches.reserve(8);
    for (size_t index = 0; index < kernel->parameters.size(); ++index) {
        const auto [offset, size] = kernel->parameters[index];
        const char* bytes = packed ? packed + offset : static_cast<const char*>(parameters[index]);
        for (size_t at = 0; at + sizeof(uintptr_t) <= size; at += sizeof(uintptr_t)) {
            uintptr_t word;
            std::memcpy(&word, bytes + at, sizeof word);
            if (!could_be_address(word)) continue;
            const Touch operand = operation ? operand_at(*operation, word) : Touch();
            if (operand.range.end) {
                work.touches.push_back(operand);
            } else if (!operation || size == sizeof word) {
                work.touches.push_back({{word, word}, Effect::unknown, false, !operation && !at});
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
        submit(call, stream,
               kernel_work(function, parameters, Extra(extra...), current_operation()));
    };
    ON(cuLaunchKernel, after_success, launched);
    ON(cuLaunchCooperativeKernel, after_success, launched);
    ON(cuLaunchKernelEx, after_success,
       [](const Call& call, const CUlaunchConfig* config, CUfunction function, void** parameters,
          void** extra) {
           submit(call, config->hStream,
                  kernel_work(function, parameters, extra, current_operation()));
       });

    // Their handles can now come to mean other kernels.
    const auto unloaded = [](const Call&, auto) {
        const Watched lock;
        kernels.clear();
    };
    ON(cuModuleUnload, both, unloaded);
    ON(cuLibraryUnload, both, unloaded);
    ON(cuDevicePrimaryCtxReset, both, unloaded);
}

}  // namespace check
