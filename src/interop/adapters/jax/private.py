"""Every private or experimental name of JAX's that we use, with what happens when it is gone."""

import jax

from interop._registry.private import PrivateNames, attribute_name, resolve

_table = PrivateNames("JAX", jax.__version__)
_BRIDGE = "jax._src.xla_bridge:"

# No public call tells whether JAX has started without starting it. Else we take it that it has.
bridge = _table.or_slower(_BRIDGE, None)
backends = _table.or_slower(f"{_BRIDGE}_backends", None, find=attribute_name)
has_started = _table.or_off(
    f"{_BRIDGE}backends_are_initialized", loss="report() leaves out its pool"
)
start = _table.or_error(
    f"{_BRIDGE}_plugins_registered",
    f"{_BRIDGE}_init_backend",
    loss="install() cannot put it on the shared pool",
    find=attribute_name,
)

array_class = _table.or_off(
    "jax._src.array:ArrayImpl",
    loss="its hand-overs cannot be followed, nor its arrays left free to move",
)
from_capsule = _table.or_slower("jax._src.lib:_jax.dlpack_managed_tensor_to_buffer", None)
IMPORTER = "cuda_array_interface_to_buffer"
importer = _table.or_error(
    "jax._src.lib:_jax",
    f"jax._src.lib:_jax.{IMPORTER}",
    loss="protect() cannot see what jnp.asarray() takes from other libraries",
)

op_parts = _table.or_error(
    "jax.experimental.buffer_callback:buffer_callback",
    "jax.core:ShapedArray",
    "jax.extend.core:Primitive",
    "jax.interpreters.ad:Zero",
    "jax.interpreters.ad:instantiate_zeros",
    "jax.interpreters.ad:is_undefined_primal",
    "jax.interpreters.ad:primitive_jvps",
    "jax.interpreters.ad:primitive_transposes",
    "jax.interpreters.batching:primitive_batchers",
    "jax.interpreters.mlir:lower_fun",
    "jax.interpreters.mlir:register_lowering",
    "jax._src.effects:Effect",
    "jax._src.effects:lowerable_effects",
    "jax._src.effects:control_flow_allowed_effects",
    "jax._src.effects:custom_derivatives_allowed_effects",
    "jax._src.effects:remat_allowed_effects",
    "jax._src.effects:ordered_effects",
    "jax._src.effects:shardable_ordered_effects",
    "jax._src.core:abstract_token",
    "jax._src.dispatch:RuntimeTokenSet.set_token_result",
    "jax.interpreters.mlir:TokenSet",
    loss="an op cannot take its arrays",
)
HOISTING = "_scan_known_hoisting"
hoisting = _table.or_error(
    "jax._src.lax.control_flow.loops:",
    f"jax._src.lax.control_flow.loops:{HOISTING}",
    loss="an op cannot be kept inside a scan",
)
jit_options = _table.or_slower(
    "jax._src.pjit:PjitInfo.static_argnames", None, find=lambda path: resolve(path) and "_jit_info"
)
is_outside_transforms = _table.or_slower("jax._src.core:trace_state_clean", lambda: False)


def tables() -> list[PrivateNames]:
    return [_table]
