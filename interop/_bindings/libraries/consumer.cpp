// Neither protocol says who the consumer is. But torch ends the process on a negative stride, and
// torch and JAX refuse capsules for memory that they can use. In those cases we look at the stack.
#include "_bindings/runtime/python.h"

#include <dlfcn.h>
#include <execinfo.h>

#include <cstring>

namespace interop {

bool caller_is_in(const char* package) {
    PyObject* globals = PyEval_GetGlobals();
    PyObject* name = globals ? PyDict_GetItemString(globals, "__name__") : nullptr;
    const char* module = name && PyUnicode_Check(name) ? PyUnicode_AsUTF8(name) : nullptr;
    const size_t length = std::strlen(package);
    return module && !std::strncmp(module, package, length) && module[length] == '.';
}

// torch.as_tensor() has no Python frame. Its native one lies between us and the interpreter loop.
bool caller_is_torch_native() {
    void* frames[24];
    const int count = backtrace(frames, 24);
    for (int i = 0; i < count; ++i) {
        Dl_info where;
        if (!dladdr(frames[i], &where)) continue;
        if (where.dli_sname && std::strstr(where.dli_sname, "PyEval_EvalFrame")) return false;
        if (std::strstr(where.dli_fname, "libtorch_python")) return true;
    }
    return false;
}

}  // namespace interop
