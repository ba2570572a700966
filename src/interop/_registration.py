"""register_adapter(): a record for a library, from a few functions that need only public names."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

from interop import _native
from interop._allocator.hooks import ALLOCATOR, AllocatorHooks
from interop._convert.hooks import CONVERT, ConvertHooks
from interop._intercept import registered as intercepting
from interop._intercept.hooks import INTERCEPT
from interop._native import Buffer
from interop._ops.hooks import OPS, OpHooks, buffer_like
from interop._protect import registered as protecting
from interop._protect.hooks import PROTECT
from interop._registry import exporting, lookup
from interop._registry.record import Adapter, Route
from interop.resources.sources import library_packages

_Action = Callable[[], object]


def _allocator(
    install: _Action | None, uninstall: _Action | None, empty_cache: _Action | None
) -> AllocatorHooks:
    installed = False

    def undo() -> None:
        nonlocal installed
        if installed and uninstall:
            installed = False
            uninstall()

    def install_once(_provider: object, undoing: contextlib.ExitStack) -> None:
        nonlocal installed
        if install and not installed:
            install()
            installed = True
            undoing.callback(undo)

    return AllocatorHooks(
        install=install_once if install else None,
        uninstall=undo,
        empty_cache=empty_cache or (lambda: None),
    )


def register_adapter(
    name: str,
    *,
    arrays: type | tuple[type, ...],
    export: Callable[[Buffer, Any], Any],
    stream_of: Callable[[Any], Any] | None = None,
    wrap: Callable[[Any, Any], Buffer] | None = None,
    can_share: Callable[[Buffer], bool] | None = None,
    empty_like: Callable[[Any, tuple[int, ...], Any], Any] | None = None,
    install: _Action | None = None,
    uninstall: _Action | None = None,
    empty_cache: _Action | None = None,
    current_stream: Callable[[int], Any] | None = None,
    convert: ConvertHooks | None = None,
) -> None:
    """Let `wrap`, `convert`, `op`, `install`, `protect` and the checker serve another library.

    `protect()` guards the types' `__dlpack__` and `__cuda_array_interface__`, which must be
    attributes of a class that Python can change. The latter does not say when a reader has
    finished, so such an array's `__del__` is put off until the GPU has caught up.

    Args:
        name: What `convert` and `export` call it. The library is known as a consumer if this is the
            name of its top-level package.
        arrays: Its array types.
        export: For (a Buffer, a stream or None for its current one), an array on that memory.
        stream_of: For an array, the stream that has its work, or None on the host. By default, the
            array's protocol says.
        wrap: For (an array, a stream), a Buffer. By default, its DLPack or CUDA Array Interface is
            read.
        can_share: Whether `export` takes a Buffer as it is. By default, it takes any.
        empty_like: For (an array, a shape, a dtype), a new array from its own allocator. By
            default, a new Buffer is exported.
        install: Has it allocate with `interop.empty`. Without this, `install` refuses its name.
        uninstall: Undoes that.
        empty_cache: Frees its idle memory, when interop runs out.
        current_stream: For a GPU's number, the stream on which it would use an array now. Without
            this, under `protect()` the host waits when it reads a CUDA Array Interface.
        convert: What `convert` and `prefetch` should know of it.

    Examples:
        >>> class Frame(numpy.ndarray): ...
        >>> interop.register_adapter(
        ...     "frames", arrays=Frame, export=lambda buffer, _: buffer.to_numpy().view(Frame)
        ... )
        >>> interop.wrap(numpy.arange(3)).export("frames")
        Frame([0, 1, 2])
    """
    from interop._arrays import importers

    types: Iterable[Any] = arrays if isinstance(arrays, tuple) else [arrays]
    if not isinstance(name, str) or not name.isidentifier():
        raise ValueError(f"an adapter's name must be an identifier, not {name!r}")
    if not types or not all(isinstance(each, type) for each in types):
        raise TypeError(f"arrays must be a type or a tuple of types, not {arrays!r}")
    functions: list[Any] = [export, stream_of, wrap, can_share, empty_like, current_stream]
    functions += [install, uninstall, empty_cache]
    if export is None or not all(each is None or callable(each) for each in functions):
        raise TypeError("register_adapter() takes functions after `arrays`, and needs `export`")

    if convert is not None and not isinstance(convert, ConvertHooks):
        raise TypeError(f"convert must be an interop.ConvertHooks, not a {type(convert).__name__}")
    own_stream = stream_of or (lambda _: None)
    importer = wrap or importers.from_any

    def import_array(array: Any, stream: Any) -> Buffer:
        if (own := own_stream(array)) is None:
            return importer(array, stream)
        return _native.wrap(importer(array, own), stream=stream)

    def op_stream(array: Any) -> _native.Stream | None:
        own = own_stream(array)
        return (
            exporting.stream_of_buffer(array) if own is None else _native.resolve_stream(own, None)
        )

    def new_array(array: Any, shape: Any, dtype: Any) -> Any:
        return export(buffer_like(array, shape, dtype), own_stream(array))

    record = Adapter(
        name,
        route_for=lambda cls: Route(import_array) if issubclass(cls, arrays) else None,
        export=export,
        can_share=can_share or (lambda _: True),
        copy_for=lambda buffer, stream: (exporting.plain_copy(buffer, stream), stream),
        arrays=tuple(types),
        current_stream=current_stream,
        ignores_named_stream=True,
        stream_of=op_stream,
    )
    lookup.require_new(record)
    ops = OpHooks(
        record, empty_like or new_array, is_ordered_on=lambda array, on: op_stream(array) == on
    )
    OPS.register(name, ops)
    CONVERT.register(name, convert or ConvertHooks())
    ALLOCATOR.register(name, _allocator(install, uninstall, empty_cache))
    INTERCEPT.register(name, intercepting.hooks_for(record))
    PROTECT.register(name, protecting.hooks_for(record))
    lookup.add_foreign(record)
    library_packages.update({each.__module__.partition(".")[0] for each in types} & {name})
