#include "_core/release/release.h"

#include "_core/cuda/fence.h"
#include "_core/release/held.h"
#include "_core/release/postponed.h"
#include "_core/resources/resource.h"

namespace interop {
namespace {

void report_leak(const Allocation* block, const char* why) noexcept {
    report_failure(text(block->size, " bytes at ", block->pointer, " could not be freed: ", why));
}

}  // namespace

struct Releaser {
    // Nothing has been done that cannot be done again, so a passing fault need not cost the block.
    static void retry_once(Allocation* block, const char* why) noexcept {
        if (std::exchange(block->has_failed_, true)) return report_leak(block, why);
        report_failure(text("freeing ", block->size, " bytes at ", block->pointer,
                            " will be tried again: ", why));
        postpone(block);
    }

    static void release(Allocation* block) noexcept {
        if (exiting || (block->context && forked)) return;
        if (deferrals) return postpone(block);
        try {
            if (!cache_at_once(block) && block->context && !block->idle_ && !mark_users(block))
                return;
        } catch (const std::exception& error) {
            return retry_once(block, error.what());
        }
        block->idle_ = true;
        if (block->resource && !block->resource->needs_interpreter && !give_back(block)) return;
        if (block->object && !block->resource && embedder->drop_if_shared(block->object.get())) {
            block->object.forget();
        }
        if (block->resource || block->object || block->tensor) return submit(block);
        delete block;
    }

    // The usual end of a pool's block, which takes no driver call.
    static bool cache_at_once(Allocation* block) {
        if (!block->stream_ordered || !block->users_.empty() || ordering == Ordering::context)
            return false;
        if (!block->resource ||
            !block->resource->try_deallocate(block->pointer, block->size, *block->stream_))
            return false;
        block->resource = {};
        return true;
    }

    // True if the block is idle already. Otherwise it is now held or postponed.
    static bool mark_users(Allocation* block) {
        Stream& recorded = *block->stream_;
        if (ordering == Ordering::context) block->note_user(*block->context->anyone, Access::keep);
        if (!block->stream_ordered) block->note_user(recorded, Access::keep);
        Marks marks;
        for (const User& user : block->users_) {
            Stream& stream = *user.stream;
            // A stream-ordered free follows the recorded stream by itself.
            if (&stream == &recorded && block->stream_ordered) continue;
            if (!stream.context.alive()) continue;
            if (needs_fence(block->users_, stream.context)) {
                Ref<Mark> fence = next_fence(stream.context);
                if (marks.empty() || marks.back().get() != fence.get()) marks.push_back(fence);
                continue;
            }
            if (!stream.tied()) continue;
            if (stream.capture()) return postpone(block), false;
            if (stream.is_idle()) continue;
            marks.push_back(Ref<Mark>::adopt(new Mark(stream)));
            stream.record(marks.back()->event);
            marks.back()->state = Mark::recorded;
        }
        if (marks.empty()) return true;
        hold({block, block->bytes(), std::move(marks)});
        return false;
    }

    // Hands the block to its resource. False if it was postponed instead.
    static bool give_back(Allocation* block) noexcept {
        Stream* stream = block->stream_.get();
        std::optional<ContextScope> scope;
        try {
            if (stream && stream->context.alive()) {
                scope.emplace(stream->context);
                if (stream->capture()) return postpone(block), false;
            }
        } catch (const std::exception& error) {
            return retry_once(block, error.what()), false;
        }
        try {
            if (stream && !scope) stream->require_usable();
            block->resource->deallocate(block->pointer, block->size, stream);
        } catch (const std::exception& error) {
            report_leak(block, error.what());
        }
        block->resource = {};
        return true;
    }

