// The exception types, and the core's exceptions in their terms.
#include "bindings/runtime/python.h"

namespace interop {
namespace {

PyObject *cuda_error, *out_of_memory, *rethrow;
thread_local std::exception_ptr current;

PyObject* define(nb::module_& module, const char* name, PyObject* base, const char* doc) {
    nb::object type =
        checked(PyErr_NewExceptionWithDoc(text("_native.", name).c_str(), doc, base, nullptr));
    type.attr("__module__") = module.attr("__name__");
    module.attr(name) = type;
    return type.release().ptr();
}

void translate(const std::exception_ptr& thrown, void*) {
    try {
        std::rethrow_exception(thrown);
    } catch (const CudaError& error) {
        nb::object raised = call(cuda_error, nb::str(error.what()));
        raised.attr("code") = error.code;
        PyErr_SetObject(cuda_error, raised.ptr());
    } catch (const OutOfMemory& error) {
        nb::object raised = call(out_of_memory, nb::str(error.what()));
        if (error.has_summary) raised.attr("_has_summary") = true;
        PyErr_SetObject(out_of_memory, raised.ptr());
    } catch (const BufferError& error) {
        PyErr_SetString(PyExc_BufferError, error.what());
    }
}

}  // namespace

// It is raised from inside nanobind, which translates it.
PyObject* raise_current_exception() noexcept {
    current = std::current_exception();
    return PyObject_CallNoArgs(rethrow);
}

void bind_errors(nb::module_& module) {
    cuda_error = define(module, "CUDAError", PyExc_RuntimeError,
                        "A driver call failed, or there is no usable GPU. `code` is the CUresult.");
    nb::handle(cuda_error).attr("code") = int(CUDA_ERROR_UNKNOWN);
    out_of_memory = define(module, "OutOfMemoryError", PyExc_MemoryError,
                           "A resource has no room, even after draining, collecting and trimming.");
    cleanup_warning = define(module, "CleanupWarning", PyExc_RuntimeWarning,
                             "A release failed where there was no caller to raise to.");
    no_interface_error = define(
        module, "NoInterfaceError",
        nb::make_tuple(nb::handle(PyExc_BufferError), nb::handle(PyExc_AttributeError)).ptr(),
        "The CUDA Array Interface cannot describe this Buffer.");
    nb::register_exception_translator(translate);
    rethrow = nb::cpp_function([] { std::rethrow_exception(std::exchange(current, nullptr)); })
                  .release()
                  .ptr();
}

}  // namespace interop
