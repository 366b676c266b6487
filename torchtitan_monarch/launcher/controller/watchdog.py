"""Who is hung and who is slow, judged outside the trainer. Pure, with the clock passed in."""

import statistics
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from torchtitan_monarch.supervision import Activity

_UNLEARNED_TIMEOUT_SECONDS = 300.0
_MIN_TIMEOUT_SECONDS = 20.0
_TIMEOUT_IN_STEPS = 10
# Imports and compilers hold the GIL for long stretches, which silences the pulse.
_BUSY_SILENCE_SECONDS = 120.0
_STRAGGLER_RATIO = 2.0
_STRAGGLER_PULSES = 10
_MIN_PULSE_SECONDS = 0.5
# Each costs the controller's one thread a fraction of a millisecond, and news of a death queues behind them.
_MAX_PULSES_PER_SECOND = 200
_MIN_PULSES_PER_TIMEOUT = 5


@dataclass(frozen=True)
class Pulse:
    """Sent by a thread of each rank. It stops when the process is frozen or the GIL is held."""

    activity: Activity = "startup"
    step: int = 0
    seconds: float = 0.0
    """Time in this activity and step, since any compiling ended."""

    is_compiling: bool = False
    step_seconds: tuple[float, ...] = ()
    """Compute time of the steps that finished since the last pulse."""


def pulse_seconds(num_ranks: int, timeout_seconds: float | None) -> float:
    """Time between a rank's pulses. In a job of many ranks they are rarer, as far as the timeout allows."""
    longest = min(timeout_seconds or _MIN_TIMEOUT_SECONDS, _MIN_TIMEOUT_SECONDS) / _MIN_PULSES_PER_TIMEOUT
    return max(_MIN_PULSE_SECONDS, min(num_ranks / _MAX_PULSES_PER_SECOND, longest))


class Watchdog:
    def __init__(self, timeout_seconds: float | None) -> None:
        self._set_timeout_seconds = timeout_seconds
        self._slowest_steps: deque[float] = deque(maxlen=1000)
        self._paces: dict[int, deque[float]] = {}
        self._named: set[int] = set()

    @property
    def timeout_seconds(self) -> float:
        if self._set_timeout_seconds is not None:
            return self._set_timeout_seconds
        if not self._slowest_steps:
            return _UNLEARNED_TIMEOUT_SECONDS
        return max(_MIN_TIMEOUT_SECONDS, _TIMEOUT_IN_STEPS * max(self._slowest_steps))

    def observe(self, slot: int, pulse: Pulse) -> None:
        if pulse.step_seconds:
            self._slowest_steps.append(max(pulse.step_seconds))
            pace = self._paces.setdefault(slot, deque(maxlen=_STRAGGLER_PULSES))
            pace.append(statistics.median(pulse.step_seconds))

    def forget(self, slot: int) -> None:
        self._paces.pop(slot, None)
        self._named.discard(slot)

    def new_stragglers(self) -> dict[int, str]:
        """Replicas that were slow in every one of their recent pulses. Each is named once a spell."""
        usual = {slot: statistics.median(pace) for slot, pace in self._paces.items()}
        if len(usual) < 2:
            return {}
        reference = statistics.median_low(usual.values())
        slow = {
            slot
            for slot, pace in self._paces.items()
            if len(pace) == _STRAGGLER_PULSES and min(pace) > _STRAGGLER_RATIO * reference
        }
        new, self._named = slow - self._named, slow
        return {
            slot: f"its steps take {usual[slot]:.3g} s, and the others' {reference:.3g} s" for slot in new
        }


def find_hang(
    pulses: Sequence[tuple[Pulse, float]], now: float, timeout_seconds: float
) -> tuple[int, str] | None:
    """The culprit's rank and the charge, given each rank's last pulse and when it came."""
    for rank, (pulse, heard_at) in enumerate(pulses):
        limit = timeout_seconds
        if pulse.activity == "startup" or pulse.is_compiling:
            limit = max(limit, _BUSY_SILENCE_SECONDS)
        elif pulse.activity in ("validate", "save"):
            limit *= 3
        if now - heard_at > limit:
            return rank, f"rank {rank} has been frozen, or has held the GIL, for {limit:.0f} s"
    # While one rank compiles or has gone silent, the others are only waiting for it.
    computing = [
        (pulse.seconds, rank) for rank, (pulse, _) in enumerate(pulses) if pulse.activity == "compute"
    ]
    if computing and min(computing)[0] > timeout_seconds:
        rank = max(computing)[1]
        return rank, f"step {pulses[rank][0].step} has not finished in {timeout_seconds:.0f} s"
    return None
