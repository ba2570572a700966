// Who gets a block's memory back.
#pragma once

#include "_core/base/foreign.h"
#include "_core/base/ref.h"
#include "_core/cuda/stream.h"

namespace interop {

class Allocation;
class Owner;
class Resource;

// What an array library can do for its own arrays, so that we need not keep their memory. Called
// only with the interpreter's lock, and while the owner has its array.
class Lender {
public:
    // Has the array's pool keep the memory from reuse until the work queued on `stream` by the time
    // of its free has finished. False if it cannot.
    virtual bool hand_back(const Owner&, Stream&) const = 0;
    // The object whose end is the first moment at which the memory could be reused.
    virtual const void* identity(const Owner&) const = 0;
    // Until the result is dropped, that object's end calls ReleaseQueue::wake(). Empty if that
    // would come too late: unless `handed_back`, the owner will keep its memory() and nothing else.
    virtual Foreign watch(const Owner&, Allocation& block, bool handed_back) const = 0;
    // If memory() alone keeps the bytes safe, how many that is. Otherwise 0.
    virtual size_t extent(const Owner&) const = 0;
    // Whether the memory was allocated in this capture, by a pool that keeps it for the graph and
    // reuses it only later on the same stream.
    virtual bool graph_keeps(const Owner&, Stream&, const Capture&) const = 0;
    // We have written to the array.
    virtual void note_write(const Owner&) const {}

protected:
    ~Lender() = default;
};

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
    static Owner array(const Lender& lender, Foreign array, Foreign memory) {
        Owner owner(Kind::array, std::move(array));
        owner.lender_ = &lender;
        owner.memory_ = std::move(memory);
        return owner;
    }

    explicit operator bool() const { return resource_ || handle_ || memory_; }
    // Each is null for the other kinds.
    Resource* resource() const;
    const Lender* lender() const { return lender_; }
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

    // For a resource, before the block is shared.
    void keep_alive(Foreign&& object) { handle_ = std::move(object); }
    // The resource has its block, so only its object is left to drop.
    void forget_resource() noexcept { resource_ = {}; }
    // For an opaque handle: the array that it came from.
    void set_witness(Foreign array) { memory_ = std::move(array); }
    // For an array whose pool now follows the recorded stream.
    void set_stream_ordered() noexcept { stream_ordered_ = true; }
    // For an array: these take references out, for the caller to drop when that is safe.
    Foreign take_array() noexcept { return std::move(handle_); }
    Foreign take_memory() noexcept { return std::move(memory_); }
    // As Foreign's.
    void drop_if_shared() noexcept {
        if (kind_ != Kind::opaque && !resource_) handle_.drop_if_shared();
        if (!handle_) memory_.drop_if_shared();
    }
    void drop_now() {
        handle_.drop_now();
        memory_.drop_now();
    }

private:
    enum class Kind : uint8_t { nobody, resource, object, opaque, array };

    Owner(Kind kind, Foreign handle) : kind_(kind), handle_(std::move(handle)) {}

    Kind kind_ = Kind::nobody;
    bool stream_ordered_ = false;
    Ref<Counted> resource_;
    const Lender* lender_ = nullptr;
    Foreign handle_, memory_;
};

}  // namespace interop
