#include <unordered_set>

#include "checker/engine/facts.h"

namespace check {

Name intern(std::string_view text) {
    static auto& names = *new std::unordered_set<std::string>;
    const std::lock_guard lock(names_mutex);
    return &*names.emplace(text).first;
}

}  // namespace check
