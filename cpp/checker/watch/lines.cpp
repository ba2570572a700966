// Finds this thread's Python stack. It is asked at every launch, allocation and free.
#include "common/frames.h"
// After Python's own headers.
#include <pthread.h>

#include "checker/watch/watch.h"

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
        // torch.compile puts the call of what it has compiled on the function's first line.
        if (reader_.line_of(at) == at.first_line && frames::Reader::uses_name(at, "__compiled_fn"))
            return Origin::plumbing;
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

// These are under Watched.
auto& stacks = *new Stacks;
Site latest, backward;  // of any thread

bool is_autograds_thread() {
    static thread_local const bool answer = this_threads_name().rfind("pt_autograd", 0) == 0;
    return answer;
}

bool is_started_by_python(const Frame* stack) {
    static const Name bootstrap = intern("Thread._bootstrap");
    while (stack && stack->caller) stack = stack->caller;
    return stack && stack->function == bootstrap;
}

}  // namespace

void set_origins(Origins origins) {
    const Watched lock;
    stacks.set_origins(std::move(origins));
    latest = backward = {};
}

std::string this_threads_name() {
    char name[16] = "";
    pthread_getname_np(pthread_self(), name, sizeof name);
    return name;
}

const void* current_frame() { return frames::Reader::innermost(); }

Site current_site() {
    static std::atomic<uint32_t> threads{0};
    static thread_local const uint32_t thread = ++threads;
    const Watched lock;
    const Frame* stack = stacks.current();
    const bool is_for_backward = backward.own && is_autograds_thread();
    if (stack && stack->own)
        return latest = {stack->own, stack, false, is_for_backward ? backward.thread : thread};
    // Who a thread works for is a guess only if neither Python nor autograd started it.
    const bool is_pythons = !is_for_backward && is_started_by_python(stack);
    const Site giver = is_for_backward ? backward : is_pythons ? given_by : latest;
    const uint32_t whose = is_pythons || !giver.own ? thread : giver.thread;
    if (!stack || !stack->inner)
        return giver.own ? Site{giver.own, giver.stack, true, whose}
                         : Site{stack, stack, false, whose};
    if (giver.own && giver.own->origin == Origin::program) return {giver.own, stack, true, whose};
    return latest = {stack->inner, stack, false, thread};
}

void begin_backward() {
    const Site site = current_site();
    const Watched lock;
    backward = site;
}

}  // namespace check
