// What happens to a block after its last share has gone. stage.h has the stages.
//
// A step that fails is reported and tried once more, and then the block is leaked.
#pragma once

#include <deque>
#include <vector>

#include "core/release/fences.h"
#include "core/release/held.h"
#include "core/release/large_frees.h"
#include "core/release/policy.h"

namespace interop {

class ReleaseQueue {
public:
    ReleaseQueue();

    // The block's last share has gone. Blocks only where the memory policy says so.
    void release(Allocation& block) noexcept;
    // The same for a consumer's deleter. If the owner needs the interpreter, and this thread is
    // about to take its lock back anyway, it does so now: the memory is then back on its return.
    void release_in_deleter(Allocation& block) noexcept;
    // The same for a thread that may neither call CUDA nor take a lock.
    void release_later(Allocation& block) noexcept;
    // The last release will not look at the block's users. It must have one share.
    void skip_users(Allocation& block) noexcept { move(block, Stage::idle); }
    // For the block's task.
    void resume_queued(Allocation& block) noexcept;

    // releases.h describes those that it passes on.
    void poll() noexcept {
        latest_caller_.store(std::this_thread::get_id(), std::memory_order_relaxed);
        is_called_here_ = true;
        if (is_waiting()) advance_within_budget(false);
    }
    bool is_waiting() const noexcept { return held_.count() || postponed_count_ || !tasks.empty(); }
    void poll_all() noexcept { advance_within_budget(true); }
    // Gives the last block released a moment to finish, and gives back all that have. Whether any
    // was held.
    bool settle_soon();
    void drain();

    // For an allocator hook, which cannot run tasks: has another thread run those that hold memory,
    // and collect garbage first if asked. Whether that happened.
    bool catch_up(bool collect_garbage = false);

    void let_linger(Resource& resource);

    // Whether the program makes calls on this thread, so that a fence or a wait is no surprise
    // here.
    static bool is_called_on_this_thread() noexcept { return is_called_here_; }
    // Has the helper thread, and the end of the release, see to a free of that many bytes.
    void note_large_free(Stream& stream, size_t bytes);

    // Rises whenever a block has to wait.
    uint64_t tickets() const { return tickets_; }

    MemoryPolicy policy;
    Fences fences;
    LargeFrees large_frees;

private:
    friend class MemoryPolicy;
    // For settle_finished().
    static constexpr size_t every_stream = ~size_t(0);
    using Key = HeldBlocks::Key;

    template <class Read>
    auto locked(Read read) {
        Lock lock(mutex_);
        return read();
    }

    // stages.cpp. The form with a lock is for a caller that has `mutex_`.
    [[gnu::always_inline]] static void move(Allocation& block, Stage to) noexcept {
        const Stage from = block.stage_.load(std::memory_order_relaxed);
        if (!may_follow(from, to)) impossible(from, to);
        block.stage_.store(to, std::memory_order_relaxed);
    }
    [[noreturn, gnu::cold]] static void impossible(Stage from, Stage to) noexcept;
    void move(Allocation& block, Stage to, const Lock&) noexcept;
    void give_ticket(Allocation& block) noexcept;
    void postpone(Allocation& block) noexcept;
    Allocation* take_postponed();
    void queue(Allocation& block) noexcept;
    void hold(Allocation& block, Marks marks, size_t extent);
    Held take_held(Key key, const Lock&);
    void admit_arrivals(const Lock&);

    // While a thread gives one block back, the blocks that this releases get the same ticket.
    class Succession;

    // steps.cpp
    static bool may_fence_here() { return is_called_here_ && embedder->entered(); }
    void return_to_library(Allocation& block) noexcept;
    void proceed(Allocation& block) noexcept;
    // For a block whose users need no more waiting for. It may be deleted.
    void give_back(Allocation& block) noexcept;
    bool cache_at_once(Allocation& block);
    std::optional<Marks> mark_users(Allocation& block, bool with_recorded);
    bool take_fence(const Marks& marks);
    bool fence_at_once(const Allocation& block, const Marks& marks);
    bool try_to_finish_early(Allocation& block, const Marks& marks);
    bool look_at_users(Allocation& block);
    bool give_to_resource(Allocation& block) noexcept;
    void settle(const Held& held) noexcept;
    void step_failed(Allocation& block, const std::exception& error) noexcept;
    void retry_once(Allocation& block, const char* why) noexcept;
    void leak(Allocation& block) noexcept;
    void finish(Allocation& block) noexcept;

    // arrays.cpp
    void release_array(Allocation& block) noexcept;
    void hold_lightly(Allocation& block, const Marks& marks, size_t extent);

    // unattended.cpp: the helper thread's part.
    void call_helper() noexcept;
    bool attend() noexcept;
    bool attend_to_lingering();
    void end_lingering() noexcept;
    void ask_for_fence() noexcept;
    void fence_unasked() noexcept;

    // progress.cpp
    void advance(bool thorough);
    void advance_within_budget(bool thorough) noexcept;
    static void report_stall(const std::exception& error) noexcept;
    void retry_postponed(bool all);
    void settle_finished(size_t patience);
    Key oldest_recorded(uint64_t last_ticket, size_t least_bytes = 0);
    bool wait_for_other_threads(uint64_t last_ticket);
    bool end_wait_on_stream(Key key);
    bool end_wait_on_host(Key key);

    // Held across fork(). Never held while calling the interpreter or waiting for the device.
    std::mutex mutex_;

    HeldBlocks held_;                    // mutex_
    std::deque<Allocation*> postponed_;  // mutex_
    // The tickets of blocks that have waited and are now in some thread's hands.
    std::multiset<uint64_t> in_hand_;      // mutex_
    std::vector<Ref<Counted>> lingering_;  // mutex_; resources

    static inline thread_local bool is_called_here_ = false;
    Inbox arrivals_;                          // no lock: on their way to postponed_
    std::atomic<size_t> postponed_count_{0};  // no lock: with the arrivals
    std::atomic<uint64_t> tickets_{0};        // no lock
    // The program has been here since the helper's last round.
    std::atomic<bool> attended_{false};                              // no lock
    std::atomic<std::thread::id> latest_caller_{std::thread::id()};  // no lock
};

class ReleaseQueue::Succession {
public:
    explicit Succession(const Allocation& block) noexcept : outer_(ticket) {
        if (block.ticket_) ticket = block.ticket_;
    }
    ~Succession() { ticket = outer_; }
    Succession(const Succession&) = delete;

    static inline thread_local uint64_t ticket = 0;

private:
    const uint64_t outer_;
};

inline ReleaseQueue& release_queue = *new ReleaseQueue;

}  // namespace interop
