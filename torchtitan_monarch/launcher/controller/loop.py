"""The controller's one thread of decisions. Whatever can block runs elsewhere and reports back here."""

import contextlib
import queue
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from torchtitan_monarch.ft.runtime.threads import in_background

T = TypeVar("T")


class Loop:
    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    def post(self, call: Callable[[], None]) -> None:
        """Safe from any thread, and from a signal handler."""
        self._calls.put(call)

    def offload(self, work: Callable[[], T], then: Callable[[Future[T]], None] | None = None) -> None:
        future = in_background("offload", work)
        if then is not None:
            future.add_done_callback(lambda done: self.post(lambda: then(done)))

    def run_for(self, seconds: float) -> None:
        """Make the calls that come in that time."""
        deadline = time.monotonic() + seconds
        with contextlib.suppress(queue.Empty):
            while (seconds_left := deadline - time.monotonic()) > 0:
                self._calls.get(timeout=seconds_left)()
