"""Storage calls that can be given up on. A call to a frozen mount cannot be interrupted."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from torchtitan_monarch.ft.threads import in_background

T = TypeVar("T")

STALL_SECONDS = 10.0
_POLL_SECONDS = 0.1
_this_thread = threading.local()


class _Call:
    def __init__(self, is_unwanted: Callable[[], bool]) -> None:
        self.is_unwanted = is_unwanted
        self.is_given_up = False
        self.progressed_at = time.monotonic()


def note_progress() -> None:
    """Long work calls this between its storage calls. It raises once nobody waits for the work."""
    if call := getattr(_this_thread, "call", None):
        if call.is_given_up or call.is_unwanted():
            raise OSError("the save was given up")
        call.progressed_at = time.monotonic()


class Storage:
    """Runs the calls to one file system, one at a time, so that an outage strands only one thread."""

    def __init__(self, stall_seconds: float = STALL_SECONDS) -> None:
        self.stall_seconds = stall_seconds
        self._lock = threading.Lock()
        self._stalled: Future | None = None

    def call(self, work: Callable[[], T], is_unwanted: Callable[[], bool] = lambda: False) -> T:
        """Raises `TimeoutError` if the work stops making progress, or if earlier work is still stalled."""
        call = _Call(is_unwanted)

        def run() -> T:
            _this_thread.call = call
            return work()

        with self._lock:
            if self._stalled is None or self._stalled.done():
                self._stalled, call.progressed_at = None, time.monotonic()
                future = in_background("storage", run)
                # Polls are counted too, so that a pause of this whole process is not taken for a stall.
                quiet_seconds, seen = 0.0, call.progressed_at
                while quiet_seconds < self.stall_seconds:
                    if wait([future], _POLL_SECONDS).done:
                        return future.result()
                    quiet_seconds = quiet_seconds + _POLL_SECONDS if call.progressed_at == seen else 0.0
                    seen = call.progressed_at
                call.is_given_up, self._stalled = True, future
        raise TimeoutError(f"storage has made no progress for {self.stall_seconds:g} s")
