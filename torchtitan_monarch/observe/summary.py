"""A whole run as typed series, for `status`, `report` and the benchmarks."""

import bisect
import contextlib
import os
import socket
import time
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.observe.events import EVENTS_FILE, RawEvent, finite, integer, read_events, text
from torchtitan_monarch.observe.facts import (
    CheckpointRecord,
    CommitRecord,
    Fact,
    FailureRecord,
    Loss,
    Recovery,
    RewindRecord,
    SlotInterval,
)
from torchtitan_monarch.observe.incidents import Incident, IncidentTracker
from torchtitan_monarch.observe.late_events import LateEvents
from torchtitan_monarch.observe.notices import describe_event, describe_fact
from torchtitan_monarch.observe.state import JobState
from torchtitan_monarch.store import run_folder

SILENT_AFTER_SECONDS = 600.0
MAX_NOTICES = 200
NO_JOB = ("crashed", "silent", "copied")
# A process's start time is derived from the boot time, which moves when the clock is set.
_CLOCK_SLACK_SECONDS = 60.0


@dataclass(slots=True)
class RunSummary:
    """Series are in order of time. Losses and commits that a return to a checkpoint undid are left out."""

    run_dir: Path
    state: JobState = field(default_factory=JobState)
    """The job after its last event: step, slots, counts of events, and `time_spent`."""
    status: str = ""
    """The job's own status, or `crashed`, `silent` or `copied` if it says nothing of its end."""
    losses: list[Loss] = field(default_factory=list)
    held_out_losses: list[Loss] = field(default_factory=list)
    commits: list[CommitRecord] = field(default_factory=list)
    failures: list[FailureRecord] = field(default_factory=list)
    recoveries: list[Recovery] = field(default_factory=list)
    """Every outage of a slot. `seconds` is None for one that had not ended."""
    rewinds: list[RewindRecord] = field(default_factory=list)
    spans: list[SlotInterval] = field(default_factory=list)
    notices: deque[tuple[float, str]] = field(default_factory=lambda: deque(maxlen=MAX_NOTICES))
    """The time and text of the latest warnings and the like."""
    incidents: list[Incident] = field(default_factory=list)
    checkpoints: list[CheckpointRecord] = field(default_factory=list)

    @property
    def is_alive(self) -> bool:
        return not self.state.finished and self.status not in NO_JOB

    @property
    def goodput(self) -> float | None:
        return self.state.time_spent.goodput

    @property
    def participants(self) -> list[int]:
        """The number of replicas in each commit."""
        return [len(commit.participants) for commit in self.commits]

    @property
    def num_full_commits(self) -> int:
        """Those with as many replicas as the job's size was at the time."""
        return sum(len(commit.participants) >= commit.num_replicas for commit in self.commits)

    @property
    def recovery_seconds(self) -> list[float]:
        """The length of each outage that ended."""
        return [seconds for recovery in self.recoveries if (seconds := recovery.seconds) is not None]

    def tokens_at(self, step: int) -> float | None:
        """The job's committed tokens at a step, interpolated between commits. None past the last one."""
        index = bisect.bisect_left(self.commits, step, key=lambda commit: commit.step)
        if index == len(self.commits):
            return None
        after = self.commits[index]
        before_step, before_tokens = (0, 0)
        if index:
            before_step, before_tokens = (
                self.commits[index - 1].step,
                self.commits[index - 1].total_tokens or 0,
            )
        if after.total_tokens is None or after.step == step:
            return after.total_tokens
        share = (step - before_step) / (after.step - before_step)
        return before_tokens + share * (after.total_tokens - before_tokens)

    def _add(self, fact: Fact) -> None:
        match fact:
            case Loss():
                (self.held_out_losses if fact.held_out else self.losses).append(fact)
            case CommitRecord():
                self.commits.append(fact)
            case CheckpointRecord():
                self.checkpoints.append(fact)
            case SlotInterval():
                self.spans.append(fact)
            case FailureRecord():
                self.failures.append(fact)
            case Recovery():
                self.recoveries.append(fact)
            case RewindRecord():
                self.rewinds.append(fact)
                self.notices.append((fact.time, describe_fact(fact) or ""))
                for series in (self.losses, self.held_out_losses, self.commits):
                    while series and series[-1].step > fact.step:
                        series.pop()


def summarize(run_dir: str | os.PathLike[str]) -> RunSummary:
    """Read a live, finished or crashed run. Raises `ConfigError` if there is none in `run_dir`."""
    late = LateEvents()
    summary = _fold(Path(run_dir), late.note(read_events(run_dir)))
    return _fold(Path(run_dir), late.merge(read_events(run_dir))) if late else summary


def _fold(run_dir: Path, events: Iterable[RawEvent]) -> RunSummary:
    incidents = IncidentTracker()
    summary = RunSummary(run_dir, incidents=incidents.all)
    state = summary.state
    for event in events:
        if (line := describe_event(event)) and event["event"] != "checkpoint":
            summary.notices.append((finite(event, "time") or state.time, line))
        facts = state.apply(event)
        incidents.apply(event, facts, state)
        for fact in facts:
            summary._add(fact)
    if not state.counts:
        raise ConfigError(
            f"{summary.run_dir / EVENTS_FILE} has no events yet; try again once the job starts."
        )
    for fact in state.flush():
        summary._add(fact)
    # Versions that wrote no epochs blamed the host for every failure, and their figures stay as they were.
    for incident in incidents.all if state.has_epochs else ():
        state.failures_by_host -= Counter(host for f in incident.failures_of_no_host for host in f.hosts)
    summary.recoveries.sort(key=lambda recovery: recovery.failure.time)
    summary.status = status_of(state, time.time(), run_dir)
    return summary


def status_of(state: JobState, now: float, run_dir: Path) -> str:
    if state.finished:
        return state.status
    with contextlib.suppress(OSError, ConfigError):
        if run_folder.original_of(run_dir) is not None:
            return "copied"
    pid = integer(state.launch, "pid")
    if pid and text(state.launch, "host") == socket.gethostname():
        return state.status if _is_alive(pid, finite(state.launch, "time") or now) else "crashed"
    return state.status if now - state.time < SILENT_AFTER_SECONDS else "silent"


def _is_alive(pid: int, launched_at: float) -> bool:
    try:
        process = psutil.Process(pid)
        is_newer = process.create_time() > launched_at + _CLOCK_SLACK_SECONDS
        return not is_newer and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:
        return True
