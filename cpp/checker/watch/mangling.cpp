// What a kernel's symbol tells.
#include <cxxabi.h>

#include <cstring>

#include "checker/watch/kernels.h"

namespace check {
namespace {

std::string demangled(const char* symbol) {
    const std::unique_ptr<char, decltype(&std::free)> full(
        abi::__cxa_demangle(symbol, nullptr, nullptr, nullptr), std::free);
    return std::strncmp(symbol, "_Z", 2) || !full ? "" : full.get();
}

int nesting(char letter) {
    return bool(std::strchr("<([", letter)) - bool(std::strchr(">)]", letter));
}

bool ends_with(std::string_view text, std::string_view end) {
    return text.size() >= end.size() && text.substr(text.size() - end.size()) == end;
}

Role role_of(std::string_view type) {
    if (ends_with(type, " const*")) return {Role::pointer, Effect::reads};
    if (ends_with(type, "*")) return {Role::pointer};
    for (const char* no_offset : {"float", "double", "__half", "__nv_bfloat16"}) {
        if (type == no_offset) return {Role::other};
    }
    return {};
}

// CUB's reductions and scans, which CuPy uses, read their first parameter from its start. They do
// not declare it const.
void describe_cub(std::vector<Role>& roles, const std::string& name, std::string_view input) {
    const bool is_reduction =
        name == "DeviceReduceKernel" || name == "DeviceReduceSingleTileKernel";
    if (!is_reduction && name != "DeviceScanKernel" &&
        name != "DeviceFixedSizeSegmentedReduceKernel")
        return;
    if (roles.size() < 3 || roles[0].kind != Role::pointer) return;
    roles[0].effect = Effect::reads;
    roles[0].is_whole = true;
    constexpr std::pair<const char*, size_t> itemsizes[] = {{"bool*", 1},
                                                            {"char*", 1},
                                                            {"short*", 2},
                                                            {"__half*", 2},
                                                            {"int*", 4},
                                                            {"float*", 4},
                                                            {"long*", 8},
                                                            {"double*", 8},
                                                            {"complex<float>*", 8},
                                                            {"complex<double>*", 16}};
    for (const auto& [type, itemsize] : itemsizes) {
        if (!is_reduction || !ends_with(input, type)) continue;
        roles[0].itemsize = itemsize;
        roles[0].length_index = 2;
    }
}

}  // namespace

Maker maker_of(std::string_view name) {
    const auto starts_with = [&](const char* start) { return name.rfind(start, 0) == 0; };
    const bool is_fusion = name.find("fusion") != name.npos &&
                           (starts_with("loop_") || starts_with("input_") || starts_with("gemm_"));
    if (is_fusion || starts_with("wrapped_")) return Maker::xla;
    return name.find("_fft") != name.npos ? Maker::cufft : Maker::unknown;
}

std::string short_name(const char* symbol) {
    std::string name;
    int depth = 0;
    for (const char letter : demangled(symbol)) {
        depth += nesting(letter);
        if (depth || nesting(letter)) continue;
        std::strchr(" :", letter) ? name.clear() : name.push_back(letter);
    }
    return name.empty() ? symbol : name;
}

// The parameters are in the last pair of brackets.
std::vector<Role> roles_in_name(const char* symbol) {
    const std::string full = demangled(symbol);
    std::vector<Role> roles;
    if (!ends_with(full, ")")) return roles;
    int depth = 0;
    std::string_view type;
    for (size_t end = full.size() - 1, at = end; at-- && depth <= 0;) {
        depth += nesting(full[at]);
        if (depth <= 0 && (depth || full[at] != ',')) continue;
        const size_t start = at + 1 + (full[at] == ',');
        type = std::string_view(full).substr(start, end - start);
        roles.insert(roles.begin(), role_of(type));
        end = at;
    }
    describe_cub(roles, short_name(symbol), type);
    return roles;
}

}  // namespace check
