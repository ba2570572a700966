// CuPy keeps no source of a ufunc's kernel, so one that it compiled before we watched is known by
// its name alone, as in cupy_add__float32_float_float32. That has a type for each parameter but the
// last: with its bits for an array, and without for a scalar.
#include <cstdlib>

#include "checker/watch/kernels.h"

namespace check {

std::vector<Role> roles_of_ufunc(const std::string& symbol,
                                 const std::vector<Kernel::Parameter>& parameters) {
    const size_t types_at = symbol.rfind("__");
    if (symbol.rfind("cupy_", 0) || types_at == symbol.npos) return {};
    const std::string name = symbol.substr(0, types_at);
    if (name.find("_where") != name.npos && name != "cupy_where") return {};  // it has a mask
    std::vector<Role> roles;
    for (size_t at = types_at + 2; at <= symbol.size() && roles.size() < parameters.size();) {
        const std::string type = symbol.substr(at, symbol.find('_', at) - at);
        at += type.size() + 1;
        const size_t digits = type.find_last_not_of("0123456789") + 1;
        const size_t itemsize = type == "bool" ? 1 : std::atoi(type.c_str() + digits) / 8;
        // An array is its pointer, its size, and a length and a stride for each axis.
        const size_t size = parameters[roles.size()].size;
        const Role array{Role::pointer, Effect::reads, false, int(size / 16) - 1, 16,
                         itemsize,      true};
        roles.push_back(itemsize && size % 16 == 0 ? array : Role{Role::other});
    }
    const size_t outputs =
        1 + (name == "cupy_frexp" || name == "cupy_modf" || name == "cupy_divmod");
    if (roles.size() < outputs) return {};
    for (size_t index = roles.size() - outputs; index < roles.size(); ++index)
        roles[index].effect = Effect::writes;
    roles.push_back({Role::other});
    return roles;
}

}  // namespace check
