"""Makes one line for each thing in a run that a person should know."""

from torchtitan_monarch.observe.events import flag, items, schema_of, text
from torchtitan_monarch.observe.facts import BLAMELESS_CAUSES, Fact, FailureRecord, Recovery, RewindRecord
from torchtitan_monarch.observe.wording import brief, count, duration, gist, one_line
from torchtitan_monarch.store import events
from torchtitan_monarch.store.events import RawEvent, RunEvent

# Each line is followed by the event's detail, if it has one. An event that is not here is routine.
TEMPLATES: dict[type[RunEvent] | None, str] = {
    events.WarningEvent: "warning",
    events.EventsDroppedEvent: "warning",
    events.WaitingEvent: "waiting",
    events.QueuedEvent: "waiting for hosts",
    events.StragglerEvent: "replica {replica} is slow",
    events.FaultInjectedEvent: "injecting {kind} into replica {replica} at step {step} ({phase})",
    events.UpdateRejectedEvent: "replica {replica}'s update at step {step} was left out",
    events.StateCorruptEvent: "replica {replica}'s state was corrupt at step {step}",
    events.SyncRetriedEvent: "retrying the sync at step {step}",
    events.ReplicaExcusedEvent: "going on without replica {replica} for now",
    events.ReplicaReadmittedEvent: "replica {replica} may rejoin",
    events.ReplicaGivenUpEvent: "gave up on replica {replica}",
    events.JobResizedEvent: "scaling from {previous} to {num_replicas}",
    events.BatchShrunkEvent: (
        "the batch shrinks to {percent}% after step {step}, until all replicas are back at full speed, "
        "because steps have long been over a quarter slower"
    ),
    events.BatchRestoredEvent: "the batch is whole again after step {step}",
    events.ReplicaDrainingEvent: "draining replica {replica}",
    events.ReplicaLeftEvent: "replica {replica} has left ({reason})",
    events.HostDrainedEvent: "draining host {host}",
    events.HostReleasedEvent: "host {host} is free",
    events.SaveRequestedEvent: "saving the next commit, as asked",
    events.AlertEvent: "alert",
    events.RollbackEvent: "rolling back to step {step}",
    events.LineSkippedEvent: "left out a line",
    events.BadBatchEvent: "bad data",
    events.ConfigChangedEvent: "{key} changes from {old} to {new}",
    events.NoteEvent: "note",
    events.FaultCostEvent: "note",
    events.HostsCheckedEvent: "the hosts train on",
    events.HostLostEvent: "lost host {host}",
    events.HostRetiredEvent: "retired host {host}",
    events.HostReinstatedEvent: "host {host} may be checked and used again",
    events.DonorFailingEvent: "replica {replica} fails every joiner",
    events.JobRestartedEvent: "restarting the job",
    events.CheckpointEvent: "saved step {step} to {path}",
    events.CheckpointFailedEvent: "could not save step {step}",
    events.CheckpointSkippedEvent: "skipped checkpoint {path}",
    events.CheckpointSetAsideEvent: "set aside checkpoint {path}",
    events.ExportedEvent: "exported step {step} to {path}",
    events.StopRequestedEvent: "stopping",
}


class _Fields(dict[str, object]):
    def __missing__(self, key: str) -> str:
        return "?"


def describe_event(event: RawEvent) -> str | None:
    """Return one line about the event, or None if it is routine or `describe_fact` covers it."""
    detail = text(event, events.NoteEvent.detail)
    if schema_of(event) is events.WaitingEvent and detail.startswith("waiting "):
        return one_line(detail)
    template = _template_for(event)
    return None if template is None else with_detail(template.format_map(_Fields(event)), detail)


def _template_for(event: RawEvent) -> str | None:
    schema = schema_of(event)
    if schema is events.ReplicaRejoinedEvent:
        is_refetch = text(event, events.ReplicaRejoinedEvent.reason) not in ("", "restart")
        return "replica {replica} refetched its {reason} state from replica {donor}" if is_refetch else None
    if schema is events.FaultInjectedEvent and text(event, events.FaultInjectedEvent.kind) == "spare_loss":
        return "injecting spare_loss at step {step}"
    if schema is events.HostReplacedEvent:
        kind = "spare host" if flag(event, events.HostReplacedEvent.was_spare) else "host"
        return kind + " {replacement} takes the place of {host}"
    if schema is events.CheckpointEvent and flag(event, events.CheckpointEvent.is_spill):
        return "rescued step {step} from the hosts' memory to {path}"
    if schema is events.CheckpointEvent and flag(event, events.CheckpointEvent.is_rescue):
        return "rescued step {step}, the last copy of the model, to {path}"
    if schema is events.BatchSkippedEvent:
        ends = [str(end) for end in items(event, events.BatchSkippedEvent.batches) if isinstance(end, int)]
        return "replica {replica} skipped batches " + " up to ".join(ends)
    return TEMPLATES.get(schema)


def with_detail(line: str, detail: str) -> str:
    detail = brief(detail)
    return one_line(f"{line}: {detail}" if detail else line)


def describe_fact(fact: Fact) -> str | None:
    """Return one line about a failure, a recovery or a rewind, and None for any other fact."""
    if isinstance(fact, FailureRecord):
        where = f" on {', '.join(fact.hosts)}" if fact.hosts else ""
        if fact.cause in BLAMELESS_CAUSES:
            return with_detail(f"{fact.who} ended{where} ({fact.cause})", gist(fact.detail))
        line = with_detail(f"{fact.who} failed{where} ({fact.cause})", gist(fact.detail))
        return line + (f"; see {fact.log}" if fact.log else "")
    if isinstance(fact, Recovery) and fact.seconds is not None:
        source = "" if fact.donor is None else f", with state from replica {fact.donor}"
        if fact.is_from_memory:
            source = ", with state from a memory copy"
        return f"{fact.failure.who} is back after {duration(fact.seconds)}{source}"
    if isinstance(fact, RewindRecord):
        return f"the job goes back to step {fact.step}, which undoes {count(fact.num_steps, 'step')}"
    return None
