"""The roster accepts or refuses an operator's request at once, and the rules of each tick carry it out.

`save` and `rollback` wait for a checkpoint. While the answer is pending, the command repeats its request with
what the first answer gave it, so a roster that has been replaced meanwhile takes up the same work.
"""

from typing import assert_never

from msgspec.structs import replace

from torchtitan_monarch.errors import EXIT_FAILED, EXIT_STOPPED
from torchtitan_monarch.ft.protocol.host_names import node_of
from torchtitan_monarch.ft.protocol.ledger import NO_COMMIT, CommitIndex
from torchtitan_monarch.ft.protocol.messages import Failure, Status, Unsaved
from torchtitan_monarch.ft.protocol.roster import effects as fx
from torchtitan_monarch.ft.protocol.roster import membership, memory_copies
from torchtitan_monarch.ft.protocol.roster.actions import begin_stopping, fail, kill
from torchtitan_monarch.ft.protocol.roster.events import HostSupply
from torchtitan_monarch.ft.protocol.roster.requests import (
    MAX_REPLICAS,
    AbandonRequest,
    Answer,
    DrainRequest,
    Request,
    RollbackRequest,
    SaveBaseline,
    SaveRequest,
    ScaleRequest,
    StopRequest,
    bad_input,
    cannot,
    not_yet,
)
from torchtitan_monarch.ft.protocol.roster.state import (
    Draining,
    Effects,
    JobResult,
    PendingSave,
    ReplicaEntry,
    RollingBack,
    RosterState,
    SaveHazards,
)
from torchtitan_monarch.store import events

_GO_AHEAD = Answer(detail="The rollback can go ahead.")
_ENDING = "The job is ending."
_LOADING = "The job is loading a checkpoint."


def on_request(s: RosterState, request: Request, supply: HostSupply, out: Effects) -> RosterState:
    """Answer a request with one `Reply`."""
    match request:
        case SaveRequest():
            s, answer = on_save(s, request, out)
        case RollbackRequest():
            s, answer = _on_rollback(s, request)
        case _ if s.ending is not None:
            answer = cannot(_ENDING)
        case StopRequest():
            s, answer = _on_stop(s, out)
        case AbandonRequest():
            s, answer = _on_abandon(s, request, out)
        case _ if s.stop is not None:
            answer = cannot(f"The job is saving and stopping ({s.stop.result.detail}).")
        case ScaleRequest():
            s, answer = _on_scale(s, request.size, supply, out)
        case DrainRequest():
            s, answer = _on_drain(s, request, supply, out)
        case _:
            assert_never(request)
    out.append(fx.Reply(answer))
    return s


# Stop.


def _on_stop(s: RosterState, out: Effects) -> tuple[RosterState, Answer]:
    """Unlike a second signal, a second request does not hurry the job."""
    if s.stop is not None:
        stop = s.stop
        detail = "The job is already saving and stopping."
    else:
        stop = begin_stopping(s, JobResult(EXIT_STOPPED, "an operator ran the stop command"), out)
        detail = (
            f"Queued: the job will save its next commit and exit with status {EXIT_STOPPED}. Once it has, "
            "start it again to resume."
        )
    return replace(s, stop=replace(stop, is_by_command=True)), Answer(detail=detail)


def _on_abandon(s: RosterState, request: AbandonRequest, out: Effects) -> tuple[RosterState, Answer]:
    """The job fails even if it was stopping, because a scheduler would start it again at the old path."""
    result = JobResult(EXIT_FAILED, request.detail)
    stop = s.stop or begin_stopping(s, result, out)
    return replace(s, stop=replace(stop, result=result)), Answer(detail=request.detail)


# Scale and drain.


