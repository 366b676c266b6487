"""Queues that give every rank of a replica the same effects in the same order."""

import queue
from collections.abc import Callable
from typing import Generic, TypeVar

from torchtitan_monarch.ft.ranks import Ranks

T = TypeVar("T")


class BroadcastQueue(Generic[T]):
    """Rank 0 fills it. One thread on each rank takes from it, and may use its `ranks`."""

    def __init__(self) -> None:
        self.ranks = Ranks()
        self._queue: queue.SimpleQueue[T | None] = queue.SimpleQueue()

    def put(self, item: T) -> None:
        self._queue.put(item)

    def take(self) -> T | None:
        """None once it is closed."""
        return self.ranks.from_first(self._queue.get)

    def is_empty(self) -> bool:
        return self.ranks.from_first(self._queue.empty)

    def serve(self, carry_out: Callable[[T], None]) -> None:
        while (item := self.take()) is not None:
            carry_out(item)

    def close(self) -> None:
        self._queue.put(None)
