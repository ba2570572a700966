// The docstrings of the public functions and methods. The tests run their examples.
#pragma once

namespace interop::doc {

inline constexpr char wrap[] =
    R"(Make a Buffer on an array's memory, with no copy.

It keeps the array alive until every user has finished.

Args:
    obj: A DLPack object or capsule, or one with the CUDA Array Interface or the buffer protocol.
        Also whatever shows NumPy its own memory, but no masked array.
    stream: Becomes the recorded stream, and waits for the producer's. By default, the producer's.

Returns:
    The Buffer, which is read-only if the array is.

Examples:
    >>> interop.wrap(numpy.ones((2, 3))).shape
    (2, 3))";

inline constexpr char empty[] =
    R"(Allocate a C-contiguous Buffer.

Args:
    shape: An integer, or a sequence of them.
    dtype: Any library's dtype, or its name.
    stream: Becomes the recorded stream. By default, the legacy default stream.
    mr: The resource. By default, `default_resource(device_id)`.
    device_id: The GPU. By default, the current one.

Returns:
    A Buffer whose bytes are uninitialised.

Examples:
    >>> interop.empty((2, 3), "float32").nbytes
    24)";

inline constexpr char zeros[] =
    R"(Allocate a C-contiguous Buffer of zeros.

Args:
    shape: An integer, or a sequence of them.
    dtype: Any library's dtype, or its name.
    stream: Writes the zeros, and becomes the recorded stream. By default, the legacy one.
    mr: The resource. By default, `default_resource(device_id)`.
    device_id: The GPU. By default, the current one.

Returns:
    The Buffer.

Examples:
    >>> numpy.array(interop.zeros(2, "int64"))
    array([0, 0]))";

inline constexpr char drain[] =
    R"(Wait until every released block has gone back to its owner.

What an open graph capture or `defer_cleanup()` keeps back stays held.

Examples:
    >>> mr = interop.TrackingResource(interop.default_resource())
    >>> mr.allocate(1024).close()
    >>> interop.drain()
    >>> mr.live_bytes
    0)";

inline constexpr char configure[] =
    R"(Change the settings that are not None, for the whole process.

Args:
    ordering: "auto" takes the fence for users on unknown streams, "context" before every free,
        and "declared" never.
    max_held_bytes: Bounds the released memory that waits for its users, in bytes or like "2GiB".
        It starts at a quarter of the GPU's.
    max_copy_threads: Bounds the threads that move a large host array to or from a GPU. It starts
        at "auto": one for each core that the caller may use, up to 12 and to the CPU quota.

Examples:
    >>> interop.configure(max_held_bytes="2GiB"))";

inline constexpr char stream[] =
    R"(A non-blocking CUDA stream, which lives as long as anything uses it.

Args:
    device_id: The GPU. By default, the current one.

Examples:
    >>> stream = interop.Stream()
    >>> buffer = interop.zeros(8, "int32", stream=stream)
    >>> stream.sync())";

inline constexpr char wait[] =
    R"(Make later work here wait for the work that is now queued on another stream.

Args:
    other: Any library's stream, or a handle.

Examples:
    >>> first, second = interop.Stream(), interop.Stream()
    >>> second.wait(first))";

inline constexpr char buffer[] =
    R"(A typed, strided view that co-owns one block of memory.

`wrap`, `empty` and the resources make one. It speaks DLPack and the CUDA Array Interface, but
does not offer DLPack's C exchange API, whose consumers would skip the stream's handshake. As a
context manager, it closes at the block's end.

Examples:
    >>> with interop.zeros((4, 6), "float32") as buffer:
    ...     buffer[::2, 1:].T.shape
    (5, 2))";

inline constexpr char dlpack[] =
    R"(Export the memory as a DLPack capsule, which has a share of its own.

Args:
    stream: The consumer's, which waits for the data. With None, pinned and managed memory is made
        ready for the host.
    max_version: (1, 0) or later for a read-only Buffer, since a legacy capsule has no such flag.
    dl_device: The kind of memory and the device that the consumer wants.
    copy: As in the array API.

Returns:
    The capsule.)";

inline constexpr char share[] =
    R"(Let another process open this memory, with no copy.

The memory must come from `DeviceMemoryResource(ipc_enabled=True)`.

Returns:
    A picklable `SharedHandle`.

Examples:
    >>> mr = interop.DeviceMemoryResource(ipc_enabled=True)
    >>> handle = interop.zeros(4, "int32", mr=mr).share())";

inline constexpr char use[] =
    R"(Order a stream for kernels that you launch on this memory, inside a with-block.

Args:
    stream: By default, the recorded one.
    write: Whether the kernels change the memory.

Returns:
    A context manager, whose value is the address.

Examples:
    >>> buffer = interop.zeros(8, "float32")
    >>> with buffer.use(write=True) as pointer:
    ...     pointer == buffer.handle
    True)";

inline constexpr char mark_ready[] =
    R"(Say that every write to this memory has been queued.

Exports then wait for those writes, and not for later work on their streams. That ends with the
next write through interop, writable export or `wrap` of the same bytes. A copy into memory from
interop needs no such call, until a library has had that memory or you have read its `handle`.

Returns:
    This Buffer.

Examples:
    >>> buffer = interop.zeros(8, "float32").mark_ready())";

