"""A heal: how a replica with no seat gets the job's state.

    standby -> fetching -> joining                    the usual way, for which nobody waits
    standby -> announcing -> fetching -> joining      if the commits would outrun the fetch
    standby -> restoring -> training                  if the roster opens an epoch with this replica

A new replica begins in "standby". A member comes here by `renounce_seat`, once it is excused, stale, corrupt
or an outlier. A joiner gets its seat by taking part in the next sync with no update, which `sync.py` has.
"""

from typing import assert_never

from torchtitan_monarch.ft.protocol.ledger import CommitIndex
from torchtitan_monarch.ft.protocol.messages import Donor, FetchReport, Refusal, Start
from torchtitan_monarch.ft.protocol.replica import actions, sync
from torchtitan_monarch.ft.protocol.replica import effects as fx
from torchtitan_monarch.ft.protocol.replica import events as ev
from torchtitan_monarch.ft.protocol.replica.actions import ASK_AGAIN_SECONDS
from torchtitan_monarch.ft.protocol.replica.effects import Effects
from torchtitan_monarch.ft.protocol.replica.state import NO_COPY, NO_PROPOSAL, HealInProgress, ReplicaState
from torchtitan_monarch.ft.protocol.verdict import Exclusion, Verdict
from torchtitan_monarch.store import events

_FETCH_AGAIN_SECONDS = 1.0
_MAX_DONORS = 3


# Losing a seat


def renounce_seat(state: ReplicaState, effects: Effects, reason: Exclusion, up_to: CommitIndex) -> None:
    """Give up for good every seat up to that commit, and all work that is not committed. A heal begins."""
    actions.drop_work_under_way(state, effects)
    if not state.heal.is_needed:
        state.heal = HealInProgress(reason=reason)
    elif reason != "stale":  # Being late again does not undo what was wrong with the state before.
        state.heal.reason = reason
    state.copy.renounced = max(state.copy.renounced, state.copy.index, up_to)
    state.sync.abandon()
    state.group.trouble = None
    state.shutdown.has_saved_last = False


def stand_by_as_stale(state: ReplicaState, effects: Effects) -> None:
    """Give up the seat because the job has gone on without this replica, which keeps its copy."""
    renounce_seat(state, effects, "stale", state.copy.index)
    become_standby(state)


def drop_corrupt_copy(state: ReplicaState, effects: Effects) -> None:
    """Forget the copy at once, so that the roster does not take it for a spare one, and heal."""
    detail = "its shared state fails the digest check"
    effects.append(fx.LogEvent(events.StateCorruptEvent(step=state.sync.plan.step, detail=detail)))
    renounce_seat(state, effects, "corrupt", state.copy.index)
    state.copy.commit = NO_COPY
    become_announcing(state, effects)


# Standby


def become_standby(state: ReplicaState, pause_seconds: float = 0.0) -> None:
    actions.enter(state, "standby")
    state.heal.not_before = state.now + pause_seconds
    state.copy.followed = None


def step_standby(state: ReplicaState, effects: Effects) -> None:
    """Wait for a slot, and then for an epoch to open or a donor to read. There is no task, only ticks."""
    offered = state.orders.member
    if offered is not None and offered > state.member:
        effects.append(fx.BecomeMember(offered))
        state.member = offered
        state.heal.num_fetches = 0
    if not state.is_admitted:
        return

    start = epoch_to_open(state)
    if start is not None:
        state.roster.tried_epoch = start.epoch
        if _can_open(state, start):
            become_restoring(state, effects, start)
            return

    others = tuple(donor for donor in state.orders.view.donors if donor.member != state.member)
    donors = _unexcused(state, others)
    if not donors or state.now < state.heal.not_before or state.is_roster_away:
        return
    if state.fetches_in_quorum:
        become_announcing(state, effects)
    else:
        become_fetching(state, effects, donors)


def epoch_to_open(state: ReplicaState) -> Start | None:
    """Return the roster's order to open an epoch, if it names this replica and has not been tried."""
    start = state.orders.view.start
    if start is None or start.epoch != state.roster.epoch or start.epoch <= state.roster.tried_epoch:
        return None
    return start if state.is_admitted and state.member in start.members else None


def _can_open(state: ReplicaState, start: Start) -> bool:
    """An epoch begins either at a copy that its members hold, or is loaded into tensors that are unused."""
    if start.copy is None:
        return not state.copy.is_used
    return start.copy == state.copy.index


def _unexcused(state: ReplicaState, donors: tuple[Donor, ...]) -> tuple[Donor, ...]:
    return tuple(donor for donor in donors if not state.is_excused(donor.member))


# Restoring


def become_restoring(state: ReplicaState, effects: Effects, start: Start) -> None:
    actions.enter(state, "restoring")
    state.heal.is_from_disk = start.copy is None and start.memory is None
    if start.memory is not None:
        state.waits_for = "a memory copy to load"
    effects.append(fx.OpenEpoch(state.task, start, state.orders.roster))


