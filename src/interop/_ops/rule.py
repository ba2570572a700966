"""An op's gradient rule: what it needs, and whether its answer fits."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from interop._ops import groups, signatures
from interop._ops.groups import Keywords


class Rule:
    """An op's rule for its gradients.

    `arrays` is always a call's outputs and then its flat inputs.
    """

    def __init__(
        self, op: str, body: Sequence[Any], rule: Callable[..., Any], needs: Iterable[str] | None
    ) -> None:
        if not callable(rule):
            raise TypeError(f"gradient decorates a function, not a {type(rule).__name__}")
        self._op, self._rule = op, signatures.with_own_keywords(rule, body)
        own = signatures.positional(signatures.parameters_of(rule))
        self._arity, self._optional = len(own), sum(p.default is not p.empty for p in own)
        names = [each.name for each in signatures.positional(body)[1:]]
        self._most_arrays = len(names)
        self._needs: list[int] | None = None
        if needs is not None:
            wanted = [needs] if isinstance(needs, str) else list(needs)
            for name in wanted:
                if name not in names:
                    raise ValueError(f"needs names {name!r}, which is no output or input of {op}")
            self._needs = [names.index(name) for name in wanted]

    def needed(self, outputs: int, inputs: int, keywords: Keywords) -> Sequence[int]:
        """The places among `arrays` of those that must be kept for the rule."""
        if self._needs is None:
            return range(outputs, outputs + inputs)
        outline = groups.outline(inputs, keywords)
        places = []
        for at in self._needs:
            if at < outputs:
                places.append(at)
            elif at < outputs + len(outline):
                places += [outputs + each for each in groups.places_in(outline[at - outputs])]
        return places

    def gradients(
        self, upstream: Sequence[Any], arrays: Sequence[Any], shapes: Sequence[Any], given: Keywords
    ) -> list[Any]:
        """Gives a gradient or None for each flat input.

        What is not needed may be None among `arrays`.
        """
        outputs = len(upstream)
        inputs, keywords = groups.restored(arrays[outputs:], given)
        left_out = max(self._most_arrays - outputs - len(inputs), 0)
        if self._needs is None:
            arguments, arity = inputs, self._arity - min(self._optional, left_out)
        else:
            named = [*arrays[:outputs], *inputs, *[None] * left_out]
            arguments, arity = [named[at] for at in self._needs], self._arity
        if outputs > 1 and arity == 1 + len(arguments):
            upstream = [tuple(upstream)]
        answer = self._rule(*upstream, *arguments, **keywords)

        answers = list(answer) if isinstance(answer, tuple | list) else [answer]
        is_one_list = len(inputs) == 1 and type(inputs[0]) is list and not left_out
        if is_one_list and not (len(answers) == 1 and isinstance(answers[0], tuple | list)):
            answers = [answer]
        if not len(inputs) <= len(answers) <= len(inputs) + left_out:
            raise ValueError(
                f"the gradient of op {self._op} must give one array, or None, for each of its "
                f"{len(inputs)} inputs, but gave {len(answers)}"
            )
        gradients = [None] * len(shapes)
        for place, group in enumerate(groups.outline(len(shapes), given)):
            self._store(gradients, shapes, group, answers[place], str(place))
        return gradients

    def _store(self, into: list[Any], shapes: Any, group: Any, gradient: Any, name: str) -> None:
        if group is None or gradient is None:
            return
        if type(group) is list:
            if not isinstance(gradient, tuple | list) or len(gradient) != len(group):
                raise ValueError(
                    f"the gradient of op {self._op} must give a list of {len(group)} "
                    f"for input {name}"
                )
            for at, each in enumerate(group):
                self._store(into, shapes, each, gradient[at], f"{name}[{at}]")
            return
        shape = getattr(gradient, "shape", None)
        if shape is None or tuple(shape) != tuple(shapes[group]):
            gave = f"a {type(gradient).__name__}" if shape is None else f"shape {tuple(shape)}"
            raise ValueError(
                f"the gradient of op {self._op} gave {gave} for input {name}, "
                f"which has shape {tuple(shapes[group])}"
            )
        into[group] = gradient
