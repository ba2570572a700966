// The pinned memory through which large transfers pass. It is pinned when first needed, and kept.
#pragma once

#include <functional>
#include <vector>

#include "core/cuda/mark.h"

namespace interop {

struct Chunk {
    static constexpr size_t bytes = 2 << 20;

    bool is_quiet() const { return !last_use || last_use->passed(); }

    char* data;
    const Context* home;  // the memory ends with it
    Ref<Mark> last_use;
};

// Chunks that one transfer has to itself. None is in use by any stream but that transfer's, so it
// never waits for another's work.
class Chunks {
public:
    // Shared between the threads and the link.
    static constexpr size_t most = 16;

    // Gets fewer, or none, if the rest are in use and no more can be pinned.
    explicit Chunks(Stream& stream);
    ~Chunks() { give_back(); }
    Chunks(const Chunks&) = delete;

    size_t size() const { return taken_.size(); }
    Chunk& for_piece(size_t piece) { return taken_[piece % taken_.size()]; }

private:
    void take_spares(const Context& user, const std::function<bool(const Chunk&)>& suits);
    void give_back();

    std::vector<Chunk> taken_;
};

}  // namespace interop
