"""Folds a whole run into typed series, for `status`, `report` and users' scripts."""

import bisect
import contextlib
import itertools
import os
import socket
import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import assert_never

import psutil

from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.observe.events import finite, integer, read_events, schema_of, text
from torchtitan_monarch.observe.facts import (
    CheckpointRecord,
    CommitRecord,
    Fact,
    FailureRecord,
    Loss,
    RecipeScalars,
    Recovery,
    RewindRecord,
    SlotInterval,
)
from torchtitan_monarch.observe.incidents import Incident, IncidentTracker
from torchtitan_monarch.observe.notices import describe_event, describe_fact
from torchtitan_monarch.observe.state import JobState
from torchtitan_monarch.store import events, run_folder
from torchtitan_monarch.store.events import EVENTS_FILE, JobStartedEvent, RawEvent, RunEvent

SILENT_AFTER_SECONDS = 600.0
MAX_NOTICES = 200
NO_JOB = ("crashed", "silent", "copied")
# A process's start time is derived from the boot time, which moves when the clock is set.
_CLOCK_SLACK_SECONDS = 60.0
# Less than this is the usual disorder between writers, which the fold allows for.
_LATE_SECONDS = 5.0


@dataclass(slots=True)
class RunSummary:
    """A run's last state and its series in order of time, as `summarize` returns them.

    Losses and commits that a return to an earlier step undid are left out.
    """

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
        """The number of commits with as many replicas as the job's size was at the time."""
        return sum(len(commit.participants) >= commit.num_replicas for commit in self.commits)

    @property
    def recovery_seconds(self) -> list[float]:
        """The length of each outage that ended."""
        return [seconds for recovery in self.recoveries if (seconds := recovery.seconds) is not None]

    def tokens_at(self, step: int) -> float | None:
        """Return the committed tokens at a step, interpolated between commits, or None past the last."""
        index = bisect.bisect_left(self.commits, step, key=lambda commit: commit.step)
        if index == len(self.commits):
            return None
        after = self.commits[index]
        before_step = self.commits[index - 1].step if index else 0
        before_tokens = (self.commits[index - 1].total_tokens or 0) if index else 0
        if after.total_tokens is None or after.step == step:
            return after.total_tokens
        share = (step - before_step) / (after.step - before_step)
        return before_tokens + share * (after.total_tokens - before_tokens)


def _add_fact(summary: RunSummary, fact: Fact) -> None:
    match fact:
        case Loss(held_out=True):
            summary.held_out_losses.append(fact)
        case Loss():
            summary.losses.append(fact)
        case RecipeScalars():
            pass  # Only dashboards show these.
        case CommitRecord():
            summary.commits.append(fact)
        case CheckpointRecord():
            summary.checkpoints.append(fact)
        case SlotInterval():
            summary.spans.append(fact)
        case FailureRecord():
            summary.failures.append(fact)
        case Recovery():
            summary.recoveries.append(fact)
        case RewindRecord():
            summary.rewinds.append(fact)
            summary.notices.append((fact.time, describe_fact(fact) or ""))
            for series in (summary.losses, summary.held_out_losses, summary.commits):
                while series and series[-1].step > fact.step:
                    series.pop()
        case _:
            assert_never(fact)


def summarize(run_dir: str | os.PathLike[str]) -> RunSummary:
    """Read a live, finished or crashed run. Raises `ConfigError` if there is none in `run_dir`."""
    late = _LateEvents()
    summary = _fold(Path(run_dir), late.find(read_events(run_dir)))
    return _fold(Path(run_dir), late.merge(read_events(run_dir))) if late else summary


def _fold(run_dir: Path, record: Iterable[RawEvent]) -> RunSummary:
    incidents = IncidentTracker()
    summary = RunSummary(run_dir, incidents=incidents.all)
    state = summary.state
    for event in record:
        line = describe_event(event)
        if line and schema_of(event) is not events.CheckpointEvent:
            summary.notices.append((finite(event, RunEvent.time) or state.time, line))
        facts = state.apply(event)
        incidents.apply(event, facts, state)
        for fact in facts:
            _add_fact(summary, fact)
    if not state.counts:
        raise ConfigError(
            f"{summary.run_dir / EVENTS_FILE} has no events yet; try again once the job starts."
        )
    for fact in state.flush():
        _add_fact(summary, fact)
    if state.has_epochs:  # In a record with no epochs, each failure stays counted against its host.
        for incident in incidents.all:
            state.failures_by_host -= Counter(incident.blameless_hosts)
    summary.recoveries.sort(key=lambda recovery: recovery.failure.time)
    summary.status = status_of(state, time.time(), run_dir)
    return summary


def status_of(state: JobState, now: float, run_dir: Path) -> str:
    """Return the job's own status, unless the job has recorded no end and seems to be gone."""
    if state.finished:
        return state.status
    with contextlib.suppress(OSError, ConfigError):
        if run_folder.original_of(run_dir) is not None:
            return "copied"
    pid = integer(state.launch, JobStartedEvent.pid)
    if pid and text(state.launch, JobStartedEvent.host) == socket.gethostname():
        launched_at = finite(state.launch, RunEvent.time) or now
        return state.status if _is_alive(pid, launched_at) else "crashed"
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


class _LateEvents:
    """Puts the events that an outage held back where they belong in time.

    Only the late events are held in memory, so a record that has some is read twice.
    """

    def __init__(self) -> None:
        self._late: dict[int, tuple[int, float, RawEvent]] = {}
        """By position in the record: the launch, the time and the event."""
        self._num_events = 0

    def __bool__(self) -> bool:
        return bool(self._late)

    def find(self, record: Iterable[RawEvent]) -> Iterator[RawEvent]:
        """Yield the first reading in the order of the file, and note which events are late."""
        may_be_late = False
        for position, (launch, latest, event) in enumerate(_with_clock(record)):
            # Only a launch whose commits have epochs can hold events back.
            if schema_of(event) is JobStartedEvent:
                may_be_late = False
            elif "epoch" in event:
                may_be_late = True
            happened_at = finite(event, RunEvent.time)
            if may_be_late and happened_at is not None and happened_at < latest - _LATE_SECONDS:
                self._late[position] = (launch, happened_at, event)
            self._num_events = position + 1
            yield event

    def merge(self, record: Iterable[RawEvent]) -> Iterator[RawEvent]:
        """Yield as many events of the second reading, in order of time. No event leaves its launch."""
        late = deque(sorted(self._late.values(), key=lambda entry: entry[:2]))
        timed = _with_clock(itertools.islice(record, self._num_events))
        for position, (launch, latest, event) in enumerate(timed):
            if position in self._late:
                continue
            now = (launch, -1.0 if schema_of(event) is JobStartedEvent else latest)
            while late and late[0][:2] < now:
                yield late.popleft()[2]
            yield event
        yield from (event for _, _, event in late)


def _with_clock(record: Iterable[RawEvent]) -> Iterator[tuple[int, float, RawEvent]]:
    """Yield each event after its launch's number and the latest time in that launch so far."""
    launch = 0
    latest = 0.0
    for event in record:
        schema = schema_of(event)
        if schema is JobStartedEvent:
            launch += 1
            latest = 0.0
        if schema is not events.EventsDroppedEvent:
            latest = max(latest, finite(event, RunEvent.time) or 0.0)
        yield launch, latest, event
