"""The watchdog finds who has stalled and who is slow, from the pulses that every rank sends.

A trainer that hangs cannot report it, so the judgement is made outside, by the roster's host. The roster's
machine decides what follows.
"""

import statistics
from collections import deque
from collections.abc import Sequence
from typing import Literal, NamedTuple

from torchtitan_monarch.ft.protocol.messages import Message

Activity = Literal["startup", "compute", "wait", "seek", "validate", "save"]
"""What the training thread is doing. Only `compute` has a time limit."""

LONG_ACTIVITIES: dict[Activity, str] = {
    "seek": "find its place in the data",
    "validate": "validate",
    "save": "save",
}
"""The activities that may keep a running replica from training for long, and the words for each."""

HOST_SILENCE_SECONDS = 15.0

_LONG_ACTIVITY_SECONDS = 10.0
_UNLEARNED_TIMEOUT_SECONDS = 300.0
_MIN_TIMEOUT_SECONDS = 20.0
_TIMEOUT_IN_STEPS = 10
# After its grace a replica is excused, if others are waiting for it. In half that time it is late.
_GRACE_IN_TIMEOUTS = 0.25
_GRACE_IN_STEPS = 5
_MIN_GRACE_SECONDS = 2.0
_LATE_PULSES = 2.5
# Imports and compilers hold the GIL for long stretches, which silences the pulse.
_BUSY_SILENCE_SECONDS = 120.0
_LONG_ACTIVITY_SILENCE_IN_TIMEOUTS = 3
_MISSED_PULSES = 4
_STRAGGLER_RATIO = 2.0
_STRAGGLER_PULSES = 10
# A replica is slow if that many pulses in a row show that ratio. Sharing a core for a moment shows 2.
_SLOW_RATIOS = {3: 2.5, 40: 1.2}
_MIN_SLOW_SECONDS_A_ROUND = 0.5
_MIN_PULSE_SECONDS = 0.5
# Each pulse costs the roster's one thread a fraction of a millisecond, and news of a death queues behind.
_MAX_PULSES_PER_SECOND = 200
_MIN_PULSES_PER_TIMEOUT = 5


class Pulse(Message, frozen=True):
    """A thread of each rank sends pulses. They stop when the process is frozen or the GIL is held."""

    activity: Activity = "startup"
    step: int = 0
    seconds: float = 0.0
    """Time in this activity and step, since any compiling ended.

    Where a step has more work than usual, this and `step_seconds` are for a usual step's worth of it.
    """

    is_compiling: bool = False
    step_seconds: tuple[float, ...] = ()
    """Compute time of the steps that finished since the last pulse."""


class LastPulse(NamedTuple):
    """The watchdog judges a rank by its last pulse, and by how long it and its host have been silent."""

    pulse: Pulse
    silence: float
    """The seconds since the pulse came."""

    host_silence: float | None
    """The seconds since the host's agent was heard, or None where there is no agent."""


class Stall(NamedTuple):
    """A replica is not plainly well, and has not been for `seconds`."""

    kind: Literal["stuck", "frozen", "silent"]
    """A `stuck` rank pulses but does not finish its step. A `frozen` process is on a host that still
    answers. Of a `silent` process nothing is known: it may be training on behind a cut link."""

    rank: int
    seconds: float
    grace_seconds: float
    """After this long the replica is excused, if others are waiting for it."""

    limit_seconds: float
    """After this long the replica is ended, if it can be spared."""

    step: int = 0

    @property
    def description(self) -> str:
        seconds = f"{min(self.seconds, self.limit_seconds):.0f} s"
        return {
            "stuck": f"step {self.step} has not finished in {seconds}",
            "frozen": f"rank {self.rank} has been frozen, or has held the GIL, for {seconds}",
            "silent": f"rank {self.rank} has been silent for {seconds}",
        }[self.kind]


def pulse_seconds(num_replicas: int, timeout_seconds: float | None) -> float:
    """Return the time between pulses. In a large job they are rarer, as far as the timeout allows."""
    longest = min(timeout_seconds or _MIN_TIMEOUT_SECONDS, _MIN_TIMEOUT_SECONDS) / _MIN_PULSES_PER_TIMEOUT
    return max(_MIN_PULSE_SECONDS, min(num_replicas / _MAX_PULSES_PER_SECOND, longest))


def find_stall(
    ranks: Sequence[LastPulse], timeout_seconds: float, pulse_interval: float, step_seconds: float = 0.0
) -> Stall | None:
    """Return what is wrong with the replica of these ranks, from the moment that it is not plainly well."""
    grace = _grace(timeout_seconds, step_seconds)
    allowed_silence = min(_MISSED_PULSES * pulse_interval, timeout_seconds)
    quietest = max(range(len(ranks)), key=lambda rank: ranks[rank].silence)
    if ranks[quietest].silence > allowed_silence:
        return _judge_silence(quietest, ranks[quietest], allowed_silence, grace, timeout_seconds)

    if not _are_all_training(ranks):
        return None
    computing = [(last.pulse.seconds, n) for n, last in enumerate(ranks) if last.pulse.activity == "compute"]
    if not computing:
        return None
    shortest, _ = min(computing)
    _, rank = max(computing)
    if shortest > grace:
        return Stall("stuck", rank, shortest, grace, timeout_seconds, ranks[rank].pulse.step)
    return None


