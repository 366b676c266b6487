"""Follows one slot through its events: its state, its outages and the use of its time."""

from dataclasses import dataclass, field

from torchtitan_monarch.observe.events import RawEvent, finite, integer, items, number, text
from torchtitan_monarch.observe.facts import Fact, FailureRecord, Recovery, SlotInterval, SlotStatus
from torchtitan_monarch.observe.goodput import TimeSpent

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
    return tuple(dict.fromkeys(map(str, items(event, "hosts"))))


@dataclass(slots=True)
class SlotTracker:
    replica: int
    spent: TimeSpent
    facts: list[Fact]
    """Shared with the job, which hands out what its slots append."""

    state: SlotStatus = "ended"
    hosts: tuple[str, ...] = ()
    pids: tuple[int, ...] = ()
    """Of its ranks, until they fail or end."""

    log: str = ""
    step: int | None = None
    loss: float | None = None
    num_restarts: int = 0
    last_cause: str | None = None
    given_up: bool = False
    is_draining: bool = False
    recovery: Recovery | None = None

    _entered_at: float = field(default=0.0, init=False)
    _counted_to: float = field(default=0.0, init=False)
    _heard_at: float = field(default=0.0, init=False)
    _injected_at: float | None = field(default=None, init=False)
    _attempt: int | None = field(default=None, init=False)
    _failed_attempt: int = field(default=-1, init=False)

    def launch(self, now: float) -> None:
        self.given_up = self.is_draining = False
        self.pids = ()
        self.enter("starting", now)

    def apply(self, name: str, event: RawEvent, now: float) -> None:
        self._heard_at = now
        if name in ("replica_failed", "replica_left") and integer(event, "attempt") == self._attempt:
            self.pids = ()
        if name in ("step", "commit"):
            self._progress(name, event, now)
        elif name == "replica_started":
            self.hosts, self.log = hosts_of(event), text(event, "log")
            self.pids = tuple(pid for pid in items(event, "pids") if type(pid) is int)
            self._attempt = integer(event, "attempt")
            self.num_restarts += self.recovery is not None or self.given_up
            if self.given_up:
                self.given_up = False
                self.enter("restarting", now)
        elif name == "replica_excused" and self.state in ("starting", "training", "fetching", "regrouping"):
            self.enter("excused", now)
        elif name == "replica_readmitted" and self.state == "excused":
            self.enter("fetching", now)
        elif name == "replica_ready" and self.recovery:
            self.recovery.ready_at = now
            self.enter("fetching", now)
        elif name == "restored" and self.state == "starting":
            self.enter("training", now)
        elif name == "restored" and self.recovery:
            # With state from disk, the slot trains a whole round before it commits.
            self.recovery.fetched_at = now
            self.enter("training", now)
        elif name == "restored" and self.state in ("restarting", "fetching", "excused"):
            self.enter("training", now)
        elif name == "replica_rejoined":
            self._rejoined(event, now)
        elif name == "replica_draining":
            self.is_draining = True
        elif name == "replica_left":
            self.is_draining, self._failed_attempt = False, integer(event, "attempt") or 0
            self.leave("restarting", now, kept=True)
        elif name == "replica_given_up":
            self.given_up = True
            self.leave("given_up", now)
        elif name == "fault_injected":
            self._injected_at = now
        elif name in ("update_rejected", "state_corrupt") and self.state == "training":
            self.enter("regrouping", now)

    def fail(self, failure: FailureRecord, attempt: int | None) -> None:
        self._failed_attempt = -1 if attempt is None else attempt
        self.last_cause, self.is_draining = failure.cause, False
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

    def _rejoined(self, event: RawEvent, now: float) -> None:
        if self.recovery:
            self.recovery.fetched_at = now
            self.recovery.donor = integer(event, "donor")
        if self.state != "fetching":
            self.enter("fetching", now - (finite(event, "seconds") or 0.0))
        self.enter("regrouping", now)

    def _progress(self, name: str, event: RawEvent, now: float) -> None:
        step = integer(event, "step")
        if step is not None:
            self.step = step if name == "step" or self.state != "training" else max(step, self.step or 0)
        if name == "step":
            self.loss = number(event, "loss")
            if self.state in ("starting", "regrouping", "absent"):
                self.enter("training", now)
            return
        if self.state == "restarting" and integer(event, "attempt") == self._failed_attempt:
            return  # This commit was on its way when the replica died.
        if self.state == "excused":
            return
        if self.state == "training":
            seconds = max(now - self._counted_to, 0.0)
            blocked = min(max(finite(event, "blocked_seconds") or 0.0, 0.0), seconds)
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
