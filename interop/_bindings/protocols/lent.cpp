// For interop.protect(): other libraries' capsules that carry a share, and the table in lent.h.
#include "_bindings/protocols/lent.h"

#include <unordered_map>

#include "_bindings/buffer/buffer.h"
#include "_core/release/queue.h"

namespace interop {
namespace {

SpinLock mutex;
auto& tensors = *new std::unordered_multimap<const void*, Allocation*>;

// The producer's tensor in every field but its deleter.
template <class Managed>
struct Guarded {
    Managed managed;
    Managed* original;
    Allocation* block;
};

template <class Managed>
void guard(nb::handle capsule, const char* name, const View& view) {
    auto* original = static_cast<Managed*>(PyCapsule_GetPointer(capsule.ptr(), name));
    auto* guarded = new Guarded<Managed>{*original, original, Ref<Allocation>(view.block).detach()};
    lent::add(original->dl_tensor.data, *view.block);
    guarded->managed.deleter = [](Managed* self) {
        const std::unique_ptr<Guarded<Managed>> ended(reinterpret_cast<Guarded<Managed>*>(self));
        lent::remove(self->dl_tensor.data, *ended->block);
        // First, so that the release can tell whether the program still has the array.
        if (ended->original->deleter) ended->original->deleter(ended->original);
        if (ended->block->give_up()) releases.release_in_deleter(*ended->block);
    };
    PyCapsule_SetPointer(capsule.ptr(), guarded);
}

void attach_share(nb::handle capsule, const Buffer& share) {
    const View view = share.open();
    if (PyCapsule_IsValid(capsule.ptr(), "dltensor"))
        return guard<DLManagedTensor>(capsule, "dltensor", view);
    if (!PyCapsule_IsValid(capsule.ptr(), "dltensor_versioned"))
        fail<BufferError>("the library gave no unused DLPack capsule");
    guard<DLManagedTensorVersioned>(capsule, "dltensor_versioned", view);
}

void record_stream_on_lent(uintptr_t data, nb::handle stream) {
    SmallVector<Ref<Allocation>, 2> blocks;
    {
        Spin lock(mutex);
        const auto [first, last] = tensors.equal_range(reinterpret_cast<void*>(data));
        for (auto each = first; each != last; ++each) blocks.push_back(each->second);
    }
    for (const Ref<Allocation>& block : blocks)
        block->add_user(*stream_in(*block, stream), Access::write);
}

}  // namespace

void lent::add(const void* data, Allocation& block) {
    Spin lock(mutex);
    tensors.emplace(data, &block);
}

void lent::remove(const void* data, Allocation& block) noexcept {
    if (forked) return;  // the lock's holder may not have come along
    Spin lock(mutex);
    auto each = tensors.equal_range(data).first;
    while (each->second != &block) ++each;
    tensors.erase(each);
}

void bind_lent(nb::module_& module) {
    module.def("keep_lent_table", [] { lent::is_kept = true; });
    module.def("attach_share", attach_share, "capsule"_a, "share"_a,
               "Has the capsule's tensor keep a share until its deleter runs.");
    module.def("record_stream_on_lent", record_stream_on_lent, "data"_a, "stream"_a,
               "Makes `stream` a user of the blocks under the DLPack tensors at that address.");
}

}  // namespace interop
