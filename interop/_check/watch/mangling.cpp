// What a C++ kernel's symbol tells.
#include <cxxabi.h>

#include <cstring>

#include "_check/watch/kernels.h"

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

}  // namespace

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
    for (size_t end = full.size() - 1, at = end; at-- && depth <= 0;) {
        depth += nesting(full[at]);
        if (depth <= 0 && (depth || full[at] != ',')) continue;
        const size_t start = at + 1 + (full[at] == ',');
        roles.insert(roles.begin(), role_of(std::string_view(full).substr(start, end - start)));
        end = at;
    }
    return roles;
}

}  // namespace check
