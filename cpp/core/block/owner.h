// Who gets a block's memory back.
#pragma once

#include <memory>

#include "core/block/array_pool.h"

namespace interop {

class Resource;

// Keeps a library from resizing an array, and so moving its memory. It ends on any thread.
using SizeLock = std::unique_ptr<void, void (*)(void*)>;

class Owner {
public:
    // Nobody: the memory was given by address alone, or is no longer ours.
    Owner() = default;
    // With `stream_ordered`, it takes the block while the recorded stream still uses it. `object`
    // is the resource in the interpreter.
    static Owner resource(Resource& resource, bool stream_ordered, Foreign object = {});
    // An object of the interpreter that keeps the memory alive.
    static Owner object(Foreign object) { return Owner(Kind::object, std::move(object)); }
    // Something that only has a deleter, as a DLPack tensor does.
    static Owner opaque(Foreign handle) { return Owner(Kind::opaque, std::move(handle)); }
    // An array of a library that we know, and the library's object for the memory under it.
    static Owner array(const ArrayPool& pool, Foreign array, Foreign memory,
                       SizeLock lock = {nullptr, nullptr}) {
        Owner owner(Kind::array, std::move(array));
        owner.pool_ = &pool;
        owner.memory_ = std::move(memory);
        owner.size_lock_ = std::move(lock);
        return owner;
    }

    explicit operator bool() const { return resource_ || handle_ || memory_; }
    // Each is null for the other kinds.
    Resource* resource() const;
    const ArrayPool* pool() const { return pool_; }
    // The interpreter's object: the resource, the array or the plain owner.
    void* object() const { return kind_ == Kind::opaque ? nullptr : handle_.get(); }
    void* memory() const { return memory_.get(); }
    // An object to which the program has a reference for as long as it has the memory. Null if we
    // know of none.
    void* witness() const { return resource_ ? nullptr : object() ? object() : memory(); }

    bool needs_interpreter() const;
    bool stream_ordered() const { return stream_ordered_; }
    // Whether letting go runs code that could harm an open graph capture.
    bool runs_unknown_code() const;

    // For a resource, before the block is shared, or to undo take_tensor().
    void keep_alive(Foreign&& object) { handle_ = std::move(object); }
    // The resource has its block, so only its object is left to drop.
    void forget_resource() noexcept { resource_ = {}; }
    // For a DLPack tensor whose array keeps the memory too: that array. unpin.h has more.
    void set_witness(Foreign array) { memory_ = std::move(array); }
    bool is_tensor_of_array() const { return kind_ == Kind::opaque && handle_ && memory_; }
    Foreign take_tensor() noexcept { return std::move(handle_); }
    // For an array whose pool now follows the recorded stream.
    void set_stream_ordered() noexcept { stream_ordered_ = true; }
    // For an array: these take references out, for the caller to drop when that is safe.
    Foreign take_array() noexcept { return std::move(handle_); }
    Foreign take_memory() noexcept {
        unlock_size();
        return std::move(memory_);
    }
    bool locks_size() const noexcept { return bool(size_lock_); }
    void unlock_size() noexcept { size_lock_.reset(); }
    // As Foreign's.
    void drop_if_shared() noexcept {
        unlock_size();
        if (kind_ != Kind::opaque && !resource_) handle_.drop_if_shared();
        if (!handle_) memory_.drop_if_shared();
    }
    void drop_now() {
        unlock_size();
        handle_.drop_now();
        memory_.drop_now();
    }

private:
    enum class Kind : uint8_t { nobody, resource, object, opaque, array };

    Owner(Kind kind, Foreign handle) : kind_(kind), handle_(std::move(handle)) {}

    Kind kind_ = Kind::nobody;
    bool stream_ordered_ = false;
    Ref<Counted> resource_;
    const ArrayPool* pool_ = nullptr;
    Foreign handle_, memory_;
    SizeLock size_lock_{nullptr, nullptr};  // last, so that it ends before the memory does
};

// References that are dropped last, since the end of an array runs its library's code.
struct Leftovers {
    ~Leftovers() {
        // Both are counted down first, so that a task is made only for the last reference of all.
        array.drop_if_shared();
        if (!array) memory.drop_if_shared();
        array.drop_soon();
        memory.drop_soon();
    }
    Foreign array, memory;
};

}  // namespace interop
