"""The effect by which JAX knows a call that may give other results each time.

JAX then saves the results under jax.checkpoint, where it would otherwise repeat the call.
"""

from typing import Any

from jax._src import effects
from jax._src.lax.control_flow import loops

_Effect: Any = effects.Effect


class _Impure(_Effect):
    def __str__(self) -> str:
        return "Impure"


EFFECT = _Impure()
_hoist: Any = loops._scan_known_hoisting


def _hoist_unless_impure(body: Any, constants: Any, residuals: int, *more: Any) -> Any:
    """The derivative of a scan takes out of the loop whatever has constant inputs, effects too."""
    if EFFECT in body.effects:
        return body, constants, [False] * residuals, []
    return _hoist(body, constants, residuals, *more)


for allowed in (
    effects.lowerable_effects,
    effects.control_flow_allowed_effects,
    effects.custom_derivatives_allowed_effects,
    effects.remat_allowed_effects,
):
    allowed.add_type(_Impure)
loops._scan_known_hoisting = _hoist_unless_impure
