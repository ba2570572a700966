#include "checker/watch/kernels.h"

#include "checker/watch/calls.h"

namespace check {
namespace {

// Both are under Watched.
auto& kernels = *new std::unordered_map<CUfunction, std::shared_ptr<const Kernel>>;
auto& described = *new std::unordered_map<Key, std::unordered_map<std::string, std::vector<Role>>>;

std::vector<Role> roles_of(CUmodule module, const char* symbol) {
    const Watched lock;
    for (const Key owner : {key_of(module), Key()}) {
        const auto all = described.find(owner);
        if (all == described.end()) continue;
        if (const auto found = all->second.find(symbol); found != all->second.end())
            return found->second;
    }
    return roles_in_name(symbol);
}

// A launch takes a CUkernel too, in the guise of a CUfunction.
Kernel inspect(CUfunction function) {
    const auto handle = reinterpret_cast<CUkernel>(function);
    const char* symbol = "a kernel";
    CUmodule module = nullptr;
    const bool is_function = !DRIVER(cuFuncGetName, &symbol, function);
    is_function ? DRIVER(cuFuncGetModule, &module, function)
                : DRIVER(cuKernelGetName, &symbol, handle);
    Kernel kernel{intern(short_name(symbol)), {}};
    kernel.maker = maker_of(*kernel.name);
    for (size_t index = 0, offset, size;; ++index) {
        const CUresult status = is_function
                                    ? DRIVER(cuFuncGetParamInfo, function, index, &offset, &size)
                                    : DRIVER(cuKernelGetParamInfo, handle, index, &offset, &size);
        if (status && status != CUDA_ERROR_INVALID_VALUE)
            note_fault("the arguments of kernels, which a driver describes from version 550 on");
        if (status) break;
        kernel.parameters.push_back({offset, size});
    }
    std::vector<Role> roles = roles_of(module, symbol);
    if (roles.empty()) roles = roles_of_ufunc(symbol, kernel.parameters);
    if (roles.size() != kernel.parameters.size()) return kernel;
    for (size_t index = 0; index < roles.size(); ++index)
        kernel.parameters[index].role = roles[index];
    return kernel;
}

}  // namespace

std::shared_ptr<const Kernel> kernel_of(CUfunction function) {
    {
        const Watched lock;
        if (const auto found = kernels.find(function); found != kernels.end()) return found->second;
    }
    auto kernel = std::make_shared<const Kernel>(inspect(function));
    const Watched lock;
    return kernels[function] = std::move(kernel);
}

void describe_kernel(Key module, const std::string& symbol, std::vector<Role> roles) {
    const Watched lock;
    described[module][symbol] = std::move(roles);
}

void forget_kernels(CUmodule module) {
    const Watched lock;
    kernels.clear();
    if (module) described.erase(key_of(module));
}

}  // namespace check
