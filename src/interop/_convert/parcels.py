"""A batch on its way through a channel: its arrays' bytes in the ring, and a pickle of the rest."""

import pickle
from typing import Any

import numpy as np

from interop import _native
from interop._convert import batches, casts, dense, libraries, sparse
from interop._convert.copies import new_buffer
from interop._convert.hooks import HOST, Sparse
from interop._convert.libraries import KNOWN, NOT_NUMBERS
from interop._convert.nesting import Nest
from interop._convert.targets import Target
from interop._native import Buffer, Stream
from interop.sharing import queue
from interop.sharing.member import Member
from interop.sharing.queue import Queue, Record, Sizes
from interop.sharing.ring import ALIGNMENT, Claim

# The driver makes the host wait for the stream before it uploads more ordinary memory than this.
_MOST_UPLOADED_AT_ONCE = 64 << 10
_AS_BUFFERS = Target(libraries.named("interop"))


def _refuse_capture(stream: Any, gpu: int) -> None:
    if _native.is_capturing(stream, gpu):
        raise BufferError("a graph capture cannot send or receive GPU arrays. Do that outside it")


class _Parcel:
    """A batch, taken apart for sending.

    Its description has the nest, a *part* for each dense array, and what sparse matrices and arrays
    that are not plain need beyond their parts. A part is an array that only a pickle can carry, or
    else (whether it is on the GPU, its offset, its shape, its dtype, its strides).
    """

    def __init__(self, batch: Any) -> None:
        nest = Nest(batch, "batch")
        self.parts: list[Any] = []
        self.sources: tuple[list[tuple[int, Buffer]], ...] = [], []
        """With their offsets: those on the host, and those on the GPU."""
        self.gpu, self._ends, self._bytes = HOST, [0, 0], 0
        self.remakers: dict[int, tuple[str, bytes]] = {}
        """By part, with its library. They stay pickled, since no other library has use for them."""
        matrices = {}
        for index, array in enumerate(nest.take_arrays()):
            try:
                source = KNOWN.get(type(array))
                may_be_sparse = not source or (
                    source.hooks.is_sparse and source.hooks.is_sparse(array)
                )
                if may_be_sparse and (home := libraries.of_sparse(array)):
                    matrices[index] = self._add_sparse(array, home)
                else:
                    self._add(array, source)
            except Exception as error:
                batches.raise_about(nest.name_of(index), error)
        try:
            self.description = pickle.dumps(
                (nest, self.parts, matrices, self.remakers), pickle.HIGHEST_PROTOCOL
            )
        except (AttributeError, TypeError, pickle.PicklingError) as error:
            raise TypeError(
                f"cannot send the batch, since it cannot be pickled: {error}"
            ) from error

    def _add_sparse(self, matrix: Any, home: libraries.Endpoint) -> Sparse:
        if home.hooks.is_sparse and home.hooks.leaving:
            matrix = home.hooks.leaving(matrix, False)[0]
        split = sparse.rules_of(home).split(matrix)
        for array in (split.values, *split.indices):
            self._add(array, None)
        return split._replace(values=None, indices=(None,) * len(split.indices))

    def _add(self, given: Any, source: libraries.Endpoint | None) -> None:
        array = given
        if not source:
            array, source = dense.with_library(given, _AS_BUFFERS)
        if source and source.name == "numpy":
            is_subclass = array is given and type(array) not in (np.ndarray, np.memmap)
            if is_subclass or array.dtype.kind in NOT_NUMBERS:
                return self.parts.append([given])
        elif source and source.hooks.remaker and not source.hooks.is_plain(array):
            self.remakers[len(self.parts)] = source.name, pickle.dumps(source.hooks.remaker(array))
        if source and source.hooks.leaving:
            array = source.hooks.leaving(array, False)[0]
        buffer = _native.wrap(array)
        place = _native.facts(buffer)[0]
        if (is_on_gpu := place != HOST) and place != self.gpu:
            if self.gpu != HOST:
                raise BufferError(f"it is on GPU {place}, and another array on GPU {self.gpu}")
            self.gpu = place
        shape, dtype, strides, size = _native.compact_form(buffer)
        offset = self._ends[is_on_gpu]
        self._ends[is_on_gpu] = offset + size + -size % ALIGNMENT
        self._bytes += size
        self.sources[is_on_gpu].append((offset, buffer))
        self.parts.append((is_on_gpu, offset, shape, dtype, strides))

    def sizes(self) -> Sizes:
        (host, gpu), description = self._ends, len(self.description)
        gpu = 0 if self.gpu == HOST else max(gpu, ALIGNMENT)
        weight = max(self._bytes, host + gpu + description - queue.SLACK)
        return Sizes(host, description, gpu, weight)


def _copy(sources: list[tuple[int, Buffer]], start: int, place: int, stream: Any) -> None:
    _native.copy_into([(start + at, buffer) for at, buffer in sources], place, stream, True)