inline constexpr char copy_from[] =
    R"(Copy into this memory.

Args:
    src: A Buffer or array of the same shape and dtype, in any layout and byte order.
    stream: Makes the copy. By default, the recorded one.
    non_blocking: Whether to return before a pinned array has been read. You may then drop that
        array at once, but must not change it until `sync()`.

Examples:
    >>> buffer = interop.empty(3, "int64")
    >>> buffer.copy_from(numpy.arange(3)[::-1])
    >>> numpy.array(buffer)
    array([2, 1, 0]))";

inline constexpr char copy_to[] =
    R"(Copy out of this memory.

Args:
    dst: A Buffer or array of the same shape and dtype, in any layout and byte order.
    stream: Makes the copy. By default, the recorded one.
    non_blocking: Whether to return before a pinned array has been written. Then call `sync()`
        before you read that.

Examples:
    >>> array = numpy.ones(2)
    >>> interop.zeros(2, "float64").copy_to(array)
    >>> array
    array([0., 0.]))";

inline constexpr char fill[] =
    R"(Set every element.

Args:
    value: A scalar of the Buffer's dtype.
    stream: Does the writing. By default, the recorded one.

Examples:
    >>> buffer = interop.zeros(3, "int64")
    >>> buffer[1:].fill(7)
    >>> numpy.array(buffer)
    array([0, 7, 7]))";

inline constexpr char copy[] =
    R"(Make a compact, writable copy.

Args:
    order: NumPy's "C", "F", "A" or "K".
    stream: Makes the copy. By default, the recorded one.
    mr: The copy's resource, which can move it to the host or to a GPU. By default, the same
        resource, or one of the same kind.

Returns:
    A new Buffer.

Examples:
    >>> interop.zeros((2, 3), "uint8").copy(order="F").strides
    (1, 2))";

inline constexpr char contiguous[] =
    R"(Get these elements in C order, with a copy only if that is needed.

Args:
    stream: The stream on which the result is ready. By default, the recorded one.

Returns:
    A view or a new Buffer.

Examples:
    >>> interop.zeros((2, 3), "uint8").T.contiguous().strides
    (2, 1))";

inline constexpr char transpose[] =
    R"(Reorder the axes.

Args:
    *axes: Their new order. By default, the reverse.

Returns:
    A view.

Examples:
    >>> interop.empty((4, 5, 3), "uint8").transpose(2, 0, 1).shape
    (3, 4, 5))";

inline constexpr char from_handle[] =
    R"(Make a Buffer on memory that you have allocated.

If this raises, the memory is still yours.

Args:
    ptr: The address.
    size: In bytes.
    mr: The resource whose `deallocate` gets the memory back.
    owner: Instead, an object that keeps the memory alive.
    stream: The recorded stream. By default, the legacy default stream.

Returns:
    A uint8 Buffer.

Examples:
    >>> array = numpy.uint8([104, 105])
    >>> interop.Buffer.from_handle(array.ctypes.data, 2, owner=array).tobytes()
    b'hi')";

inline constexpr char view[] =
    R"(Read these bytes in another way. A view stays within the bytes that this Buffer spans.

Args:
    dtype: By default, the same.
    shape: One length may be -1.
    strides: In bytes.
    offset: In bytes.
    readonly: Whether to forbid writes through the view.

Returns:
    Another Buffer, with a share of its own.

Examples:
    >>> interop.empty(24, "uint8").view("float32", (-1, 3)).shape
    (2, 3))";

inline constexpr char record_stream[] =
    R"(Declare that a stream uses this memory, so that exports and the free wait for it.

Args:
    stream: Any library's stream, or a handle.

Examples:
    >>> interop.empty(8, "uint8").record_stream(interop.Stream()))";

inline constexpr char set_deallocation_stream[] =
    R"(Change the recorded stream. The old one stays a user.

Args:
    stream: Any library's stream, or a handle.

Examples:
    >>> buffer, stream = interop.empty(8, "uint8"), interop.Stream()
    >>> buffer.set_deallocation_stream(stream)
    >>> buffer.deallocation_stream == stream
    True)";

inline constexpr char close[] =
    R"(Drop this object's share. Views and arrays made from it stay valid. May be repeated.

Args:
    stream: If given, it first becomes the recorded stream.

Examples:
    >>> buffer = interop.empty(8, "uint8")
    >>> buffer.close()
    >>> buffer.is_closed
    True)";

inline constexpr char release[] =
    R"(Give up ownership without freeing.

Returns:
    The address, the size, and a stream that is ordered after all users.

Examples:
    >>> mr = interop.default_resource()
    >>> ptr, size, stream = mr.allocate(1024).release()
    >>> mr.deallocate(ptr, size, stream=stream))";

inline constexpr char allocate[] =
    R"(Allocate a block.

Args:
    size: In bytes, or like "20GiB".
    stream: Becomes the recorded stream. By default, the legacy default stream.

Returns:
    A uint8 Buffer, which frees itself.

Examples:
    >>> interop.default_resource().allocate("1KiB").shape
    (1024,))";

inline constexpr char deallocate[] =
    R"(Take back a block. A Buffer does this by itself, unless `release()` was called.

Args:
    ptr: The address.
    size: In bytes.
    stream: The stream whose work must finish before the block is reused.)";

}  // namespace interop::doc
