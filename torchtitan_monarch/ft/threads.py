"""Waiting for calls that cannot be interrupted, on threads that can be left behind, and timing them."""

import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from torchtitan_monarch import background

T = TypeVar("T")

_POLL_SECONDS = 0.02


class AbandonedError(RuntimeError):
    """The caller has stopped waiting for a call, which may still be running."""


def vital_in_background(name: str, call: Callable[[], None]) -> Future[None]:
    """Run `call` on a thread whose error fails the process. The future only says when the call is over."""
    return background.in_background(name, lambda: background.run_vital(name, call))


def result_unless(future: Future[T], reason_to_abandon: Callable[[], str | None]) -> T:
    """Wait for the result. Raise `AbandonedError` as soon as there is a reason to."""
    while not wait([future], _POLL_SECONDS).done:
        if reason := reason_to_abandon():
            raise AbandonedError(reason)
    return future.result()


class Stopwatch:
    """A stopwatch adds up the time for which it runs. A second start or a second stop changes nothing."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._started: float | None = None

    def add(self, seconds: float) -> None:
        self.seconds += seconds

    def start(self) -> None:
        self._started = self._started or time.monotonic()

    def stop(self) -> None:
        if self._started is not None:
            self.seconds += time.monotonic() - self._started
        self._started = None

    def __enter__(self) -> None:
        self.start()

    def __exit__(self, *exception: object) -> None:
        self.stop()
