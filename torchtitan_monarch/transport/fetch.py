"""What the streams of one fetch share."""

import threading
from collections import deque
from collections.abc import Callable

from torchtitan_monarch.transport.blocks import Block


class BlockFetch:
    def __init__(
        self, block: Block, done: set[int], after_chunk: Callable[[], None], yields: bool, checks: bool
    ) -> None:
        self.block = block
        self.yields = yields
        self.checks = checks
        self.todo = deque(index for index in range(block.num_chunks) if index not in done)
        self.sizes: list[int] = []
        """Of the chunks that this fetch has put in place."""

        self.version: str | None = None
        """The donor's, as it sent its first chunk."""

        self.has_begun = threading.Event()
        """`version` is known, or will not be needed."""

        self._done = done
        self._after_chunk = after_chunk
        self._is_stopped = False

    @property
    def wants_more(self) -> bool:
        return bool(self.todo) and not self._is_stopped

    def take(self) -> int | None:
        """The next chunk to ask for."""
        try:
            return None if self._is_stopped else self.todo.popleft()
        except IndexError:
            return None

    def begin(self, version: str) -> None:
        if self.version is None:
            self.version = version
            self.has_begun.set()

    def finish(self, index: int, size: int) -> None:
        self._done.add(index)
        self.sizes.append(size)
        self._after_chunk()

    def stop(self) -> None:
        """Chunks that have been asked for may still arrive."""
        self._is_stopped = True
        self.has_begun.set()
