#include "core/copy/chunks.h"

#include <array>

namespace interop {
namespace {

std::mutex mutex;
// These two are under that. The context of each slab that there may be: 64 MiB in all.
std::array<const Context*, 2> slabs{};
auto& spares = *new std::vector<Chunk>;

const Context** claim_slab(const Context& home) {
    const Lock lock(mutex);
    for (const Context*& slab : slabs) {
        if (slab && slab->alive()) continue;
        slab = &home;
        return &slab;
    }
    return nullptr;
}

void pin_another_slab(const Context& home) {
    const ContextScope scope(home);
    const RelaxedCapture relaxed;
    const Context** slab = claim_slab(home);
    if (!slab) return;
    void* data;
    const bool has_failed =
        driver.cuMemHostAlloc(&data, Chunks::most * Chunk::bytes, CU_MEMHOSTALLOC_PORTABLE);
    const Lock lock(mutex);
    if (has_failed) {
        *slab = nullptr;
        return;
    }
    for (size_t index = 0; index < Chunks::most; ++index)
        spares.push_back({static_cast<char*>(data) + index * Chunk::bytes, &home, {}});
}

}  // namespace

Chunks::Chunks(Stream& stream) {
    const Context& user = stream.context.whole;
    const auto is_quiet = [](const Chunk& chunk) { return chunk.is_quiet(); };
    const auto is_ours = [&](const Chunk& chunk) {
        return chunk.last_use && chunk.last_use->lane == stream.serial;
    };
    try {
        take_spares(user, is_quiet);
        take_spares(user, is_ours);
        if (size() == most) return;
        pin_another_slab(user);
        take_spares(user, is_quiet);
    } catch (...) {
        give_back();
        throw;
    }
}

void Chunks::give_back() {
    const Lock lock(mutex);
    spares.insert(spares.begin(), taken_.begin(), taken_.end());
}

void Chunks::take_spares(const Context& user, const std::function<bool(const Chunk&)>& suits) {
    const Lock lock(mutex);
    const auto is_gone = [](const Chunk& chunk) { return !chunk.home->alive(); };
    spares.erase(std::remove_if(spares.begin(), spares.end(), is_gone), spares.end());
    for (auto spare = spares.begin(); spare != spares.end() && size() < most;) {
        // Another thread could destroy any other context, and the chunk with it, under our copy.
        const bool will_last = spare->home == &user || spare->home->is_primary;
        if (will_last && suits(*spare)) {
            taken_.push_back(*spare);
            spare = spares.erase(spare);
        } else {
            ++spare;
        }
    }
}

}  // namespace interop