def send(member: Member, batch: Any, timeout: float | None) -> None:
    shared, parcel, stream = member.queue, _Parcel(batch), None
    sizes, (on_host, on_gpu) = parcel.sizes(), parcel.sources
    if sizes.weight > shared.capacity:
        size, capacity = map(_native.format_bytes, (sizes.weight, shared.capacity))
        raise ValueError(
            f"the batch has {size}, which is over the channel's capacity of {capacity}. "
            "Send it in parts, or make the channel with a larger capacity"
        )
    if on_gpu:
        stream = on_gpu[0][1].deallocation_stream
        _refuse_capture(stream, parcel.gpu)
        memory = shared.gpu_memory(parcel.gpu)
        if memory.gpu != parcel.gpu:
            raise BufferError(
                f"the batch is on GPU {parcel.gpu}, but this channel carries arrays of GPU "
                f"{memory.gpu}. Move the batch there, or make a channel for each GPU"
            )
        memory.keeper.record_stream(stream)
    claim, number, record = member.reserve(sizes, timeout)
    try:
        start = shared.host_offset(record.host_start)
        at = start + sizes.host_arrays
        shared.ring.memory[at : at + sizes.description] = parcel.description
        if on_host:
            _copy(on_host, shared.ring.address + start, HOST, None)
        if on_gpu:
            shared.note_on_stream(number)
            _copy(on_gpu, memory.address + record.gpu_start % shared.area, parcel.gpu, stream)
        claim.later = queue.ready_word(number)
    finally:
        claim.write(stream)


def _uploaded(whole: Buffer, gpu: int) -> Buffer:
    """Uploads on a new stream, so that the host waits for the link and not for queued work."""
    stream = Stream(gpu)
    staged = new_buffer(_native.compact_form(whole), gpu, stream)
    _native.copy_into([(staged, whole)], gpu, stream, True)
    return staged


def _gpu_bytes(shared: Queue, claim: Claim, record: Record, target: Target) -> Buffer:
    memory = shared.gpu_memory()
    _refuse_capture(stream := target.stream_on(memory.gpu), memory.gpu)
    return Buffer.from_handle(
        memory.address + record.gpu_start % shared.area,
        record.gpu_end - record.gpu_start,
        owner=(claim, memory.keeper),
        stream=stream,
    )


def _arrays(shared: Queue, claim: Claim, record: Record, parts: Any, target: Target) -> list[Any]:
    """Gives the parts as they lie in the ring."""
    areas: list[Any] = [None, None]
    staged, size = None, record.description_start - record.host_start
    if record.gpu_end > record.gpu_start:
        areas[True] = _gpu_bytes(shared, claim, record, target)
    arrays = []
    for part in parts:
        if type(part) is list:
            arrays.append(part[0])
            continue
        is_on_gpu, offset, shape, dtype, strides = part
        if (area := areas[is_on_gpu]) is None:
            host = shared.ring.bytes_under(claim, shared.host_offset(record.host_start), size)
            area = areas[False] = _native.wrap(host)
            if size > _MOST_UPLOADED_AT_ONCE and (gpu := target.destination(HOST)) != HOST:
                _refuse_capture(target.stream_on(gpu), gpu)
                staged = _uploaded(area, gpu)
        if (
            staged is not None
            and not is_on_gpu
            and casts.dtype_for(dtype, target, True)[0] == dtype
        ):
            area = staged
        arrays.append(area.view(dtype, shape, strides=strides, offset=offset))
    return arrays


def _unpacked(shared: Queue, claim: Claim, record: Record, target: Target) -> Any:
    start = shared.host_offset(record.host_start) - record.host_start
    description = shared.ring.memory[start + record.description_start : start + record.host_end]
    nest, parts, matrices, remakers = pickle.loads(description)

    def name_of(part: int) -> str:
        for index, split in matrices.items():
            part -= min(max(part - index, 0), len(split.indices))
        return str(nest.name_of(part))

    arrays = _arrays(shared, claim, record, parts, target)
    results = batches.converted(arrays, target, nest.is_nested, name_of)
    for part, (library, remaker) in remakers.items():
        if library == target.library.name:
            results[part] = pickle.loads(remaker)(results[part])
    for index, split in matrices.items():
        own = slice(index, index + 1 + len(split.indices))
        values, *indices = results[own]
        join = sparse.rules_of(target.library).join
        results[own] = [join(split._replace(values=values, indices=tuple(indices)))]
    return nest.rebuilt(results)


def receive(member: Member, target: Target, timeout: float | None) -> Any:
    claim, record = member.take(timeout)
    try:
        batch = _unpacked(member.queue, claim, record, target)
        claim.later = queue.FREE
    except BaseException as error:
        claim.write()
        error.add_note("The batch stays in the channel.")
        raise
    return batch
