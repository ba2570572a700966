// What the kernel says of this process's mappings, and of other processes.
#pragma once

#include <optional>

#include "checker/engine/facts.h"

namespace check {

struct SharedMapping {
    // Added to an address, it gives a number that is the same in every process that has that byte.
    Key offset;
    bool is_writable;
    // Its file is in memory and has a name, as the driver's own pinned memory has not.
    bool is_named;
};

// Nothing if the address is not in a shared mapping.
std::optional<SharedMapping> shared_mapping_at(uintptr_t address);

bool has_ended(int process);

inline Key digest(const void* bytes, size_t size) {
    return std::hash<std::string_view>()({static_cast<const char*>(bytes), size});
}

}  // namespace check
