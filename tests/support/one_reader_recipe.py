"""A small job starts as a large one does: one replica reads, and the other takes the state from it."""

import time

import paced_recipe

from torchtitan_monarch.ft.protocol.roster import lifecycle
from torchtitan_monarch.ft.replica.initial_fetch import InitialFetch

lifecycle._MIN_READERS = 1
_take_from_readers = InitialFetch.take_from_readers


def _take_late(fetch, *arguments, **options):
    """In rounds the reader has stepped by then, so its optimizer is no longer new."""
    run_dir = fetch._progress._trainer.checkpointing.run_dir
    is_late = fetch._progress.slot and not fetch._settings.is_exact
    while is_late and not paced_recipe.has_event(run_dir, "step"):
        time.sleep(0.05)
    return _take_from_readers(fetch, *arguments, **options)


InitialFetch.take_from_readers = _take_late
tiny = paced_recipe.tiny
