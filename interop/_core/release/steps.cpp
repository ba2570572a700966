// One block's way from its last release to its owner.
#include "_core/cuda/fence.h"
#include "_core/release/queue.h"
#include "_core/resources/resource.h"

namespace interop {
namespace {

void report_leak(const Allocation& block, const char* why) noexcept {
    report_failure(text(block.size, " bytes at ", block.pointer, " could not be freed: ", why));
}

bool is_past_freeing(const Allocation& block) { return exiting || (block.context && forked); }

}  // namespace

void ReleaseQueue::release(Allocation& block) noexcept {
    if (block.stage_.load(std::memory_order_relaxed) != Stage::idle) move(block, Stage::released);
    proceed(block);
}

void ReleaseQueue::proceed(Allocation& block) noexcept {
    if (is_past_freeing(block)) return leak(block);
    if (deferring()) return postpone(block);
    if (block.stage_.load(std::memory_order_relaxed) == Stage::released) {
        try {
            if (block.context && !cache_at_once(block) && !look_at_users(block)) return;
        } catch (const std::exception& error) {
            return retry_once(block, error.what());
        }
        move(block, Stage::idle);
    }
    const Resource* resource = block.owner.resource();
    if (resource && !resource->needs_interpreter() && !give_to_resource(block)) return;
    block.owner.drop_if_shared();
    if (!block.owner) return finish(block);
    {
        Lock lock(mutex_);
        move(block, Stage::idle_queued, lock);
    }
    submit(&block);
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

// True if they have all finished. Otherwise the block is now held or postponed.
bool ReleaseQueue::look_at_users(Allocation& block) {
    Stream& recorded = *block.stream_;
    // A stream-ordered free follows the recorded stream by itself.
    const bool follows = block.owner.stream_ordered();
    if (ordering == Ordering::context) block.note_user(*block.context->anyone, Access::keep);
    Users users = block.users_;
    if (!follows) users.push_back({&recorded, Access::keep});
    Marks marks;
    std::optional<NoNewCapture> pass(std::in_place);
    if (!*pass || deferring()) return postpone(block), false;
    for (const User& user : users) {
        Stream& stream = *user.stream;
        if (&stream == &recorded && (follows || &user != &users.back())) continue;
        if (!stream.context.alive()) continue;
        if (needs_fence(users, stream.context)) {
            Ref<Mark> fence = next_fence(stream.context);
            if (marks.empty() || marks.back().get() != fence.get()) marks.push_back(fence);
        } else if (stream.tied()) {
            if (stream.capture()) return postpone(block), false;
            if (!stream.is_idle()) marks.push_back(Mark::behind(stream));
        }
    }
    pass.reset();
    if (marks.empty()) return true;
    hold(block, std::move(marks));
    return false;
}

// False if the block was postponed or leaked instead.
bool ReleaseQueue::give_to_resource(Allocation& block) noexcept {
    Stream* stream = block.stream_.get();
    std::optional<ContextScope> scope;
    std::optional<NoNewCapture> pass;
    try {
        if (stream && stream->context.alive()) {
            scope.emplace(stream->context);
            if (!pass.emplace() || deferring() || stream->capture()) return postpone(block), false;
        }
    } catch (const std::exception& error) {
        return retry_once(block, error.what()), false;
    }
    try {
        const Succession succession(block);
        if (stream && !scope) stream->require_usable();
        block.owner.resource()->deallocate(block.pointer, block.size, stream);
    } catch (const std::exception& error) {
        report_leak(block, error.what());
    }
    block.owner.forget_resource();
    return true;
}

// The part that needs the interpreter. Foreign code may free, query or synchronise.
void ReleaseQueue::resume_queued(Allocation& block) noexcept {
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
        return retry_once(block, error.what());
    }
    if (deferring()) return postpone(block);
    if (owner.resource() && !give_to_resource(block)) return;
    owner.drop_now();
    finish(block);
}

void ReleaseQueue::settle(const Held& held) noexcept {
    if (!held.failure.empty()) return retry_once(*held.block, held.failure.c_str());
    move(*held.block, Stage::idle);
    proceed(*held.block);
}

// Nothing has been done that cannot be done again, so a passing fault need not cost the block.
void ReleaseQueue::retry_once(Allocation& block, const char* why) noexcept {
    if (std::exchange(block.has_failed_, true)) return report_leak(block, why), leak(block);
    report_failure(
        text("freeing ", block.size, " bytes at ", block.pointer, " will be tried again: ", why));
    postpone(block);
}

void ReleaseQueue::leak(Allocation& block) noexcept {
    if (!block.ticket_) return move(block, Stage::leaked);
    block.count_as(Standing::live);
    Lock lock(mutex_);
    move(block, Stage::leaked, lock);
}

void ReleaseQueue::finish(Allocation& block) noexcept {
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
