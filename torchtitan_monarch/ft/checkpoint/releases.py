"""Pairs each snapshot with the word that publishes or discards it."""

import threading
from collections import deque


class Release:
    def __init__(self, is_confirmed: bool | None = None) -> None:
        self._is_confirmed = bool(is_confirmed)
        self._is_given = threading.Event()
        if is_confirmed is not None:
            self._is_given.set()

    def give(self, is_confirmed: bool) -> None:
        self._is_confirmed = is_confirmed
        self._is_given.set()

    def is_refused(self) -> bool:
        return self._is_given.is_set() and not self._is_confirmed

    def wait(self) -> bool:
        self._is_given.wait()
        return self._is_confirmed


class Releases:
    """The nth word is for the nth snapshot, even a skipped one. Two threads bring them, in either order."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._awaited: deque[Release] = deque()
        self._early: deque[Release] = deque()

    def expect(self) -> Release:
        with self._lock:
            if self._early:
                return self._early.popleft()
            self._awaited.append(Release())
            return self._awaited[-1]

    def give(self, is_confirmed: bool) -> None:
        with self._lock:
            if self._awaited:
                self._awaited.popleft().give(is_confirmed)
            else:
                self._early.append(Release(is_confirmed))
