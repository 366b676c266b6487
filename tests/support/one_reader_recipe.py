"""A small job starts as a large one does: one replica reads, and the other takes the state from it."""

import time

import paced_recipe

from torchtitan_monarch.ft.checkpoint import begin
from torchtitan_monarch.ft.protocol.roster import lifecycle

lifecycle._MIN_READERS = 1
_take_from_readers = begin.take_from_readers


def _take_late(context, *arguments, **options):
    """The reader has stepped by then, so its optimizer is no longer new."""
    while context.progress.slot and not paced_recipe.has_event(context.config.run_dir, "step"):
        time.sleep(0.05)
    return _take_from_readers(context, *arguments, **options)


begin.take_from_readers = _take_late
tiny = paced_recipe.tiny
