// Who holds how much memory.
#pragma once

#include <algorithm>
#include <atomic>
#include <string>
#include <utility>

#include "core/cuda/pointer.h"

namespace interop {

// Who asked for a block: the program, a library that allocates through us, or, for `wrapped`
// memory, someone else altogether. The values in between come from open_account().
enum class Requester : uint8_t { interop = 0, wrapped = 7 };
inline const char* library_names[size_t(Requester::wrapped) + 1] = {"interop", {}, {}, {},
                                                                    {},        {}, {}, "wrapped"};
// Before any block exists. `name` is kept.
Requester open_account(const char* name);

// Blocks that this thread allocates within the scope are charged to a library.
class Serving {
public:
    explicit Serving(Requester library) noexcept : outer_(std::exchange(now, library)) {}
    ~Serving() { now = outer_; }
    Serving(const Serving&) = delete;

    static inline thread_local Requester now = Requester::interop;

private:
    Requester outer_;
};

// A table of bytes, by place and library. Its first rows are the kinds that are not on one GPU.
template <class Bytes>
struct Accounts {
    static constexpr int first_gpu = 3, max_gpus = 64, rows = first_gpu + max_gpus;

    static int row(Place place) {
        if (place.kind == Kind::device)
            return first_gpu + std::clamp(place.device, 0, max_gpus - 1);
        return place.kind == Kind::host ? 0 : place.kind == Kind::pinned ? 1 : 2;
    }
    Bytes& of(Place place, Requester library) { return bytes[row(place)][int(library)]; }

    Bytes bytes[rows][std::size(library_names)] = {};
};

// How a block counts.
enum class Standing : uint8_t { live, waiting, given_back };

// Bytes that have not been given back, by their standing.
inline Accounts<std::atomic<size_t>> outstanding[2];

std::string format_bytes(size_t bytes);

}  // namespace interop
