#include "_core/block/allocation.h"

#include "_core/cuda/fence.h"
#include "_core/block/published.h"
#include "_core/release/queue.h"

namespace interop {
namespace {

// Past this many, further streams are left to the context fence.
constexpr size_t max_users = 16;

std::atomic<size_t> empty_blocks{0};

}  // namespace

size_t unreturned() {
    size_t total = empty_blocks;
    for (const auto& accounts : outstanding) {
        for (const auto& place : accounts.bytes) {
            for (const auto& bytes : place) total += bytes;
        }
    }
    return total;
}

bool needs_fence(const Users& users, const Context& context, const Stream* except) {
    if (ordering == Ordering::declared) return false;
    for (const User& user : users) {
        const Stream& stream = *user.stream;
        if (!stream.tied() && &stream.context == &context && !(except && stream.same_as(*except)))
            return true;
    }
    return false;
}

Allocation::Allocation(void* pointer, size_t size, Place place, Context* context, Library library)
    : pointer(pointer), size(size), place(place), context(context), library_(library) {
    book(1);
}

Allocation::~Allocation() {
    if (published) forget_published(*this);
    book(-1);
}

void Allocation::book(int sign) {
    const Standing standing = this->standing();
    if (standing == Standing::given_back) return;
    outstanding[int(standing)].of(place, library_) += sign * bytes();
    if (!size) empty_blocks += sign;
}

void Allocation::count_as(Standing standing) {
    book(-1);
    standing_.store(standing, std::memory_order_relaxed);
    book(1);
}

void Allocation::note_growth(size_t more) {
    growth_ += more;
    outstanding[int(Standing::live)].of(place, library_) += more;
}

void Allocation::charge(Library library) {
    book(-1);
    library_ = library;
    book(1);
}

Ref<Allocation> Allocation::make(void* pointer, size_t size, Place place, Stream* stream,
                                 Library library, Owner owner) {
    if (stream && (place.device < 0 || place.kind != Kind::device)) {
        place.device = stream->context.device;
    }
    Context* context = stream ? &stream->context : nullptr;
    auto made = Ref<Allocation>::adopt(new Allocation(pointer, size, place, context, library));
    made->owner = std::move(owner);
    if (stream) {
        made->stream_ = stream->tied() ? stream : context->legacy;
        if (!stream->tied()) made->users_.push_back({stream, Access::write});
    }
    return made;
}

Ref<Stream> Allocation::stream() const {
    Spin lock(mutex_);
    return stream_;
}

void Allocation::note_user(Stream& stream, Access access) {
    for (User& user : users_) {
        if (!user.stream->same_as(stream)) continue;
        user.access = std::max(user.access, access);
        return;
    }
    Stream& anyone = *stream.context.anyone;
    // With no fence to fall back on, a declared stream has to be kept.
    const bool keep = &stream == &anyone || (stream.tied() && ordering == Ordering::declared);
    if (users_.size() >= max_users && !keep) return note_user(anyone, access);
    users_.push_back({&stream, access});
}

void Allocation::add_user(Stream& stream, Access access) {
    outlive_capture(stream);
    Spin lock(mutex_);
    if (&stream != stream_.get()) note_user(stream, access);
}

void Allocation::take_over_user(Stream& stream) {
    Spin lock(mutex_);
    if (&stream == stream_.get()) return;
    note_user(stream, Access::keep);
    on_loan = true;
}

void Allocation::set_stream(Stream& stream) {
    outlive_capture(stream);
    Ref<Stream> other = stream.tied() ? &stream : stream.context.legacy;
    Spin lock(mutex_);
    if (!stream.tied()) note_user(stream, Access::write);
    if (other.get() == stream_.get()) return;
    std::swap(other, stream_);
    note_user(*other, Access::write);
}

// A graph replays on the addresses it captured, so it takes a share of its own.
void Allocation::outlive_capture(Stream& stream) {
    if (!stream.handle || stream.handle == CU_STREAM_LEGACY) return;
    const Capture capture = stream.capture();
    if (capture.state != Capture::active || retained_by_capture_ == capture.id) return;
    if (owner.lender() && &stream == this->stream().get() && embedder->entered()) {
        if (kept_for_capture_ != capture.id && owner.lender()->graph_keeps(owner, stream, capture))
            kept_for_capture_ = capture.id;
        if (kept_for_capture_ == capture.id) return;
    }
    ContextScope scope(stream.context);
    CUuserObject share;
    CUhostFn drop = [](void* share) {
        auto* self = static_cast<Allocation*>(share);
        if (self->give_up()) releases.release_later(*self);
    };
    CU(cuUserObjectCreate, &share, this, drop, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
    retain();
    CUresult status =
        driver.cuGraphRetainUserObject(capture.graph, share, 1, CU_GRAPH_USER_OBJECT_MOVE);
    if (status != CUDA_SUCCESS) driver.cuUserObjectRelease(share, 1);
    check(status, "cuGraphRetainUserObject");
    retained_by_capture_ = capture.id;
}

// A copy, so that no lock is held while waiting.
Users Allocation::users_with(Access at_least) const {
    Users chosen;
    Spin lock(mutex_);
    chosen.push_back({stream_, Access::write});
    for (const User& user : users_) {
        if (user.access < at_least || user.stream.get() == stream_.get()) continue;
        if (user.stream->tied() || ordering != Ordering::declared) chosen.push_back(user);
    }
    return chosen;
}

bool Allocation::has_other_writers() const { return users_with(Access::write).size() > 1; }

void Allocation::order(Stream& consumer, Access at_least, bool for_cai) {
    require_whole();
    if (Spin lock(mutex_); users_.empty() && stream_.get() == &consumer) return;
    Users users = users_with(at_least);
    for (User& user : users) {
        // One import reads the interface several times, and must not trip over itself.
        Context& where = user.stream->context;
        if (for_cai && user.stream.get() == where.cai_readers && !may_fence(where))
            user.stream = &consumer;
    }
    const Context* fenced = nullptr;
    for (const User& user : users) {
        Stream& source = *user.stream;
        Context& where = source.context;
        if (source.same_as(consumer) || &where == fenced || !where.alive()) continue;
        // No wait may cross a capture's boundary, in either direction.
        const Capture capture = consumer.capture();
        if (capture.state == Capture::blocked) return;
        if (!capture && needs_fence(users, where, &consumer)) {
            Event fence(where);
            record_fence_when_possible(fence);
            consumer.wait(fence);
            fenced = &where;
        } else if (source.tied()) {
            const NoNewCapture pass(NoNewCapture::or_wait);
            if (source.capture() == capture) consumer.wait(source);
        }
    }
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

void Allocation::wait_on_host(Access at_least) {
    if (!context) return;
    context->legacy->require_usable();
    for (const User& user : users_with(at_least)) {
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
    require_whole();
}

void Allocation::disown() {
    owner = {};
    releases.skip_users(*this);
}

void Allocation::last_share_gone() noexcept { releases.release(*this); }
void Allocation::run() noexcept { releases.resume_queued(*this); }

bool Allocation::publish(Stream& writer) {
    const Ref<Stream> recorded = stream();
    if (recorded.get() == &writer) return true;
    if (!recorded->context.alive()) return false;
    const NoNewCapture pass(NoNewCapture::or_wait);
    const Capture capture = writer.capture();
    if (capture.state == Capture::blocked || !(capture == recorded->capture())) return false;
    recorded->wait(writer);
    return true;
}

}  // namespace interop
