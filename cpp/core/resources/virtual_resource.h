// Device memory that can grow: physical chunks, mapped end to end in reserved address space.
//
// A block and everything grown from it are one Allocation, so they share its streams and its end.
#pragma once

#include <memory>
#include <unordered_map>

#include "core/resources/allocate.h"

namespace interop {

class VirtualResource final : public Resource {
public:
    // `reserve` is the address space for each block, or 0 to choose by the block's size.
    VirtualResource(int device, size_t reserve);

    Ref<Allocation> allocate(size_t size, Stream* stream) override;
    void deallocate(void* pointer, size_t size, Stream* stream) override;
    void trim() override {}

    bool made(const Allocation& block) const;
    // Whether the block's first byte stands at this address.
    bool starts(const Allocation& block, const void* address) const;
    // An address at which the block's bytes stand, followed by more up to `size`. Every address
    // given out before stays valid. If this throws, nothing has changed.
    void* grow(Allocation& block, size_t size);

private:
    class Region;

    std::shared_ptr<Region> region_at(void* pointer) const;
    void* extend(Region& region, size_t size, const Context& context) const;

    const int device_;
    const size_t reserve_;
    size_t granularity_ = 0;
    mutable std::mutex mutex_;
    std::unordered_map<void*, std::shared_ptr<Region>> regions_;
};

}  // namespace interop
