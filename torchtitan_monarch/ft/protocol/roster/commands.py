"""Accepts or refuses an operator's request. The rules of each tick then carry it out."""

from msgspec.structs import replace

from torchtitan_monarch.errors import EXIT_FAILED, EXIT_STOPPED
from torchtitan_monarch.ft.protocol.roster import effects as fx
from torchtitan_monarch.ft.protocol.roster import events as ev
from torchtitan_monarch.ft.protocol.roster import membership, saving
from torchtitan_monarch.ft.protocol.roster.requests import (
    MAX_REPLICAS,
    AbandonRequest,
    Answer,
    DrainRequest,
    RollbackRequest,
    SaveRequest,
    ScaleRequest,
    StopRequest,
    bad_input,
    cannot,
)
from torchtitan_monarch.ft.protocol.roster.state import (
    JobResult,
    Out,
    ReplicaEntry,
    RosterState,
    stop,
    with_slots,
)
from torchtitan_monarch.store import events


def on_asked(s: RosterState, asked: ev.RequestReceived, out: Out) -> RosterState:
    match asked.request:
        case SaveRequest() as save:
            s, answer = saving.on_save(s, save, out)
        case RollbackRequest() as rollback:
            s, answer = saving.on_rollback(s, rollback, out)
        case _ if s.ending is not None:
            answer = cannot("The job is ending.")
        case StopRequest():
            s, answer = _stop(s, out)
        case AbandonRequest(detail=detail):
            s, answer = _abandon(s, detail, out), Answer(detail=detail)
        case _ if s.stop is not None:
            answer = cannot(f"The job is saving and stopping ({s.stop.detail}).")
        case ScaleRequest(size=size):
            s, answer = _scale(s, size, asked.capacity, out)
        case DrainRequest() as drain:
            s, answer = _drain(s, drain, asked.capacity, out)
    out.append(fx.Reply(answer))
    return s


def _stop(s: RosterState, out: Out) -> tuple[RosterState, Answer]:
    """Unlike a second signal, a second request changes nothing."""
    if s.stop is not None:
        return replace(s, is_stopped_by_command=True), Answer(
            detail="The job is already saving and stopping."
        )
    s = stop(s, JobResult(EXIT_STOPPED, "an operator ran the stop command"), out)
    detail = (
        f"Queued: the job will save its next commit and exit with status {EXIT_STOPPED}. Once it has, start "
        "it again to resume."
    )
    return replace(s, is_stopped_by_command=True), Answer(detail=detail)


def _abandon(s: RosterState, detail: str, out: Out) -> RosterState:
    """The job fails even if it was stopping, because a scheduler would start it again at the old path."""
    result = JobResult(EXIT_FAILED, detail)
    return replace(stop(s, result, out), stop=result)


def _scale(s: RosterState, size: int, capacity: int | None, out: Out) -> tuple[RosterState, Answer]:
    old, least = s.size, s.rules.min_replicas
    if not least <= size <= MAX_REPLICAS:
        return s, bad_input(
            f"{size} is out of range; give {least} (fault_tolerance.min_replica_size) to {MAX_REPLICAS}."
        )
    if size == old:
        return s, Answer(detail=f"The job's size is already {size}.")
    if capacity is not None and size > max(old, capacity):
        return s, cannot(f"The job has hosts for {capacity} replica(s) at most, so its size stays {old}.")
    out.append(fx.RecordEvent(events.JobResizedEvent(num_replicas=size, previous=old)))
    s = with_slots(replace(s, rules=replace(s.rules, num_replicas=size)), size)
    first, last = min(old, size), max(old, size) - 1
    slots = f"{first}" if first == last else f"{first} to {last}"
    if size < old:
        how = f"Replica(s) {slots} will leave once their work is committed."
    elif s.rules.can_restart:
        how = f"Replica(s) {slots} will join as their hosts arrive."
    else:
        how = f"Start the new replica(s) as you did the others, with fault_tolerance.replica_id {slots}."
    return s, Answer(detail=f"Queued: the job's size goes from {old} to {size}. {how}")


def _drain(s: RosterState, drain: DrainRequest, capacity: int | None, out: Out) -> tuple[RosterState, Answer]:
    live = [entry for entry in s.entries.values() if not entry.is_dying]
    if drain.host is not None:
        found = [entry for entry in live if drain.host in entry.hosts]
        if not found and drain.host in s.drained_hosts:
            return s, Answer(detail=f"{drain.host} is already drained.")
        if not found:
            hosts = sorted({host for entry in live for host in entry.hosts})
            return s, bad_input(f"The job has nothing on {drain.host}; its hosts are {hosts}.")
    else:
        found = [entry for entry in live if entry.member and entry.member.slot == drain.replica]
        if not found and drain.replica in range(s.size):
            return s, cannot(f"Replica {drain.replica} has no process at present, so there is none to drain.")
        if not found:
            return s, bad_input(f"The job has no replica {drain.replica}; give 0 to {s.size - 1}.")
    members = [entry for entry in found if entry.member]
    new = [entry for entry in members if not membership.is_going(s, entry)]
    needed = s.size + sum(entry.drain is not None for entry in live) + len(new)
    if capacity is not None and capacity < (needed if new else s.size + (drain.host is not None)):
        return s, cannot(
            f"There is no host to spare: the job has hosts for {capacity} replica(s), and its size is "
            f"{s.size}. Scale it down first."
        )
    if drain.host is not None and drain.host not in s.drained_hosts:
        s = replace(s, drained_hosts=s.drained_hosts | {drain.host})
        out.append(fx.BarHost(drain.host))
        out.append(fx.RecordEvent(events.HostDrainedEvent(host=drain.host)))
    for entry in new:
        s = membership.drain(s, entry, "drain", "an operator asked for it", out)
    return s, Answer(detail=_describe_drain(s, drain, members, bool(new)))


def _describe_drain(s: RosterState, drain: DrainRequest, members: list[ReplicaEntry], is_new: bool) -> str:
    who = " and ".join(entry.label for entry in members)
    host = f" The job will not use {drain.host} again." if drain.host and s.rules.can_restart else ""
    if not members:
        return f"No replica trains on {drain.host}.{host}"
    if not is_new:
        return f"{who.capitalize()} is already on its way out.{host}"
    if s.rules.can_restart:
        return f"Queued: {who} will leave, with its work committed, once a replacement is ready.{host}"
    return (
        f"Queued: {who} will leave, with its work committed, once a process with the same replica_id is "
        f"ready. If none comes in {membership.REPLACEMENT_SECONDS:g} s, "
        "it leaves as soon as the others can do "
        "without it."
    )
