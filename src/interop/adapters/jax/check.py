"""What the checker needs of JAX, whose pool and kernels it cannot look into."""

from interop._check.hooks import CheckHooks

HOOKS = CheckHooks(
    unseen="the blocks in JAX's pool, except those of arrays that it handed over",
    leases_blocks=True,
    is_being_written=lambda array: not array.is_ready(),
)
