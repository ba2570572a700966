#include "core/block/names.h"

#include <unordered_map>

namespace interop {
namespace {

// Both under ledger_mutex.
auto& by_name = *new std::unordered_map<std::string, Allocation*>;
auto& names = *new std::unordered_map<const Allocation*, std::string>;

}  // namespace

std::string name_block(Allocation& block, const std::string& proposed) {
    Lock lock(ledger_mutex);
    const std::string& name = names.try_emplace(&block, proposed).first->second;
    by_name[name] = &block;
    block.has_name = true;
    return name;
}

Ref<Allocation> find_named(const std::string& name) {
    Lock lock(ledger_mutex);
    const auto found = by_name.find(name);
    const bool alive = found != by_name.end() && found->second->try_retain();
    return Ref<Allocation>::adopt(alive ? found->second : nullptr);
}

void forget_name(const Allocation& block) noexcept {
    Lock lock(ledger_mutex);
    by_name.erase(names.extract(&block).mapped());
}

}  // namespace interop
