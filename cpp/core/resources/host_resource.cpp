#include <sys/mman.h>

#include <cstdlib>

#include "core/resources/allocate.h"

namespace interop {
namespace {

constexpr uintptr_t huge_page = 2 << 20;

// A download into small pages spends most of its time on their faults. NumPy asks for these too.
void ask_for_huge_pages(void* pointer, size_t size) {
    const auto start = reinterpret_cast<uintptr_t>(pointer);
    const uintptr_t first = (start + huge_page - 1) / huge_page * huge_page;
    if (size >= 2 * huge_page)
        madvise(reinterpret_cast<void*>(first), start + size - first, MADV_HUGEPAGE);
}

class HostResource final : public Resource {
    Ref<Allocation> allocate(size_t size, Stream*) override {
        void* pointer = nullptr;
        // The alignment that DLPack asks for. Some consumers copy memory that has less.
        if (size && posix_memalign(&pointer, 256, size)) throw OutOfMemory("the host has no room");
        ask_for_huge_pages(pointer, size);
        return hand_out(pointer, size, {}, nullptr);
    }
    void deallocate(void* pointer, size_t, Stream*) override { std::free(pointer); }
    void trim() override {}  // it keeps nothing
};

}  // namespace

Resource& host_resource() {
    static Resource* const resource = new HostResource;
    return *resource;
}

}  // namespace interop
