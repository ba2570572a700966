// An extension on interop.h alone. With nvcc it also has a kernel.
#include <interop.h>

#include <thread>

namespace {

const InteropAPI* api;

interop::Tensor& held(PyObject* capsule) {
    return *static_cast<interop::Tensor*>(PyCapsule_GetPointer(capsule, nullptr));
}

PyObject* hold(InteropTensor* taken) {
    if (!taken) return nullptr;
    return PyCapsule_New(new interop::Tensor(api, taken), nullptr,
                         [](PyObject* capsule) { delete &held(capsule); });
}

PyObject* acquire(PyObject*, PyObject* arguments) {
    PyObject* array;
    Py_ssize_t stream;
    unsigned flags = 0;
    if (!PyArg_ParseTuple(arguments, "On|I", &array, &stream, &flags)) return nullptr;
    return hold(api->acquire(array, reinterpret_cast<void*>(stream), flags));
}

PyObject* allocate(PyObject*, PyObject* arguments) {
    Py_ssize_t length, stream;
    if (!PyArg_ParseTuple(arguments, "nn", &length, &stream)) return nullptr;
    const int64_t shape[] = {length};
    return hold(api->allocate(1, shape, {kDLUInt, 8, 1}, reinterpret_cast<void*>(stream)));
}

PyObject* describe(PyObject*, PyObject* capsule) {
    const interop::Tensor& tensor = held(capsule);
    PyObject* axes = PyList_New(tensor->ndim);
    for (int axis = 0; axis < tensor->ndim; ++axis)
        PyList_SET_ITEM(axes, axis,
                        Py_BuildValue("LL", tensor->shape[axis], tensor->strides[axis]));
    return Py_BuildValue("{snsnsNs(ii)s(ii)}", "data", tensor->data, "stream", tensor.stream(),
                         "axes", axes, "dtype", tensor->dtype.code, tensor->dtype.bits, "device",
                         tensor->device.device_type, tensor->device.device_id);
}

PyObject* to_buffer(PyObject*, PyObject* capsule) { return api->to_buffer(held(capsule).get()); }

// This thread keeps the GIL meanwhile, so a release that wanted it would never end.
PyObject* release_on_thread(PyObject*, PyObject* capsule) {
    std::thread([](interop::Tensor) {}, std::move(held(capsule))).join();
    Py_RETURN_NONE;
}

#ifdef __CUDACC__
__global__ void twice_kernel(float* out, const float* x, int64_t count) {
    const int64_t index = blockIdx.x * 256LL + threadIdx.x;
    if (index < count) out[index] = 2 * x[index];
}
#endif

PyObject* twice(PyObject*, PyObject* array) {
    const interop::Tensor x(api, array, INTEROP_OWN_STREAM, INTEROP_CONTIGUOUS);
    if (!x) return nullptr;
    PyObject* result = api->empty_like(array, x->ndim, x->shape, x->dtype);
    if (!result) return nullptr;
    const interop::Tensor out(api, result, x.stream(), INTEROP_WRITE);
    if (!out) return Py_DECREF(result), nullptr;
    if (x.stream() == INTEROP_HOST) {
        for (int64_t index = 0; index < x.size(); ++index)
            out.data<float>()[index] = 2 * x.data<float>()[index];
    } else {
#ifdef __CUDACC__
        twice_kernel<<<x.size() / 256 + 1, 256, 0, static_cast<cudaStream_t>(x.stream())>>>(
            out.data<float>(), x.data<float>(), x.size());
#else
        Py_DECREF(result);
        return PyErr_Format(PyExc_NotImplementedError, "this was built without nvcc");
#endif
    }
    return result;
}

PyMethodDef methods[] = {{"acquire", acquire, METH_VARARGS, nullptr},
                         {"allocate", allocate, METH_VARARGS, nullptr},
                         {"describe", describe, METH_O, nullptr},
                         {"to_buffer", to_buffer, METH_O, nullptr},
                         {"release_on_thread", release_on_thread, METH_O, nullptr},
                         {"twice", twice, METH_O, nullptr},
                         {}};
PyModuleDef module{PyModuleDef_HEAD_INIT, "extension", nullptr, -1, methods, {}, {}, {}, {}};

}  // namespace

PyMODINIT_FUNC PyInit_extension() {
    api = interop_import();
    return api ? PyModule_Create(&module) : nullptr;
}
