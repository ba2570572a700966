"""A torch function on JAX's memory: its forward pass, and the same pass again for its gradients.

JAX does not say whether or how often a backward pass will follow, so nothing could free a graph of
torch's that was kept for one. As in torch's checkpointing, the backward pass repeats the forward
one, with the same random numbers.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import torch

from interop import _native
from interop.adapters.bridges import replay, trees
from interop.adapters.bridges.habits import Habits, observe
from interop.adapters.bridges.programs import Mask, picked, replaced
from interop.adapters.torch import private
from interop.adapters.torch.dtypes import own_dtype

Pass = Callable[[list[Any]], list[Any]]

# XLA calls from several threads, and functional_call() swaps a module's parameters while it runs.
_turn = threading.RLock()


@contextlib.contextmanager
def turn() -> Iterator[None]:
    """Grad mode is on, as in a direct call: a function may use autograd itself."""
    with _turn, torch.inference_mode(False), torch.enable_grad():
        yield


def _made_up(kind: Any, device: Any, number: float = 0.5) -> Any:
    """Values that most functions accept: valid as indices, probabilities and variances."""
    dtype = own_dtype(_native.as_dtype(kind.dtype))
    value = number if dtype.is_floating_point or dtype.is_complex else dtype == torch.bool
    return torch.full(kind.shape, value, dtype=dtype, device=device)


def _types_of(tensors: Sequence[Any]) -> list[Any]:
    return [(tuple(each.shape), each.dtype) for each in tensors]


class Forward:
    """For one set of types. After the function's results it gives a record, for `again`."""

    def __init__(
        self, function: Callable[..., Any], name: str, outline: trees.Outline, types: Any
    ) -> None:
        self._function, self.name, self._outline = function, name, outline
        self._widens, self._count = not jax.config.jax_enable_x64, len(types)
        with turn():
            self.habits, (self.result, self._types) = self._try(types)
            self.has_constants = any(each is not None for each in trees.constants(self.result))
            """The caller gets the trial's, so they must be the same in every run."""
            if self.has_constants:
                self._require_as_tried(*self._try(types, 0.25)[1])
        narrowed = jax.dtypes.canonicalize_dtype
        self.results = [
            jax.ShapeDtypeStruct(shape, narrowed(_native.as_dtype(dtype)))
            for shape, dtype in self._types
        ]
        self._traced = self.habits
        """JAX has room for the state that these name, though a later trial may find more."""
        self.record = jax.ShapeDtypeStruct((replay.size_of_record(self._traced.state),), "uint8")

    def _call(self, tensors: list[Any]) -> tuple[trees.Outline, list[Any]]:
        if self._widens:  # torch wants 64 bits for labels and indices
            tensors = [each.long() if each.dtype == torch.int32 else each for each in tensors]
        args, keywords = trees.join(self._outline, tensors)
        outline, results = trees.split(self._function(*args, **keywords))
        return outline, [*map(torch.as_tensor, results)]

    def _describe(self, tensors: list[Any]) -> Any:
        outline, results = self._call(tensors)
        return outline, _types_of(results)

    def _try(self, types: Any, number: float = 0.5) -> tuple[Habits, Any]:
        """JAX chooses the device later. Fake tensors come last, since a function may cache one."""
        is_on_gpu = jax.default_backend() == "gpu" and torch.cuda.is_available()
        devices, errors = ["cuda", "cpu"] if is_on_gpu else ["cpu"], []

        def made_up(device: str) -> list[Any]:
            return [_made_up(each, device, number) for each in types]

        for device in devices:
            try:
                return observe(self._describe, functools.partial(made_up, device))
            except Exception as error:
                errors.append(error)
        with contextlib.suppress(Exception), private.fake_mode.get()(allow_non_fake_inputs=True):
            described = self._describe(made_up(devices[0]))
            return Habits(uses_others=True, is_known=False), described
        errors[0].add_note(
            f"interop.bridge called {self.name} with made-up values, to learn its results' shapes"
        )
        raise errors[0]

    def _observe(self, tensors: list[Any]) -> None:
        self.habits, _ = observe(self._describe, lambda: [x.detach().clone() for x in tensors])

    @contextlib.contextmanager
    def _beside_torch(self, device: Any) -> Iterator[None]:
        """The program uses the function's own tensors on torch's default stream."""
        if device.type != "cuda" or not self.habits.uses_others:
            yield
            return
        ours, theirs = torch.cuda.current_stream(device), torch.cuda.default_stream(device)
        ours.wait_stream(theirs)
        try:
            yield
        finally:
            theirs.wait_stream(ours)

    def _run(self, tensors: list[Any]) -> list[Any]:
        changed = self.habits.changed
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
                f"{self.name} gave tensors of {types}, but of {self._types} for made-up values. "
                "Under JAX, shapes and dtypes cannot depend on values"
            )
        if outline != self.result:
            pairs = zip(trees.constants(outline), trees.constants(self.result), strict=False)
            kind = next((type(new).__name__ for new, old in pairs if new != old), "container")
            raise TypeError(
                f"{self.name} gave a {kind}, which is no tensor and differs from call to call. "
                "Leave it out of the results"
            )

    def own(self, tensors: list[Any]) -> list[Any]:
        """JAX only lends its memory."""
        if not (self.habits.is_known and self.habits.still_hold):
            with self._beside_torch(tensors[0].device):
                self._observe(tensors[: self._count])
        return [each.clone() for each in tensors] if self.habits.keeps else tensors

    def first(self, tensors: list[Any]) -> list[Any]:
        with self._beside_torch(tensors[0].device):
            start = replay.Start(self._traced.state, tensors[0].device)
            results = [*self._run(tensors), start.record()]
            if start.has_drawn_unseen(self.habits):  # the trial run took another branch
                self._observe(tensors)
        return results

    def again(self, tensors: list[Any]) -> list[Any]:
        """From the inputs and the record."""
        *inputs, record = tensors
        with replay.replaying(record, self._traced.state, self.habits, self.name):
            return self._run(inputs)

    @contextlib.contextmanager
    def leaving_no_trace(self, device: Any) -> Iterator[None]:
        """Around `again` and its backward pass."""
        with self._beside_torch(device), contextlib.ExitStack() as undo:
            for each in (
                [self.habits] if self._traced is self.habits else [self._traced, self.habits]
            ):
                undo.enter_context(replay.restoring(each, device))
            yield


def tracked(tensors: Sequence[Any], wanted: Mask) -> list[Any]:
    """No two of them are the same tensor, and each stays in any graph that it is in."""
    some = picked(tensors, wanted)
    made = [x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in some]
    return replaced(tensors, wanted, made)


def gradients_of(function: Pass, wanted: Mask, used: Mask) -> Pass:
    """From the function's inputs and the upstream gradients. JAX's are torch's conjugates."""

    def gradients(tensors: list[Any]) -> list[Any]:
        inputs = tracked(tensors[: len(wanted)], wanted)
        pairs = zip(picked(function(inputs), used), tensors[len(wanted) :], strict=True)
        live = [(y, g.conj().to(y.device, y.dtype)) for y, g in pairs if y.requires_grad]
        if not live:
            return [*map(torch.zeros_like, picked(inputs, wanted))]
        results, upstream = zip(*live, strict=True)
        goes_on = any(each.requires_grad for each in tensors)
        found = torch.autograd.grad(
            results, picked(inputs, wanted), upstream, create_graph=goes_on, materialize_grads=True
        )
        return [each.to_dense().conj() for each in found]

    return gradients
