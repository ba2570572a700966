// One block of memory, its owner, and the streams that use it.
#pragma once

#include <memory>
#include <optional>

#include "core/cuda/pointer.h"
#include "core/base/small_vector.h"
#include "core/base/spin_lock.h"
#include "core/cuda/stream.h"
#include "core/block/batches.h"
#include "core/block/history.h"
#include "core/block/owner.h"
#include "core/block/readiness.h"
#include "core/block/stage.h"
#include "core/block/usage.h"

namespace interop {

// For finding leaks: the bytes of every allocation that exists, an empty one counting as 1.
size_t unreturned();

inline constexpr const char* abandoned_message =
    "the process that shared this memory ended before it had finished writing it, so the data is "
    "incomplete";

class Allocation final : public Counted, public Task {
public:
    // `stream` is null for host memory, and only for that.
    static Ref<Allocation> make(void* pointer, size_t size, Place place, Stream* stream,
                                Requester library, Owner&& owner = {});

    // As Counted's. The only share needs no atomic step, unless a name could bring another.
    void drop() noexcept {
        if ((unique() && !has_name) || give_up()) last_share_gone();
    }

    // Its address is about to get out, so other blocks may come to be on the same bytes. Ordering
    // a consumer and adding a user both do this.
    void expose() {
        if (!is_exposed_.load(std::memory_order_acquire)) enter_history(true);
    }
    // The same for a block that a library allocates through us. Its streams are that library's
    // business, and stay out of the history.
    void expose_to_library() {
        is_exposed_.store(true, std::memory_order_relaxed);
        end_privacy();
    }
    // Such a block enters the table only so that wrapped arrays on it are not counted again.
    void show_range() { enter_history(false); }

    // Whether only our own copies and fills have had its address, so that we know of every write.
    bool is_private() const { return is_private_.load(std::memory_order_relaxed); }
    void end_privacy() { is_private_.store(false, std::memory_order_relaxed); }
    // For a caller that takes the address, and may write there on the recorded stream unannounced.
    void show_address();
    // As readiness::begin().
    void mark_ready(Bytes bytes, const Layout* layout, readiness::Source source,
                    readiness::Ready ready) {
        has_readiness_ = true;
        readiness::begin(*this, bytes, layout, source, std::move(ready));
    }

    // The recorded stream, which is always tied.
    Ref<Stream> stream() const;
    // The old stream stays on as a writer.
    void set_stream(Stream& stream);
    void add_user(Stream& stream, Access access, Bytes touched);
    void add_user(Stream& stream, Access access) { add_user(stream, access, all_bytes()); }
    // For an array on this block that has been released: the free follows `stream` too.
    void take_over_user(Stream& stream, std::optional<ByteCounts> of_array);
    // add_user() and set_stream() do this: if the stream is capturing, its graph takes a share.
    void outlive_capture(Stream& stream);

    // These two are for a block that has been released, and so has no other thread at work on it.
    const Users& released_users() const { return users_; }
    bool has_one_stream() const;

    // ordering.cpp. "Every user" includes those of other blocks on the same bytes.

    // Those of at least this access, after the recorded stream.
    Users users_with(Access at_least);
    // Makes `consumer` wait for the recorded stream and for every user of at least this access.
    void order(Stream& consumer, Access at_least, bool for_cai = false);
    // Makes the recorded stream wait for every user. Throws if a capture is in the way.
    void join_users();
    // Makes the host wait likewise.
    void wait_on_host(Access at_least);
    // Makes the recorded stream wait for `writer`. False if a capture's boundary lies between them.
    bool join_on_recorded(Stream& writer);
    // Whether order() would have more than the recorded stream to wait for.
    bool has_other_users(Access at_least);
    // Makes `consumer` wait for the writers of other blocks alone.
    void order_after_others(Stream& consumer);
    // For a block that was just wrapped: the streams that its producer works on.
    Users producers() const;

