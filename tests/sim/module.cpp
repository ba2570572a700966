// Modules of PTX, and the names and parameters of their kernels.
#include <cstdio>
#include <sstream>

#include "state.h"

using namespace sim;

struct CUmod_st {
    std::string text;
};

namespace {

CUfunction find_function(CUmodule module, const std::string& name) {
    const std::string& text = module->text;
    const size_t entry = text.find(".entry " + name + "(");
    if (entry == text.npos) throw CUDA_ERROR_NOT_FOUND;
    const size_t start = text.find('(', entry) + 1;
    std::istringstream list(text.substr(start, text.find(')', start) - start));
    auto* function = new CUfunc_st{name, module, {}};
    size_t offset = 0;
    for (std::string each; std::getline(list, each, ',') && each.find(".param") != each.npos;) {
        size_t size = 0, align = 0;
        if (std::sscanf(each.c_str(), " .param .align %zu .b8 %*[^[][%zu]", &align, &size) != 2) {
            std::sscanf(each.c_str(), " .param .%*c%zu", &size);
            align = size /= 8;
        }
        offset = (offset + align - 1) / align * align;
        function->parameters.emplace_back(offset, size);
        offset += size;
    }
    return function;
}

}  // namespace

extern "C" {

CUresult cuModuleLoadData(CUmodule* module, const void* text) API(
    unsafe_call();
    *module = new CUmod_st{static_cast<const char*>(text)})

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) API(
    *function = find_function(module, name))

CUresult cuFuncGetName(const char** name, CUfunction function) API(*name = function->name.c_str())
CUresult cuFuncGetModule(CUmodule* module, CUfunction function) API(*module = function->module)

CUresult cuFuncGetParamInfo(CUfunction function, size_t index, size_t* offset, size_t* size) API(
    if (has("12")) throw CUDA_ERROR_NOT_SUPPORTED;
    if (index >= function->parameters.size()) throw CUDA_ERROR_INVALID_VALUE;
    std::tie(*offset, *size) = function->parameters[index])
}
