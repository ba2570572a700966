// Neither protocol says who the consumer is. But torch ends the process on a negative stride, and
// torch and JAX refuse capsules for memory that they can use. In those cases we look at the stack.
#include "_bindings/libraries/consumer.h"

#include <dlfcn.h>
#include <execinfo.h>

#include <cstring>

#include "_bindings/libraries/libraries.h"

namespace interop {
namespace {

bool caller_is_in(const char* package) {
    PyObject* globals = PyEval_GetGlobals();
    PyObject* name = globals ? PyDict_GetItemString(globals, "__name__") : nullptr;
    const char* module = name && PyUnicode_Check(name) ? PyUnicode_AsUTF8(name) : nullptr;
    const size_t length = std::strlen(package);
    return module && !std::strncmp(module, package, length) && module[length] == '.';
}

}  // namespace

bool native_caller_is(const char* path) {
    void* frames[24];
    const int count = backtrace(frames, 24);
    for (int i = 0; i < count; ++i) {
        Dl_info where;
        if (!dladdr(frames[i], &where)) continue;
        if (where.dli_sname && std::strstr(where.dli_sname, "PyEval_EvalFrame")) return false;
        if (std::strstr(where.dli_fname, path)) return true;
    }
    return false;
}

void refuse_negative_strides_for_torch(const Layout& layout) {
    fail<BufferError>("torch cannot take negative strides, and these are ",
                      describe(layout.strides), ". Use to_torch(copy=None) or contiguous()");
}

void check_strides_for_dlpack(const Layout& layout) {
    if (layout.has_negative_stride() && caller_is_in("torch"))
        refuse_negative_strides_for_torch(layout);
}

void check_strides_for_cai(const Layout& layout) {
    // torch.as_tensor() has no Python frame.
    if (layout.has_negative_stride() && native_caller_is("libtorch_python"))
        refuse_negative_strides_for_torch(layout);
}

DLDevice device_for_consumer(const View& view, DLDevice standard) {
    const DLDevice gpu{kDLCUDA, view.block->place.device};
    if (caller_is_in("jax")) return gpu;
    if (caller_is_in("torch")) return view.kind() == Kind::pinned ? DLDevice{kDLCPU, 0} : gpu;
    return standard;
}

bool consumer_never_writes() { return caller_is_in("jax"); }

}  // namespace interop
