"""A torch function in a program of JAX's: its forward pass, and the same again for its gradients.

JAX does not say whether or how often a backward pass will follow, so nothing could free a graph of
torch's that was kept for one. As in torch's checkpointing, the backward pass repeats the forward
one, with the same random numbers and state. It then checks that the results are the same.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import torch

from interop import _native
from interop._bridge import calls, indices, replay, trees
from interop._bridge.programs import Mask, picked, replaced, tolerance
from interop._bridge.side_effects import SideEffects, observe
from interop.adapters.jax import dtypes
from interop.adapters.torch import private
from interop.adapters.torch.dtypes import own_dtype
from interop.adapters.torch.ops.gradients import is_inexact

Pass = Callable[[list[Any]], list[Any]]

# XLA calls from several threads, and functional_call() swaps a module's parameters while it runs.
_turn = threading.RLock()


def autocast_now() -> tuple[Any, ...]:
    """Gives for each type of device its name, and autocast's dtype there or None."""
    return tuple(
        (kind, torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None)
        for kind in ("cpu", "cuda")
    )


@contextlib.contextmanager
def _autocast(modes: Sequence[Any]) -> Iterator[None]:
    """Enters autocast with no cache, which would give a later pass the casts of older weights."""
    with contextlib.ExitStack() as undo:
        for (kind, dtype), now in zip(modes, autocast_now(), strict=True):
            if dtype or now[1]:
                undo.enter_context(torch.autocast(kind, dtype, bool(dtype), cache_enabled=False))
        yield


@contextlib.contextmanager
def turn() -> Iterator[None]:
    """Opens a with-block for one pass, in grad mode, since a function may use autograd itself."""
    plain = [("cpu", None), ("cuda", None)]
    with _turn, torch.inference_mode(False), torch.enable_grad(), _autocast(plain):
        yield


def call(function: Callable[..., Any], outline: trees.Outline, tensors: Sequence[Any]) -> Any:
    """Calls the function as calls.call() does, with tensors for results."""
    given = tensors if jax.config.jax_enable_x64 else [*map(indices.marked, tensors)]
    outline, results = calls.call(function, outline, given)
    return outline, [indices.plain(torch.as_tensor(each)) for each in results]


def dtype_in_jax(dtype: Any) -> Any:
    return own_dtype(dtypes.narrowed(_native.as_dtype(dtype)))


def narrowed(result: Any, dtype: Any, name: str) -> Any:
    if result.dtype == dtype:
        return result
    narrow = result.to(dtype)
    if not ((narrow.to(result.dtype) == result) | (result != result)).all():
        raise OverflowError(
            f"{name} gave {result.dtype} values that would change as {dtype}, JAX's widest without "
            "x64. Cast them, or call jax.config.update('jax_enable_x64', True) first"
        )
    return narrow


def _made_up(kind: Any, device: Any, number: float) -> Any:
    """Makes values that most functions accept: valid as indices, probabilities and variances."""
    dtype = own_dtype(_native.as_dtype(kind.dtype))
    value = number if dtype.is_floating_point or dtype.is_complex else dtype == torch.bool
    return torch.full(kind.shape, value, dtype=dtype, device=device)


def _types_of(tensors: Sequence[Any]) -> list[Any]:
    return [(tuple(each.shape), each.dtype) for each in tensors]


def _differs(first: Any, again: Any) -> Any:
    wide = torch.promote_types(first.dtype, torch.float32)
    gap, size = (
        torch.linalg.vector_norm(each.nan_to_num(0, 0, 0), dtype=wide)
        for each in (again.to(first) - first, first)
    )
    return gap > tolerance(torch.finfo(first.dtype).eps) * size


