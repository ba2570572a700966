/* interop's C API: take any Python array, in order on your stream, and let go of it at any time.
 *
 * Add interop.get_include() to the include path. There is nothing to link. It is C99, and C++11
 * with a guard at the end. docs/ops.md has an example.
 *
 * How the table grows: within a major version, functions are only appended to InteropAPI, fields to
 * InteropTensor, and flags to the ones below, and each such step raises the minor version. So an
 * extension runs with the interop that it was built against and with every later one of that major.
 * An unknown flag is an error. */
#ifndef INTEROP_H
#define INTEROP_H

#include <Python.h>
#include <stdint.h>

#if !defined(DLPACK_MAJOR_VERSION) && defined(__has_include)
#if __has_include(<dlpack/dlpack.h>)
#include <dlpack/dlpack.h>
#endif
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* As much of DLPack as this header needs. If yours is not <dlpack/dlpack.h>, include it first. */
#if !defined(DLPACK_MAJOR_VERSION) && !defined(DLPACK_VERSION)
typedef enum { kDLCPU = 1, kDLCUDA = 2, kDLCUDAHost = 3, kDLCUDAManaged = 13 } DLDeviceType;
enum { kDLInt = 0, kDLUInt = 1, kDLFloat = 2, kDLBfloat = 4, kDLComplex = 5, kDLBool = 6 };

typedef struct {
    DLDeviceType device_type;
    int32_t device_id;
} DLDevice;

typedef struct {
    uint8_t code, bits;
    uint16_t lanes;
} DLDataType;

typedef struct {
    void* data;
    DLDevice device;
    int32_t ndim;
    DLDataType dtype;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} DLTensor;
#endif

#define INTEROP_API_MAJOR 1
#define INTEROP_API_MINOR 0
#define INTEROP_API_CAPSULE "interop._native._C_API"

/* In place of a stream: the one that the array is on, which is the current one for torch and CuPy.
 * For host memory there is none. */
#define INTEROP_OWN_STREAM ((void*)(intptr_t)-1)
/* In place of a stream: the host will use the memory, so wait for the GPU's work on it. */
#define INTEROP_HOST ((void*)(intptr_t)-2)

enum {
    INTEROP_READ = 0,
    INTEROP_WRITE = 1,
    /* C order with no gaps. Any other layout is copied for reading, and refused for writing. */
    INTEROP_CONTIGUOUS = 2
};

/* Only interop makes these. */
typedef struct {
    /* `data` is the first element, `byte_offset` is 0, and `strides` is never null. */
    DLTensor dl;
    /* Where to launch: a cudaStream_t or CUstream, or INTEROP_HOST. */
    void* stream;
} InteropTensor;

/* A stream is a handle, in which 0 means the legacy default stream. It must live until the tensor
 * has been released. All but release() need the GIL, and return null with a Python exception set if
 * they fail. */
typedef struct {
    uint32_t major, minor;

    /* Takes whatever interop.wrap() does. `stream` waits for earlier writers and, with
     * INTEROP_WRITE, for readers too. */
    InteropTensor* (*acquire)(PyObject* array, void* stream, uint32_t flags);

    /* Call it once your work is queued. The memory is not reused until that has finished, and the
     * array's own stream waits for a write. Any thread may call it, with or without the GIL, but
     * not a CUDA host function. Null is ignored. */
    void (*release)(InteropTensor* tensor);

    /* Writable and contiguous, from the installed resource of the stream's GPU, or from host memory
     * for INTEROP_HOST. */
    InteropTensor* (*allocate)(int32_t ndim, const int64_t* shape, DLDataType dtype, void* stream);

    /* A new interop.Buffer with a share of its own, which outlives release(). */
    PyObject* (*to_buffer)(const InteropTensor* tensor);

    /* interop.empty_like(): a new array of the same library as `like`, for a result. */
    PyObject* (*empty_like)(PyObject* like, int32_t ndim, const int64_t* shape, DLDataType dtype);
} InteropAPI;

/* Imports interop. The table lasts as long as the process. */
static inline const InteropAPI* interop_import(void) {
    const InteropAPI* api = (const InteropAPI*)PyCapsule_Import(INTEROP_API_CAPSULE, 0);
    if (!api || (api->major == INTEROP_API_MAJOR && api->minor + 1 > INTEROP_API_MINOR)) return api;
    PyErr_Format(PyExc_ImportError,
                 "this extension needs version %d.%d of interop's C API, and the installed interop "
                 "has %u.%u. Upgrade interop, or build the extension again",
                 INTEROP_API_MAJOR, INTEROP_API_MINOR, (unsigned)api->major, (unsigned)api->minor);
    return NULL;
}

#ifdef __cplusplus
}

namespace interop {

// Releases its tensor at the end of its scope. It is false if the call that gave it failed.
class Tensor {
public:
    Tensor() noexcept = default;
    Tensor(const InteropAPI* api, InteropTensor* taken) noexcept : api_(api), tensor_(taken) {}
    Tensor(const InteropAPI* api, PyObject* array, void* stream,
           uint32_t flags = INTEROP_READ) noexcept
        : Tensor(api, api->acquire(array, stream, flags)) {}
    Tensor(Tensor&& other) noexcept : api_(other.api_), tensor_(other.tensor_) {
        other.tensor_ = nullptr;
    }
    Tensor& operator=(Tensor&& other) noexcept {
        if (this == &other) return *this;
        release();
        api_ = other.api_;
        tensor_ = other.tensor_;
        other.tensor_ = nullptr;
        return *this;
    }
    ~Tensor() { release(); }

    void release() noexcept {
        if (tensor_) api_->release(tensor_);
        tensor_ = nullptr;
    }

    explicit operator bool() const noexcept { return tensor_ != nullptr; }
    const InteropTensor* get() const noexcept { return tensor_; }
    const DLTensor* operator->() const noexcept { return &tensor_->dl; }
    void* stream() const noexcept { return tensor_->stream; }
    template <class Element>
    Element* data() const noexcept {
        return static_cast<Element*>(tensor_->dl.data);
    }
    int64_t size() const noexcept {
        int64_t count = 1;
        for (int32_t axis = 0; axis < tensor_->dl.ndim; ++axis) count *= tensor_->dl.shape[axis];
        return count;
    }

private:
    const InteropAPI* api_ = nullptr;
    InteropTensor* tensor_ = nullptr;
};

}  // namespace interop
#endif

#endif