def _on_scale(s: RosterState, size: int, supply: HostSupply, out: Effects) -> tuple[RosterState, Answer]:
    old = s.size
    least = s.rules.min_replicas
    if not least <= size <= MAX_REPLICAS:
        return s, bad_input(
            f"{size} is out of range; give {least} (fault_tolerance.min_replica_size) to {MAX_REPLICAS}."
        )
    if size == old:
        return s, Answer(detail=f"The job's size is already {size}.")
    capacity = None if supply.capacity is None else supply.capacity // supply.hosts_per_replica
    if capacity is not None and size > max(old, capacity):
        return s, cannot(f"The job has hosts for {capacity} replica(s) at most, so its size stays {old}.")
    if s.rules.data_spec.keeps_global_batch:
        effect = "The global batch stays the same, so only the speed changes."
    else:
        effect = "The global batch changes in proportion."
    out.append(fx.RecordEvent(events.JobResizedEvent(num_replicas=size, previous=old, detail=effect)))
    s = replace(s, rules=replace(s.rules, num_replicas=size)).with_at_least_slots(size)

    first = min(old, size)
    last = max(old, size) - 1
    slots = f"{first}" if first == last else f"{first} to {last}"
    if size < old:
        how = f"Replica(s) {slots} will leave once their work is committed."
    elif s.rules.can_restart:
        how = f"Replica(s) {slots} will join as their hosts arrive."
    else:
        how = f"Start the new replica(s) as you did the others, with fault_tolerance.replica_id {slots}."
    return s, Answer(detail=f"Queued: the job's size goes from {old} to {size}. {how} {effect}")


def _on_drain(
    s: RosterState, request: DrainRequest, supply: HostSupply, out: Effects
) -> tuple[RosterState, Answer]:
    live = [entry for entry in s.entries.values() if not entry.is_dying]
    hosts = supply.held.union(*(entry.hosts for entry in live))
    named = {host for host in hosts if request.host in (host, node_of(host))}
    if request.host is not None:
        members = [entry for entry in live if entry.member and not named.isdisjoint(entry.hosts)]
    else:
        members = [entry for entry in live if entry.member and entry.member.slot == request.replica]
    if not members and not named:
        return s, _explain_nothing_to_drain(s, request, hosts)

    effects: Effects = []
    after = _begin_drain(s, request, named, members, effects)
    needed = _count_hosts_needed(after, supply) + len(after.drained_hosts - s.drained_hosts)
    if after is not s and supply.capacity is not None and supply.capacity < needed:
        return s, cannot(
            f"There is no host to spare: the job can have {supply.capacity} host(s), and needs {needed} for "
            f"its {s.size} replica(s) and this drain. Scale it down first."
        )
    out += effects
    is_new = any(after.entries[entry.name].drain != entry.drain for entry in members)
    return after, Answer(detail=_describe_drain(after, request, members, is_new=is_new))


def _begin_drain(
    s: RosterState, request: DrainRequest, hosts: set[str], members: list[ReplicaEntry], out: Effects
) -> RosterState:
    """`hosts` are those that the request names. A node's name stands for all the pods on that node."""
    if request.host is not None:
        for host in sorted({request.host, *hosts} - s.drained_hosts):
            s = replace(s, drained_hosts=s.drained_hosts | {host})
            out.append(fx.BarHost(host))
            out.append(fx.RecordEvent(events.HostDrainedEvent(host=host)))
    draining = Draining("drain", s.now, is_for_host=request.host is not None)
    for entry in members:
        takes_other_hosts_too = request.host is None and membership.keeps_a_host(s, entry)
        if not membership.is_going(s, entry) or takes_other_hosts_too:
            s = membership.drain(s, entry, draining, "an operator asked for it", out)
    return s


def _count_hosts_needed(s: RosterState, supply: HostSupply) -> int:
    """Count the hosts that are not drained, and are needed at once. Standbys and spares give theirs up."""
    count = s.size * supply.hosts_per_replica
    for entry in s.entries.values():
        if entry.drain is not None and not entry.drain.is_for_host and not entry.is_dying:
            # The replica and its replacement both have hosts for a while.
            count += supply.hosts_per_replica - len(s.drained_hosts.intersection(entry.hosts))
    return count


def _explain_nothing_to_drain(s: RosterState, request: DrainRequest, hosts: frozenset[str]) -> Answer:
    if request.host in s.drained_hosts:
        return Answer(detail=f"{request.host} is already drained.")
    if request.host is not None:
        return bad_input(f"The job has nothing on {request.host}; its hosts are {sorted(hosts)}.")
    if request.replica in range(s.size):
        return cannot(f"Replica {request.replica} has no process at present, so there is none to drain.")
    return bad_input(f"The job has no replica {request.replica}; give 0 to {s.size - 1}.")


