#include "core/resources/virtual_resource.h"

#include "core/release/queue.h"

namespace interop {
namespace {

CUmemAllocationProp memory_on(int device) {
    CUmemAllocationProp properties{};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, {device}};
    return properties;
}

}  // namespace

class VirtualResource::Region {
public:
    explicit Region(int device) : device_(device) {}

    // Has `size` bytes mapped at the address returned. Takes `ahead` bytes of addresses if the
    // latest range is too short. Both are multiples of the granularity.
    void* cover(size_t size, size_t ahead) {
        const Extent before = extent();
        try {
            if (ranges_.empty() || size > ranges_.back().size) reserve(size, ahead);
            if (size > bytes_) create(size - bytes_);
            map_the_rest(ranges_.back());
        } catch (...) {
            shrink_to(before);
            throw;
        }
        return reinterpret_cast<void*>(ranges_.back().start);
    }

    bool starts_at(const void* address) const {
        return std::any_of(ranges_.begin(), ranges_.end(), [&](const Range& range) {
            return range.start == device_address(address);
        });
    }

    // Goes on after a failure, and returns the first.
    CUresult clear() noexcept { return shrink_to({0, 0}); }

    std::mutex mutex;

private:
    struct Chunk {
        CUmemGenericAllocationHandle handle;
        size_t offset, size;
    };
    struct Range {
        CUdeviceptr start;
        size_t size;
        size_t mapped = 0;  // chunks, from the first
    };
    struct Extent {
        size_t ranges, chunks;
    };

    Extent extent() const { return {ranges_.size(), chunks_.size()}; }

    void reserve(size_t size, size_t ahead) {
        Range range{0, ahead};
        CUresult status = driver.cuMemAddressReserve(&range.start, ahead, 0, 0, 0);
        if (status == CUDA_ERROR_OUT_OF_MEMORY) {
            range.size = size;
            status = driver.cuMemAddressReserve(&range.start, size, 0, 0, 0);
        }
        check(status, "cuMemAddressReserve");
        ranges_.push_back(range);
        History::add_mapping(range.start, range.size, identity_);
    }

    void create(size_t size) {
        const CUmemAllocationProp properties = memory_on(device_);
        Chunk chunk{0, bytes_, size};
        CU(cuMemCreate, &chunk.handle, size, &properties, 0);
        chunks_.push_back(chunk);
        bytes_ += size;
    }

    void map_the_rest(Range& range) {
        if (range.mapped == chunks_.size()) return;
        const size_t from = chunks_[range.mapped].offset;
        for (; range.mapped < chunks_.size(); ++range.mapped) {
            const Chunk& chunk = chunks_[range.mapped];
            CU(cuMemMap, range.start + chunk.offset, chunk.size, 0, chunk.handle, 0);
        }
        const CUmemAccessDesc access{memory_on(device_).location,
                                     CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
        CU(cuMemSetAccess, range.start + from, bytes_ - from, &access, 1);
    }

    CUresult shrink_to(Extent kept) noexcept {
        CUresult first = CUDA_SUCCESS;
        const auto note = [&](CUresult status) { first = first ? first : status; };
        for (size_t index = 0; index < ranges_.size(); ++index) {
            Range& range = ranges_[index];
            while (range.mapped > (index < kept.ranges ? kept.chunks : 0)) {
                const Chunk& chunk = chunks_[--range.mapped];
                note(driver.cuMemUnmap(range.start + chunk.offset, chunk.size));
            }
        }
        for (; ranges_.size() > kept.ranges; ranges_.pop_back()) {
            History::remove_mapping(ranges_.back().start);
            note(driver.cuMemAddressFree(ranges_.back().start, ranges_.back().size));
        }
        for (; chunks_.size() > kept.chunks; chunks_.pop_back()) {
            note(driver.cuMemRelease(chunks_.back().handle));
            bytes_ -= chunks_.back().size;
        }
        return first;
    }

    const int device_;
    const uint64_t identity_ = History::new_identity();
    std::vector<Chunk> chunks_;
    std::vector<Range> ranges_;
    size_t bytes_ = 0;
};

VirtualResource::VirtualResource(int device, size_t reserve) : device_(device), reserve_(reserve) {
    const CUmemAllocationProp properties = memory_on(device);
    CU(cuMemGetAllocationGranularity, &granularity_, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
}

std::shared_ptr<VirtualResource::Region> VirtualResource::region_at(void* pointer) const {
    Lock lock(mutex_);
    const auto found = regions_.find(pointer);
    return found == regions_.end() ? nullptr : found->second;
}

bool VirtualResource::made(const Allocation& block) const {
    return block.owner.resource() && region_at(block.pointer);
}

bool VirtualResource::starts(const Allocation& block, const void* address) const {
    const std::shared_ptr<Region> region = region_at(block.pointer);
    Lock lock(region->mutex);
    return region->starts_at(address);
}

// With the region locked, and without the interpreter's lock.
void* VirtualResource::extend(Region& region, size_t size, const Context& context) const {
    if (size > context.device_bytes)
        fail<OutOfMemory>("the GPU has only ", format_bytes(context.device_bytes));
    // A process has addresses for about 100,000 ranges of 1 GiB, and a GPU pages for fewer blocks.
    const size_t usual = std::min(std::max(16 * size, size_t(1) << 30), context.device_bytes);
    const size_t ahead = !reserve_ ? usual : size <= reserve_ ? reserve_ : 2 * size;
    const auto rounded = [&](size_t bytes) {
        return (bytes + granularity_ - 1) / granularity_ * granularity_;
    };
    ContextScope scope(context);
    RelaxedCapture relaxed;
    return region.cover(rounded(size), rounded(ahead));
}

Ref<Allocation> VirtualResource::allocate(size_t size, Stream* stream) {
    require_same_gpu(*stream, device_);
    void* pointer = nullptr;
    if (size) {
        auto region = std::make_shared<Region>(device_);
        blocking([&] { pointer = extend(*region, size, stream->context); });
        Lock lock(mutex_);
        regions_[pointer] = std::move(region);
    }
    return hand_out(pointer, size, {Kind::device, device_}, stream);
}

void* VirtualResource::grow(Allocation& block, size_t size) {
    release_queue.poll();
    block.context->legacy->require_usable();
    const std::shared_ptr<Region> region = region_at(block.pointer);
    void* address = nullptr;
    const auto attempt = [&] {
        Lock lock(region->mutex);
        const size_t more = size - std::min(size, block.bytes());
        const auto map = [&] { address = extend(*region, size, *block.context); };
        if (more) {
            block.owner.resource()->book_growth(block.pointer, more, map);
        } else {
            map();
        }
        block.note_growth(more);
    };
    recovering(*block.owner.resource(), size, device_, [&] { blocking(attempt); });
    return address;
}

void VirtualResource::deallocate(void* pointer, size_t size, Stream*) {
    if (!size) return;
    RelaxedCapture relaxed;
    std::shared_ptr<Region> region;
    {
        Lock lock(mutex_);
        region = std::move(regions_.extract(pointer).mapped());
    }
    check(region->clear(), "cuMemUnmap, cuMemAddressFree or cuMemRelease");
}

}  // namespace interop