class Forward:
    """A function's forward pass, for one set of types.

    After the function's results it gives a record, for `again`. `samples` has a tensor of real
    values, or None, for each input.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        outline: trees.Outline,
        types: Any,
        samples: Sequence[Any],
    ) -> None:
        self._function, self.name, self._outline = function, name, outline
        self._count, self._autocast = len(types), autocast_now()
        self._verdicts: list[tuple[Any, Any]] = []
        with turn():
            self.side_effects, (self.result, self._types) = self._try(types, samples, 0.5)
            # The caller gets the trial's constants, so they must be the same in every run.
            if calls.constants_of_result(self.result) and any(each is None for each in samples):
                self._require_as_tried(*self._try(types, samples, 0.25)[1])
            self._layout = replay.Layout(self.side_effects)
        self.results = [
            jax.ShapeDtypeStruct(shape, dtypes.narrowed(_native.as_dtype(dtype)))
            for shape, dtype in self._types
        ]
        self.record = jax.ShapeDtypeStruct((self._layout.size,), "uint8")

    def _call(self, tensors: list[Any]) -> tuple[trees.Outline, list[Any]]:
        with _autocast(self._autocast):
            return call(self._function, self._outline, tensors)

    def _describe(self, tensors: list[Any]) -> Any:
        outline, results = self._call(tensors)
        return outline, _types_of(results)

    def _trial(self, make_inputs: Callable[[], list[Any]], is_fake: bool = False) -> Any:
        roots = self._function, *trees.constants(self._outline)
        return observe(self._describe, roots, make_inputs, is_fake)

    def _try(self, types: Any, samples: Sequence[Any], number: float) -> tuple[SideEffects, Any]:
        """Makes a trial run.

        JAX chooses the device later. Fake tensors come last, since a function may cache one.
        """
        is_on_gpu = jax.default_backend() == "gpu" and torch.cuda.is_available()
        devices = [each.device for each in samples if each is not None][:1]
        devices += map(torch.device, ["cuda", "cpu"] if is_on_gpu else ["cpu"])
        errors = []

        def inputs(device: Any) -> list[Any]:
            return [
                _made_up(kind, device, number) if sample is None else sample.to(device, copy=True)
                for kind, sample in zip(types, samples, strict=True)
            ]

        for device in {each.type: each for each in devices}.values():
            try:
                return self._trial(functools.partial(inputs, device))
            except Exception as error:
                errors.append(error)
        if all(each is not None for each in samples):
            raise errors[0]
        with contextlib.suppress(Exception), private.fake_mode.get()(allow_non_fake_inputs=True):
            return self._trial(lambda: [_made_up(x, devices[0], number) for x in types], True)
        errors[0].add_note(
            f"interop.bridge called {self.name} with made-up values, to learn its results' shapes. "
            "Give it real ones as bridge(..., example=)"
        )
        raise errors[0]

    def _observe(self, tensors: list[Any]) -> None:
        self.side_effects, _ = self._trial(lambda: [each.detach().clone() for each in tensors])

    def _run(self, tensors: list[Any]) -> list[Any]:
        changed = self.side_effects.changed
        tensors = [each.clone() if at in changed else each for at, each in enumerate(tensors)]
        version = private.version.get()
        versions = [getattr(each, version) for each in tensors]
        outline, results = self._call(tensors)
        for at, each in enumerate(tensors):
            if at not in changed and getattr(each, version) != versions[at]:
                raise RuntimeError(
                    f"{self.name} changed its array {at} in place, which is JAX's. Clone it first"
                )
        self._require_as_tried(outline, _types_of(results))
        return results

    def _require_as_tried(self, outline: trees.Outline, types: Any) -> None:
        if types != self._types:
            raise ValueError(
                f"{self.name} gave tensors of {types}, but of {self._types} in its trial run. "
                "In a program of JAX's, shapes and dtypes cannot depend on values"
            )
        if outline != self.result:
            pairs = zip(trees.constants(outline), trees.constants(self.result), strict=False)
            kind = next((type(new).__name__ for new, old in pairs if new != old), "container")
            raise TypeError(
                f"{self.name} gave a {kind}, which is no tensor and differs from call to call. "
                "Leave it out of the results"
            )

    def own(self, tensors: list[Any]) -> list[Any]:
        """Copies the tensors, since JAX only lends its memory."""
        if not (self.side_effects.is_known and self.side_effects.still_hold):
            self._observe(tensors[: self._count])
        return [each.clone() for each in tensors] if self.side_effects.keeps else tensors

    def first(self, tensors: list[Any]) -> list[Any]:
        start = replay.Start(self._layout, self.side_effects, tensors[0].device)
        results = [*self._run(tensors), start.record]
        if start.has_drawn_unseen(self.side_effects):  # the trial run took another branch
            self._observe(tensors)
        return results

    def again(self, tensors: list[Any]) -> list[Any]:
        """Repeats the pass, from the inputs, the record, and the floating results of the first."""
        inputs, (record, *first) = tensors[: self._count], tensors[self._count :]
        with replay.replaying(record, self._layout, self.side_effects, self.name):
            results = self._run(inputs)
        floating = [each.detach() for each in results if is_inexact(each)]
        verdict = torch.stack(
            [_differs(x.detach(), y) for x, y in zip(first, floating, strict=True)]
        )
        verdict = verdict.any().to("cpu", non_blocking=True)
        # It is read once the backward pass is queued, so that the GPU has work meanwhile.
        known = torch.cuda.current_stream(record.device).record_event() if record.is_cuda else None
        self._verdicts.append((verdict, known))
        return results

    @contextlib.contextmanager
    def repeating(self, device: Any) -> Iterator[None]:
        """Opens a with-block around `again` and its backward pass, which then leave no trace."""
        with contextlib.ExitStack() as undo:
            undo.callback(self._verdicts.clear)
            for each in {id(x): x for x in (self._layout.side_effects, self.side_effects)}.values():
                undo.enter_context(replay.restoring(each, device))
            yield
            for differs, known in self._verdicts:
                if known:
                    known.synchronize()
                if differs:
                    raise RuntimeError(
                        f"{self.name} gave other results when its backward pass repeated it, so "
                        "its gradient would be wrong. Its weights, mode or state have changed "
                        "since, or it draws from a generator of its own or that another thread "
                        "uses. Pass what changes as an argument"
                    )


def tracked(tensors: Sequence[Any], wanted: Mask) -> list[Any]:
    """Makes the tensors whose gradients are wanted.

    No two of them are the same tensor, and each stays in any graph that it is in.
    """
    some = picked(tensors, wanted)
    made = [x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in some]
    return replaced(tensors, wanted, made)


def pulled_back(results: Any, inputs: Any, upstream: Any, **options: bool) -> list[Any]:
    """Works out the inputs' gradients for JAX, whose own are the conjugates of torch's."""
    pairs = zip(results, upstream, strict=True)
    live = [(y, g.conj().to(y.device, y.dtype)) for y, g in pairs if y.requires_grad]
    if not live:
        return [*map(torch.zeros_like, inputs)]
    results, upstream = zip(*live, strict=True)
    found = torch.autograd.grad(results, inputs, upstream, materialize_grads=True, **options)
    return [each.to_dense().conj() for each in found]


def gradients_of(function: Pass, wanted: Mask, used: Mask) -> Pass:
    """Gives the gradients' function, of the function's inputs and the upstream gradients."""

    def gradients(tensors: list[Any]) -> list[Any]:
        inputs, upstream = tracked(tensors[: len(wanted)], wanted), tensors[len(wanted) :]
        results, goes_on = picked(function(inputs), used), any(x.requires_grad for x in tensors)
        return pulled_back(results, picked(inputs, wanted), upstream, create_graph=goes_on)

    return gradients
