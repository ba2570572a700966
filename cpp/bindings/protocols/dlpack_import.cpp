// Import through DLPack. A capsule is taken only once it has passed every check: a refused one
// keeps its name, so that its own destructor runs the deleter.
#include <cstring>

#include "bindings/buffer/buffer.h"

namespace interop {
namespace {

template <class Managed>
Foreign own_tensor(Managed* managed) {
    return {managed, [](void* held) {
                auto* tensor = static_cast<Managed*>(held);
                if (tensor->deleter) parked_at_shutdown([&] { tensor->deleter(tensor); });
            }};
}

Layout read_layout(const DLTensor& tensor, uint64_t flags) {
    if (tensor.ndim < 0 || size_t(tensor.ndim) > max_dimensions) {
        fail("the DLPack tensor has ", tensor.ndim, " dimensions, where the limit is ",
             max_dimensions);
    }
    if (tensor.ndim && !tensor.shape) fail("the DLPack tensor has no shape");
    // Copied first: they may point into a live array, and interning a dtype can run Python.
    Dims shape(tensor.shape, tensor.ndim),
        strides(tensor.strides, tensor.strides ? tensor.ndim : 0);
    const DType& dtype = to_dtype(tensor.dtype, flags & DLPACK_FLAG_BITMASK_IS_SUBBYTE_TYPE_PADDED);
    if (!tensor.strides) return Layout::contiguous(dtype, std::move(shape));
    for (int64_t& stride : strides) {
        if (__builtin_mul_overflow(stride, dtype.itemsize, &stride)) {
            fail("a stride of the DLPack tensor overflows 64 bits");
        }
    }
    return Layout::strided(dtype, std::move(shape), std::move(strides));
}

View read_tensor(const DLTensor& tensor, uint64_t flags, nb::handle producer, nb::handle stream) {
    Described array = describe_tensor(tensor, flags);
    array.name_producer(producer);
    return adopt(std::move(array), stream);
}

void require_major(DLPackVersion version) {
    if (version.major != DLPACK_MAJOR_VERSION) {
        fail<BufferError>("DLPack major version ", version.major,
                          " is unknown; interop reads version ", DLPACK_MAJOR_VERSION);
    }
}

}  // namespace

View import_capsule(nb::handle capsule, nb::handle producer, nb::handle stream) {
    if (!PyCapsule_CheckExact(capsule.ptr())) {
        raise(PyExc_TypeError, "__dlpack__() must return a capsule, not ", class_of(capsule));
    }
    const char* name = PyCapsule_GetName(capsule.ptr());
    const bool versioned = name && !std::strcmp(name, "dltensor_versioned");
    if (!versioned && !(name && !std::strcmp(name, "dltensor"))) {
        if (name && !std::strncmp(name, "used_dltensor", 13))
            fail("this DLPack capsule has already been used");
        fail("a capsule named '", name ? name : "", "' is not a DLPack tensor");
    }
    void* pointer = PyCapsule_GetPointer(capsule.ptr(), name);
    // Claimed from the start, since reading it can let another thread run.
    PyCapsule_SetName(capsule.ptr(), versioned ? "used_dltensor_versioned" : "used_dltensor");
    try {
        if (!versioned) {
            auto* managed = static_cast<DLManagedTensor*>(pointer);
            View view = read_tensor(managed->dl_tensor, 0, producer, stream);
            view.block->owner = Owner::opaque(own_tensor(managed));
            return view;
        }
        auto* managed = static_cast<DLManagedTensorVersioned*>(pointer);
        require_major(managed->version);
        View view = read_tensor(managed->dl_tensor, managed->flags, producer, stream);
        view.block->owner = Owner::opaque(own_tensor(managed));
        return view;
    } catch (...) {
        PyCapsule_SetName(capsule.ptr(), name);
        throw;
    }
}

const DLPackExchangeAPI& exchange_api(nb::handle capsule) {
    auto* header = static_cast<DLPackExchangeAPIHeader*>(
        PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
    if (!header) throw nb::python_error();
    while (header->version.major != DLPACK_MAJOR_VERSION && header->prev_api)
        header = header->prev_api;
    require_major(header->version);
    return *reinterpret_cast<DLPackExchangeAPI*>(header);
}

Described describe_tensor(const DLTensor& tensor, uint64_t flags) {
    Layout layout = read_layout(tensor, flags);
    uintptr_t address;
    if (__builtin_add_overflow(reinterpret_cast<uintptr_t>(tensor.data), tensor.byte_offset,
                               &address)) {
        fail("the byte_offset of the DLPack tensor overflows the address space");
    }
    void* first = tensor.data ? reinterpret_cast<void*>(address) : nullptr;
    // An empty array may point anywhere.
    const void* probe = layout.count ? first : nullptr;
    const DLDeviceType type = tensor.device.device_type;
    if (type != kDLCPU && type != kDLCUDA && type != kDLCUDAHost && type != kDLCUDAManaged) {
        fail<BufferError>("DLPack device type ", int(type), " is neither host nor CUDA memory");
    }
    Place place =
        type == kDLCPU ? locate_on_host(probe) : locate_on_gpu(probe, tensor.device.device_id);
    if (!probe && type == kDLCUDAHost) place.kind = Kind::pinned;
    if (!probe && type == kDLCUDAManaged) place.kind = Kind::managed;
    const bool readonly = flags & DLPACK_FLAG_BITMASK_READ_ONLY;
    return {first, std::move(layout), place, readonly, {}, type == kDLCPU};
}

}  // namespace interop
