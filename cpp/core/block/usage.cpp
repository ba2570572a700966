#include "core/block/usage.h"

#include <iomanip>

#include "core/base/error.h"

namespace interop {

Requester open_account(const char* name) {
    const auto vacant = std::find(std::begin(library_names), std::end(library_names), nullptr);
    if (vacant == std::end(library_names)) fail("there is no account left for ", name);
    *vacant = name;
    return Requester(vacant - library_names);
}

std::string format_bytes(size_t bytes) {
    if (bytes < 1024) return text(bytes, " B");
    const char* units[] = {"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    double amount = bytes / 1024.0;
    int unit = 0;
    for (; amount >= 1023.95; ++unit) amount /= 1024;
    return text(std::fixed, std::setprecision(1), amount, " ", units[unit]);
}

}  // namespace interop
