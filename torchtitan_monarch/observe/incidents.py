"""Groups the failures that belong together, so that a person reads one cause and not all its consequences."""

from collections import deque
from dataclasses import dataclass, field

from torchtitan_monarch.observe.events import integer, schema_of, text
from torchtitan_monarch.observe.facts import BLAMELESS_CAUSES, Fact, FailureRecord
from torchtitan_monarch.observe.notices import describe_event
from torchtitan_monarch.observe.slots import SlotTracker
from torchtitan_monarch.observe.state import JobState
from torchtitan_monarch.observe.wording import gist
from torchtitan_monarch.store import events
from torchtitan_monarch.store.events import RawEvent, RunEvent

# Failures this close together, with no commit between them, have one cause.
_TOGETHER_SECONDS = 10.0
_MAX_OPEN = 64
# A replica fails within this time of the loss of one of its hosts.
_HOST_LOSS_SECONDS = 60.0
# The job ends these processes because of something else.
_SECONDARY_CAUSES = ("restart", "rescue", "replaced")
# With these causes, the same words mean the same fault.
_CAUSES_WITH_AN_ERROR = ("exception", "config", "fatal", "data", "storage", "no_majority", "outage")
# Events that take a replica out of the commits although it lives, and the causes that they stand for.
_SETBACKS: dict[type[RunEvent] | None, str] = {
    events.ReplicaExcusedEvent: "excused",
    events.UpdateRejectedEvent: "rejected",
    events.StateCorruptEvent: "corrupt",
}
# Events that say what the job did about an incident.
_EFFECTS = (
    events.JobRestartedEvent,
    events.ReplicaGivenUpEvent,
    events.HostRetiredEvent,
    events.BadBatchEvent,
    events.BatchSkippedEvent,
)


@dataclass(slots=True)
class Incident:
    """Failures that have one cause, with what the job did about them."""

    failures: list[FailureRecord] = field(default_factory=list)
    """The failures, in the order of the record. Failures that a replica lived through are here too."""
    effects: dict[str, str] = field(default_factory=dict)
    """What the job did about the incident: the latest line for each kind of event."""
    is_injected: bool = False
    ended_at: float | None = None
    """When the last replica that was struck committed again."""
    is_current: bool = True
    """False once another launch has started."""

    absent: set[int] = field(default_factory=set)
    """The replicas that were struck, and that have not committed since."""
    has_commit: bool = False
    """Whether the job has committed since the latest failure."""
    errors: dict[str, set[tuple[str, ...]]] = field(default_factory=dict)
    """The hosts, or else the replicas, that met each error."""
    lost_hosts: set[str] = field(default_factory=set)

    def has_effect(self, schema: type[RunEvent]) -> bool:
        return events.name_of(schema) in self.effects

    @property
    def first(self) -> FailureRecord:
        """The failure that caused the others."""
        return next(
            (failure for failure in self.failures if failure.cause not in _SECONDARY_CAUSES), self.failures[0]
        )

    @property
    def is_shared(self) -> bool:
        """Whether the first error was met on several hosts."""
        return len(self.errors.get(gist(self.first.detail), ())) > 1

    @property
    def blameless_hosts(self) -> list[str]:
        """A host for each failure on it that the data, the code or the loss of another host explains."""
        causes: set[str] = set()
        if self.is_shared:
            causes |= {"exception", "config"}
        if self.has_effect(events.BadBatchEvent):
            causes |= {"exception", "signal"}
        error = gist(self.first.detail)
        hosts: list[str] = []
        for failure in self.failures:
            if failure.cause in causes and gist(failure.detail) == error:
                hosts += failure.hosts
            elif failure.cause not in BLAMELESS_CAUSES and not self.lost_hosts.isdisjoint(failure.hosts):
                hosts += (host for host in failure.hosts if host not in self.lost_hosts)
        return hosts


