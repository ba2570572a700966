// Keeps the host from pages of managed memory, and lets the GPU in.
//
// mprotect() will not do: the driver holds the GPU to the same protection, and a kernel that then
// needs the page loses its context. The processor's protection keys bind the host's threads alone.
#pragma once

#include <atomic>
#include <unordered_set>

#include "checker/engine/facts.h"

namespace check {

class ManagedPages {
public:
    // That of pages which may be read. A thread starts with no right to any key, and gets the right
    // to read under this one at its first trap.
    static inline std::atomic<int> reading_key{-1};

    // False if the processor has no keys, or the program has taken them.
    static bool have_keys();
    // The driver never joins what a protection has split, and each part counts as a mapping.
    size_t cuts() const { return cuts_.size(); }
    // As mprotect(), once there are keys.
    int protect(Range pages, int protection);

private:
    static inline int closed_key_ = -1;
    std::unordered_set<uintptr_t> cuts_;
};

}  // namespace check
