// Intrusive, atomic reference counting.
#pragma once

#include <atomic>
#include <cstdint>
#include <utility>

namespace interop {

// A new object starts with one share, which Ref::adopt takes over.
class Counted {
public:
    Counted() = default;
    Counted(const Counted&) = delete;
    Counted& operator=(const Counted&) = delete;

    void retain() noexcept {
        if (!immortal_) shares_.fetch_add(1, std::memory_order_relaxed);
    }

    // For an object that is never deleted, before it is shared: spares its users the counting.
    void make_immortal() noexcept { immortal_ = true; }

    // For weak tables: fails once the last share has gone.
    bool try_retain() noexcept {
        uint32_t seen = shares_.load(std::memory_order_relaxed);
        while (seen && !shares_.compare_exchange_weak(seen, seen + 1)) {
        }
        return seen != 0;
    }

    void drop() noexcept {
        if (give_up()) last_share_gone();
    }

    // True if that was the last share, in which case the caller disposes of the object.
    bool give_up() noexcept {
        return !immortal_ && shares_.fetch_sub(1, std::memory_order_acq_rel) == 1;
    }

    uint32_t shares() const noexcept { return shares_.load(std::memory_order_acquire); }
    bool unique() const noexcept { return shares() == 1; }

protected:
    virtual ~Counted() = default;
    virtual void last_share_gone() noexcept { delete this; }

private:
    std::atomic<uint32_t> shares_{1};
    bool immortal_ = false;
};

template <class T>
class Ref {
public:
    Ref() = default;
    Ref(T* object) noexcept : object_(object) {
        if (object_) object_->retain();
    }
    Ref(const Ref& other) noexcept : Ref(other.object_) {}
    Ref(Ref&& other) noexcept : object_(other.detach()) {}
    ~Ref() {
        if (object_) object_->drop();
    }
    Ref& operator=(Ref other) noexcept {
        std::swap(object_, other.object_);
        return *this;
    }

    static Ref adopt(T* object) noexcept {
        Ref ref;
        ref.object_ = object;
        return ref;
    }
    T* detach() noexcept { return std::exchange(object_, nullptr); }

    T* get() const noexcept { return object_; }
    T* operator->() const noexcept { return object_; }
    T& operator*() const noexcept { return *object_; }
    explicit operator bool() const noexcept { return object_ != nullptr; }

private:
    T* object_ = nullptr;
};

}  // namespace interop
