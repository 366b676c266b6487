"""Small steps that several phases share. Each changes `state`, and appends to `effects`."""

from torchtitan_monarch.ft.protocol.messages import Ballot, Phase
from torchtitan_monarch.ft.protocol.replica import effects as fx
from torchtitan_monarch.ft.protocol.replica.effects import Effects
from torchtitan_monarch.ft.protocol.replica.state import COLLECTIVE_PHASES, NO_COPY, ReplicaState
from torchtitan_monarch.ft.protocol.verdict import member_set_of

ASK_AGAIN_SECONDS = 0.05
"""The pause before a replica votes again, after a quorum that could do nothing."""

# An answer can be lost with no sign of it, if the link is cut while the process is paused.
_LONGEST_ASK_SECONDS = 180.0


def new_task(state: ReplicaState) -> int:
    """Return the number of a new task. The result of the last task no longer counts."""
    state.task += 1
    return state.task


def enter(state: ReplicaState, phase: Phase) -> None:
    """Begin a phase with a new task, a new wait, and no ballot outstanding."""
    new_task(state)
    state.phase = phase
    state.wait_began_at = state.now
    state.waits_for = ""
    state.quorum.ballot = None


def cast_ballot(state: ReplicaState) -> Ballot:
    """Return a new ballot, which is outstanding until a quorum answers it or the replica withdraws it."""
    quorum = state.quorum
    quorum.term += 1
    quorum.ask_again_at = state.now + _LONGEST_ASK_SECONDS
    ballot = _new_ballot(state)
    quorum.ballot = ballot
    quorum.last_awaited = ballot.awaited
    return ballot


def request_quorum(state: ReplicaState, effects: Effects, delay_seconds: float = 0.0) -> None:
    """Send the Lighthouse a new ballot."""
    effects.append(fx.RequestQuorum(new_task(state), cast_ballot(state), delay_seconds))


def request_again(state: ReplicaState, effects: Effects, delay_seconds: float = 0.0) -> None:
    """Replace a ballot whose answer is lost. Others may have got that answer, so the ballot is withdrawn."""
    withdraw(state, effects)
    request_quorum(state, effects, delay_seconds)


def request_again_if_overdue(state: ReplicaState, effects: Effects) -> None:
    if state.quorum.ballot is not None and state.now >= state.quorum.ask_again_at:
        request_again(state, effects)


def withdraw(state: ReplicaState, effects: Effects) -> None:
    """Give up on the ballot, the collective or the shared step under way. What is prepared stays prepared."""
    is_gathering = state.phase == "voting" and state.sync.is_standing
    is_with_peers = state.phase in COLLECTIVE_PHASES or state.is_worker or is_gathering
    if is_with_peers:
        effects.append(fx.Cancel(state.task))
        state.sync.is_void = state.rules.is_per_step
    if is_with_peers or state.quorum.ballot is not None:
        state.quorum.withdrawn_term = state.quorum.term
        state.quorum.ballot = None
    for name in (state.group.name, state.group.workers_group):
        if name is not None:
            effects.append(fx.AbortGroup(name))
    state.group.name = None
    state.group.workers_group = None


def decide_on_checkpoint(state: ReplicaState, effects: Effects, *, is_confirmed: bool) -> None:
    """Have the checkpoint that is being written, if there is one, published or discarded."""
    pending = state.save.pending
    if pending is None:
        return
    effects.append(fx.PublishDecision(is_confirmed))
    state.save.pending = None
    if not is_confirmed:
        state.save.discarded = pending


def drop_work_under_way(state: ReplicaState, effects: Effects) -> None:
    """Give up the ballot, the collective and the unconfirmed checkpoint, as the replica leaves the quorum."""
    withdraw(state, effects)
    decide_on_checkpoint(state, effects, is_confirmed=False)


def _new_ballot(state: ReplicaState) -> Ballot:
    is_announcing = state.phase == "announcing"
    is_closing = state.phase == "closing"
    parent = NO_COPY if is_announcing else state.copy.commit
    followed = state.copy.followed
    awaited = state.awaited
    awaited_slots = {member.slot for member in awaited}
    saves_asked = state.orders.view.saves_asked
    has_update = state.phase == "voting" and not state.sync.is_void
    return Ballot(
        member=state.member,
        job=state.rules.job,
        term=state.quorum.term,
        parent=parent.commit_index,
        parent_id=parent.id,
        digest=parent.digest,
        has_seat=state.has_seat and not is_announcing,
        renounced=state.copy.renounced,
        awaited=member_set_of(awaited),
        excused=tuple(member for slot, member in state.roster.excused.items() if slot not in awaited_slots),
        follows="" if followed is None else followed.id,
        prepared=state.prepared,
        update=state.sync.update if has_update else None,
        suspects=state.orders.suspects,
        wants_stop=state.wants_stop or (is_closing and state.shutdown.ends_job),
        wants_save=saves_asked if saves_asked > state.save.requests_met else 0,
        is_leaving=state.is_leaving,
        has_notice=state.shutdown.has_notice,
        is_closing=is_closing,
        is_complete=state.is_complete,
        has_saved=state.shutdown.has_saved_last,
        group=state.group.name,
        workers_group=state.group.workers_group,
        since_term=state.sync.since_term,
        is_fast=state.sync.is_standing,
        sees_joiner=state.orders.view.has_joiners and not state.is_roster_away,
        addresses=state.addresses,
    )
