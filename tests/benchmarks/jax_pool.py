"""A JAX training step on the driver's pool, beside JAX's own allocator."""

from timing import children_in_turn, row

TRAINER = """
import json, os, sys, time, jax, jax.numpy as jnp, interop
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
if sys.argv[1] == "interop":
    interop.install(libraries=["jax"])
def loss(weights, x):
    for up, down in weights:
        x = x + jax.nn.gelu(x @ up) @ down
    return x.var()
@jax.jit
def step(weights, x):
    value, gradients = jax.value_and_grad(loss)(weights, x)
    return value, jax.tree.map(lambda w, g: w - 1e-3 * g, weights, gradients)
weights = [(jnp.eye(1024, 4096), jnp.eye(4096, 1024) / 8) for _ in range(6)]
x = jnp.ones((8192, 1024))
for _ in sys.stdin:
    start = time.perf_counter()
    for _ in range(10):
        value, weights = step(weights, x)
        value.item()
    print(json.dumps([(time.perf_counter() - start) * 100]), flush=True)
"""


def measure(rounds):
    commands = {name: ["-Pc", TRAINER, name] for name in ("interop", "JAX's allocator")}
    (times,) = children_in_turn(commands, rounds)
    yield row("JAX training step", *commands, times, 1.05, "ms")