    // The part that needs the interpreter. Foreign code may free, query or synchronise.
    static void finish(Allocation* block) noexcept {
        if (exiting || (block->context && forked)) return;
        std::optional<RelaxedCapture> relaxed;
        try {
            const bool runs_foreign_code = block->resource || !block->harmless_owner;
            if (runs_foreign_code && block->context && block->context->alive()) {
                if (!block->harmless_owner && capture_in_sight(*block->context))
                    return postpone(block);
                relaxed.emplace();
            }
        } catch (const std::exception& error) {
            return retry_once(block, error.what());
        }
        if (deferrals) return postpone(block);
        if (block->resource && !give_back(block)) return;
        block->tensor.drop_now();
        block->object.drop_now();
        delete block;
    }

    static void settle(const Held& held) noexcept {
        if (!held.failure.empty()) return retry_once(held.block, held.failure.c_str());
        held.block->idle_ = true;
        release(held.block);
    }

    // Ends the wait for a held block: on its own stream if allowed and possible, else on the host.
    static void wait_for(const Held& held, bool may_use_stream) {
        Stream& stream = *held.block->stream_;
        const bool on_stream = may_use_stream && held.block->stream_ordered &&
                               stream.context.alive() && !stream.capture();
        for (const Ref<Mark>& mark : held.marks) {
            if (mark->passed()) continue;
            on_stream ? stream.wait(mark->event) : mark->event.wait_on_host();
        }
    }
};

namespace {

// Unless `all`, stops at the first block that has to be postponed again.
void retry_postponed(bool all) {
    for (size_t left = postponed_count; left; --left) {
        const size_t before = postponed_count;
        Allocation* block = next_postponed();
        if (!block) return;
        Releaser::release(block);
        if (!all && postponed_count >= before) return;
    }
}

bool over_budget() { return held_bytes > held_budget() || held_blocks > max_held_blocks; }

void advance(bool thorough) {
    run_tasks();
    if (deferrals || exiting) return;
    retry_postponed(thorough);
    if (forked || !held_blocks) return;
    if (thorough || over_budget() || fence_is_due()) take_fences();
    while (auto held = take_finished(thorough ? unset : 2)) Releaser::settle(*held);
}

void advance_within_budget(bool thorough) noexcept {
    try {
        advance(thorough);
    } catch (const std::exception& error) {
        report_failure(text("released memory stays held for now: ", error.what()));
    }
    while (!deferrals && !exiting && !forked && over_budget()) {
        auto held = take_oldest();
        if (!held) break;
        try {
            Releaser::wait_for(*held, true);
        } catch (const std::exception& error) {
            held->failure = error.what();
        }
        Releaser::settle(*held);
    }
    run_tasks();
}

}  // namespace

void Allocation::last_share_gone() noexcept { Releaser::release(this); }
void Allocation::run() noexcept { Releaser::finish(this); }

void drop_without_cuda(Allocation* block) noexcept {
    if (block->give_up()) postpone(block);
}

size_t held_budget() noexcept {
    const size_t chosen = max_held_bytes;
    return chosen == unset ? first_device_bytes / 4 : chosen;
}

void for_each_waiting(const std::function<void(const Allocation&)>& visit) {
    if (!forked) for_each_held(visit);
    for_each_postponed(visit);
}

void poll() noexcept {
    if (held_blocks || postponed_count || !tasks.empty()) advance_within_budget(false);
}

void poll_all() noexcept { advance_within_budget(true); }

void drain() {
    for (bool progress = true; progress;) {
        finish_tasks();
        advance(true);
        if (deferrals || exiting || forked) break;
        // Giving blocks back can release others, which may need a retry or a fence of their own.
        retry_postponed(true);
        take_fences();
        progress = false;
        while (auto held = take_oldest()) {
            try {
                Releaser::wait_for(*held, false);
            } catch (...) {
                hold(std::move(*held));
                throw;
            }
            Releaser::settle(*held);
            progress = true;
        }
    }
    finish_tasks();
}

void begin_deferral() noexcept {
    ++own_deferrals;
    ++deferrals;
}

void end_deferral() noexcept {
    if (own_deferrals) --own_deferrals;
    if (!--deferrals) poll_all();
}

}  // namespace interop
