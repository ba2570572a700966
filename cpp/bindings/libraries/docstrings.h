// The docstrings of the methods that export to a library. The tests run their examples.
#pragma once

namespace interop::doc {

inline constexpr char to_cupy[] =
    R"(Export the memory to CuPy.

Args:
    stream: The stream on which it is ready. By default, CuPy's current one.
    copy: False shares or raises `BufferError`, None copies only what the library cannot take in
        place, and True always copies.

Returns:
    A CuPy array.

Examples:
    >>> import cupy
    >>> interop.wrap(cupy.arange(3))[1:].to_cupy()
    array([1, 2]))";

inline constexpr char to_torch[] =
    R"(Export the memory to torch.

Args:
    stream: The stream on which it is ready. By default, torch's current one.
    copy: As for `to_cupy`.

Returns:
    A tensor.

Examples:
    >>> import torch
    >>> interop.wrap(numpy.arange(3)).to_torch()
    tensor([0, 1, 2]))";

inline constexpr char to_numba[] =
    R"(Export the memory to Numba.

Args:
    stream: The stream to which the array is bound. By default, the default stream.
    copy: As for `to_cupy`.

Returns:
    A device array.

Examples:
    >>> from numba import cuda
    >>> interop.zeros(2, "int64").to_numba().copy_to_host()
    array([0, 0]))";

inline constexpr char to_jax[] =
    R"(Export the memory to JAX. Do not donate the array, since JAX does not own it.

Args:
    stream: Another stream for whose work the array waits.
    copy: As for `to_cupy`.

Returns:
    A JAX array.

Examples:
    >>> import jax
    >>> interop.wrap(numpy.int32([1, 2])).to_jax(copy=None).tolist()
    [1, 2])";

inline constexpr char to_numpy[] =
    R"(Export the memory to NumPy, once its users have finished.

Args:
    stream: Another stream for whose work to wait.
    copy: As for `to_cupy`. GPU memory needs a copy.

Returns:
    A NumPy array.

Examples:
    >>> interop.zeros(2, "int64").to_numpy(copy=None)
    array([0, 0]))";

inline constexpr char to_like[] =
    R"(Export the memory to the library of another array.

Args:
    array: An array of that library.
    stream: As for that library's own method.
    copy: As for `to_cupy`.

Returns:
    An array of that library.

Examples:
    >>> interop.wrap(bytearray([1, 2])).to_like(numpy.ones(1))
    array([1, 2], dtype=uint8))";

inline constexpr char export_named[] =
    R"(Export the memory to a library that you name.

Args:
    library: "cupy", "torch", "numba", "jax", "numpy", or the name of an adapter.
    stream: As for that library's own method.
    copy: As for `to_cupy`.

Returns:
    An array of that library.

Examples:
    >>> interop.wrap(bytearray([1, 2])).export("numpy")
    array([1, 2], dtype=uint8))";

}  // namespace interop::doc