def _describe_drain(
    s: RosterState, request: DrainRequest, members: list[ReplicaEntry], *, is_new: bool
) -> str:
    who = " and ".join(entry.label for entry in members)
    host = f" The job will not use {request.host} again." if request.host and s.rules.can_restart else ""
    if not members:
        return f"No replica trains on {request.host}.{host}"
    if not is_new:
        return f"{who.capitalize()} is already on its way out.{host}"
    if not s.rules.can_restart:
        return (
            f"Queued: {who} will leave, with its work committed, once a process with the same replica_id is "
            f"ready. If none comes in {membership.REPLACEMENT_SECONDS:g} s, it leaves as soon as the others "
            "can do without it."
        )
    if all(membership.keeps_a_host(s, s.entries[entry.name]) for entry in members):
        return (
            f"Queued: once another host is ready, {who} will commit its work and start again with that host "
            f"in place of {request.host}.{host}"
        )
    return f"Queued: {who} will leave, with its work committed, once a replacement is ready.{host}"


# Save.


def on_save(s: RosterState, request: SaveRequest, out: Effects) -> tuple[RosterState, Answer]:
    """Answer that the save is done once a commit that follows the first request is on disk."""
    if s.ending is not None:
        return s, _GO_AHEAD if request.is_for_rollback else cannot(_ENDING)
    if request.is_for_rollback and _is_loading(s) and not _has_stood_still(s):
        return s, Answer(detail=_LOADING, is_pending=True)
    after = request.after
    if after is None and s.newest.commit_index != NO_COMMIT:
        after = SaveBaseline(s.newest.commit_index, s.newest.step)
    if request.is_for_rollback and _need_not_wait_for_save(s, after):
        return s, _GO_AHEAD

    saves = s.saves
    if after is not None and saves.saved > after.commit_index:
        if (saves.saved_step or 0) > after.step:
            return s, Answer(detail=f"Step {saves.saved_step} is saved.", after=after)
        return s, cannot(f"The job went back to step {saves.saved_step} before it had saved.")
    failed = _failed_save_after(s, after.commit_index) if after else None
    if failed is not None and s.stop is None:
        return s, cannot(f"Step {failed.step} could not be saved: {failed.detail}")
    if _has_stood_still(s):
        return s, cannot(f"The job makes no commit to save ({s.progress.waiting or 'see its status'}).")
    if after is None:
        return s, Answer(detail="The job has yet to start training.", is_pending=True)

    is_first_request = request.after is None
    if is_first_request:
        out.append(fx.RecordEvent(events.SaveRequestedEvent(step=after.step)))
    if is_first_request or saves.pending is None or saves.pending.after < after.commit_index:
        s = _ask_for_save(s, after.commit_index)
    detail = f"The job saves its next commit, which follows step {after.step}."
    return s, Answer(detail=detail, is_pending=True, after=after)


def follow_up_save(s: RosterState) -> RosterState:
    """Forget an operator's save once it has an outcome, and ask for it again if it may have been lost."""
    saves = s.saves
    if saves.pending is None:
        return s
    after = saves.pending.after
    if saves.saved > after or _failed_save_after(s, after) is not None:
        return s.with_saves(pending=None)
    return s if saves.pending.hazards == _hazards(s) else _ask_for_save(s, after)


def _failed_save_after(s: RosterState, after: CommitIndex) -> Unsaved | None:
    """Return the newest save that has failed, if it was of a later commit than `after`."""
    unsaved = s.saves.unsaved
    return unsaved if unsaved is not None and unsaved.commit_index > after else None


def _ask_for_save(s: RosterState, after: CommitIndex) -> RosterState:
    return s.with_saves(num_asked=s.saves.num_asked + 1, pending=PendingSave(after, _hazards(s)))


def _hazards(s: RosterState) -> SaveHazards:
    return SaveHazards(s.outbox.settled_serial, s.saves.discarded, s.saves.saved, s.saves.unsaved)