class IncidentTracker:
    """Sorts a run's failures into incidents, as its events are folded."""

    def __init__(self) -> None:
        self.all: list[Incident] = []
        self._open: list[Incident] = []
        self._injected: set[int | None] = set()
        self._host_news: deque[tuple[float, RawEvent]] = deque(maxlen=_MAX_OPEN)
        """The recent losses and replacements of hosts that no failure has matched yet, with their times."""
        self._early_restart: str | None = None
        """The line of a restart that was recorded before the failure that caused it."""

    def apply(self, event: RawEvent, facts: list[Fact], state: JobState) -> None:
        """Take in an event that `state` has just taken in, with the facts that came of that."""
        schema = schema_of(event)
        replica = integer(event, RunEvent.replica)
        if schema is events.CommitEvent:
            self._on_commit(None if replica is None else state.slots[replica], state.time)
        elif schema is events.JobStartedEvent:
            for incident in self.all:
                incident.is_current = False
            self._open.clear()
            self._injected.clear()
            self._host_news.clear()
            self._early_restart = None
        elif schema in (events.HostLostEvent, events.HostReplacedEvent):
            self._host_news.append((state.time, event))
        elif schema in (events.JobResizedEvent, events.ReplicaLeftEvent):
            self._forget_slots_from(state.num_replicas)
        elif schema is events.FaultInjectedEvent:
            kind = text(event, events.FaultInjectedEvent.kind)
            if kind != "spare_loss":
                self._injected.add(None if kind == "lighthouse" else replica)
        elif schema in _SETBACKS and replica is not None:
            self._add(_setback(event, state.slots[replica], state), state)
        elif schema is events.JobRestartedEvent and not self._open:
            self._early_restart = describe_event(event)
        elif schema in _EFFECTS:
            self._add_effect(event["event"], replica, describe_event(event) or "")
        for fact in facts:
            if isinstance(fact, FailureRecord):
                self._add(fact, state)
        if self._host_news:
            self._match_host_news(state.time)

    def _match_host_news(self, now: float) -> None:
        """News of a host may come before or after its replica's failure. A spare's belongs to no incident."""
        for time, event in list(self._host_news):
            host = text(event, events.HostLostEvent.host)
            incident = self._open_incident_on(host)
            if incident is not None:
                incident.effects[f"{event['event']} {host}"] = describe_event(event) or ""
                if schema_of(event) is events.HostLostEvent:
                    incident.lost_hosts.add(host)
            if incident is not None or now - time > _HOST_LOSS_SECONDS:
                self._host_news.remove((time, event))

    def _open_incident_on(self, host: str) -> Incident | None:
        for incident in reversed(self._open):
            if any(host in each.hosts and each.replica in incident.absent for each in incident.failures):
                return incident
        return None

    def _forget_slots_from(self, size: int) -> None:
        """Slots beyond the job's size will not come back, so the next commit ends their incidents."""
        for incident in self._open:
            incident.absent = {replica for replica in incident.absent if replica < size}

    def _on_commit(self, slot: SlotTracker | None, now: float) -> None:
        if slot is None or slot.state != "training":
            return
        self._injected.discard(slot.replica)
        self._early_restart = None
        for incident in self._open:
            incident.has_commit = True
            incident.absent.discard(slot.replica)
            if not incident.absent:
                incident.ended_at = now
        self._open = [incident for incident in self._open if incident.absent]

    def _add(self, failure: FailureRecord, state: JobState) -> None:
        error = gist(failure.detail) if failure.cause in _CAUSES_WITH_AN_ERROR else ""
        incident = self._find(failure, error, integer(state.launch, events.JobStartedEvent.sync_steps) or 0)
        if incident is None:
            incident = Incident(is_injected=failure.replica in self._injected)
            self.all.append(incident)
        self._injected.discard(failure.replica)
        incident.failures.append(failure)
        if self._early_restart is not None:
            incident.effects[events.name_of(events.JobRestartedEvent)] = self._early_restart
            self._early_restart = None
        incident.ended_at = None
        incident.has_commit = False
        if error:
            incident.errors.setdefault(error, set()).add(failure.hosts or (failure.who,))
        if failure.replica is not None and (state.size is None or failure.replica < state.size):
            incident.absent.add(failure.replica)
        self._open = [*(other for other in self._open[-_MAX_OPEN:] if other is not incident), incident]

    def _find(self, failure: FailureRecord, error: str, round_steps: int) -> Incident | None:
        """Return the incident that a failure belongs to, or None if the failure begins a new incident."""
        if failure.replica in self._injected:
            return None
        for incident in reversed(self._open):
            if failure.replica in incident.absent or error in incident.errors:
                return incident
        for incident in reversed(self._open):
            is_close = failure.time - incident.failures[-1].time < _TOGETHER_SECONDS
            if failure.cause in _SECONDARY_CAUSES or (is_close and not incident.has_commit):
                return incident
        # A replacement can commit once as it joins, and then meet the same error or the same batch.
        for incident in reversed(self.all[-_MAX_OPEN:]):
            last = incident.failures[-1]
            is_same_batch = (last.replica, last.batch) == (failure.replica, failure.batch)
            is_same_error = error in incident.errors and failure.step <= last.step + 2 * round_steps
            if incident.is_current and (is_same_error or (is_same_batch and last.batch is not None)):
                return incident
        return None

    def _add_effect(self, name: str, replica: int | None, line: str) -> None:
        for incident in reversed(self.all[-_MAX_OPEN:]):
            is_its_own = replica is None or any(failure.replica == replica for failure in incident.failures)
            if incident.is_current and is_its_own:
                incident.effects[name] = line
                return


def _setback(event: RawEvent, slot: SlotTracker, state: JobState) -> FailureRecord:
    """Return a failure for a replica that is left out although it lives. The three events are alike."""
    return FailureRecord(
        who=f"replica {slot.replica}",
        replica=slot.replica,
        time=state.time,
        step=integer(event, events.UpdateRejectedEvent.step) or state.step,
        cause=_SETBACKS[schema_of(event)],
        detail=text(event, events.UpdateRejectedEvent.detail),
        hosts=slot.hosts,
        log=slot.log,
    )
