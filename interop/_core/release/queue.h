// What happens to a block after its last share has gone. stage.h has the stages.
//
// A step that fails is reported and tried once more, and then the block is leaked.
#pragma once

#include <deque>
#include <vector>

#include "_core/release/held.h"

namespace interop {

class ReleaseQueue {
public:
    static constexpr size_t unset = ~size_t(0), max_held_blocks = 16384;

    ReleaseQueue();

    // The block's last share has gone. Never blocks.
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

    // Moves waiting blocks along. Every explicit call does this; it blocks only past the budget.
    void poll() noexcept {
        latest_caller_.store(std::this_thread::get_id(), std::memory_order_relaxed);
        if (is_waiting()) advance_within_budget(false);
    }
    bool is_waiting() const noexcept { return held_.count() || postponed_count_ || !tasks.empty(); }
    // The same, but looks at every stream.
    void poll_all() noexcept { advance_within_budget(true); }
    // Gives the last block released a moment to finish, and gives back all that have. Whether any
    // was held.
    bool settle_soon();
    // Waits for every block released before the call, and for those that only they kept alive.
    // What an open capture or defer_cleanup() keeps back stays.
    void drain();

    // For an allocator hook, which cannot run tasks: has another thread run those that hold memory,
    // and collect garbage first if asked. Whether that happened.
    bool catch_up(bool collect_garbage = false);

    // The resource keeps a few freed blocks from another library's pool. It is told to return them
    // when it has not been used for a moment, and by poll_all() and drain().
    void let_linger(Resource& resource);

    // Before wrapping an array on this stream: waits until few enough earlier ones are stranded.
    void make_room(const Stream& recorded);

    // Wakes the dormant blocks on this one's bytes, except on the consumer's stream. Whether there
    // were any.
    bool wake_overlapping(const Allocation& block, const Stream* consumer);

    // Dormant blocks. These three need the interpreter's lock.
    Allocation* find_dormant(const void* identity, const void* start, size_t size);
    // The array's dormant block, with a share and `owner` again, if it has one on that stream.
    Ref<Allocation> revive(Owner& owner, const void* start, size_t size, const Stream& recorded);
    // Goes on with its release. With `memory_is_gone`, its pool has the memory and does the
    // waiting.
    void wake(Allocation& block, bool memory_is_gone) noexcept;

    // Rises whenever a block has to wait.
    uint64_t tickets() const { return tickets_; }

    // `unset` stands for a quarter of the device's memory.
    std::atomic<size_t> max_held_bytes{unset};
    std::atomic<size_t> max_held_arrays{2};

private:
    using Clock = std::chrono::steady_clock;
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
    void proceed(Allocation& block) noexcept;
    bool cache_at_once(Allocation& block);
    std::optional<Marks> mark_users(Allocation& block, bool with_recorded);
    bool look_at_users(Allocation& block);
    bool give_to_resource(Allocation& block) noexcept;
    void settle(const Held& held) noexcept;
    void step_failed(Allocation& block, const std::exception& error) noexcept;
    void retry_once(Allocation& block, const char* why) noexcept;
    void leak(Allocation& block) noexcept;
    void finish(Allocation& block) noexcept;

    // lenders.cpp
    using Dormant = Allocation*;
    static bool has_one_stream(const Allocation& block);
    static void forget_finished_consumer(Allocation& block);
    void ask_lender(Allocation& block) noexcept;
    void hold_lightly(Allocation& block, const Marks& marks);
    bool fall_dormant(Allocation& block);
    Dormant& slot_for(const void* identity, const void* start);
    void wake_idle_dormant();

    // pressure.cpp
    // Less than this is not worth a stall, however many arrays it is.
    static constexpr size_t small_change = size_t(32) << 20;
    bool is_too_much(const Loans::Stranded& stranded) const;
    void wait_for_returning_loan();
    void return_older_loans(const Loan& newest) noexcept;

    // fences.cpp. Blocks that need a fence share one mark for each context, which is recorded
    // later, for all of them at once.
    Ref<Mark> next_fence(Context& context);
    void take_fence(Mark& mark);
    Marks take_fences();
    bool fence_is_due() const;

    // unattended.cpp: the helper thread's part.
    void call_helper() noexcept;
    bool attend() noexcept;
    bool attend_to_lingering();
    void end_lingering() noexcept;
    void attend_with_interpreter() noexcept;
    void fence_unasked() noexcept;

    // progress.cpp
    void advance(bool thorough);
    void advance_within_budget(bool thorough) noexcept;
    static void report_stall(const std::exception& error) noexcept;
    void retry_postponed(bool all);
    void settle_finished(size_t patience);
    bool over_budget() const;
    Key oldest_recorded(uint64_t last_ticket, size_t least_bytes = 0);
    bool wait_for_other_threads(uint64_t last_ticket);
    bool end_wait_on_stream(Key key);
    void end_wait_on_host(Key key);

    // Held across fork(). Never held while calling the interpreter or waiting for the device.
    std::mutex mutex_;

    HeldBlocks held_;                    // mutex_
    Loans loans_;                        // mutex_
    std::deque<Allocation*> postponed_;  // mutex_
    // The tickets of blocks that have waited and are now in some thread's hands.
    std::multiset<uint64_t> in_hand_;      // mutex_
    std::vector<Ref<Counted>> lingering_;  // mutex_; resources
    std::vector<Ref<Mark>> open_fences_;   // mutex_

    // By a hash of their arrays. A newcomer wakes the block whose slot it takes.
    Dormant dormant_[256] = {};  // the interpreter's lock

    Inbox arrivals_;                          // no lock: on their way to postponed_
    std::atomic<size_t> postponed_count_{0};  // no lock: with the arrivals
    std::atomic<uint64_t> tickets_{0};        // no lock
    // The ticket of the large loan that last stopped being held, or 0.
    std::atomic<uint64_t> returning_loan_{0};  // no lock
    // The program has been here since the helper's last round.
    std::atomic<bool> attended_{false};                                 // no lock
    std::atomic<std::thread::id> latest_caller_{std::thread::id()};     // no lock
    std::atomic<Clock::time_point> wanted_since_{Clock::time_point()};  // written under mutex_
    std::atomic<bool> fences_wanted_{false};                            // written under mutex_
    std::atomic<Clock::time_point> last_fence_{Clock::time_point()};    // no lock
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

inline ReleaseQueue& releases = *new ReleaseQueue;

}  // namespace interop
