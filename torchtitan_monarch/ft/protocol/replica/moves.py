"""The ways into each phase. Each appends its effects to `out`, and returns the new state."""

from msgspec.structs import replace

from torchtitan_monarch.ft.protocol.ledger import CommitIndex
from torchtitan_monarch.ft.protocol.messages import Donor, Ending, Failure, Phase
from torchtitan_monarch.ft.protocol.replica import effects as fx
from torchtitan_monarch.ft.protocol.replica.state import COLLECTIVE, Heal, ReplicaState
from torchtitan_monarch.ft.protocol.schedule import crosses_multiple
from torchtitan_monarch.store import events

Out = list[fx.ReplicaEffect]

_RESCUE_STAGGER_SECONDS = 3.0
# The roster gives a replica that it cannot reach only so long to save.
_LONGEST_STAGGER_SECONDS = 45.0
# An answer can be lost with no sign of it, if the link is cut while the process is paused.
_LONGEST_ASK_SECONDS = 180.0


def enter(s: ReplicaState, phase: Phase) -> ReplicaState:
    """Starts a new wait and a new task, so that the result of the last one no longer counts."""
    return replace(s, phase=phase, task=s.task + 1, since=s.now, waits_for="", ballot=None)


def go_on(
    s: ReplicaState, out: Out, *, is_joining: bool = False, overlap_divisor: int | None = None
) -> ReplicaState:
    """From the head: train towards the next sync, or close if there is none."""
    s = s if s.overlap_divisor is None else disband(s, out)
    s = replace(s, update=None, proposal=None, num_retries=0, is_hurried=False, is_training_on=False)
    assert s.base is not None
    if s.base.step >= s.base.end_step(s.rules.total_steps) or s.base.stops:
        return close(s, out) if s.head else announce(s, out)
    sync = s.rules.sync_after(s.base)
    s = replace(enter(s, "joining" if is_joining else "training"), sync=sync, overlap_divisor=overlap_divisor)
    out.append(fx.Train(s.task, sync, is_joining, s.orders.skips, overlap_divisor))
    return s


def close(s: ReplicaState, out: Out) -> ReplicaState:
    s = s if s.overlap_divisor is None else disband(s, out)
    s = replace(enter(s, "closing"), update=None, proposal=None)
    out.append(fx.Check(s.task))
    return s


def ask(s: ReplicaState, out: Out, delay_seconds: float = 0.0) -> ReplicaState:
    s = replace(s, task=s.task + 1, term=s.term + 1, ask_again_at=s.now + _LONGEST_ASK_SECONDS)
    ballot = s.new_ballot()
    out.append(fx.RequestQuorum(s.task, ballot, delay_seconds))
    return replace(s, ballot=ballot)


def check(s: ReplicaState, out: Out) -> ReplicaState:
    """Hold its state to the digest. It asks again with the result."""
    out.append(fx.Check(s.task + 1))
    return replace(s, task=s.task + 1)


def withdraw(s: ReplicaState, out: Out) -> ReplicaState:
    """Give up on the ballot or the collective under way. What is prepared stays prepared."""
    if s.phase in COLLECTIVE:
        out.append(fx.Cancel(s.task))
    if s.phase in COLLECTIVE or s.ballot is not None:
        s = replace(s, withdrawn=s.term, ballot=None)
    return disband(s, out)


def disband(s: ReplicaState, out: Out) -> ReplicaState:
    if s.group is not None:
        out.append(fx.AbortGroup(s.group))
    return replace(s, group=None, overlap_divisor=None)


def commit(s: ReplicaState, out: Out) -> ReplicaState:
    assert s.proposal is not None and s.sync is not None
    verdict, new = s.proposal.verdict, s.proposal.commit
    is_ordinary = not (
        new.step % s.rules.digest_steps == 0
        or is_save_due(s, new.step)
        or new.stops
        or s.sync.is_last
        or verdict.excluded
        or len(verdict.updates) < len(verdict.members)
    )
    if s.phase != "confirming" and len(verdict.group_ballots) > 1:
        s = withdraw(s, out)
    s = replace(enter(s, "committing"), reduce_seconds=s.now - s.reducing_since, ends_job=verdict.ends_job)
    out.append(fx.Apply(s.task, new, not is_ordinary, s.num_retries))
    return s


