// Kinds of memory, and how to tell them from a pointer.
#pragma once

#include "core/cuda/driver.h"

namespace interop {

enum class Kind : uint8_t { host, device, pinned, managed };

struct Place {
    Kind kind = Kind::host;
    int device = -1;
};

// Host memory, unless CUDA is already running and knows the pointer.
inline Place locate(const void* pointer) {
    if (!pointer || !cuda_is_running()) return {};
    CUpointer_attribute asked[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                                   CU_POINTER_ATTRIBUTE_IS_MANAGED,
                                   CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
    unsigned type = 0, managed = 0;
    int device = -1;
    void* answers[] = {&type, &managed, &device};
    CU(cuPointerGetAttributes, 3, asked, answers, device_address(pointer));
    if (managed) return {Kind::managed, device};
    if (type == CU_MEMORYTYPE_DEVICE) return {Kind::device, device};
    if (type == CU_MEMORYTYPE_HOST) return {Kind::pinned, device};
    return {};
}

// For a pointer that its producer says the host can use.
inline Place locate_on_host(const void* pointer) {
    Place place = locate(pointer);
    if (place.kind == Kind::device)
        fail(pointer, " was given as host memory, but is on GPU ", place.device);
    return place;
}

// For a pointer that its producer says a GPU can use. `device` serves only if it is null.
inline Place locate_on_gpu(const void* pointer, int device) {
    load_driver();
    if (!pointer) return {Kind::device, device};
    Place place = locate(pointer);
    if (place.kind == Kind::host) {
        fail(pointer,
             " was given as GPU memory, but CUDA does not know it: it is a host pointer, "
             "or has been freed");
    }
    return place;
}

}  // namespace interop
