// The accounts of usage.h, with what the resources have cached.
#pragma once

#include <string>
#include <vector>

namespace interop {

struct Usage {
    struct Share {
        const char* library;
        size_t live, held;
    };
    std::string place;
    std::vector<Share> shares;
    size_t cached;
};

// Only the places that have any memory.
std::vector<Usage> measure_usage();
std::string summarize(const std::vector<Usage>& usage);

}  // namespace interop
