"""Follows one slot through its events: its state, its outages and the use of its time."""

from dataclasses import dataclass, field

from torchtitan_monarch.observe.events import finite, flag, integer, items, number, schema_of, text
from torchtitan_monarch.observe.facts import (
    Fact,
    FailureRecord,
    Recovery,
    SlotInterval,
    SlotStatus,
    TimeSpent,
)
from torchtitan_monarch.store import events
from torchtitan_monarch.store.events import RawEvent, ReplicaStartedEvent, RunEvent

# What a stretch in each state counts as. Training counts as lost unless a commit ends it.
_USE = {
    "starting": "startup",
    "training": "lost",
    "restarting": "recovery",
    "fetching": "recovery",
    "regrouping": "recovery",
    "absent": "recovery",
    "excused": "recovery",
    "given_up": "vacant",
}


def hosts_of(event: RawEvent) -> tuple[str, ...]:
    """Return the distinct `hosts` of any event that has them."""
    return tuple(dict.fromkeys(map(str, items(event, ReplicaStartedEvent.hosts))))


@dataclass(slots=True)
class SlotTracker:
    """One slot's part of a `JobState`, over all the attempts that have held the slot."""

    replica: int
    spent: TimeSpent
    facts: list[Fact]
    """The job shares this list and `spent` with all its slots, and returns the facts that they append."""

    state: SlotStatus = "ended"
    hosts: tuple[str, ...] = ()
    pids: tuple[int, ...] = ()
    """The pids of its ranks, until they fail or end."""

    log: str = ""
    step: int | None = None
    loss: float | None = None
    num_restarts: int = 0
    last_cause: str | None = None
    given_up: bool = False
    is_draining: bool = False
    recovery: Recovery | None = None
    """The outage that is under way."""

    _entered_at: float = field(default=0.0, init=False)
    _counted_to: float = field(default=0.0, init=False)
    """The slot's time up to here is in `spent`."""

    _heard_at: float = field(default=0.0, init=False)
    _injected_at: float | None = field(default=None, init=False)
    _attempt: int | None = field(default=None, init=False)
    _failed_attempt: int = field(default=-1, init=False)

    def launch(self, now: float) -> None:
        self.given_up = self.is_draining = False
        self.pids = ()
        self.enter("starting", now)

    def apply(self, event: RawEvent, now: float) -> None:
        """Take in an event that names this slot. For a failure, the job then calls `fail`."""
        self._heard_at = now
        schema = schema_of(event)
        attempt = integer(event, RunEvent.attempt)
        if schema in (events.ReplicaFailedEvent, events.ReplicaLeftEvent) and attempt == self._attempt:
            self.pids = ()

        if schema is events.StepEvent:
            self._on_step(event, now)
        elif schema is events.CommitEvent:
            self._on_commit(event, now)
        elif schema is ReplicaStartedEvent:
            self._on_started(event, now)
        elif schema is events.ReplicaExcusedEvent:
            if self.state in ("starting", "training", "fetching", "regrouping"):
                self.enter("excused", now)
        elif schema is events.ReplicaReadmittedEvent:
            if self.state == "excused":
                self.enter("fetching", now)
        elif schema is events.ReplicaReadyEvent:
            if self.recovery:
                self.recovery.ready_at = now
                self.enter("fetching", now)
        elif schema is events.RestoredEvent:
            self._on_restored(event, now)
        elif schema is events.ReplicaRejoinedEvent:
            self._on_rejoined(event, now)
        elif schema is events.ReplicaDrainingEvent:
            self.is_draining = True
        elif schema is events.ReplicaLeftEvent:
            self.is_draining = False
            self._failed_attempt = attempt or 0
            self.leave("restarting", now, kept=True)
        elif schema is events.ReplicaGivenUpEvent:
            self.given_up = True
            self.leave("given_up", now)
        elif schema is events.FaultInjectedEvent:
            self._injected_at = now
        elif schema in (events.UpdateRejectedEvent, events.StateCorruptEvent) and self.state == "training":
            self.enter("regrouping", now)

    def fail(self, failure: FailureRecord, attempt: int | None) -> None:
        """Begin an outage, or extend the outage that is under way."""
        self._failed_attempt = -1 if attempt is None else attempt
        self.last_cause = failure.cause
        self.is_draining = False
        if self.recovery:
            self.recovery.ready_at = self.recovery.fetched_at = None
        else:
            self.recovery = Recovery(failure, injected_at=self._injected_at)
        self._injected_at = None
        self.enter("restarting", failure.time)

    def miss_commit(self, previous_commit_at: float, now: float) -> None:
        """Under torchrun nobody reports a death. It shows as a commit that the slot had no part in."""
        if self.state == "training" and self._heard_at < previous_commit_at:
            self.enter("absent", now)

    def flush(self, now: float) -> None:
        """Add the facts that are still open where the record ends."""
        if self.recovery:
            self.facts.append(self.recovery)
        if self.state != "ended":
            self.facts.append(SlotInterval(self.replica, self.state, self._entered_at, now))

    def leave(self, state: SlotStatus, now: float, *, kept: bool = False) -> None:
        """Stop following the current attempt. With `kept`, the time since its last commit is no loss."""
        if kept and self.state == "training":
            self._counted_to = now
        if self.recovery:
            self.facts.append(self.recovery)
        self.recovery = self._injected_at = None
        self.enter(state, now)

    def enter(self, state: SlotStatus, now: float) -> None:
        """Count the stretch that ends now, and begin a stretch in this state."""
        now = max(now, self._counted_to)
        if self.state != "ended":
            self.spent.add(_USE[self.state], now - self._counted_to)
            if now > self._entered_at:
                self.facts.append(SlotInterval(self.replica, self.state, self._entered_at, now))
        self.state = state
        self._entered_at = self._counted_to = now

    def add_open_time(self, spent: TimeSpent, now: float) -> None:
        """Add the stretch in progress, unless it is training, whose fate the next commit decides."""
        if self.state not in ("training", "ended"):
            spent.add(_USE[self.state], max(now - self._counted_to, 0.0))

    def _on_started(self, event: RawEvent, now: float) -> None:
        self.hosts = hosts_of(event)
        self.log = text(event, ReplicaStartedEvent.log)
        self.pids = tuple(pid for pid in items(event, ReplicaStartedEvent.pids) if type(pid) is int)
        self._attempt = integer(event, ReplicaStartedEvent.attempt)
        if self.recovery or self.given_up:
            self.num_restarts += 1
        if self.given_up:
            self.given_up = False
            self.enter("restarting", now)

    def _on_restored(self, event: RawEvent, now: float) -> None:
        """With state from disk or a memory copy, the slot trains a whole round before it commits."""
        if self.recovery and self.state != "starting":
            self.recovery.fetched_at = now
            self.recovery.donor = None
            self.recovery.is_from_memory = flag(event, events.RestoredEvent.is_from_memory)
        if self.recovery or self.state in ("starting", "restarting", "fetching", "excused"):
            self.enter("training", now)

    def _on_rejoined(self, event: RawEvent, now: float) -> None:
        if self.recovery:
            self.recovery.fetched_at = now
            self.recovery.donor = integer(event, events.ReplicaRejoinedEvent.donor)
            self.recovery.is_from_memory = False
        if self.state != "fetching":
            self.enter("fetching", now - (finite(event, events.ReplicaRejoinedEvent.seconds) or 0.0))
        self.enter("regrouping", now)

    def _on_step(self, event: RawEvent, now: float) -> None:
        step = integer(event, events.StepEvent.step)
        if step is not None:
            self.step = step
        self.loss = number(event, events.StepEvent.loss)
        if self.state in ("starting", "regrouping", "absent"):
            self.enter("training", now)

    def _on_commit(self, event: RawEvent, now: float) -> None:
        step = integer(event, events.CommitEvent.step)
        if step is not None:
            # A slot that trains may be past the step that was synced.
            self.step = max(step, self.step or 0) if self.state == "training" else step
        if self.state == "restarting" and integer(event, RunEvent.attempt) == self._failed_attempt:
            return  # This commit was on its way when the replica died.
        if self.state == "excused":
            return
        if self.state == "training":
            seconds = max(now - self._counted_to, 0.0)
            blocked = min(max(finite(event, events.CommitEvent.blocked_seconds) or 0.0, 0.0), seconds)
            self.spent.sync += blocked
            self.spent.training += seconds - blocked
            self._counted_to += seconds
        elif self.state not in ("given_up", "ended"):
            self.enter("training", now)
        self._injected_at = None
        if self.recovery:
            self.recovery.committed_at = now
            self.facts.append(self.recovery)
            self.recovery = None
