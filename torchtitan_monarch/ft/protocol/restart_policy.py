"""Repeated failures delay the refilling of a slot, and retire a host. The caller passes in the time."""

from typing import NamedTuple

_MAX_BACKOFF_SECONDS = 60.0
_MAX_REST_SECONDS = 3600.0
_REST_IN_BACKOFFS = 60
_HOST_WINDOW_SECONDS = 3600.0
_FIRST_RETIREMENT_SECONDS = 600.0
_LONGEST_RETIREMENT_SECONDS = 6 * 3600.0


def restart_delay(failures_in_a_row: int, max_restarts: int, backoff_seconds: float) -> float:
    """Return the seconds for which a slot stays empty after a failure.

    Past `max_restarts` the slot is given up, and is tried again after a much longer rest.
    """
    beyond = failures_in_a_row - max_restarts - 1
    if beyond >= 0:
        first = max(1.0, _REST_IN_BACKOFFS * backoff_seconds)
        return min(first * 2 ** min(beyond, 32), max(first, _MAX_REST_SECONDS))
    if failures_in_a_row <= 1:
        return 0.0
    return min(backoff_seconds * 2 ** min(failures_in_a_row - 2, 32), _MAX_BACKOFF_SECONDS)


class HostRecord(NamedTuple):
    """A host that fails too often is retired for a while. Each retirement is longer than the last."""

    failures: tuple[float, ...] = ()
    """The times of the failures within an hour of the last."""

    num_retirements: int = 0
    retired_until: float | None = None

    @property
    def next_retirement_seconds(self) -> float:
        doubled = _FIRST_RETIREMENT_SECONDS * 2 ** min(self.num_retirements, 32)
        return min(doubled, _LONGEST_RETIREMENT_SECONDS)

    def after_failure(self, now: float) -> "HostRecord":
        recent = [time for time in self.failures if now - time < _HOST_WINDOW_SECONDS]
        return self._replace(failures=(*recent, now))

    def after_retirement(self, now: float) -> "HostRecord":
        return HostRecord(self.failures, self.num_retirements + 1, now + self.next_retirement_seconds)
