"""A JAX training step on the driver's pool, beside JAX's own allocator."""

import tempfile

from timing import children_in_turn, row

TRAINER = """
import json, os, sys, time, jax, jax.numpy as jnp, interop
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
jax.config.update("jax_compilation_cache_dir", sys.argv[2])
if sys.argv[1] == "interop":
    interop.install(libraries=["jax"])
def loss(weights, x):
    for up, down in weights:
        x = x + jax.nn.gelu(x @ up) @ down
    return x.var()
def step(weights, x):
    value, gradients = jax.value_and_grad(loss)(weights, x)
    return value, jax.tree.map(lambda w, g: w - 1e-3 * g, weights, gradients)
weights = [(jnp.eye(1024, 4096), jnp.eye(4096, 1024) / 8) for _ in range(6)]
x = jnp.ones((8192, 1024))
plain, donating = jax.jit(step), jax.jit(step, donate_argnums=0)
for _ in sys.stdin:
    times = []
    for run, waits in (plain, True), (donating, True), (plain, False):
        start = time.perf_counter()
        for _ in range(10):
            value, weights = run(weights, x)
            if waits:
                value.item()
        value.item()
        times.append((time.perf_counter() - start) * 100)
    print(json.dumps(times), flush=True)
"""
WORKS = ("JAX step", "JAX step that donates its weights", "JAX step, queued ahead")


def measure(rounds):
    # Both then run the same kernels, which each would otherwise choose by its own timings.
    with tempfile.TemporaryDirectory() as cache:
        commands = {name: ["-Pc", TRAINER, name, cache] for name in ("interop", "JAX's allocator")}
        for work, times in zip(WORKS, children_in_turn(commands, rounds), strict=True):
            yield row(work, *commands, times, 1.05, "ms")
