#pragma once

#include "core/base/tasks.h"

namespace interop {

// A reference to something foreign, which only the interpreter may drop.
class Foreign {
public:
    using Drop = void (*)(void*);

    Foreign() = default;
    Foreign(void* object, Drop drop) noexcept : object_(object), drop_(drop) {}
    Foreign(Foreign&& other) noexcept : object_(other.forget()), drop_(other.drop_) {}
    Foreign& operator=(Foreign other) noexcept {
        std::swap(object_, other.object_);
        std::swap(drop_, other.drop_);
        return *this;
    }
    ~Foreign() {
        if (object_) drop_later();
    }

    void* get() const noexcept { return object_; }
    explicit operator bool() const noexcept { return object_ != nullptr; }
    void* forget() noexcept { return std::exchange(object_, nullptr); }
    // Drops it if that is no more than a count, as it is while something else has the object.
    void drop_if_shared() noexcept {
        if (object_ && embedder->drop_if_shared(object_)) object_ = nullptr;
    }
    // Drops it at once if this thread may run tasks, and otherwise as soon as one can.
    void drop_soon() noexcept;
    // Only from inside a task, or if dropping it runs no one's code.
    void drop_now() {
        if (object_) drop_(forget());
    }

private:
    void drop_later() noexcept;

    void* object_ = nullptr;
    Drop drop_ = nullptr;
};

}  // namespace interop
