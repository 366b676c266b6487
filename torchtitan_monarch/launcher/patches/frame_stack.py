"""Gives a thread room for deep Python calls in one piece."""

from collections.abc import Callable

# Python rounds a block up to a power of two, so a frame of just over 1 MiB leaves as much again behind it.
_SLOTS = 1 << 17


def call_with_room(work: Callable[[], None]) -> None:
    """Call `work` from a frame so large that the frames of all its calls fit in the rest of that block.

    Why: CPython keeps frames in blocks of 16 KiB, maps a block when a call overflows the last, and unmaps it
    as that call returns. Dynamo's deep recursion does so tens of thousands of times in a warm-up.

    Remove when the oldest supported Python keeps a spare block.
    """

    def frame() -> None:
        work()

    frame.__code__ = frame.__code__.replace(co_stacksize=_SLOTS)
    frame()
