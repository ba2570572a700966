#include <cstdlib>

#include "_core/resources/resource.h"

namespace interop {
namespace {

class HostResource final : public Resource {
    Ref<Allocation> allocate(size_t size, Stream*) override {
        void* pointer = nullptr;
        // The alignment that DLPack asks for. Some consumers copy memory that has less.
        if (size && posix_memalign(&pointer, 256, size)) throw OutOfMemory("the host has no room");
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
