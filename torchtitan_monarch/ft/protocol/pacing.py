"""How fast a job's replicas are, and whether its batch must shrink. Start at `after_commit`.

A job that keeps its global batch pays for a missing or slow replica in time. Each update says how long its
sender's passes took, so every member draws the same two conclusions from a commit's updates:

- A replica that has long been much slower than the others gets fewer rows. That changes only rounding.
- If steps have still been over a quarter slower for five minutes, the batch shrinks until all are back.
"""

import math
import statistics
from collections.abc import Collection, Mapping
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

SHRINK_SECONDS = 300.0
_MAX_SLOWDOWN = 1.25

# A busy host makes any replica look slow for a while. So a speed changes only once it has been off by these
# factors in nearly all steps of a stretch that is long both in steps and in time.
_SLOWER = 1.5
_FASTER = 1.25
_MIN_EVIDENCE_STEPS = 30
_MIN_EVIDENCE_SECONDS = 30.0
_STEPS_PER_MISS = 10

_MIN_SPEED = 0.125
# Few rows are computed less efficiently, so a replica that has recovered may go on looking slow.
_SECOND_CHANCE_SECONDS = 600.0
# A replica that was paused in a pass says nothing of what the job's shortage costs.
_MAX_PAUSE_FACTOR = 2
_AVERAGED_STEPS = 20


class WorkReport(NamedTuple):
    """A worker says how finely it can share a pass, and how long its latest finished step took."""

    num_parts: int = 1
    """The parts into which the worker can cut a pass."""

    passes: float = 0.0
    """The passes' worth that the worker computed. 0 if it was idle, or has timed no step yet."""

    pass_seconds: float = 0.0
    """The time of all those passes, without any wait for a peer."""

    step_seconds: float = 0.0


class SlowReplica(NamedTuple):
    """This is the speed by which a slow replica's share is set, where a healthy replica has 1."""

    speed: float
    age_seconds: float = 0.0


class Evidence(NamedTuple):
    """This sums up a stretch of steps in which a replica's speed was not what its share assumes."""

    num_steps: int = 0
    num_misses: int = 0
    """The steps of the stretch in which the speed was as assumed. They are not in the other fields."""

    seconds: float = 0.0
    speed_sum: float = 0.0


class Pacing(Struct, frozen=True, omit_defaults=True):
    """A commit carries this. A checkpoint does not, so a resumed job starts with its whole batch."""

    num_parts: int = 1
    """The parts into which all workers can cut a pass."""

    slow: dict[int, SlowReplica] = {}
    evidence: dict[int, Evidence] = {}
    full_size: int = 0
    """The number of members with which the job is whole. A larger size counts once it has been reached."""

    usual_pass_seconds: float = 0.0
    short_seconds: float = 0.0
    """The time for which the job has lacked a replica, or has had a slow one, since it last judged that."""

    lost_seconds: float = 0.0
    """How much of that time a whole job would have saved."""

    shrunk_passes: int | None = None
    """The passes in a step of the whole job, while its batch is shrunk."""

    def speed_of(self, slot: int) -> float:
        return self.slow[slot].speed if slot in self.slow else 1.0


class BatchRule(NamedTuple):
    """This is all that pacing needs to know of the job."""

    global_passes: int
    passes_together: int
    """The passes that always go to one replica."""

    launch_size: int
    size: int
    """The number of replicas that the job is meant to have now, which `scale` changes."""

    shrink_seconds: float | None