    // For memory that one call has been given, ready on its stream. Whoever gave it answers for its
    // life and its history, so no graph takes a share and no other block hears of its users.
    void begin_borrowing() {
        borrowing_ = Borrowing::open;
        expose_to_library();
    }
    // Makes `stream` wait for any other that the call has named. Null for host memory.
    void end_borrowing(Stream* stream);
    bool is_borrowed() const {
        return borrowing_.load(std::memory_order_relaxed) == Borrowing::open;
    }
    bool borrowing_is_over() const {
        return borrowing_.load(std::memory_order_relaxed) == Borrowing::over;
    }

    // The memory is now someone else's: the last release has nothing to wait for or to free.
    void disown();
    // Moves its bytes to another library's account.
    void charge(Requester library);

    // The block now reaches that much further.
    void note_growth(size_t more);
    // Throws if the block is known to be abandoned.
    void require_whole() const {
        if (abandoned && *abandoned) fail<BufferError>(abandoned_message);
    }

    // `size`, and what it has grown by.
    size_t bytes() const { return size + growth_.load(std::memory_order_relaxed); }
    Bytes all_bytes() const { return {pointer, bytes()}; }
    Requester library() const { return library_; }
    Standing standing() const { return standing_.load(std::memory_order_relaxed); }
    // Counts from 1, in the order in which blocks first had to wait. 0 until then.
    uint64_t ticket() const { return ticket_; }
    // The last capture whose graph took a share, or 0.
    cuuint64_t retained_by_capture() const { return retained_by_capture_; }

    void* const pointer;
    const size_t size;
    const Place place;
    // The first recorded stream's context, in which default stream handles are understood.
    Context* const context;

    // Who gets the block back. Set before the allocation is shared.
    Owner owner;
    // Its memory is an array library's, whose pool would have it back by now without us.
    std::atomic<bool> is_from_library{false};
    // That array was on its library's default stream, and the program has named no stream for it.
    // So the default stream is to wait for the consumers when the last share goes.
    std::atomic<bool> rejoins{false};
    // Of that array. Unknown, it stands for the time of the release.
    std::optional<ByteCounts> counts_at_wrap;
    // Where it was wrapped, from Embedder::call_site(), if anything was tracking then.
    std::atomic<uint32_t> site{0};
    // It has a name in names.h.
    bool has_name = false;
    // For memory that another process was still writing when it was opened: whether that died.
    std::shared_ptr<std::atomic<bool>> abandoned;

private:
    friend class ReleaseQueue;

    Allocation(void* pointer, size_t size, Place place, Context* context, Requester library,
               Owner&& owner);
    ~Allocation() override;
    void last_share_gone() noexcept override;
    void run() noexcept override;

    // Adds its bytes to its account, or takes them out.
    void book(int sign);
    void count_as(Standing standing);
    void enter_history(bool with_users);
    // Under the lock: what it has in the history.
    Users listed_users() const;
    Users own_users(Access at_least) const;
    void note_user(Stream& stream, Access access);

    std::atomic<size_t> growth_{0};
    Requester library_;
    std::atomic<bool> is_private_, has_readiness_{false};
    std::atomic<Standing> standing_{Standing::live};
    mutable SpinLock mutex_;  // for the next five
    Ref<Stream> stream_;
    Users users_;
    History* history_ = nullptr;
    History::Member member_{this};
    bool is_listed_ = false;  // its users are in the history
    std::atomic<bool> is_exposed_{false};
    enum class Borrowing : uint8_t { none, open, over };
    std::atomic<Borrowing> borrowing_{Borrowing::none};
    std::atomic<cuuint64_t> retained_by_capture_{0};

    // The rest belongs to the ReleaseQueue.
    std::atomic<Stage> stage_{Stage::live};
    bool has_failed_ = false;
    uint64_t ticket_ = 0;
    // The capture for whose graph the owner's pool keeps the memory, so that we need not.
    cuuint64_t kept_for_capture_ = 0;
};

}  // namespace interop
