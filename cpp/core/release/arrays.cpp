// The release of a library's array. We hand the wait to its pool where that can take it. All of
// this runs with the interpreter's lock.
#include "core/cuda/fence.h"
#include "core/release/hand_back.h"
#include "core/release/queue.h"
#include "core/release/rejoin.h"

namespace interop {
namespace {

// Whether its consumer is behind a fence, and is not known to work beside the producer.
bool is_serial(const Allocation& block) {
    const Users& users = block.released_users();
    const Ref<Stream> recorded = block.stream();
    const auto is_beside = [&](const User& user) {
        return user.stream->handle && user.stream->handle != recorded->handle;
    };
    return needs_fence(users, *block.context) &&
           (recorded->handle == CU_STREAM_LEGACY ||
            std::none_of(users.begin(), users.end(), is_beside));
}

}  // namespace

void ReleaseQueue::release_array(Allocation& block) noexcept {
    try {
        const cuuint64_t capture = std::exchange(block.kept_for_capture_, 0);
        if (capture && block.has_one_stream() && block.stream_->context.alive() &&
            block.stream_->capture().id == capture)
            return give_back(block);
        const std::optional<Marks> marks = mark_users(block, true);
        if (!marks) return postpone(block);
        if (marks->empty()) return give_back(block);
        const size_t extent = block.owner.pool()->extent(block.owner);
        if (std::max(extent, block.bytes()) >= MemoryPolicy::large && fence_at_once(block, *marks))
            return give_back(block);
        // The program may resize the array next, so its pool has to hear of every user now.
        if (block.owner.locks_size() && !are_recorded(*marks) && is_in_use(block.owner))
            take_fence(*marks);
        hold_lightly(block, *marks, extent);
    } catch (const std::exception& error) {
        step_failed(block, error);
    }
}

// With as little of its memory as can be: none, if its pool will wait for every user.
void ReleaseQueue::hold_lightly(Allocation& block, const Marks& marks, size_t extent) {
    Owner& owner = block.owner;
    HandBack hand_back(block, !are_recorded(marks));
    bool all = hand_back.add(*block.stream_);
    if (all) owner.set_stream_ordered();
    for (const User& user : block.users_) all &= hand_back.add(*user.stream);
    if (!all) all = hand_back.add_stand_in(marks);
    if (all && hand_back.is_pooled()) {
        Pooled array = hand_back.pooled();
        array.is_serial = is_serial(block);
        watch_pooled(owner, std::move(array));
    }
    Leftovers leftovers;
    if (all) {
        leftovers.array = owner.take_array();
        leftovers.memory = owner.take_memory();
        block.count_as(Standing::given_back);
    } else if (extent) {
        // Now, so that the memory's references tell whether the program still has it.
        owner.take_array().drop_soon();
    }
    hold(block, marks, std::max(extent, block.bytes()));
}

}  // namespace interop
