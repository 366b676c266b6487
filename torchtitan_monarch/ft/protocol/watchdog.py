"""Who has stalled and who is slow, judged from outside the trainer. The roster decides what follows."""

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
_LONG_ERRAND_SECONDS = 10.0
HOST_SILENCE_SECONDS = 15.0
_UNLEARNED_TIMEOUT_SECONDS = 300.0
_MIN_TIMEOUT_SECONDS = 20.0
_TIMEOUT_IN_STEPS = 10
# After its grace a replica is excused, if others are waiting for it. In half that time it is late.
_GRACE_IN_TIMEOUTS = 0.25
_GRACE_IN_STEPS = 6
_MIN_GRACE_SECONDS = 2.0
_LATE_PULSES = 2.5
# Imports and compilers hold the GIL for long stretches, which silences the pulse.
_BUSY_SILENCE_SECONDS = 120.0
_MISSED_PULSES = 4
_STRAGGLER_RATIO = 2.0
_STRAGGLER_PULSES = 10
# A replica is slow if that many pulses in a row show that ratio. Sharing a core for a moment shows 2.
_SLOW_RATIOS = {3: 2.5, 40: 1.2}
_MIN_SLOW_SECONDS_A_ROUND = 0.5
_MIN_PULSE_SECONDS = 0.5
# Each costs the roster's one thread a fraction of a millisecond, and news of a death queues behind them.
_MAX_PULSES_PER_SECOND = 200
_MIN_PULSES_PER_TIMEOUT = 5


class Pulse(Message, frozen=True):
    """Sent by a thread of each rank. It stops when the process is frozen or the GIL is held."""

    activity: Activity = "startup"
    step: int = 0
    seconds: float = 0.0
    """Time in this activity and step, since any compiling ended."""

    is_compiling: bool = False
    step_seconds: tuple[float, ...] = ()
    """Compute time of the steps that finished since the last pulse."""


class Stall(NamedTuple):
    kind: Literal["stuck", "frozen", "silent"]
    """`stuck` pulses but does not finish its step. A `frozen` process is on a host that still
    answers. Of a `silent` one nothing is known: it may be training on behind a cut link."""

    rank: int
    seconds: float
    grace_seconds: float
    limit_seconds: float
    step: int = 0

    @property
    def description(self) -> str:
        seconds = f"{min(self.seconds, self.limit_seconds):.0f} s"
        return {
            "stuck": f"step {self.step} has not finished in {seconds}",
            "frozen": f"rank {self.rank} has been frozen, or has held the GIL, for {seconds}",
            "silent": f"rank {self.rank} has been silent for {seconds}",
        }[self.kind]


class LastPulse(NamedTuple):
    """A rank's last pulse, with the seconds since it came and since its host's agent was heard."""

    pulse: Pulse
    silence: float
    host_silence: float | None
    """None where there is no agent."""


def pulse_seconds(num_replicas: int, timeout_seconds: float | None) -> float:
    """Time between a rank's pulses. In a large job they are rarer, as far as the timeout allows."""
    longest = min(timeout_seconds or _MIN_TIMEOUT_SECONDS, _MIN_TIMEOUT_SECONDS) / _MIN_PULSES_PER_TIMEOUT
    return max(_MIN_PULSE_SECONDS, min(num_replicas / _MAX_PULSES_PER_SECOND, longest))


def find_stall(
    signs: Sequence[LastPulse], timeout_seconds: float, pulse_interval: float, step_seconds: float = 0.0
) -> Stall | None:
    """What is wrong with a replica, from the moment that it is not plainly well."""
    grace = _grace(timeout_seconds, step_seconds)
    rank = max(range(len(signs)), key=lambda rank: signs[rank].silence)
    pulse, silence, host_silence = signs[rank]
    quiet = min(_MISSED_PULSES * pulse_interval, timeout_seconds)
    if silence > quiet:
        limit = timeout_seconds
        if pulse.activity == "startup" or pulse.is_compiling:
            limit = max(limit, _BUSY_SILENCE_SECONDS)
        elif pulse.activity in LONG_ACTIVITIES:
            limit *= 3
        grace = grace if limit == timeout_seconds else _GRACE_IN_TIMEOUTS * limit
        if host_silence is not None and host_silence <= max(quiet, _MISSED_PULSES):
            return Stall("frozen", rank, silence, max(quiet, grace), limit)
        if host_silence is not None:
            silence, limit = min(silence, host_silence), HOST_SILENCE_SECONDS
        return Stall("silent", rank, silence, max(quiet, min(grace, _GRACE_IN_TIMEOUTS * limit)), limit)

    # While one rank compiles, seeks its data or the like, the others are only waiting for it.
    if any(sign.pulse.activity not in ("compute", "wait") for sign in signs):
        return None
    computing = [
        (sign.pulse.seconds, rank) for rank, sign in enumerate(signs) if sign.pulse.activity == "compute"
    ]
    if computing and min(computing)[0] > grace:
        rank = max(computing)[1]
        return Stall("stuck", rank, min(computing)[0], grace, timeout_seconds, signs[rank].pulse.step)
    return None


