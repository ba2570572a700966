"""Tells the engine what the driver's calls do not show: blocks inside pools, and hand-overs."""

import functools
from contextlib import ExitStack

from interop._check import _engine, hand_overs
from interop._check.hooks import CHECK
from interop._check.notes import or_note
from interop._intercept import listening
from interop._registry import lookup
from interop._registry.record import Adapter


def _watch(undo: ExitStack, adapter: Adapter) -> None:
    hooks = CHECK.of(adapter.name)
    if hooks.unseen:
        _engine.note_unseen(hooks.unseen)
    if hooks.watch:
        with or_note(f"the blocks of {adapter.name}"):
            hooks.watch(undo)


def watch(undo: ExitStack) -> None:
    lookup.for_each("check the work", functools.partial(_watch, undo), undo)
    listening.listen(hand_overs.hear)
    undo.callback(listening.stop, hand_overs.hear)
