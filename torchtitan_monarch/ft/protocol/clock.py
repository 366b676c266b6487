"""The machines count only the time for which their own process was running."""

from typing import NamedTuple

# Each machine gets a tick several times a second, so a longer gap means that it was not running.
LONGEST_GAP_SECONDS = 2.0


class Clock(NamedTuple):
    """The clock stands still while its own process is paused, so that a pause runs out nobody's time."""

    seconds: float = 0.0
    read_at: float | None = None

    def at(self, now: float) -> "Clock":
        """Return the clock as it is when the system's monotonic clock shows `now`."""
        gap = 0.0 if self.read_at is None else min(now - self.read_at, LONGEST_GAP_SECONDS)
        return Clock(self.seconds + gap, now)