def step_restoring(state: ReplicaState, event: ev.EpochOpened, effects: Effects) -> None:
    """Take the epoch's first commit, and train on from it unless the roster has moved on meanwhile."""
    commit = event.commit
    if commit is None:
        state.roster.claimed_epoch = max(state.roster.claimed_epoch, event.last_epoch)
        state.roster.refusal = Refusal(state.roster.tried_epoch, event.last_epoch, event.problem)
        state.copy.is_used = state.copy.is_used or event.has_written
        become_standby(state)
        return
    if state.copy.is_whole:
        effects.append(fx.RewindToCommit())  # It goes on from its own copy, and may have trained past that.
    elif state.heal.is_from_disk:
        state.save.note_on_disk(commit)
    state.copy.replace_with(commit)
    state.copy.is_used = True
    state.heal = HealInProgress(is_needed=False)
    if state.has_seat:
        sync.become_training(state, effects)
    else:
        stand_by_as_stale(state, effects)


# Announcing


def become_announcing(state: ReplicaState, effects: Effects) -> None:
    actions.enter(state, "announcing")
    state.copy.followed = None
    state.sync.proposal = NO_PROPOSAL
    actions.request_quorum(state, effects)


def step_announcing(state: ReplicaState, event: ev.QuorumAnswered | ev.ReplicaTick, effects: Effects) -> None:
    """Vote with no state. That tells the others what this replica has renounced, and makes them wait."""
    match event:
        case ev.ReplicaTick():
            actions.request_again_if_overdue(state, effects)
        case ev.QuorumAnswered():
            verdict = sync.read_answer(state, event, effects)
            if verdict is not None:
                seek_donors_in(state, verdict, effects)
        case _:
            assert_never(event)


def seek_donors_in(state: ReplicaState, verdict: Verdict, effects: Effects) -> None:
    """Act on a verdict that gives this replica no part: fetch from its members, vote again, or stand by."""
    donors = _unexcused(state, verdict.donors)
    if not verdict.members and verdict.parent > state.copy.renounced:
        # That commit may have this replica as a member without its knowing. The others then wait to hear
        # that it renounces the seat.
        state.copy.renounced = verdict.parent
        actions.request_quorum(state, effects)
    elif donors:
        become_fetching(state, effects, donors, are_donors_training=verdict.action in ("reduce", "resume"))
    elif state.fetches_in_quorum and state.orders.view.donors:
        state.waits_for = verdict.detail
        actions.request_quorum(state, effects, ASK_AGAIN_SECONDS)
    else:
        become_standby(state)


# Fetching


def become_fetching(
    state: ReplicaState, effects: Effects, donors: tuple[Donor, ...], *, are_donors_training: bool = False
) -> None:
    actions.enter(state, "fetching")
    state.copy.followed = None
    state.sync.proposal = NO_PROPOSAL
    heal = state.heal
    heal.donors = _choose_donors(state, donors)
    follows = state.fetches_in_quorum
    yields = follows and are_donors_training
    effects.append(fx.FetchState(state.task, heal.donors, heal.reason, follows, yields))


def step_fetching(state: ReplicaState, event: ev.Fetched | ev.ReplicaTick, effects: Effects) -> None:
    """Wait for the fetch, and cancel it if this replica or its first donor is excused."""
    match event:
        case ev.ReplicaTick():
            donors = state.heal.donors
            if not state.is_admitted or (donors and state.is_excused(donors[0].member)):
                cancel_fetch(state, effects)
        case ev.Fetched():
            _note_fetch(state, event)
            if event.problem:
                become_standby(state, _FETCH_AGAIN_SECONDS)
                state.waits_for = f"a donor: {event.problem}"
            elif event.followed is not None:
                state.copy.followed = event.followed
                sync.become_training(state, effects, is_joining=True)
            elif state.copy.is_whole:
                effects.append(fx.RewindToCommit())
                sync.become_training(state, effects, is_joining=True)
            else:
                become_standby(state)
        case _:
            assert_never(event)


def fetch_the_rest(state: ReplicaState, verdict: Verdict, effects: Effects) -> None:
    """Go on reading, after this replica has applied a commit to the part of the state that it has."""
    donors = _unexcused(state, verdict.donors)
    if donors:
        become_fetching(state, effects, donors, are_donors_training=True)
    else:
        become_announcing(state, effects)


def cancel_fetch(state: ReplicaState, effects: Effects) -> None:
    """Ask the fetch to stop, once. The replica stays in "fetching", because `Fetched` still comes."""
    if state.heal.donors:
        effects.append(fx.Cancel(state.task))
        state.heal.donors = ()
        state.heal.cancelled_at = state.now


def _choose_donors(state: ReplicaState, donors: tuple[Donor, ...]) -> tuple[Donor, ...]:
    """Joiners start at different donors, to share the load, and at the next donor after each failure."""
    own_slot = state.member.slot
    ordered = sorted(donors, key=lambda donor: (donor.member.slot - own_slot) % state.rules.num_replicas)
    first = state.heal.num_failures % len(ordered)
    return tuple(ordered[first:] + ordered[:first])[:_MAX_DONORS]


def _note_fetch(state: ReplicaState, event: ev.Fetched) -> None:
    copy = state.copy
    copy.replace_with(event.commit or NO_COPY)
    copy.is_used = copy.is_used or event.has_written
    copy.renounced = max(copy.renounced, copy.index)  # A copy of a commit gives no seat in it.

    heal = state.heal
    heal.donors = ()
    heal.last_fetch = FetchReport(event.task, event.tries)
    if event.problem:
        heal.num_failures += 1
    else:
        heal.num_fetches += 1
        heal.num_failures = 0
