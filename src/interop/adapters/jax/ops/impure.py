"""The effects by which JAX knows a call that may give other results each time.

JAX then saves the results under jax.checkpoint, where it would otherwise repeat the call.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax._src import core, dispatch, effects
from jax.interpreters import mlir

from interop.adapters.jax import private

_loops, _hoist = private.hoisting.get()
_keep_token = dispatch.RuntimeTokenSet.set_token_result
_CALLBACKS = {"cpu": "xla_buffer_python_cpu_callback", "cuda": "xla_buffer_python_gpu_callback"}


class _Impure(effects.Effect):
    def __str__(self) -> str:
        return "Impure"


class _Ordered(_Impure):
    def __str__(self) -> str:
        return "Ordered"


IMPURE, ORDERED = _Impure(), _Ordered()
"""Calls with the second also keep their order. The last input of each must be one that it never
reads, and its last result one that it always has."""


def _gate(context: Any, given: Any, kind: Any, result: Any) -> Any:
    """A call that does nothing, but that XLA must make between its operand and its result."""
    module = context.module_context
    module.add_host_callback(lambda *_: ())
    lower = jax.ffi.ffi_lowering(_CALLBACKS[module.platforms[0]], has_side_effect=True)
    context = context.replace(avals_in=[kind], avals_out=[result])
    return lower(context, given, index=np.uint64(len(module.host_callbacks) - 1))[0]


def lower_in_order(lower: Callable[..., Any], context: Any, *arrays: Any) -> Any:
    """Lowers a call so that it keeps its place among the effects.

    XLA orders only by data, and a callback of ours can neither take nor give JAX's token.
    """
    token = context.tokens_in.get(ORDERED)
    ticket = _gate(context, token, core.abstract_token, context.avals_in[-1])
    results = lower(context.replace(tokens_out=None), *arrays[:-1], ticket)
    token = _gate(context, results[-1], context.avals_out[-1], core.abstract_token)
    context.set_tokens_out(mlir.TokenSet({ORDERED: token}))
    return results


def _hoist_unless_impure(body: Any, constants: Any, residuals: int, *more: Any) -> Any:
    """Keeps an impure op inside its loop.

    The derivative of a scan takes out of the loop whatever has constant inputs, effects too.
    """
    if IMPURE in body.effects or ORDERED in body.effects:
        return body, constants, [False] * residuals, []
    return _hoist(body, constants, residuals, *more)


def _keep_others_tokens(tokens: Any, effect: Any, token: Any) -> None:
    """Keeps the tokens of every effect but ours.

    The token of a program that failed would fail all later ones. A device runs its programs in
    order without it.
    """
    if effect is ORDERED:
        tokens.current_tokens.pop(effect, None)
    else:
        _keep_token(tokens, effect, token)


for allowed in (
    effects.lowerable_effects,
    effects.control_flow_allowed_effects,
    effects.custom_derivatives_allowed_effects,
    effects.remat_allowed_effects,
):
    allowed.add_type(_Impure)
effects.ordered_effects.add_type(_Ordered)
effects.shardable_ordered_effects.add_type(_Ordered)
dispatch.RuntimeTokenSet.set_token_result = _keep_others_tokens
setattr(_loops, private.HOISTING, _hoist_unless_impure)
