// Who gets a block's memory back.
#pragma once

#include "_core/base/foreign.h"
#include "_core/base/ref.h"
#include "_core/cuda/stream.h"

namespace interop {

class Owner;
class Resource;

// What an array library can do for its own arrays. Called only with the interpreter's lock.
class Lender {
public:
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
    // An array of a library that we know.
    static Owner array(const Lender& lender, Foreign array) {
        Owner owner(Kind::array, std::move(array));
        owner.lender_ = &lender;
        return owner;
    }

    explicit operator bool() const { return resource_ || handle_; }
    // Each is null for the other kinds.
    Resource* resource() const;
    const Lender* lender() const { return lender_; }
    // The interpreter's object: the resource, the array or the plain owner.
    void* object() const { return kind_ == Kind::opaque ? nullptr : handle_.get(); }

    bool stream_ordered() const { return stream_ordered_; }
    // Whether letting go runs code that could harm an open graph capture.
    bool runs_unknown_code() const;

    // For a resource, before the block is shared.
    void keep_alive(Foreign object) { handle_ = std::move(object); }
    // The resource has its block, so only its object is left to drop.
    void forget_resource() noexcept { resource_ = {}; }
    // As Foreign's.
    void drop_if_shared() noexcept {
        if (kind_ != Kind::opaque && !resource_) handle_.drop_if_shared();
    }
    void drop_now() { handle_.drop_now(); }

private:
    enum class Kind : uint8_t { nobody, resource, object, opaque, array };

    Owner(Kind kind, Foreign handle) : kind_(kind), handle_(std::move(handle)) {}

    Kind kind_ = Kind::nobody;
    bool stream_ordered_ = false;
    Ref<Counted> resource_;
    const Lender* lender_ = nullptr;
    Foreign handle_;
};

}  // namespace interop
