"""Makes the operators that an exported model names, as it is loaded."""

import functools
import re
from collections.abc import Callable
from typing import Any

from interop._ops.definition import Definition, definitions
from interop.adapters.torch import private
from interop.adapters.torch.ops import names
from interop.adapters.torch.ops.names import Keyword, Signature

_TARGET = re.compile(r"torch\.ops\.interop\.(\w+)\.default")
_STORED_TYPES = {"bool": "bool", "int": "SymInt", "float": "float", "string": "str"}
_STORED_TYPES |= {"scalar_type": "ScalarType", "none": "int?"}


def _only(candidates: list[Definition], name: str, is_first: bool = True) -> Definition:
    if not candidates:
        raise LookupError(f"the model has the op {name}. Import the module that defines it first")
    if all(each.is_named for each in candidates) and len({c.full_name for c in candidates}) == 1:
        return max(candidates, key=lambda each: each.number)  # a later definition replaces it
    if len(candidates) > 1 or not is_first:
        names = ", ".join(sorted({each.full_name for each in candidates}))
        raise LookupError(
            f"the model has the op {name}, which is the name of several ({names}). Give each a "
            "name= of its own, and export the model again"
        )
    return candidates[0]


def _stored_keyword(op: Definition, given: Any) -> Keyword:
    kind = given.arg.type.removeprefix("as_").removeprefix("sym_")
    is_sequence = kind not in _STORED_TYPES
    is_tuple = is_sequence and not isinstance(op.defaults.get(given.name), list)
    return Keyword(
        given.name, _STORED_TYPES[kind.removesuffix("s")] + ("[]" if is_sequence else ""), is_tuple
    )


def _stored_signature(op: Definition, node: Any) -> Signature:
    keywords = [each for each in node.inputs if each.arg.type != "as_tensor"]
    inputs = len(node.inputs) - len(keywords)
    outputs = sum(each.type == "as_tensor" for each in node.outputs)
    written = tuple(op.written(outputs, inputs, {}, lambda _: True))
    return Signature(inputs, outputs, written, tuple(_stored_keyword(op, k) for k in keywords))


def _operator(name: str, node: Any) -> Any:
    """Finds the operator that an exported model names.

    `node` is the call of it, or None if it is an argument of another operator.
    """
    from interop.adapters.torch.ops import operators

    if parsed := names.parse(name):
        stem, number, signature = parsed
        op = _only([each for each in definitions if names.stem(each) == stem], stem, number == 1)
        return operators.with_signature(op, signature)
    # The number counted the signatures of all the ops of one name, as the program first met them.
    ends = {each: re.fullmatch(rf"{names.old_stem(each)}(?:_(\d+))?", name) for each in definitions}
    op = _only([each for each, end in ends.items() if end], name)
    if node:
        return operators.with_signature(op, _stored_signature(op, node))
    end, met = ends[op], list(operators.registered(op).values())
    if not end or len(met) < (number := int(end[1] or 1)):
        raise LookupError(f"the model does not say what {name} takes. Call its torch_op() first")
    return met[number - 1]


def _with_our_operators(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def deserialize_node(self: Any, node: Any, target: Any) -> Any:
        if ours := _TARGET.fullmatch(node.target):
            target = _operator(ours[1], node)
        for given in node.inputs:
            if given.arg.type == "as_operator" and (ours := _TARGET.fullmatch(given.arg.value)):
                name = f"torch.ops.{_operator(ours[1], None)}"
                given.arg = type(given.arg).create(as_operator=name)
        return original(self, node, target)

    return deserialize_node


def intercept_loads(_module: object) -> None:
    if found := private.model_reader.get():
        reader, original = found
        setattr(reader, original.__name__, _with_our_operators(original))
