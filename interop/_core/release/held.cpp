#include "_core/release/held.h"

#include <algorithm>
#include <chrono>
#include <deque>
#include <unordered_map>

#include "_core/cuda/fence.h"

namespace interop {
namespace {

// A block queues in the lane of the last of its marks, so a stream that is stuck delays only the
// blocks that it used.
using Lane = std::deque<Held>;

std::mutex mutex;
auto& lanes = *new std::unordered_map<const Stream*, Lane>;
// The keys of `lanes`, in polling order.
auto& rota = *new std::deque<const Stream*>;
auto& open_fences = *new std::vector<Ref<Mark>>;
std::atomic<bool> fences_wanted{false};
uint64_t holds = 0;
using Clock = std::chrono::steady_clock;
std::atomic<Clock::time_point> last_fence{Clock::time_point()};

void enqueue(Held held) {
    const Stream* key = held.marks.back()->lane;
    auto [lane, is_new] = lanes.try_emplace(key);
    if (is_new) rota.push_back(key);
    lane->second.push_back(std::move(held));
}

Held dequeue(const Stream* key) {
    auto lane = lanes.find(key);
    Held held = std::move(lane->second.front());
    lane->second.pop_front();
    if (lane->second.empty()) {
        lanes.erase(lane);
        rota.erase(std::find(rota.begin(), rota.end(), key));
    }
    return held;
}

Held discharge(Held held) {
    --held_blocks;
    held_bytes -= held.bytes;
    return held;
}

void take_fence(Mark& mark) {
    Context& context = mark.event.context;
    const bool alive = context.alive();
    if (alive && !may_fence(context)) return;
    Lock lock(mutex);
    if (mark.state != Mark::unrecorded) return;
    try {
        if (alive) record_fence(mark.event);
        mark.state = Mark::recorded;
    } catch (const CudaError& error) {
        if (error.code == CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED) {
            return report_failure(
                "a context fence invalidated a graph capture that interop could not see. "
                "Put that capture inside `with interop.defer_cleanup():`");
        }
        report_failure(error.what());
        mark.state = Mark::failed;
    }
    open_fences.erase(std::find_if(open_fences.begin(), open_fences.end(),
                                   [&](const Ref<Mark>& open) { return open.get() == &mark; }));
    fences_wanted = !open_fences.empty();
}

}  // namespace

bool Mark::passed() {
    if (state == failed) fail<std::runtime_error>("its context fence failed");
    if (state == recorded && (!event.context.alive() || event.done())) state = complete;
    return state == complete;
}

Ref<Mark> next_fence(Context& context) {
    Lock lock(mutex);
    for (const Ref<Mark>& mark : open_fences) {
        if (&mark->event.context == &context) return mark;
    }
    open_fences.push_back(Ref<Mark>::adopt(new Mark(*context.anyone)));
    fences_wanted = true;
    return open_fences.back();
}

bool fence_is_due() {
    return fences_wanted && Clock::now() - last_fence.load() > std::chrono::microseconds(200);
}

void take_fences() {
    if (!fences_wanted) return;
    last_fence = Clock::now();
    Marks wanted;
    {
        Lock lock(mutex);
        wanted = Marks(open_fences.data(), open_fences.size());
    }
    for (const Ref<Mark>& mark : wanted) take_fence(*mark);
}

void hold(Held held) {
    Lock lock(mutex);
    held.age = ++holds;
    ++held_blocks;
    held_bytes += held.bytes;
    enqueue(std::move(held));
}

void for_each_held(const std::function<void(const Allocation&)>& visit) {
    Lock lock(mutex);
    for (auto& [key, lane] : lanes) {
        for (const Held& held : lane) visit(*held.block);
    }
}

std::optional<Held> take_finished(size_t patience) {
    Lock lock(mutex);
    for (size_t busy = 0; busy < std::min(patience, rota.size());) {
        const Stream* key = rota.front();
        Held& first = lanes[key].front();
        try {
            if (!first.marks.back()->passed()) {
                rota.pop_front();
                rota.push_back(key);
                ++busy;
                continue;
            }
        } catch (const std::exception& error) {
            first.failure = error.what();
            return discharge(dequeue(key));
        }
        Held held = dequeue(key);
        held.marks.pop_back();
        if (held.marks.empty()) return discharge(std::move(held));
        enqueue(std::move(held));
        busy = 0;
    }
    return {};
}

std::optional<Held> take_oldest() {
    const auto unrecorded = [](const Ref<Mark>& mark) { return mark->state == Mark::unrecorded; };
    Lock lock(mutex);
    const Held* oldest = nullptr;
    for (auto& [key, lane] : lanes) {
        const Held& first = lane.front();
        if (std::any_of(first.marks.begin(), first.marks.end(), unrecorded)) continue;
        if (!oldest || first.age < oldest->age) oldest = &first;
    }
    if (!oldest) return {};
    return discharge(dequeue(oldest->marks[oldest->marks.size() - 1]->lane));
}

}  // namespace interop
