"""When a rank's next memory copy is due."""

import statistics
from collections import deque

# Copies take at most this share of the time. They take half of it if they are frequent enough even so.
_MAX_SHARE = 0.01
_FREQUENT_ENOUGH_SECONDS = 8.0
_NUM_COSTS = 3
# What a transfer costs the replica's collectives cannot be measured, so it gets this share of the time.
_NETWORK_SHARE = 0.1

CPU_STEPS = 3
"""A job on CPUs is a trial or a test, whose steps may be so short that no share of them would do."""


def network_rest_seconds(network_seconds: float, num_ranks: int, num_on_host: int) -> float:
    """Return how long to leave the network alone after a transfer. A replica on one host does not use it."""
    return network_seconds * (1 / _NETWORK_SHARE - 1) if num_ranks > num_on_host else 0.0


class CopyPacer:
    """The pacer spaces copies by what they have cost the trainer. Any thread may call `note_cost`."""

    def __init__(self, *, max_steps: int | None) -> None:
        """With `max_steps`, a copy is due after so many steps, whatever it costs."""
        self._max_steps = max_steps
        self._last: tuple[int, float] | None = None
        self._asked_at = 0.0
        self._costs: deque[float] = deque(maxlen=_NUM_COSTS)

    def is_due(self, step: int, now: float, not_before: float = 0.0) -> bool:
        """Return whether to copy the commit at that step. Call this once for each commit.

        Until `not_before`, the network rests from the last copy's transfer to a partner.
        """
        commit_seconds = now - self._asked_at
        self._asked_at = now
        if self._last is None:
            return True
        last_step, last_at = self._last
        if self._max_steps is not None:
            return step - last_step >= self._max_steps
        # Commits may be seconds apart, so take the last one within the interval, if the share allows that.
        least_seconds, wanted_seconds = self._intervals()
        return now >= not_before and now - last_at >= max(least_seconds, wanted_seconds - commit_seconds)

    @property
    def interval_seconds(self) -> float:
        return max(self._intervals())

    def _intervals(self) -> tuple[float, float]:
        """Return the shortest time between two copies that their cost allows, and the time to aim for."""
        costs = list(self._costs)
        cost = statistics.median_low(costs) if costs else 0.0
        relaxed = min(2 * cost / _MAX_SHARE, _FREQUENT_ENOUGH_SECONDS)
        if len(costs) < 2:  # The first copy also loads kernels and maps pages, so its cost says little.
            return 0.0, min(relaxed, _FREQUENT_ENOUGH_SECONDS / 2)
        return cost / _MAX_SHARE, relaxed

    def note_copy(self, step: int, now: float) -> None:
        self._last = (step, now)

    def note_cost(self, seconds: float) -> None:
        self._costs.append(seconds)

    def reset(self) -> None:
        """Make a copy due at once, because the replica's state is of a new epoch or has come from a peer."""
        self._last = None
