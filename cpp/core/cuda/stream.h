// Streams, and what keeps their handles alive.
//
// A dead handle crashes the driver and cannot be probed. So a *tied* stream, whose handle lives as
// long as this object, may be used at any time, and an untied one only during the call that
// brought it.
#pragma once

#include "core/cuda/context.h"
#include "core/base/ref.h"

namespace interop {

struct Capture {
    // `blocked`: the stream may not be touched, but has no graph to add to. That is an invalidated
    // capture, or the legacy stream while a blocking stream captures.
    enum State { none, active, blocked } state = none;
    cuuint64_t id = 0;
    CUgraph graph = nullptr;

    explicit operator bool() const { return state != none; }
    bool operator==(const Capture& other) const { return state == other.state && id == other.id; }
};

class Stream final : public Counted {
public:
    static Ref<Stream> create(Context& context);
    // One that CUDA orders against the legacy stream.
    static Ref<Stream> create_blocking(Context& context);
    // A default stream, bound to `context` (null for the current one), or a stream that is tied
    // already. Null for any other handle.
    static Ref<Stream> without_keeper(CUstream handle, Context* context);
    // `keeper` keeps the handle alive; it is empty for a stream that nothing ever destroys.
    static Ref<Stream> tie(CUstream handle, Foreign keeper);
    static Ref<Stream> borrow(CUstream handle, Context& context);
    // Rejects what cannot be a handle at all.
    static Context& context_of(CUstream handle);
    static bool any_tied_is_capturing(Context& context);

    bool tied() const noexcept { return tie_ != Tie::none; }
    bool is_default() const noexcept {
        return handle == CU_STREAM_LEGACY || handle == CU_STREAM_PER_THREAD;
    }
    bool same_as(const Stream& other) const noexcept {
        return this == &other || (id_ && id_ == other.id_ && &context == &other.context);
    }

    // Throws if the context is gone.
    void require_usable() const;
    Capture capture() const;
    void record(const Event& event) const;
    void wait(const Event& event) const;
    void wait(const Stream& other) const;
    // The capture's graph takes over `object`, and drops it, without CUDA, when it and its replays
    // have ended. If this throws, it has been dropped.
    void give_to_graph(const Capture& capture, void* object, CUhostFn drop) const;
    // Not while it is capturing.
    bool is_idle() const;
    void sync() const;
    // The same for a stream on which another thread may begin a capture. False if it has.
    bool sync_unless_capturing() const;

    // For a library that remembers bare handles: ours is then reused, but never destroyed.
    void keep_handle_valid() noexcept { recycle_ = lasting_ = true; }
    // For a stream that nothing ever destroys.
    void make_lasting() noexcept { lasting_ = true; }
    // Whether the handle stays valid for good, even after this object.
    bool lasting() const noexcept { return lasting_; }
    // Whether the program has let go of the stream, if the caller has that many shares of it.
    bool abandoned(uint32_t own_shares) const noexcept {
        if (lasting_) return false;
        return keeper_ ? embedder->references(keeper_.get()) == 1 : shares() <= own_shares;
    }

    Context& context;
    const CUstream handle;
    const uint64_t serial = ++made_;
    // What the memory policy keeps for this stream, which has a share of it.
    std::atomic<Counted*> ledger{nullptr};

private:
    friend class Context;
    enum class Tie { none, held, owned };

    Stream(Context& context, CUstream handle, Tie tie)
        : context(context), handle(handle), tie_(tie) {}
    static Ref<Stream> enrol(Context& context, CUstream handle, Tie tie, Foreign keeper);
    void last_share_gone() noexcept override;
    // Only the default streams' handles depend on the current context.
    ContextScope scope_for_handle() const {
        return is_default() ? ContextScope(context) : ContextScope();
    }

    static inline std::atomic<uint64_t> made_{0};
    const Tie tie_;
    std::atomic<bool> recycle_{false}, lasting_{false};
    // Tells untied streams apart, since handles are reissued. 0 if unknown.
    unsigned long long id_ = 0;
    Foreign keeper_;
};

}  // namespace interop