def is_late(
    signs: Sequence[LastPulse], timeout_seconds: float, pulse_interval: float, step_seconds: float
) -> bool:
    """Whether it looks like the start of a stall."""
    if not step_seconds or any(sign.pulse.activity not in ("compute", "wait") for sign in signs):
        return False
    longest_step = _grace(timeout_seconds, step_seconds) / 2
    return any(
        silence > _LATE_PULSES * pulse_interval
        or (pulse.activity == "compute" and pulse.seconds > longest_step)
        for pulse, silence, _ in signs
        if not pulse.is_compiling
    )


def _grace(timeout_seconds: float, step_seconds: float) -> float:
    longest = _GRACE_IN_TIMEOUTS * timeout_seconds
    return min(longest, max(_MIN_GRACE_SECONDS, _GRACE_IN_STEPS * step_seconds)) if step_seconds else longest


def find_long_activity(signs: Sequence[LastPulse]) -> Activity | None:
    """What has kept a rank from training for some time. It has no time limit, so the job names it."""
    pulses = (sign.pulse for sign in signs if sign.pulse.seconds > _LONG_ERRAND_SECONDS)
    return next((pulse.activity for pulse in pulses if pulse.activity in LONG_ACTIVITIES), None)


class StepTimes:
    """How long the replicas' steps take."""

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

    @property
    def step_seconds(self) -> float:
        """The usual step of the slowest replica, or 0 before the first."""
        return max(map(statistics.median, self._recent(_STRAGGLER_PULSES).values()), default=0.0)

    def observe(self, slot: int, pulse: Pulse) -> None:
        if pulse.step_seconds:
            self._slowest_steps.append(max(pulse.step_seconds))
            pace = self._paces.setdefault(slot, deque(maxlen=max(_SLOW_RATIOS)))
            pace.append(statistics.median(pulse.step_seconds))

    def forget(self, slot: int) -> None:
        self._paces.pop(slot, None)
        self._named.discard(slot)

    @property
    def stragglers(self) -> tuple[int, ...]:
        """As of the last call of `new_stragglers`."""
        return tuple(sorted(self._named))

    def slow_slots(self, round_steps: int) -> set[int]:
        """Replicas that would keep the others waiting at the end of a round."""
        return {
            slot
            for num_pulses, ratio in _SLOW_RATIOS.items()
            for slot, (own, others) in self._slower(num_pulses, ratio).items()
            if (own - others) * round_steps > _MIN_SLOW_SECONDS_A_ROUND
        }

    def new_stragglers(self) -> dict[int, str]:
        """Each is named once a spell."""
        slow = self._slower(_STRAGGLER_PULSES, _STRAGGLER_RATIO)
        new, self._named = slow.keys() - self._named, set(slow)
        return {slot: "its steps take {:.3g} s, and the others' {:.3g} s".format(*slow[slot]) for slot in new}

    def _slower(self, num_pulses: int, ratio: float) -> dict[int, tuple[float, float]]:
        """Those that were slower by `ratio` in each of their last pulses, with their pace and the others'."""
        recent = self._recent(num_pulses)
        usual = {slot: statistics.median(pace) for slot, pace in recent.items()}
        reference = statistics.median_low(usual.values() or [0.0])
        return {
            slot: (usual[slot], reference)
            for slot, pace in recent.items()
            if len(pace) == num_pulses and min(pace) > ratio * reference
        }

    def _recent(self, num_pulses: int) -> dict[int, list[float]]:
        return {slot: list(pace)[-num_pulses:] for slot, pace in self._paces.items()}
