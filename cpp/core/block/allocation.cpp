#include "core/block/allocation.h"

#include "core/cuda/fence.h"
#include "core/block/names.h"
#include "core/block/releasing.h"

namespace interop {
namespace {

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

Allocation::Allocation(void* pointer, size_t size, Place place, Context* context, Requester library,
                       Owner&& owner)
    : pointer(pointer),
      size(size),
      place(place),
      context(context),
      owner(std::move(owner)),
      library_(library),
      is_private_(library != Requester::wrapped) {
    book(1);
}

Allocation::~Allocation() {
    if (has_name) forget_name(*this);
    if (has_readiness_) readiness::end_own(*this, *history_);
    if (history_) history_->leave(member_, listed_users());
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
    Spin lock(mutex_);
    if (!history_ || !more) return;
    // A stand-in keeps the users in the table while the block moves to its longer range.
    const Users users = listed_users();
    History::Member stand_in{this};
    History& longer = History::enter(stand_in, pointer, bytes(), users);
    history_->leave(member_, users);
    history_ = &History::enter(member_, pointer, bytes(), users);
    longer.leave(stand_in, users);
}

void Allocation::charge(Requester library) {
    book(-1);
    library_ = library;
    book(1);
}

Ref<Allocation> Allocation::make(void* pointer, size_t size, Place place, Stream* stream,
                                 Requester library, Owner&& owner) {
    if (stream && (place.device < 0 || place.kind != Kind::device)) {
        place.device = stream->context.device;
    }
    Context* context = stream ? &stream->context : nullptr;
    auto made = Ref<Allocation>::adopt(
        new Allocation(pointer, size, place, context, library, std::move(owner)));
    if (stream) {
        made->stream_ = stream->tied() ? stream : context->legacy;
        if (!stream->tied()) made->users_.push_back({stream, Access::write});
    }
    return made;
}

[[gnu::noinline]] Users Allocation::listed_users() const {
    if (!is_listed_) return {};
    Users users = users_;
    users.push_back({stream_, Access::write});
    return users;
}

void Allocation::enter_history(bool with_users) {
    if (with_users && context) readiness::end(all_bytes());
    Spin lock(mutex_);
    if (history_) return;
    is_listed_ = with_users && size && stream_;
    if (size) history_ = &History::enter(member_, pointer, bytes(), listed_users());
    is_exposed_.store(true, std::memory_order_release);
}

Ref<Stream> Allocation::stream() const {
    Spin lock(mutex_);
    return stream_;
}

void Allocation::note_user(Stream& stream, Access access) {
    for (User& user : users_) {
        if (!user.stream->same_as(stream)) continue;
        if (access <= user.access) return;
        if (is_listed_) {
            history_->add({user.stream, access});
            history_->remove(user);
        }
        user.access = access;
        return;
    }
    Stream& anyone = *stream.context.anyone;
    // With no fence to fall back on, a declared stream has to be kept.
    const bool keep = &stream == &anyone || (stream.tied() && ordering == Ordering::declared);
    if (users_.size() >= max_users && !keep) return note_user(anyone, access);
    users_.push_back({&stream, access});
    if (is_listed_) history_->add(users_.back());
}

void Allocation::show_address() {
    expose();
    end_privacy();
    if (!has_readiness_) return;
    const Interval range = History::range_of(pointer, bytes());
    readiness::end_own(*this, range, readiness::Source::copy);
}

void Allocation::add_user(Stream& stream, Access access, Bytes touched) {
    expose();
    outlive_capture(stream);
    if (access == Access::write) readiness::end(touched);
    if (access == Access::read) readiness::note_reader(touched, stream);
    Spin lock(mutex_);
    if (&stream != stream_.get()) note_user(stream, access);
}

void Allocation::take_over_user(Stream& stream, std::optional<ByteCounts> of_array) {
    Spin lock(mutex_);
    if (&stream == stream_.get()) return;
    note_user(stream, Access::keep);
    is_from_library = true;
    counts_at_wrap = of_array;
}

bool Allocation::has_one_stream() const {
    return ordering != Ordering::context &&
           std::all_of(users_.begin(), users_.end(),
                       [&](const User& user) { return user.stream.get() == stream_.get(); });
}

void Allocation::set_stream(Stream& stream) {
    rejoins = false;
    outlive_capture(stream);
    readiness::end(all_bytes());
    Ref<Stream> other = stream.tied() ? &stream : stream.context.legacy;
    Spin lock(mutex_);
    if (!stream.tied()) note_user(stream, Access::write);
    if (other.get() == stream_.get()) return;
    std::swap(other, stream_);
    counts_at_wrap.reset();  // it was counted on the old stream
    note_user(*other, Access::write);
    if (!is_listed_) return;
    history_->add({stream_, Access::write});
    history_->remove({other, Access::write});
}

// A graph replays on the addresses it captured, so it takes a share of its own.
void Allocation::outlive_capture(Stream& stream) {
    if (!stream.handle || stream.handle == CU_STREAM_LEGACY || borrowing_ != Borrowing::none)
        return;
    const Capture capture = stream.capture();
    if (capture.state != Capture::active || retained_by_capture_ == capture.id) return;
    if (owner.pool() && &stream == this->stream().get() && embedder->entered()) {
        if (kept_for_capture_ != capture.id && owner.pool()->graph_keeps(owner, stream, capture))
            kept_for_capture_ = capture.id;
        if (kept_for_capture_ == capture.id) return;
    }
    end_privacy();  // a replay may write it
    retain();
    stream.give_to_graph(capture, this, [](void* share) {
        auto* self = static_cast<Allocation*>(share);
        if (self->give_up()) releasing::begin_later(*self);
    });
    retained_by_capture_ = capture.id;
}

void Allocation::disown() {
    owner = {};
    releasing::skip_users(*this);
}

[[gnu::noinline]] void Allocation::last_share_gone() noexcept { releasing::begin(*this); }
void Allocation::run() noexcept { releasing::resume(*this); }

}  // namespace interop
