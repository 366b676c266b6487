"""When a slot is refilled, and when a host is retired. Pure, with the clock passed in."""

from collections import defaultdict
from dataclasses import dataclass

_MAX_BACKOFF_SECONDS = 60.0
_HOST_WINDOW_SECONDS = 3600.0


@dataclass
class RestartBudget:
    max_restarts: int
    backoff_seconds: float
    failures_in_a_row: int = 0
    _step_to_pass: int = -1

    def record_failure(self, furthest_step: int) -> float | None:
        """Seconds to wait before the restart, or None if the budget is spent."""
        self.failures_in_a_row += 1
        self._step_to_pass = furthest_step
        if self.failures_in_a_row > self.max_restarts:
            return None
        if self.failures_in_a_row == 1:
            return 0.0
        return min(self.backoff_seconds * 2 ** min(self.failures_in_a_row - 2, 32), _MAX_BACKOFF_SECONDS)

    def record_progress(self, step: int) -> None:
        """Only new ground counts. A job that crashes at one step can redo the steps before it for ever."""
        if step > self._step_to_pass:
            self.failures_in_a_row = 0


class HostRecord:
    def __init__(self, max_failures: int) -> None:
        self._max_failures = max_failures
        self._failures: defaultdict[str, list[float]] = defaultdict(list)

    def record_failure(self, host: str, now: float) -> bool:
        """Whether the host has now failed too often. Its count then starts again."""
        recent = [time for time in self._failures[host] if now - time < _HOST_WINDOW_SECONDS] + [now]
        is_bad = len(recent) >= self._max_failures
        self._failures[host] = [] if is_bad else recent
        return is_bad
