// What is known of each kernel: from the driver, from its mangled name, and from its library.
#pragma once

#include "checker/watch/watch.h"

namespace check {

// What a kernel does with one parameter. _check/roles.py says what each member means.
struct Role {
    enum Kind { opaque, other, pointer, number };

    Kind kind = opaque;
    Effect effect = Effect::unknown;
    bool is_indirect = false;
    int ndim = -1;
    size_t axes_at = 0, itemsize = 1;
    bool is_whole = false;
    // Unless it is 0, the parameter that has the number of elements, all of which are touched.
    size_t length_index = 0;
};

struct Kernel {
    struct Parameter {
        size_t offset, size;
        Role role = {};
    };

    Name name;
    std::vector<Parameter> parameters;
    Maker maker = Maker::unknown;
};

std::shared_ptr<const Kernel> kernel_of(CUfunction function);
// Before its first launch. With no module, the symbol alone must name it.
void describe_kernel(Key module, const std::string& symbol, std::vector<Role> roles);
// A module's end lets its handles come to mean other kernels.
void forget_kernels(CUmodule module);

// kernel_calls.cpp. This thread's next launch touches these bytes: first those that it writes,
// and then any that it reads.
void foretell_touch(Touch touch);

// mangling.cpp. A name without its namespaces, template arguments, parameters and result.
std::string short_name(const char* symbol);
Maker maker_of(std::string_view short_name);
// Empty if it is not mangled.
std::vector<Role> roles_in_name(const char* symbol);

// ufunc_names.cpp. Empty if it is not one of CuPy's.
std::vector<Role> roles_of_ufunc(const std::string& symbol,
                                 const std::vector<Kernel::Parameter>& parameters);

}  // namespace check
