"""Works out from a run's events what one failure has cost the replica that survived it."""

import itertools
import statistics
from typing import NamedTuple

from runs import Event, Run
from systems import Failure

SETTLING_STEPS = 3
"""This many steps after the replacement's first commit still count as part of the rejoin."""


class Recovery(NamedTuple):
    """These are the times of the stages from a failure to the replacement's first commit."""

    failure: Failure
    detected: float
    ready: float
    fetch_seconds: float
    fetched: float
    committed: float

    @property
    def survivor(self) -> int:
        return 1 - self.failure.replica

    def stages(self) -> dict[str, float]:
        return {
            "From the failure to the replacement's first commit": self.committed - self.failure.time,
            "  detect": self.detected - self.failure.time,
            "  promote": self.ready - self.detected,
            "  fetch": self.fetch_seconds,
            "  regroup": self.committed - self.ready - self.fetch_seconds,
        }


class _Step(NamedTuple):
    start: float
    end: float
    is_alone: bool

    @property
    def seconds(self) -> float:
        return self.end - self.start


def in_exact_mode(run: Run, recovery: Recovery) -> dict[str, float]:
    """Lost time is what the survivor's steps took beyond usual ones, at the failure and at the rejoin.

    The failure lasts through the survivor's second step alone. The rejoin lasts from when the replacement is
    built until a few steps after its first commit.

    A survivor that is alone also trains on the other's rows. That work is no loss, so such a step is held
    against the fastest of its kind. What all those steps cost is given apart, and so is the rest of the time
    beyond usual steps, which is what the replacement's start takes from a host and a GPU that the two share.
    """
    commits = run.select("commit", replica=recovery.survivor)
    steps = [
        _Step(before["time"], commit["time"], sum(map(bool, commit["participant_steps"])) == 1)
        for before, commit in itertools.pairwise(commits)
        if before["attempt"] == commit["attempt"]
    ]
    failed_at = recovery.failure.time
    before = [step for step in steps if step.end <= failed_at and not step.is_alone]
    since = [step for step in steps if step.end > failed_at]
    num_until_rejoin = sum(step.end <= recovery.committed for step in since)
    window = since[: num_until_rejoin + SETTLING_STEPS]
    alone = [step for step in window if step.is_alone]
    usual_together = statistics.median(step.seconds for step in before[-6:])
    usual_alone = min(step.seconds for step in alone[1:] if step.end < recovery.ready)

    def beyond_usual(start: float, end: float) -> float:
        chosen = [step for step in window if start < step.end <= end]
        return sum(step.seconds - (usual_alone if step.is_alone else usual_together) for step in chosen)

    failure = beyond_usual(failed_at, alone[1].end)
    rejoin = beyond_usual(recovery.ready, window[-1].end)
    return {
        "The survivor's lost time": failure + rejoin,
        "  at the failure": failure,
        "  at the rejoin": rejoin,
        "A usual step": usual_together,
        "A step alone, with the other's rows": usual_alone,
        "  what those steps add": len(alone) * (usual_alone - usual_together),
        "Slower steps beside the replacement's start": beyond_usual(alone[1].end, recovery.ready),
        "All the time beyond usual steps": sum(step.seconds - usual_together for step in window),
    }


def in_rounds(run: Run, recovery: Recovery) -> dict[str, float]:
    """Lost time is what the survivor's syncs, and its steps beside the fetch, took beyond usual ones."""
    own = [event for event in run.events if event.get("replica") == recovery.survivor]
    syncs = [event for event in own if event["event"] in ("commit", "sync_failed")]
    failed_at = recovery.failure.time
    ready = recovery.ready
    failure = _blocked([sync for sync in syncs if sync["time"] <= ready], failed_at, ready, run)
    rejoin = _blocked([sync for sync in syncs if sync["time"] > ready], ready, recovery.committed, run)
    slowed = _slowed([event["time"] for event in own if event["event"] == "step"], syncs, recovery)
    return {
        "The survivor's lost time": failure + rejoin + slowed,
        "  at the failure": failure,
        "  at the rejoin": rejoin,
        "  slower steps beside the fetch": slowed,
        "Blocked by a usual sync": _usual_block(run, 2),
    }


def _usual_block(run: Run, num_participants: int) -> float:
    """Return the median block by a sync that had the same participants as the sync before."""
    blocks = [
        sync["blocked_seconds"]
        for before, sync in itertools.pairwise(run.select("commit", replica=0))
        if sync["participants"] == before["participants"] and len(sync["participants"]) == num_participants
        if sync["attempt"] == before["attempt"] and sync["step"] - before["step"] == _round_steps(run)
        if not any(before["time"] < death["time"] < sync["time"] for death in run.select("replica_failed"))
    ]
    return statistics.median(blocks or [0.0])


def _round_steps(run: Run) -> int:
    first, second, *_ = run.select("commit", replica=0)
    return second["step"] - first["step"]


def _blocked(syncs: list[Event], start: float, end: float, run: Run) -> float:
    return sum(
        max(0.0, sync["blocked_seconds"] - _usual_block(run, len(sync["participants"])))
        for sync in syncs
        if sync["time"] > start and sync["time"] - sync["blocked_seconds"] < end
    )


def _slowed(step_times: list[float], syncs: list[Event], recovery: Recovery) -> float:
    """Return what the steps beside the fetch took beyond earlier ones, apart from blocks by syncs."""
    blocks = [(sync["time"] - sync["blocked_seconds"], sync["time"]) for sync in syncs]
    fetch_began = recovery.fetched - recovery.fetch_seconds
    earlier = []
    alone = []
    beside = []
    for start, end in itertools.pairwise(step_times):
        seconds = end - start - sum(max(0.0, min(end, last) - max(start, first)) for first, last in blocks)
        if end < fetch_began:
            earlier.append(seconds)
            if start > recovery.failure.time:
                alone.append(seconds)
        elif start < recovery.fetched:
            beside.append(seconds)
    usual = statistics.median(alone or earlier)  # With a standby, no step comes before the fetch.
    return max(0.0, sum(beside) - len(beside) * usual)
