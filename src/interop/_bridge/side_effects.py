"""A trial run of a torch function. It finds what else the function does, and undoes that."""

import contextlib
import dataclasses
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from interop._bridge.state import ABSENT, Holder, Place, Snapshot, changes_in
from interop._util import generators
from interop.adapters.torch import private

_DispatchMode: Any = private.dispatch_mode.get()


def generator_of(device: Any) -> Any:
    if device.type == "cuda":
        torch.cuda.init()
        index = torch.cuda.current_device() if device.index is None else device.index
        return torch.cuda.default_generators[index]
    return torch.default_generator


@dataclasses.dataclass
class SideEffects:
    generators: set[Any] = dataclasses.field(default_factory=set)
    """The global ones from which it draws."""
    draws_in_python: bool = False
    """From the global generators of Python and NumPy."""
    has_own_generator: bool = False
    changed: set[int] = dataclasses.field(default_factory=set)
    """The inputs that it writes to."""
    keeps: bool = False
    """Whether it keeps an input, or a tensor made from one, whose graph would keep that."""
    written: list[Any] = dataclasses.field(default_factory=list)
    """Other tensors that it writes to, such as a batch norm's statistics."""
    holders: list[Holder] = dataclasses.field(default_factory=list)
    """The attributes, variables and containers that it changes."""
    assigned: list[Place] = dataclasses.field(default_factory=list)
    """Where it puts a tensor in the place of one like it, as a recurrent state."""
    counters: list[Place] = dataclasses.field(default_factory=list)
    """Where it puts a number in the place of another."""
    uses_others: bool = False
    """Whether it uses any tensor that it neither got nor made."""
    modes: dict[Any, bool] = dataclasses.field(default_factory=dict)
    """Whether each module that it calls was training."""

    is_known: bool = True
    """False if it could run only on fake tensors."""

    @property
    def has_state(self) -> bool:
        """Whether the order of its calls can matter."""
        draws = self.generators or self.draws_in_python or self.has_own_generator
        return bool(draws or self.written or self.holders or not self.is_known)

    @property
    def still_hold(self) -> bool:
        return all(module.training == mode for module, mode in self.modes.items())


def _tensors_in(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for each in value:
            yield from _tensors_in(each)
    elif isinstance(value, torch.Tensor):
        yield value


def _memory_of(tensor: Any) -> Any:
    return tensor.untyped_storage() if tensor.layout == torch.strided else tensor


def _is_written(parameter: Any, given: dict[str, Any]) -> bool:
    if parameter.name in ("running_mean", "running_var"):  # their schemas do not say so
        return bool(given.get("training", True))
    return bool(parameter.alias_info and parameter.alias_info.is_write)


class _Watch(_DispatchMode):
    """A mode that watches a function's operators. Like any mode, it sees only its own thread."""

    supports_higher_order_operators = True

    def __init__(
        self, side_effects: SideEffects, inputs: Sequence[Any], undo: contextlib.ExitStack
    ) -> None:
        super().__init__()
        self._side_effects, self._undo = side_effects, undo
        self._inputs = {id(_memory_of(each)): at for at, each in enumerate(inputs)}
        self._made: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.of_inputs = weakref.WeakValueDictionary({id(m): m for m in map(_memory_of, inputs)})
        """The memory of the inputs, and of what comes from them."""

    def is_other(self, tensor: Any) -> bool:
        memory = id(_memory_of(tensor))
        return memory not in self._inputs and memory not in self._made

    def _register(self, tensor: Any, is_written: bool) -> None:
        memory = id(_memory_of(tensor))
        if memory in self._inputs:
            if is_written:
                self._side_effects.changed.add(self._inputs[memory])
        elif memory not in self._made:
            self._side_effects.uses_others = True
            if is_written:
                self._side_effects.written.append(tensor.data)
                self._undo.callback(tensor.data.copy_, tensor.data.clone())

    @contextlib.contextmanager
    def _drawing(self, given: dict[str, Any]) -> Iterator[None]:
        """Watches for an operator's drawing of random numbers.

        Some operators that may draw, such as attention, mostly do not.
        """
        devices = [each.device for each in _tensors_in([*given.values()])]
        usual = generator_of(torch.device(given.get("device") or next(iter(devices), "cpu")))
        generator = given.get("generator") or usual
        before = generator.get_state()
        yield
        if not torch.equal(before, generator.get_state()):
            self._undo.callback(generator.set_state, before)
            if given.get("generator") is None or torch.equal(
                usual.get_state(), generator.get_state()
            ):
                self._side_effects.generators.add(usual)
            else:
                self._side_effects.has_own_generator = True

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        schema, kwargs = getattr(operator, private.schema.get(), None), kwargs or {}
        parameters = schema.arguments if schema else []
        given = dict(zip((each.name for each in parameters), args, strict=False)) | kwargs
        is_new = operator is torch.ops.aten.lift_fresh.default
        for each in () if is_new else parameters:
            for tensor in _tensors_in(given.get(each.name)):
                self._register(tensor, _is_written(each, given))
        may_draw = torch.Tag.nondeterministic_seeded in getattr(operator, "tags", ())
        with self._drawing(given) if may_draw else contextlib.nullcontext():
            result = operator(*args, **kwargs)
        old = set() if is_new else {id(_memory_of(each)) for each in _tensors_in([*given.values()])}
        for memory in map(_memory_of, _tensors_in(result)):
            if id(memory) not in old:
                self._made[id(memory)] = memory
                if any(each in self.of_inputs for each in old):
                    self.of_inputs[id(memory)] = memory
        return result


def _is_like(old: Any, new: Any) -> bool:
    if not (isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor)):
        return False
    return (old.shape, old.dtype, old.layout) == (new.shape, new.dtype, torch.strided)


