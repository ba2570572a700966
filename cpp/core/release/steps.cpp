// One block's way from its last release to its owner.
#include "core/cuda/fence.h"
#include "core/release/queue.h"
#include "core/release/rejoin.h"
#include "core/release/unpin.h"
#include "core/block/resource.h"

namespace interop {
namespace {

void report_leak(const Allocation& block, const char* why) noexcept {
    report_failure(text(block.size, " bytes at ", block.pointer, " could not be freed: ", why));
}

bool is_past_freeing(const Allocation& block) { return exiting || (block.context && forked); }

// For work that may call the interpreter, at a moment that the program did not choose.
template <class Work>
void as_cleanup(Work work) {
    if (!embedder->entered()) return work();
    std::exception_ptr failure;
    auto guarded = [&] {
        try {
            work();
        } catch (const std::exception&) {
            failure = std::current_exception();
        }
    };
    embedder->run([](void* each) { (*static_cast<decltype(guarded)*>(each))(); }, &guarded);
    if (failure) std::rethrow_exception(failure);
}

}  // namespace

void ReleaseQueue::release(Allocation& block) noexcept {
    if (block.stage_.load(std::memory_order_relaxed) != Stage::idle) move(block, Stage::released);
    if (block.is_from_library.load(std::memory_order_relaxed)) return_to_library(block);
    proceed(block);
}

// What the program's next statement relies on, and so cannot be put off as the free can.
void ReleaseQueue::return_to_library(Allocation& block) noexcept {
    if (is_past_freeing(block)) return;
    if (block.has_one_stream()) return block.owner.unlock_size();
    try {
        if (block.rejoins) as_cleanup([&] { rejoin(block, may_fence_here()); });
    } catch (const std::exception& error) {
        if (!embedder->keep_interrupt())
            report_failure(
                text("the default stream could not wait for a consumer: ", error.what()));
    }
}

void ReleaseQueue::release_in_deleter(Allocation& block) noexcept {
    // A scarce block may need the fence at once, which is not taken without the interpreter.
    const bool may_be_scarce =
        block.context && MemoryPolicy::is_huge(*block.context, block.bytes());
    if ((!block.owner.needs_interpreter() && !may_be_scarce) || !embedder->will_relock())
        return release(block);
    embedder->enter([](void* block) { release_queue.release(*static_cast<Allocation*>(block)); },
                    &block);
}

void ReleaseQueue::proceed(Allocation& block) noexcept {
    if (is_past_freeing(block)) return leak(block);
    if (deferring()) return postpone(block);
    if (block.stage_.load(std::memory_order_relaxed) == Stage::released) {
        if (block.is_from_library && block.owner.pool() && block.owner.object() &&
            !block.has_failed_) {
            if (!embedder->entered()) return queue(block);
            return embedder->run(
                [](void* block) { release_queue.release_array(*static_cast<Allocation*>(block)); },
                &block);
        }
        try {
            if (block.context && !cache_at_once(block) && !look_at_users(block)) return;
        } catch (const std::exception& error) {
            return step_failed(block, error);
        }
        move(block, Stage::idle);
    }
    const Resource* resource = block.owner.resource();
    if (resource && !resource->needs_interpreter() && !give_to_resource(block)) return;
    block.owner.drop_if_shared();
    if (!block.owner) return finish(block);
    if (!block.owner.needs_interpreter()) block.count_as(Standing::given_back);
    queue(block);
}

void ReleaseQueue::give_back(Allocation& block) noexcept {
    move(block, Stage::idle);
    proceed(block);
}

// The usual end of a pool's block, which takes no driver call.
bool ReleaseQueue::cache_at_once(Allocation& block) {
    Resource* resource = block.owner.resource();
    if (!resource || !block.owner.stream_ordered()) return false;
    if (!block.users_.empty() || ordering == Ordering::context) return false;
    if (!resource->try_deallocate(block.pointer, block.size, *block.stream_)) return false;
    block.owner.forget_resource();
    return true;
}

// Marks behind the users that have not finished. Nothing if it may not look now.
std::optional<Marks> ReleaseQueue::mark_users(Allocation& block, bool with_recorded) {
    Stream& recorded = *block.stream_;
    if (ordering == Ordering::context) block.note_user(*block.context->anyone, Access::keep);
    Users users;
    for (const User& user : block.users_) {
        if (user.stream.get() != &recorded) users.push_back(user);
    }
    if (with_recorded) users.push_back({&recorded, Access::keep});
    Marks marks;
    const NoNewCapture pass;
    if (!pass || deferring()) return {};
    for (const User& user : users) {
        Stream& stream = *user.stream;
        if (!stream.context.alive()) continue;
        if (needs_fence(users, stream.context)) {
            Ref<Mark> fence = fences.next(stream.context);
            if (marks.empty() || marks.back().get() != fence.get()) marks.push_back(fence);
        } else if (stream.tied()) {
            if (stream.capture()) return {};
            if (!stream.is_idle()) marks.push_back(Mark::behind(stream));
        }
    }
    return marks;
}

// Takes the fence now, if the marks need it and this is a place for that.
bool ReleaseQueue::take_fence(const Marks& marks) {
    // On an old driver, a fence blocks for as long as the GPU is busy.
    if (are_recorded(marks) || fence_blocks() || !may_fence_here()) return false;
    fences.take();
    return true;
}

// The same. True if the marks have then passed.
bool ReleaseQueue::fence_at_once(const Allocation& block, const Marks& marks) {
    if (!take_fence(marks)) return false;
    const NoNewCapture pass;
    const auto is_quiet = [](const Stream& stream) {
        return !stream.tied() || (stream.context.alive() && !stream.capture() && stream.is_idle());
    };
    const auto passes = [](const Ref<Mark>& mark) {
        return mark->passes_soon(std::chrono::microseconds(100));
    };
    return pass && is_quiet(*block.stream_) &&
           std::all_of(block.users_.begin(), block.users_.end(),
                       [&](const User& user) { return is_quiet(*user.stream); }) &&
           std::all_of(marks.begin(), marks.end(), passes);
}

// Does more for memory that the program will soon miss. True if the marks have then passed.
bool ReleaseQueue::try_to_finish_early(Allocation& block, const Marks& marks) {
    const bool pins = is_pinning(block.owner);
    const bool is_scarce = block.owner.resource() && block.place.kind == Kind::device &&
                           MemoryPolicy::is_scarce(*block.context, block.bytes());
    if (!pins && !is_scarce && !(block.is_from_library && block.bytes() >= MemoryPolicy::large))
        return false;
    bool have_passed = false;
    as_cleanup([&] {
        have_passed = fence_at_once(block, marks) ||
                      (is_scarce && are_recorded(marks) && MemoryPolicy::wait_briefly(marks));
    });
    // A short copy is over sooner than its stream could be stopped.
    const auto passes = [](const Ref<Mark>& mark) {
        return mark->passes_soon(std::chrono::microseconds(10));
    };
    if (pins && !have_passed) have_passed = std::all_of(marks.begin(), marks.end(), passes);
    if (pins && !have_passed) unpin_behind(block, marks);
    return have_passed;
}

// True if they have all finished. Otherwise the block is now held or postponed.
bool ReleaseQueue::look_at_users(Allocation& block) {
    // A stream-ordered free follows the recorded stream by itself.
    const bool follows = block.owner.resource() && block.owner.stream_ordered();
    std::optional<Marks> marks = mark_users(block, !follows);
    if (!marks) {
        postpone(block);
        return false;
    }
    if (marks->empty() || try_to_finish_early(block, *marks)) return true;
    hold(block, std::move(*marks), block.bytes());
    return false;
}

void ReleaseQueue::note_large_free(Stream& stream, size_t bytes) {
    large_frees.add(Mark::behind(stream), bytes);
    call_helper();
}

// False if the block was postponed or leaked instead.
bool ReleaseQueue::give_to_resource(Allocation& block) noexcept {
    Stream* stream = block.stream_.get();
    std::optional<ContextScope> scope;
    std::optional<NoNewCapture> pass;
    try {
        if (stream && stream->context.alive()) {
            scope.emplace(stream->context);
            pass.emplace();
            if (!*pass || deferring() || stream->capture()) {
                postpone(block);
                return false;
            }
        }
    } catch (const std::exception& error) {
        step_failed(block, error);
        return false;
    }
    try {
        const Succession succession(block);
        if (stream && !scope) stream->require_usable();
        block.owner.resource()->deallocate(block.pointer, block.size, stream);
    } catch (const std::exception& error) {
        report_leak(block, error.what());
    }
    block.owner.forget_resource();
    pass.reset();
    try {
        if (large_frees.any()) as_cleanup([&] { large_frees.settle_latest(); });
    } catch (const std::exception& error) {
        report_stall(error);
    }
    return true;
}

// The part that needs the interpreter. Foreign code may free, query or synchronise.
void ReleaseQueue::resume_queued(Allocation& block) noexcept {
    if (block.stage_ == Stage::queued) {
        const Succession succession(block);
        move(block, Stage::released);
        return proceed(block);
    }
    move(block, Stage::idle);
    if (is_past_freeing(block)) return leak(block);
    const Succession succession(block);
    Owner& owner = block.owner;
    std::optional<NoCapture> granted;
    std::optional<ContextScope> scope;
    std::optional<RelaxedCapture> relaxed;
    try {
        if ((owner.resource() || owner.runs_unknown_code()) && block.context &&
            block.context->alive()) {
            if (owner.runs_unknown_code() && !granted.emplace(*block.context))
                return postpone(block);
            scope.emplace(*block.context);
            relaxed.emplace();
        }
    } catch (const std::exception& error) {
        return step_failed(block, error);
    }
    if (deferring()) return postpone(block);
    // A host array's finalizer is the program's own business, as it would be without us.
    const bool delicate = owner.runs_unknown_code() && (owner.resource() || block.context);
    if (delicate) embedder->hold_interrupts();
    if (!owner.resource() || give_to_resource(block)) {
        owner.drop_now();
        finish(block);
    }
    if (delicate) embedder->allow_interrupts();
}

void ReleaseQueue::settle(const Held& held) noexcept {
    if (!held.failure.empty()) return retry_once(*held.block, held.failure.c_str());
    give_back(*held.block);
}

// Inside a handler.
void ReleaseQueue::step_failed(Allocation& block, const std::exception& error) noexcept {
    if (embedder->keep_interrupt()) return postpone(block);
    retry_once(block, error.what());
}

// Nothing has been done that cannot be done again, so a passing fault need not cost the block.
void ReleaseQueue::retry_once(Allocation& block, const char* why) noexcept {
    if (std::exchange(block.has_failed_, true)) {
        report_leak(block, why);
        return leak(block);
    }
    report_failure(
        text("freeing ", block.size, " bytes at ", block.pointer, " will be tried again: ", why));
    postpone(block);
}

void ReleaseQueue::leak(Allocation& block) noexcept {
    if (!block.ticket_) return move(block, Stage::leaked);
    if (block.standing() == Standing::waiting) block.count_as(Standing::live);
    Lock lock(mutex_);
    move(block, Stage::leaked, lock);
}

[[gnu::flatten]] void ReleaseQueue::finish(Allocation& block) noexcept {
    if (block.ticket_) {
        block.count_as(Standing::given_back);
        Lock lock(mutex_);
        move(block, Stage::gone, lock);
    } else {
        move(block, Stage::gone);
    }
    delete &block;
}

}  // namespace interop
