// NumPy's basic indexing and transposes, which are always views.
#include <algorithm>

#include "bindings/buffer/buffer.h"
#include "bindings/runtime/docstrings.h"

namespace interop {
namespace {

using Items = SmallVector<PyObject*, 6>;

// An array is no index here, though one with a single element may pass for an integer.
int64_t to_position(nb::handle item) {
    const auto is_scalar = [&] {
        if (PyLong_Check(item.ptr())) return !PyBool_Check(item.ptr());
        if (!PyIndex_Check(item.ptr()) || truth(nb::getattr(item, "ndim", nb::none())))
            return false;
        const nb::str dtype(nb::getattr(item, "dtype", nb::str("int")));
        return std::string_view(dtype.c_str()).find("int") != std::string_view::npos;
    };
    if (!is_scalar()) {
        raise(PyExc_IndexError, "a Buffer takes integers, slices, None and ... as indices, not ",
              class_of(item),
              ". For a mask or a list of indices, export it to an array library first");
    }
    const Py_ssize_t position = PyNumber_AsSsize_t(item.ptr(), PyExc_IndexError);
    if (position == -1 && PyErr_Occurred()) throw nb::python_error();
    return position;
}

// The axes that the ellipsis stands for.
size_t unnamed_axes(const Items& items, size_t ndim) {
    const size_t ellipses = std::count(items.begin(), items.end(), Py_Ellipsis);
    const size_t named = items.size() - ellipses - std::count(items.begin(), items.end(), Py_None);
    if (ellipses > 1) raise(PyExc_IndexError, "an index can have only one ellipsis (...)");
    if (named > ndim)
        raise(PyExc_IndexError, "too many indices: the Buffer has ", ndim, " dimensions, but ",
              named, " were indexed");
    return ndim - named;
}

View indexed(View view, nb::handle index) {
    Items items;
    if (PyTuple_Check(index.ptr())) {
        for (nb::handle item : nb::borrow<nb::tuple>(index)) items.push_back(item.ptr());
    } else {
        items.push_back(index.ptr());
    }
    if (!std::count(items.begin(), items.end(), Py_Ellipsis)) items.push_back(Py_Ellipsis);
    const Layout& old = view.layout;
    const size_t unnamed = unnamed_axes(items, old.shape.size());
    Dims shape, strides;
    // Unsigned, since the strides of an empty array can be anything.
    uint64_t offset = 0;
    size_t axis = 0;
    const auto keep = [&](int64_t length, int64_t stride) {
        shape.push_back(length);
        strides.push_back(stride);
    };
    for (PyObject* item : items) {
        if (item == Py_None) {
            keep(1, 0);
        } else if (item == Py_Ellipsis) {
            for (const size_t end = axis + unnamed; axis < end; ++axis)
                keep(old.shape[axis], old.strides[axis]);
        } else if (PySlice_Check(item)) {
            Py_ssize_t start, stop, step;
            if (PySlice_Unpack(item, &start, &stop, &step)) throw nb::python_error();
            const int64_t length = PySlice_AdjustIndices(old.shape[axis], &start, &stop, step);
            int64_t stride;
            if (!length || __builtin_mul_overflow(old.strides[axis], step, &stride))
                stride = old.strides[axis];
            keep(length, stride);
            offset += uint64_t(start) * old.strides[axis++];
        } else {
            const int64_t position = to_position(item), length = old.shape[axis];
            if (position < -length || position >= length)
                raise(PyExc_IndexError, "index ", position, " is out of bounds for axis ", axis,
                      " with size ", length);
            offset += uint64_t(position < 0 ? position + length : position) * old.strides[axis++];
        }
    }
    if (shape.size() > max_dimensions)
        raise(PyExc_IndexError, "too many dimensions: ", shape.size(), ", where the limit is ",
              max_dimensions);
    view.layout = Layout::strided(*old.dtype, std::move(shape), std::move(strides));
    if (view.layout.count) view.data += int64_t(offset);
    return view;
}

BufferObject reversed_axes(const Buffer& self) {
    View view = self.open();
    std::reverse(view.layout.shape.begin(), view.layout.shape.end());
    std::reverse(view.layout.strides.begin(), view.layout.strides.end());
    return make_buffer(std::move(view));
}

BufferObject transpose(const Buffer& self, nb::args given) {
    if (given.empty() || (given.size() == 1 && given[0].is_none())) return reversed_axes(self);
    const Dims axes = to_dims(given.size() == 1 ? nb::handle(given[0]) : nb::handle(given), "axes");
    View view = self.open();
    const Layout old = view.layout;
    const int64_t ndim = old.shape.size();
    uint64_t taken = 0;
    for (size_t i = 0; i < axes.size() && axes.size() == size_t(ndim); ++i) {
        const int64_t axis = axes[i] < 0 ? axes[i] + ndim : axes[i];
        if (axis < 0 || axis >= ndim) break;
        taken |= uint64_t(1) << axis;
        view.layout.shape[i] = old.shape[axis];
        view.layout.strides[i] = old.strides[axis];
    }
    if (axes.size() != size_t(ndim) || __builtin_popcountll(taken) != ndim)
        fail("axes ", describe(axes), " do not name each of the Buffer's ", ndim, " axes once");
    return make_buffer(std::move(view));
}

}  // namespace

void bind_indexing(nb::class_<Buffer>& type) {
    type.def(
            "__getitem__",
            [](const Buffer& self, nb::handle index) {
                return make_buffer(indexed(self.open(), index));
            },
            nb::arg().none(),
            "A view, by NumPy's basic indexing: integers, slices, None and an ellipsis.")
        .def_prop_ro("T", reversed_axes, "A view with the axes in reverse order.")
        .def("transpose", transpose, nb::sig("def transpose(self, *axes: object) -> Buffer"),
             doc::transpose);
    // Python has made it a sequence too, which libraries would walk element by element.
    buffer_type->tp_as_sequence->sq_item = nullptr;
}

}  // namespace interop