def _undo_assignments(side_effects: SideEffects, snapshot: Snapshot, lent: set[int]) -> None:
    for undo in snapshot.generators:
        undo()
    for holder, before in snapshot.holders:
        changes = [each for each in changes_in(holder, before) if id(each[1]) not in lent]
        side_effects.holders += [holder] if changes else []
        for key, old, new in changes:
            holder.put(key, old)
            if _is_like(old, new):
                side_effects.assigned.append(Place(holder, key))
            elif type(old) in (bool, int, float) and new is not ABSENT:
                side_effects.counters.append(Place(holder, key))


def _observe_once(
    function: Callable[[list[Any]], Any], roots: Any, inputs: list[Any], is_fake: bool
) -> tuple[SideEffects, Any]:
    side_effects, thread, snapshot = (
        SideEffects(is_known=not is_fake),
        threading.get_ident(),
        Snapshot(),
    )
    lent: set[int] = set()

    def meet(module: Any, _: Any) -> None:
        if threading.get_ident() == thread and module not in side_effects.modes:
            side_effects.modes[module] = module.training
            known = len(snapshot.holders)
            snapshot.add(module)
            # functional_call() may have put the function's own tensors there, for this call.
            for _, entries in snapshot.holders[known:]:
                tensors = _tensors_in([*entries.values()])
                lent.update(id(each) for each in tensors if is_fake or not watch.is_other(each))

    snapshot.add(roots)
    with contextlib.ExitStack() as undo:
        undo.enter_context(torch.nn.modules.module.register_module_forward_pre_hook(meet))
        undo.callback(_undo_assignments, side_effects, snapshot, lent)
        watch = _Watch(side_effects, () if is_fake else inputs, undo)
        # Under a mode, the compiler would give up on a function for good.
        with (
            torch.compiler.set_stance("force_eager"),
            contextlib.nullcontext() if is_fake else watch,
        ):
            result = function(inputs)
        inputs.clear()
        side_effects.keeps = bool(watch.of_inputs)
    side_effects.uses_others = side_effects.uses_others or is_fake
    return side_effects, result


def observe(
    function: Callable[[list[Any]], Any],
    roots: Any,
    make_inputs: Callable[[], list[Any]],
    is_fake: bool = False,
) -> tuple[SideEffects, Any]:
    """Runs a function to find its side effects, and also gives what it returns, which should have
    no tensor in it.

    `roots` lead to the Python state that it may change.
    """
    start, ends = generators.state(), []
    while True:  # twice if something drew: another thread would not draw as many numbers again
        try:
            side_effects, result = _observe_once(function, roots, make_inputs(), is_fake)
        finally:
            ends.append(generators.state())
            if ends[-1] != start:
                generators.set_state(start)
        if ends[-1] == start or len(ends) == 2:
            side_effects.draws_in_python = start != ends[0] == ends[-1]
            side_effects.keeps = side_effects.keeps or bool(side_effects.holders)
            return side_effects, result