def after_commit(
    pacing: Pacing, reports: Mapping[int, WorkReport], members: Collection[int], rule: BatchRule
) -> Pacing:
    """Return the pacing that follows a commit. `reports` are by slot, and `members` has joiners too."""
    full_size = min(rule.size, max(pacing.full_size or rule.launch_size, len(members)))
    num_parts = min((report.num_parts for report in reports.values()), default=1)
    timed = {slot: report for slot, report in reports.items() if report.passes and report.pass_seconds}
    pacing = replace(
        pacing,
        num_parts=num_parts,
        full_size=full_size,
        slow={slot: each for slot, each in pacing.slow.items() if slot in reports},
    )
    if timed:
        pacing = _judge_speeds(pacing, timed)

    capacity = sum(map(pacing.speed_of, members))
    is_whole = capacity >= full_size
    if timed and (is_whole or not pacing.usual_pass_seconds):
        typical = _typical_pass_seconds(timed)
        usual = pacing.usual_pass_seconds or typical
        pacing = replace(pacing, usual_pass_seconds=usual + (typical - usual) / _AVERAGED_STEPS)
    if is_whole or rule.shrink_seconds is None:
        return replace(pacing, short_seconds=0.0, lost_seconds=0.0, shrunk_passes=None)

    if pacing.shrunk_passes is None:
        if timed:
            pacing = _count_lost_time(pacing, timed, rule)
        if pacing.short_seconds < rule.shrink_seconds:
            return pacing
        is_too_slow = pacing.short_seconds > _MAX_SLOWDOWN * (pacing.short_seconds - pacing.lost_seconds)
        pacing = replace(pacing, short_seconds=0.0, lost_seconds=0.0)
        if not is_too_slow:
            return pacing
    num_units = max(1, round(rule.global_passes / rule.passes_together * capacity / full_size))
    passes = num_units * rule.passes_together
    return replace(pacing, shrunk_passes=passes if passes < rule.global_passes else None)


def _typical_pass_seconds(timed: Mapping[int, WorkReport]) -> float:
    return statistics.median_low(report.pass_seconds / report.passes for report in timed.values())


def _step_seconds(timed: Mapping[int, WorkReport]) -> float:
    return statistics.median_low(report.step_seconds for report in timed.values())


def _judge_speeds(pacing: Pacing, timed: Mapping[int, WorkReport]) -> Pacing:
    """Add a step to the evidence on each worker's speed, and change the speeds for which it is enough."""
    step_seconds = _step_seconds(timed)
    slow = {
        slot: SlowReplica(each.speed, each.age_seconds + step_seconds)
        for slot, each in pacing.slow.items()
        if each.age_seconds < _SECOND_CHANCE_SECONDS
    }
    healthy = {slot: report for slot, report in timed.items() if slot not in slow}
    if not healthy:  # There is nobody left to be slower than.
        return replace(pacing, slow={}, evidence={})

    typical = _typical_pass_seconds(healthy)
    evidence = {}
    for slot, report in timed.items():
        measured = max(_MIN_SPEED, typical * report.passes / report.pass_seconds)
        assumed = slow[slot].speed if slot in slow else 1.0
        is_off = measured * _SLOWER < assumed or (slot in slow and measured > assumed * _FASTER)
        num_steps, num_misses, seconds, speed_sum = pacing.evidence.get(slot, Evidence())
        if not is_off:
            if num_misses < num_steps // _STEPS_PER_MISS:
                evidence[slot] = Evidence(num_steps, num_misses + 1, seconds, speed_sum)
            continue
        found = Evidence(num_steps + 1, num_misses, seconds + step_seconds, speed_sum + measured)
        speed = found.speed_sum / found.num_steps
        if found.num_steps < _MIN_EVIDENCE_STEPS or found.seconds < _MIN_EVIDENCE_SECONDS:
            evidence[slot] = found
        elif speed * _FASTER < 1:
            slow[slot] = SlowReplica(speed)
        else:
            slow.pop(slot, None)
    return replace(pacing, slow=slow, evidence=evidence)


def _count_lost_time(pacing: Pacing, timed: Mapping[int, WorkReport], rule: BatchRule) -> Pacing:
    """A step has lost the time by which its longest passes outlasted an even share in a whole job."""
    usual = pacing.usual_pass_seconds
    longest = max(
        min(report.pass_seconds, _MAX_PAUSE_FACTOR * usual * report.passes / pacing.speed_of(slot))
        for slot, report in timed.items()
    )
    num_parts = rule.global_passes * pacing.num_parts // rule.passes_together
    even_share = math.ceil(num_parts / pacing.full_size) * rule.global_passes / num_parts
    return replace(
        pacing,
        short_seconds=pacing.short_seconds + _step_seconds(timed),
        lost_seconds=pacing.lost_seconds + longest - usual * even_share,
    )
