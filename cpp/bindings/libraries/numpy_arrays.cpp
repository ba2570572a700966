// NumPy's arrays, through the C form of its array interface.
#include "bindings/libraries/libraries.h"

namespace interop {
namespace {

// NumPy's PyArrayInterface.
struct Interface {
    int two, ndim;
    char kind;
    int itemsize, flags;
    const Py_intptr_t *shape, *strides;
    void* data;
};
constexpr int writeable = 0x400;

// Leaves read-only arrays to the adapter, since the interface says that of some writable ones too.
bool import_plain_array(nb::handle array, nb::handle stream, View& view) {
    const DType& dtype = to_dtype(attribute(array, NAME("dtype")));
    const nb::object capsule = attribute(array, NAME("__array_struct__"));
    const auto& seen = *static_cast<Interface*>(nb::borrow<nb::capsule>(capsule).data());
    if (!(seen.flags & writeable)) return false;
    Dims shape, strides;
    for (int axis = 0; axis < seen.ndim; ++axis) {
        shape.push_back(seen.shape[axis]);
        strides.push_back(seen.strides[axis]);
    }
    Layout layout = Layout::strided(dtype, std::move(shape), std::move(strides));
    const Place place = locate_on_host(layout.count ? seen.data : nullptr);
    view = adopt({seen.data, std::move(layout), place, false, {}, true}, stream,
                 Owner::object(own(array)));
    return true;
}

}  // namespace

void bind_numpy_arrays(nb::module_& module) {
    module.def(
        "numpy_importer", []() -> Any { return importer_capsule(import_plain_array); },
        "The importer of plain arrays.");
}

}  // namespace interop
