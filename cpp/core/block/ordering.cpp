// The waits that a block's users take for each other.
#include "core/block/allocation.h"
#include "core/cuda/waits.h"

namespace interop {

bool needs_fence(const Users& users, const Context& context, const Stream* except) {
    if (ordering == Ordering::declared) return false;
    for (const User& user : users) {
        const Stream& stream = *user.stream;
        if (!stream.tied() && &stream.context == &context && !(except && stream.same_as(*except)))
            return true;
    }
    return false;
}

// A copy, so that no lock is held while waiting. The recorded stream comes first.
Users Allocation::own_users(Access at_least) const {
    Users chosen;
    chosen.push_back({stream_, Access::write});
    for (const User& user : users_) {
        if (user.access >= at_least && user.stream.get() != stream_.get() &&
            is_covered(*user.stream))
            chosen.push_back(user);
    }
    return chosen;
}

Users Allocation::users_with(Access at_least) {
    expose();
    Spin lock(mutex_);
    Users users = own_users(at_least);
    if (is_listed_) history_->gather(at_least, users);
    return users;
}

bool Allocation::has_other_users(Access at_least) { return users_with(at_least).size() > 1; }

Users Allocation::producers() const {
    Spin lock(mutex_);
    return users_.empty() ? own_users(Access::write) : users_;
}

void wait_for(const Users& users, Stream& consumer) {
    const Context* fenced = nullptr;
    for (const User& user : users) {
        Stream& source = *user.stream;
        Context& where = source.context;
        if (source.same_as(consumer) || !where.alive()) continue;
        // A capture cannot take a fence of its own, so there the known streams are each waited for.
        const bool captures = consumer.handle != CU_STREAM_LEGACY && consumer.capture();
        if (source.tied() && (captures || !needs_fence(users, where, &consumer))) {
            follow(consumer, source);
        } else if (&where != fenced && !(captures && source.handle == consumer.handle)) {
            follow(consumer, where);
            fenced = &where;
        }
    }
}

void Allocation::order(Stream& consumer, Access at_least, bool for_cai) {
    require_whole();
    Users users = users_with(at_least);
    for (User& user : users) {
        // One import reads the interface several times, and must not trip over itself.
        Context& where = user.stream->context;
        if (for_cai && user.stream.get() == where.cai_readers && !may_fence(where))
            user.stream = &consumer;
    }
    wait_for(users, consumer);
}

void Allocation::order_after_others(Stream& consumer) {
    const Users all = users_with(Access::write);
    std::unique_lock lock(mutex_);
    const size_t own = std::min(own_users(Access::write).size(), all.size());
    lock.unlock();
    wait_for(Users(all.begin() + own, all.size() - own), consumer);
}

void Allocation::join_users() {
    if (ordering == Ordering::context) add_user(*context->anyone, Access::keep);
    for (const User& user : users_with(Access::keep)) {
        if (user.stream->tied() && user.stream->context.alive() && user.stream->capture()) {
            fail<BufferError>("a stream that uses this memory is in a graph capture");
        }
    }
    order(*stream(), Access::keep);
}

void Allocation::end_borrowing(Stream* stream) {
    borrowing_ = Borrowing::over;
    Users others;
    {
        Spin lock(mutex_);
        for (const User& user : users_) {
            if (user.stream->handle && user.stream->handle != stream->handle)
                others.push_back(user);
        }
    }
    if (!others.empty()) wait_for(others, *stream);
}

std::optional<Marks> mark_now(const Users& users, bool may_block) {
    Marks marks;
    for (const User& user : users) {
        Stream& stream = *user.stream;
        Context& context = stream.context;
        if (!context.alive()) continue;
        if (stream.tied()) {
            const NoNewCapture pass;
            if (!pass || stream.capture()) return {};
            if (!stream.is_idle()) marks.push_back(Mark::behind(stream));
            continue;
        }
        const NoCapture granted(context);
        if (!granted || (fence_blocks() && !may_block)) return {};
        marks.push_back(fence_now(context, granted));
    }
    return marks;
}

void wait_on_host(const Users& users) {
    for (const User& user : users) {
        Stream& source = *user.stream;
        if (!source.context.alive()) continue;
        if (source.tied()) {
            if (!source.sync_unless_capturing())
                fail<std::runtime_error>("cannot wait for a stream during a graph capture");
        } else {
            Event fence(source.context);
            record_fence_when_possible(fence);
            fence.wait_on_host();
        }
    }
}

void Allocation::wait_on_host(Access at_least) {
    if (!context) return;
    context->legacy->require_usable();
    interop::wait_on_host(users_with(at_least));
    require_whole();
}

bool Allocation::join_on_recorded(Stream& writer) {
    const Ref<Stream> recorded = stream();
    if (recorded.get() == &writer) return true;
    if (!recorded->context.alive()) return false;
    const NoNewCapture pass(NoNewCapture::or_wait);
    const Capture capture = writer.capture(), own = recorded->capture();
    // The legacy stream is never in a capture, though one may block it.
    const Capture real = recorded->handle == CU_STREAM_LEGACY ? Capture() : own;
    if (capture.state == Capture::blocked || !(capture == real)) return false;
    follow(*recorded, writer);
    return true;
}

}  // namespace interop