def _judge_silence(rank: int, last: LastPulse, allowed: float, grace: float, timeout: float) -> Stall:
    """Tell a frozen process from a silent host, and allow more time to a rank that was busy."""
    pulse, silence, host_silence = last
    limit = timeout
    if pulse.activity == "startup" or pulse.is_compiling:
        limit = max(limit, _BUSY_SILENCE_SECONDS)
    elif pulse.activity in LONG_ACTIVITIES:
        limit *= _LONG_ACTIVITY_SILENCE_IN_TIMEOUTS
    if limit != timeout:
        grace = _GRACE_IN_TIMEOUTS * limit
    if host_silence is not None:
        if host_silence <= max(allowed, _MISSED_PULSES):
            return Stall("frozen", rank, silence, max(allowed, grace), limit)
        silence = min(silence, host_silence)
        limit = HOST_SILENCE_SECONDS
    return Stall("silent", rank, silence, max(allowed, min(grace, _GRACE_IN_TIMEOUTS * limit)), limit)


def is_late(
    ranks: Sequence[LastPulse], timeout_seconds: float, pulse_interval: float, step_seconds: float
) -> bool:
    """Say whether the replica of these ranks looks as if it were beginning to stall."""
    if not step_seconds or not _are_all_training(ranks):
        return False
    longest_step = _grace(timeout_seconds, step_seconds) / 2
    return any(
        silence > _LATE_PULSES * pulse_interval
        or (pulse.activity == "compute" and pulse.seconds > longest_step)
        for pulse, silence, _ in ranks
        if not pulse.is_compiling
    )


def find_long_activity(ranks: Sequence[LastPulse]) -> Activity | None:
    """Return what has kept a rank from training for some time. That has no limit, so the job names it."""
    for pulse, _, _ in ranks:
        if pulse.activity in LONG_ACTIVITIES and pulse.seconds > _LONG_ACTIVITY_SECONDS:
            return pulse.activity
    return None


def _are_all_training(ranks: Sequence[LastPulse]) -> bool:
    """While one rank starts up, seeks its data or the like, the others are only waiting for it."""
    return all(last.pulse.activity in ("compute", "wait") for last in ranks)


def _grace(timeout_seconds: float, step_seconds: float) -> float:
    longest = _GRACE_IN_TIMEOUTS * timeout_seconds
    if not step_seconds:
        return longest
    return min(longest, max(_MIN_GRACE_SECONDS, _GRACE_IN_STEPS * step_seconds))


class StepTimes:
    """The times of recent steps give the watchdog its timeout, and show which replicas are slow."""

    def __init__(self, timeout_seconds: float | None) -> None:
        """With no `timeout_seconds`, the timeout is learned from the steps."""
        self._set_timeout_seconds = timeout_seconds
        self._slowest_steps: deque[float] = deque(maxlen=1000)
        self._by_slot: dict[int, deque[float]] = {}
        self._stragglers: set[int] = set()

    @property
    def timeout_seconds(self) -> float:
        if self._set_timeout_seconds is not None:
            return self._set_timeout_seconds
        if not self._slowest_steps:
            return _UNLEARNED_TIMEOUT_SECONDS
        return max(_MIN_TIMEOUT_SECONDS, _TIMEOUT_IN_STEPS * max(self._slowest_steps))

    @property
    def step_seconds(self) -> float:
        """Return the usual time of a step in the slowest replica, or 0 before the first."""
        return max(map(statistics.median, self._recent(_STRAGGLER_PULSES).values()), default=0.0)

    @property
    def stragglers(self) -> tuple[int, ...]:
        """Return the slots that were far slower than the others at the last call of `new_stragglers`."""
        return tuple(sorted(self._stragglers))

    def observe(self, slot: int, pulse: Pulse) -> None:
        """Take in the times of the steps that a pulse from the slot's rank 0 reports."""
        if pulse.step_seconds:
            self._slowest_steps.append(max(pulse.step_seconds))
            times = self._by_slot.setdefault(slot, deque(maxlen=max(_SLOW_RATIOS)))
            times.append(statistics.median(pulse.step_seconds))

    def forget(self, slot: int) -> None:
        self._by_slot.pop(slot, None)
        self._stragglers.discard(slot)

    def slow_slots(self, round_steps: int) -> set[int]:
        """Return the replicas that would keep the others waiting at the end of a round."""
        return {
            slot
            for num_pulses, ratio in _SLOW_RATIOS.items()
            for slot, (own, others) in self._slower(num_pulses, ratio).items()
            if (own - others) * round_steps > _MIN_SLOW_SECONDS_A_ROUND
        }

    def new_stragglers(self) -> dict[int, str]:
        """Describe each slot that has become a straggler since the last call."""
        slow = self._slower(_STRAGGLER_PULSES, _STRAGGLER_RATIO)
        new = slow.keys() - self._stragglers
        self._stragglers = set(slow)
        return {slot: "its steps take {:.3g} s, and the others' {:.3g} s".format(*slow[slot]) for slot in new}

    def _slower(self, num_pulses: int, ratio: float) -> dict[int, tuple[float, float]]:
        """Find the slots whose last pulses were all slower by `ratio`, with their time and the others'."""
        recent = self._recent(num_pulses)
        usual = {slot: statistics.median(times) for slot, times in recent.items()}
        reference = statistics.median_low(usual.values() or [0.0])
        return {
            slot: (usual[slot], reference)
            for slot, times in recent.items()
            if len(times) == num_pulses and min(times) > ratio * reference
        }

    def _recent(self, num_pulses: int) -> dict[int, list[float]]:
        return {slot: list(times)[-num_pulses:] for slot, times in self._by_slot.items()}
