"""Repeated failures delay the refilling of a slot, and retire a host. The caller passes in the time."""

from collections import defaultdict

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


class HostFailures:
    """A host that fails too often is retired for a while. Each retirement is longer than the last."""

    def __init__(self, max_failures: int) -> None:
        self._max_failures = max_failures
        self._failures: defaultdict[str, list[float]] = defaultdict(list)
        self._num_retirements: defaultdict[str, int] = defaultdict(int)
        self._retired_until: dict[str, float] = {}

    def record_failure(self, host: str, now: float) -> bool:
        """Say whether the host has now failed too often. Its count then starts again."""
        recent = [time for time in self._failures[host] if now - time < _HOST_WINDOW_SECONDS] + [now]
        is_bad = len(recent) >= self._max_failures
        self._failures[host] = [] if is_bad else recent
        return is_bad

    def clear_last_failure(self, host: str) -> None:
        """Take back a failure that has turned out not to be the host's fault."""
        del self._failures[host][-1:]

    def retire(self, host: str, now: float) -> float:
        """Return the seconds until the host may be checked again. They double with each retirement."""
        doubled = _FIRST_RETIREMENT_SECONDS * 2 ** min(self._num_retirements[host], 32)
        seconds = min(doubled, _LONGEST_RETIREMENT_SECONDS)
        self._num_retirements[host] += 1
        self._retired_until[host] = now + seconds
        return seconds

    def was_retired(self, host: str) -> bool:
        return host in self._num_retirements

    def take_rested(self, now: float) -> list[str]:
        """Return the hosts whose retirement is over, each once."""
        rested = [host for host, until in self._retired_until.items() if until <= now]
        for host in rested:
            del self._retired_until[host]
        return rested