def is_save_due(s: ReplicaState, step: int) -> bool:
    assert s.base is not None and s.proposal is not None
    if s.proposal.verdict.wants_save:
        return True
    interval, is_first = s.rules.save_steps, s.rules.saves_first_commit and s.base.step == 0
    return interval > 0 and (is_first or crosses_multiple(s.base.step, step, interval))


def release(s: ReplicaState, out: Out, is_confirmed: bool) -> ReplicaState:
    if s.snapshot is None:
        return s
    out.append(fx.PublishDecision(is_confirmed))
    return replace(s, snapshot=None, discarded=s.discarded if is_confirmed else s.snapshot)


def renounce(s: ReplicaState, out: Out, reason: str, commit_index: CommitIndex) -> ReplicaState:
    """Give up every seat up to `commit_index` for good, and the work that is not committed."""
    s = release(withdraw(s, out), out, False)
    heal = Heal(reason) if s.heal is None else s.heal
    if reason != "stale":
        heal = replace(heal, reason=reason)
    return replace(
        s,
        renounced=max(s.renounced, s.commit_index, commit_index),
        heal=heal,
        update=None,
        proposal=None,
        trouble=None,
        has_saved_last=False,
    )


def stand_by(s: ReplicaState, seconds: float = 0.0) -> ReplicaState:
    return replace(enter(s, "standby"), not_before=s.now + seconds, followed=None)


def announce(s: ReplicaState, out: Out) -> ReplicaState:
    """Vote with no state. That tells the others what it has renounced, and makes them wait for it."""
    return ask(replace(enter(s, "announcing"), followed=None, proposal=None), out)


def drop_corrupt_state(s: ReplicaState, out: Out) -> ReplicaState:
    """At once, so that the roster does not take it for a spare copy."""
    step = s.sync.step if s.sync else 0
    out.append(
        fx.LogEvent(events.StateCorruptEvent(step=step, detail="its shared state fails the digest check"))
    )
    return announce(replace(renounce(s, out, "corrupt", s.commit_index), head=None), out)


def fetch(s: ReplicaState, out: Out, donors: tuple[Donor, ...], *, yields: bool = False) -> ReplicaState:
    """Joiners start at different donors, to share the load, and at the next one after a failure."""
    assert s.member is not None and s.heal is not None
    slot, size, heal = s.member.slot, s.rules.num_replicas, s.heal
    ordered = sorted(donors, key=lambda donor: (donor.member.slot - slot) % size)
    first = heal.num_failures % len(ordered)
    heal = replace(heal, donors=tuple(ordered[first:] + ordered[:first])[:3])
    s = replace(enter(s, "fetching"), heal=heal, followed=None, proposal=None)
    out.append(fx.FetchState(s.task, heal.donors, heal.reason, s.holds_others, yields and s.holds_others))
    return s


def park(s: ReplicaState, out: Out, failure: Failure) -> ReplicaState:
    """It will train no more, but keeps its state until it is known not to be the last copy."""
    if s.phase == "fetching":
        out.append(fx.Cancel(s.task))
        s = replace(s, head=None)
    elif s.phase == "committing":  # A commit that its trainer applied later would go unreported.
        out.append(fx.Cancel(s.task))
    s = release(withdraw(s, out), out, False)
    return replace(enter(s, "parked"), failure=s.failure or failure)


def rescue(s: ReplicaState, out: Out, delay_seconds: float | None = None) -> ReplicaState:
    """With no roster to choose a writer, each gives those before it time to do it."""
    assert s.head is not None
    if delay_seconds is None:
        members = s.head.members
        place = members.index(s.member) if s.member in members else len(members)
        delay_seconds = place * min(_RESCUE_STAGGER_SECONDS, _LONGEST_STAGGER_SECONDS / len(members))
    s = replace(s, sets_aside=s.sets_aside or s.is_disputed)
    s = replace(s, task=s.task + 1, has_tried_rescue=True, since=s.since if s.has_tried_rescue else s.now)
    out.append(fx.Rescue(s.task, delay_seconds, s.sets_aside))
    return replace(s, phase="rescuing")


def end(
    s: ReplicaState,
    out: Out,
    ending: Ending,
    failure: Failure | None = None,
    *,
    wrote: bool = False,
    ends_job: bool = False,
) -> ReplicaState:
    if s.phase == "fetching":
        out.append(fx.Cancel(s.task))
    s = release(withdraw(s, out), out, False)
    out.append(fx.End(ending, failure, s.is_roster_away, wrote, s.epoch if ends_job else 0))
    return replace(enter(s, "ended"), ending=ending)
