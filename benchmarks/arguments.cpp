// Functions that take an array and do nothing with it.
#include <interop.h>
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

namespace nb = nanobind;

NB_MODULE(arguments, module) {
    const InteropAPI* api = interop_import();
    if (!api) throw nb::python_error();
    module.def("by_interop", [api](nb::handle array, uint32_t flags) {
        if (!interop::Tensor(api, array.ptr(), INTEROP_OWN_STREAM, flags)) throw nb::python_error();
    });
    module.def("by_ndarray", [](nb::ndarray<>, uint32_t) {});
}
