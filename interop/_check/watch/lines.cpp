// Finds this thread's Python stack. It is asked at every launch, allocation and free.
#include "_bindings/runtime/frames.h"
// After Python's own headers.
#include <pthread.h>

#include "_check/watch/watch.h"

namespace check {
namespace {

using Position = frames::Reader::Position;
// A recursion over ever new trees has ever new stacks.
constexpr size_t max_frames = 200'000;

// Every stack so far, as a tree of frames.
class Stacks {
public:
    void set_origins(Origins origins) {
        origins_ = std::move(origins);
        by_file_.clear();
    }

    const Frame* current() {
        frames::Reader::read_positions(positions_);
        if (frames_.size() >= max_frames) shorten();
        // Most of a stack is as it was the last time. But the code of a module or a cell is freed
        // after one run, and other code may then have its address.
        std::vector<Step>& trail = trails_[pthread_self() * 0x9E3779B97F4A7C15 >> 58];
        trail.resize(positions_.size());
        const Frame* frame = nullptr;
        auto at = positions_.rbegin();
        for (Step& step : trail) {
            const bool is_as_before = step.position == *at && step.frame->caller == frame;
            if (!is_as_before || !at->is_function) step = {*at, frame_at(*at, frame)};
            frame = step.frame;
            ++at;
        }
        return frame;
    }

private:
    struct Step {
        Position position;
        const Frame* frame;
    };
    // The caller, the file, the line, and the first line of its function.
    using Path = std::tuple<const Frame*, frames::Reader::File, int, int>;
    struct Hash {
        size_t operator()(const Path& path) const {
            const auto [caller, file, line, first] = path;
            return key_of(caller) * 31 + key_of(file) + line * 8191 + first;
        }
    };

    Origin origin_of(const Position& at) {
        const frames::Reader::File file = reader_.file_of(at);
        // Code from `python -c` has the same name as any that a library generates.
        if (key_of(at.globals) == origins_.main_globals && *file == "<string>")
            return Origin::program;
        const auto [known, is_new] = by_file_.try_emplace(file, Origin::program);
        if (!is_new) return known->second;
        // A longer prefix sorts after a shorter one.
        for (const auto& [prefix, origin] : origins_.by_prefix) {
            if (file->rfind(prefix, 0) == 0) known->second = origin;
        }
        return known->second;
    }

    const Frame* frame_at(const Position& at, const Frame* caller) {
        const Path path{caller, reader_.file_of(at), reader_.line_of(at), at.first_line};
        if (const auto known = frames_.find(path); known != frames_.end()) return &known->second;
        const Name file = intern(*std::get<1>(path));
        const Name function = intern(frames::Reader::function_of(at));
        return &frames_.try_emplace(path, caller, file, std::get<2>(path), function, origin_of(at))
                    .first->second;
    }

    // To the two lines that a finding shows.
    void shorten() {
        static const Name what = intern("whole stacks, after 200,000 different frames");
        Watched::engine->journal.unseen(what);
        std::vector<Position> kept;
        for (const Position& at : positions_) {
            const Origin origin = origin_of(at);
            if (origin == Origin::program || (origin == Origin::package && kept.empty()))
                kept.push_back(at);
            if (origin == Origin::program) break;
        }
        positions_ = std::move(kept);
    }

    frames::Reader reader_;
    Origins origins_;
    std::unordered_map<frames::Reader::File, Origin> by_file_;
    std::unordered_map<Path, Frame, Hash> frames_;
    std::vector<Position> positions_;  // from the innermost
    std::vector<Step> trails_[64];     // by thread, from the outermost
};

// Both are under Watched.
auto& stacks = *new Stacks;
Site latest;  // of any thread

}  // namespace

void set_origins(Origins origins) {
    const Watched lock;
    stacks.set_origins(std::move(origins));
    latest = {};
}

const void* current_frame() { return frames::Reader::innermost(); }

// autograd's thread has no Python, and a package's own thread has none of the program's.
Site current_site() {
    const Watched lock;
    const Frame* stack = stacks.current();
    if (stack && stack->own) return latest = {stack->own, stack};
    if (!stack || !stack->inner)
        return latest.own ? Site{latest.own, latest.stack, true} : Site{stack, stack};
    if (latest.own && latest.own->origin == Origin::program) return {latest.own, stack, true};
    return latest = {stack->inner, stack};
}

}  // namespace check
