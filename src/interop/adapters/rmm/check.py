"""What the checker knows of RMM."""

from interop._check.hooks import CheckHooks

HOOKS = CheckHooks(unseen="the blocks in RMM's pool resources")
