"""Small steps that several rules share. Each returns the new state, and may append to `out`."""

from msgspec.structs import replace

from torchtitan_monarch.ft.protocol.ledger import Member
from torchtitan_monarch.ft.protocol.messages import Failure
from torchtitan_monarch.ft.protocol.roster import effects as fx
from torchtitan_monarch.ft.protocol.roster.state import (
    Effects,
    FailedReplica,
    JobResult,
    RosterState,
    Stopping,
    member_fields,
)
from torchtitan_monarch.store import events


def require_new_reports(s: RosterState) -> RosterState:
    """Count no status as up to date until its replica has obeyed the orders of the next tick."""
    return replace(s, outbox=replace(s.outbox, settled_serial=s.outbox.serial + 1))


def excuse_members(s: RosterState, members: dict[int, Member]) -> RosterState:
    """Record that nobody need wait for these members, which are given by slot."""
    excusals = replace(s.excusals, members=s.excusals.members | members)
    return require_new_reports(replace(s, excusals=excusals))


def excuse(s: RosterState, name: str) -> RosterState:
    """Take a replica's seat away. The others stop waiting for its member, and never commit with it again."""
    entry = s.entries[name]
    member = entry.member
    if member is None and entry.status is not None:
        member = entry.status.member  # An earlier roster may have seated it.
    if member is None or entry.is_excused:
        return s
    latest = max(member, s.excusals.members.get(member.slot, member))
    s = s.with_entry(name, is_excused=True, may_go_on=bool(s.seated))
    return excuse_members(s, {member.slot: latest})


def suspend(s: RosterState, name: str, detail: str, out: Effects) -> RosterState:
    """Excuse a replica whose processes live on, and may be admitted again."""
    member = s.entries[name].member
    if member is None:
        event = events.ReplicaExcusedEvent(name=name, detail=detail)
    else:
        event = events.ReplicaExcusedEvent(**member_fields(member), detail=detail)
    out.append(fx.RecordEvent(event))
    return excuse(s, name)


def fail(s: RosterState, name: str, failure: Failure) -> RosterState:
    """Excuse a replica for good. `failures.py` kills it once that can lose no commit."""
    return excuse(s, name).with_entry(name, failed=_failed_with(s, name, failure))


def kill(s: RosterState, name: str, failure: Failure, out: Effects) -> RosterState:
    """End a replica now. The caller has made sure that its copy of the model can be spared."""
    if s.entries[name].is_dying:
        return s
    out.append(fx.Kill(name, failure))
    return excuse(s, name).with_entry(name, is_dying=True, failed=_failed_with(s, name, failure))


def _failed_with(s: RosterState, name: str, failure: Failure) -> FailedReplica:
    """A second failure takes the place of the first, and the orders that were given meanwhile stand."""
    earlier = s.entries[name].failed
    if earlier is None:
        return FailedReplica(failure, s.now)
    return replace(earlier, failure=failure, failed_at=s.now)


def stop_job(s: RosterState, result: JobResult, out: Effects) -> RosterState:
    """End the job once its newest commit is on disk. The first reason to stop is the one that counts."""
    if s.stop is not None:
        return s
    return replace(s, stop=begin_stopping(s, result, out))


def begin_stopping(s: RosterState, result: JobResult, out: Effects) -> Stopping:
    """Announce that the job is asked to stop, and return the value for `RosterState.stop`."""
    out.append(fx.RecordEvent(events.StopRequestedEvent(detail=result.detail)))
    return Stopping(result, s.now)