def _need_not_wait_for_save(s: RosterState, after: SaveBaseline | None) -> bool:
    """Say whether a rollback has nothing to gain from the next commit. What is unsaved is then rescued."""
    if s.stop is not None:
        return False
    if after is None or s.newest.commit_index <= s.saves.saved <= after.commit_index or not _can_commit(s):
        return True
    # A state that cannot be saved, such as one that is not finite, is the very reason to go back.
    failed = _failed_save_after(s, after.commit_index)
    return failed is not None and not failed.is_storage


def _is_loading(s: RosterState) -> bool:
    """Say whether a start from memory or disk is under way. It may or may not find a new order."""
    start = s.epochs.start
    if start is None or start.copy is not None or s.newest.commit_index.epoch >= start.epoch:
        return False
    return any(e.member in start.members and e.failed is None and not e.is_dying for e in s.entries.values())


def _can_commit(s: RosterState) -> bool:
    return not s.progress.waiting and bool(s.seated_and_well)


def _has_stood_still(s: RosterState, since: float = 0.0) -> bool:
    """Say whether the job has been unable to commit for the outage timeout, counted from `since` at most."""
    return s.now - max(since, s.progress.committed_at) > s.rules.outage_seconds and not _can_commit(s)


# Rollback.


def _on_rollback(s: RosterState, request: RollbackRequest) -> tuple[RosterState, Answer]:
    """End every replica. The checkpoint folder holds the order, which the next start from disk obeys."""
    under_way = Answer(detail=f"The job starts again from step {request.step}.", is_pending=True)
    if s.rollback is not None and s.rollback.request.id == request.id:
        if not s.rollback.is_saving and s.epochs.is_started:  # The command then looks whether it was obeyed.
            return s, cannot("The job has started again.")
        if _has_stood_still(s, since=s.rollback.accepted_at):
            return s, cannot(f"The job does not start again ({s.progress.waiting or 'see its status'}).")
        return s, under_way
    if s.ending is not None or s.stop is not None:
        return s, not_yet(_ENDING)
    if s.unheard or not s.knows_the_seats:
        return s, not_yet("The job has yet to hear from all its replicas.")
    if request.was_accepted and not s.epochs.is_started:
        return s, under_way  # An earlier roster ended the replicas, and this start will find the order.
    if _is_loading(s) and not _has_stood_still(s):
        return s, not_yet(_LOADING)

    s = replace(s, rollback=RollingBack(request, s.now))
    for entry in s.entries.values():
        may_hold_state = entry.member is not None and (entry.status is not None or s.epoch > 0)
        if may_hold_state and entry.failed is None:
            s = fail(s, entry.name, _rolled_back(request))
    return s, under_way


def follow_up_rollback(s: RosterState) -> RosterState:
    """End any replica that has come to hold the old branch, so that no epoch opens from its copy."""
    if s.rollback is None or not s.rollback.is_saving:
        return s
    failure = _rolled_back(s.rollback.request)
    for entry in s.entries.values():
        if entry.is_used and entry.failed is None:
            s = fail(s, entry.name, failure)
    return s


def go_back(s: RosterState, rollback: RollingBack, out: Effects) -> RosterState:
    """Forget the old branch, now that its newest commit is on disk or beyond saving."""
    request = rollback.request
    for entry in s.entries.values():
        if entry.is_used:
            s = kill(s, entry.name, entry.failure or _rolled_back(request), out)
    rolled_back = events.RollbackEvent(step=request.step, skip_data=request.skips_data, id=request.id)
    out.append(fx.RecordEvent(rolled_back))
    restarted = events.JobRestartedEvent(detail="All start again from disk, for the rollback.")
    out.append(fx.RecordEvent(restarted))
    s = s.with_progress(newest=Status(), furthest_step=request.step)
    s = s.with_saves(saved=NO_COMMIT, saved_step=request.step, unsaved=None, pending=None)
    s = memory_copies.void_all(s.with_epochs(is_started=False, announced_copy=None))
    slots = tuple(replace(slot, step_to_pass=-1) for slot in s.slots)
    return replace(s, slots=slots, rollback=rollback._replace(is_saving=False))


def _rolled_back(request: RollbackRequest) -> Failure:
    return Failure(cause="restart", detail=f"the job is rolled back to step {request.step}")
