// The table in live_tensors.h, and for interop.protect(), other libraries' capsules that carry a
// share.
#include "bindings/protocols/live_tensors.h"

#include <set>

#include "bindings/buffer/buffer.h"
#include "bindings/libraries/consumer.h"
#include "core/release/releases.h"

namespace interop {
namespace {

SpinLock mutex;
auto& tensors = *new std::multiset<std::pair<const void*, Allocation*>>;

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
    live_tensors::add(original->dl_tensor.data, *view.block);
    guarded->managed.deleter = [](Managed* self) {
        const std::unique_ptr<Guarded<Managed>> ended(reinterpret_cast<Guarded<Managed>*>(self));
        live_tensors::remove(self->dl_tensor.data, *ended->block);
        // First, so that the release can tell whether the program still has the array.
        if (ended->original->deleter) ended->original->deleter(ended->original);
        if (ended->block->give_up()) releases::release_in_deleter(*ended->block);
    };
    PyCapsule_SetPointer(capsule.ptr(), guarded);
}

void attach_share(nb::handle capsule, const Buffer& share) {
    const View view = share.open();
    allow_for_new_streams(*view.block);
    if (PyCapsule_IsValid(capsule.ptr(), "dltensor"))
        return guard<DLManagedTensor>(capsule, "dltensor", view);
    if (!PyCapsule_IsValid(capsule.ptr(), "dltensor_versioned"))
        fail<BufferError>("the library gave no unused DLPack capsule");
    guard<DLManagedTensorVersioned>(capsule, "dltensor_versioned", view);
}

const DLTensor& tensor_in(nb::handle capsule) {
    if (PyCapsule_IsValid(capsule.ptr(), "dltensor"))
        return static_cast<DLManagedTensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor"))
            ->dl_tensor;
    if (!PyCapsule_IsValid(capsule.ptr(), "dltensor_versioned"))
        fail<BufferError>("the library gave no unused DLPack capsule");
    return static_cast<DLManagedTensorVersioned*>(
               PyCapsule_GetPointer(capsule.ptr(), "dltensor_versioned"))
        ->dl_tensor;
}

Any describe_capsule(nb::handle capsule) {
    const DLTensor& tensor = tensor_in(capsule);
    const int64_t itemsize = (tensor.dtype.bits * tensor.dtype.lanes + 7) / 8;
    nb::list shape, strides;
    for (int axis = 0; axis < tensor.ndim; ++axis) {
        shape.append(tensor.shape[axis]);
        if (tensor.strides) strides.append(tensor.strides[axis] * itemsize);
    }
    return nb::make_tuple(int(tensor.device.device_type),
                          reinterpret_cast<uintptr_t>(tensor.data) + tensor.byte_offset, shape,
                          strides, itemsize);
}

}  // namespace

void live_tensors::add(const void* data, Allocation& block) {
    Spin lock(mutex);
    tensors.emplace(data, &block);
}

void live_tensors::remove(const void* data, Allocation& block) noexcept {
    if (forked) return;  // the lock's holder may not have come along
    Spin lock(mutex);
    tensors.erase(tensors.find({data, &block}));
}

SmallVector<Ref<Allocation>, 2> live_tensors::blocks_at(const void* data) {
    SmallVector<Ref<Allocation>, 2> blocks;
    Spin lock(mutex);
    for (auto each = tensors.lower_bound({data, nullptr});
         each != tensors.end() && each->first == data; ++each) {
        if (blocks.empty() || blocks.back().get() != each->second) blocks.push_back(each->second);
    }
    return blocks;
}

void bind_live_tensors(nb::module_& module) {
    module.def("attach_share", attach_share, "capsule"_a, "share"_a,
               "Has the capsule's tensor keep a share until its deleter runs.");
    module.def("describe_capsule", describe_capsule, "capsule"_a,
               "An unused one's device type, first element, shape, strides in bytes (empty if it "
               "has none) and itemsize.");
}

}  // namespace interop
