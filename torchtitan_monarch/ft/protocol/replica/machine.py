"""One step of a replica's machine, and the rules that hold in every phase."""

from typing import assert_never

from torchtitan_monarch.ft.protocol.ledger import NO_COMMIT
from torchtitan_monarch.ft.protocol.messages import Failure, Orders, Phase, Status
from torchtitan_monarch.ft.protocol.replica import actions, heal, retries, shared_step, shutdown, sync
from torchtitan_monarch.ft.protocol.replica import effects as fx
from torchtitan_monarch.ft.protocol.replica import events as ev
from torchtitan_monarch.ft.protocol.replica.effects import Effects
from torchtitan_monarch.ft.protocol.replica.state import COLLECTIVE_PHASES, UNASSIGNED, ReplicaState

# With the roster given up, the members have this long to reach a sync and stop together.
_STOP_TOGETHER_SECONDS = 20.0
# A replica that has to park gives a commit, or a cancelled fetch, this long to finish.
_FINISH_SECONDS = 10.0
# A request that was sent before the heartbeats failed may be lost, or its answer may be on the way.
_ANSWER_SECONDS = 2.0
# After waiting this long for a quorum, a replica tells a new roster whom it waits for.
_HELD_UP_SECONDS = 2.0

_TICK = ev.ReplicaTick()
_ROSTER_LOST = Failure(cause="outage", detail="The controller is gone, so the replicas have saved and ended.")

_BALLOT_PHASES: tuple[Phase, ...] = ("announcing", "voting", "closing")
# A replica in these phases acts as a member, and must stop as soon as it learns that it is none.
_MEMBER_PHASES: tuple[Phase, ...] = (*_BALLOT_PHASES, *COLLECTIVE_PHASES, "joining", "training")
_HEARTBEAT_PHASES: tuple[Phase, ...] = (*_MEMBER_PHASES, "restoring", "committing", "saving")
_WAITS: dict[Phase, str] = {
    "standby": "a donor",
    "restoring": "a checkpoint to load",
    "announcing": "a quorum",
    "fetching": "a donor's state",
    "voting": "a quorum",
    "reducing": "an all-reduce",
    "confirming": "an all-reduce",
    "closing": "a quorum",
    "saving": "the last checkpoint to be written",
    "rescuing": "the last copy to be written",
}


def step(state: ReplicaState, event: ev.ReplicaEvent, now: float) -> tuple[ReplicaState, Effects]:
    """Return the state after `event`, and the effects to carry out in order. `state` is left as it is.

    The roster's orders and the clock are facts, and not events to react to. So after every event, the
    phase that the replica is then in gets a tick, on which it acts on those facts.
    """
    state = state.copy_at(now)
    effects: Effects = []
    is_late_result = isinstance(event, ev.TaskResult) and event.task != state.task
    if not is_late_result:
        _take_event(state, event, effects)
    if _interrupt_phase(state, effects):
        _tick_phase(state, effects)
    _choose_lighthouse(state, effects)
    _report_status(state, effects)
    return state, effects


def _take_event(state: ReplicaState, event: ev.ReplicaEvent, effects: Effects) -> None:
    match event:
        # These can come in any phase.
        case ev.ReplicaTick():
            pass
        case ev.OrdersReceived(orders):
            _take_orders(state, orders)
        case ev.RosterDied():
            _give_up_on_roster(state)
        case ev.PreemptionNoticed():
            state.shutdown.has_notice = True
        case ev.Crashed(failure):
            if state.phase not in ("parked", "rescuing", "ended"):
                shutdown.become_parked(state, effects, failure)
        case ev.HeartbeatChanged(is_answered):
            _note_heartbeats(state, is_answered)
        case ev.Probed(unreachable):
            retries.note_unreachable(state, unreachable)
        case ev.Published(commit_index, saved_step):
            if commit_index > state.save.saved:
                state.save.saved = commit_index
                state.save.saved_step = saved_step
        case ev.SaveFailed(unsaved):
            state.save.unsaved = unsaved

        # Each of these is the result of the last task, and goes to the phase that gave the task.
        case ev.EpochOpened():
            heal.step_restoring(state, event, effects)
        case ev.QuorumAnswered() if state.phase == "announcing":
            heal.step_announcing(state, event, effects)
        case ev.Fetched():
            heal.step_fetching(state, event, effects)
        case ev.Offered() | ev.DataRanOut() | ev.CollectiveFailed() if state.is_worker:
            shared_step.step_training(state, event, effects)
        case ev.CountsExchanged():
            shared_step.step_training(state, event, effects)
        case ev.QuorumAnswered() | ev.CollectiveFailed() if (
            state.phase == "voting" and state.sync.is_standing
        ):
            shared_step.step_voting(state, event, effects)
        case ev.Confirmed() | ev.CollectiveFailed() if state.sync.is_fast:
            shared_step.step_confirming(state, event, effects)
        case ev.Offered() | ev.DataRanOut():
            sync.step_training(state, event, effects)
        case ev.QuorumAnswered() | ev.Checked():
            sync.step_voting(state, event, effects)
        case ev.Reduced() | ev.Confirmed() | ev.CollectiveFailed():
            sync.step_reducing(state, event, effects)
        case ev.Applied():
            sync.step_committing(state, event, effects)
        case ev.Examined():
            shutdown.step_parked(state, event, effects)
        case ev.Saved() if state.phase == "rescuing":
            shutdown.step_rescuing(state, event, effects)
        case ev.Saved():
            shutdown.step_saving(state, event, effects)
        case _:
            assert_never(event)


def _tick_phase(state: ReplicaState, effects: Effects) -> None:
    match state.phase:
        case "standby":
            heal.step_standby(state, effects)
        case "announcing":
            heal.step_announcing(state, _TICK, effects)
        case "fetching":
            heal.step_fetching(state, _TICK, effects)
        case "training" if state.is_worker:
            shared_step.step_training(state, _TICK, effects)
        case "voting" if state.sync.is_standing:
            shared_step.step_voting(state, _TICK, effects)
        case "confirming" if state.sync.is_fast:
            shared_step.step_confirming(state, _TICK, effects)
        case "training":
            sync.step_training(state, _TICK, effects)
        case "voting" | "closing":
            sync.step_voting(state, _TICK, effects)
        case "reducing" | "confirming":
            sync.step_reducing(state, _TICK, effects)
        case "parked":
            shutdown.step_parked(state, _TICK, effects)
        case "restoring" | "joining" | "committing" | "saving" | "rescuing" | "ended":
            pass  # These only wait for their task's result.
        case _:
            assert_never(state.phase)


def _take_orders(state: ReplicaState, orders: Orders) -> None:
    roster = state.roster
    view = orders.view
    is_same_roster = orders.roster == roster.orders.roster
    if is_same_roster and orders.serial <= roster.orders.serial:
        roster.heard_at = state.now
        return
    if orders.is_renewal:  # It is late, and from a roster that has been replaced.
        return
    if not is_same_roster:
        if roster.orders.roster:
            roster.was_replaced = True
            state.save.requests_met = 0  # Each roster counts its requests from the start.
        else:
            state.save.requests_met = view.saves_asked
    roster.orders = orders
    roster.heard_at = state.now
    roster.epoch = max(roster.epoch, view.epoch)

    excused = {slot: member for slot, member in view.excused.items() if not state.is_excused(member)}
    if not view.epoch or view.epoch < roster.epoch:
        # A roster that does not know where the job stands cannot let this replica go on without others.
        # It can still take this replica's own seat.
        excused = {slot: member for slot, member in excused.items() if slot == state.member.slot}
    if excused:
        roster.excused = roster.excused | excused


def _give_up_on_roster(state: ReplicaState) -> None:
    if not state.has_given_up_on_roster:
        state.roster.given_up_at = state.now


def _note_heartbeats(state: ReplicaState, is_answered: bool) -> None:
    quorum = state.quorum
    if not is_answered and quorum.lost_at is None:
        quorum.lost_at = state.now
    elif is_answered and quorum.lost_at is not None:
        quorum.lost_at = None
        quorum.ask_again_at = state.now + _ANSWER_SECONDS


def _interrupt_phase(state: ReplicaState, effects: Effects) -> bool:
    """End, park or unseat the replica if it must be. Return whether the phase that results gets its tick."""
    orders = state.orders
    if orders.is_disputed:
        state.copy.is_disputed = True
    if state.phase == "ended" or (state.phase == "rescuing" and orders.quit is None):
        return False
    if state.is_roster_away and state.now - state.roster.heard_at > state.rules.outage_seconds:
        _give_up_on_roster(state)

    if orders.quit is not None:
        is_stop = orders.quit.cause == "preempted"
        shutdown.become_ended(state, effects, "stopped" if is_stop else "failed", orders.quit)
        return False
    if orders.view.ending is not None and state.phase != "saving":
        shutdown.become_ended(state, effects, orders.view.ending, ends_job=True)
        return False

    reason_to_park = None if state.phase == "parked" else _reason_to_park(state)
    if reason_to_park is not None:
        if state.phase == "fetching":
            heal.cancel_fetch(state, effects)
            if state.now - state.heal.cancelled_at < _FINISH_SECONDS:
                return False  # Only the fetch's result tells whether the replica holds a whole copy.
        shutdown.become_parked(state, effects, reason_to_park)
    elif state.phase in _MEMBER_PHASES and _is_left_behind(state):
        heal.stand_by_as_stale(state, effects)
    return True


def _reason_to_park(state: ReplicaState) -> Failure | None:
    if state.orders.rescue or state.orders.examine:
        if state.phase == "committing" and state.waited_seconds < _FINISH_SECONDS:
            return None  # Otherwise the commit would be applied and recorded, and its parent saved.
        return Failure(cause="rescue", detail="the roster had it save and end")
    if state.phase == "saving":
        return None
    is_healing = state.heal.is_needed
    if state.is_leaving and is_healing and state.phase not in (*COLLECTIVE_PHASES, "committing"):
        return Failure(cause="preempted", detail="it had notice before it had joined")
    given_up_at = state.roster.given_up_at
    if given_up_at is not None and (is_healing or state.now - given_up_at > _STOP_TOGETHER_SECONDS):
        return _ROSTER_LOST
    return None


def _is_left_behind(state: ReplicaState) -> bool:
    """Return whether the replica is excused, or acts in an older epoch than the roster has opened."""
    if not state.is_admitted:
        return True
    if state.phase == "announcing":
        return heal.epoch_to_open(state) is not None
    base = state.copy.base.commit_index
    return base != NO_COMMIT and base.epoch < state.roster.epoch


def _choose_lighthouse(state: ReplicaState, effects: Effects) -> None:
    """Start, move or stop the heartbeats. A ballot that waits at the old Lighthouse is cast again."""
    lighthouse = _wanted_lighthouse(state)
    quorum = state.quorum
    if lighthouse == quorum.lighthouse:
        return
    has_just_asked = any(isinstance(effect, fx.RequestQuorum) for effect in effects)
    if quorum.ballot is not None and not has_just_asked:
        actions.request_again(state, effects)
    effects.insert(0, fx.SendHeartbeats(lighthouse))
    quorum.lighthouse = lighthouse
    quorum.lost_at = None


def _wanted_lighthouse(state: ReplicaState) -> str | None:
    """Return the Lighthouse whose quorums should wait for this replica, if any should."""
    is_fetching_in_quorum = state.phase == "fetching" and state.fetches_in_quorum
    if state.phase not in _HEARTBEAT_PHASES and not is_fetching_in_quorum:
        return None
    if state.phase == "committing" and not state.is_admitted:
        return None  # The trainer may be hung in the steps before the commit.
    if state.sync.is_standing:
        return None  # If this replica dies, the others' quorum need not wait for its heartbeats to time out.
    spare = state.copy.commit.lighthouse
    if state.is_roster_away and spare:
        return spare
    return state.orders.view.lighthouse


def _report_status(state: ReplicaState, effects: Effects) -> None:
    """Report at once if the roster may need to act on a change, and otherwise once in each pulse."""
    roster = state.roster
    news = (
        state.member,
        state.copy.index,
        state.copy.digest,
        state.copy.renounced,
        roster.orders.roster,
        roster.orders.serial,
        roster.refusal,
        state.offers_hand_over,
        state.commit_in_doubt,
        state.quorum.withdrawn_term,
        state.group.trouble,
        state.past_syncs.rejection,
        state.save.saved,
        state.save.unsaved,
        state.shutdown.failure,
        state.shutdown.ending,
        state.phase if state.heal.is_needed else None,
        state.rules.has_uneven_rounds and state.phase == "training",
    )
    if news == roster.reported and state.now - roster.reported_at < state.rules.pulse_seconds:
        return
    effects.append(fx.ReportStatus(_status_of(state)))
    roster.reported = news
    roster.reported_at = state.now


def _status_of(state: ReplicaState) -> Status:
    copy = state.copy
    roster = state.roster
    save = state.save
    plan = state.sync.plan
    lost_at = state.quorum.lost_at
    usual_wait = _WAITS.get(state.phase, "")
    if state.is_worker and state.sync.awaits_counts:
        usual_wait = "the other replicas to begin the step"
    elif state.phase == "voting" and state.sync.is_standing:
        usual_wait = "the other replicas to finish the step"
    followed = NO_COMMIT if copy.followed is None else copy.followed.commit_index
    is_still_unsaved = save.unsaved is not None and save.unsaved.commit_index > save.saved
    is_held_up = state.phase in _BALLOT_PHASES and state.waited_seconds > _HELD_UP_SECONDS
    roster_may_lack_members = (roster.was_replaced and is_held_up) or not roster.orders.view.epoch
    return Status(
        phase=state.phase,
        member=None if state.member == UNASSIGNED else state.member,
        roster=roster.orders.roster,
        serial=roster.orders.serial,
        sent_at=state.now,
        addresses=state.addresses,
        commit_index=copy.index,
        newest_seen=max(copy.renounced, followed),
        commit_id=copy.commit.id,
        digest=copy.digest,
        is_original_copy=_is_original_copy(state),
        is_disputed=copy.is_disputed,
        outvoted=copy.outvoted,
        step=copy.commit.step,
        has_seat=state.has_seat,
        is_used=copy.is_used,
        progress_step=state.past_syncs.progress_step,
        num_skipped=copy.commit.num_skipped,
        doubt=state.commit_in_doubt,
        withdrawn=state.quorum.withdrawn_term,
        saved=save.saved,
        saved_step=save.saved_step,
        discarded=save.discarded,
        unsaved=save.unsaved if is_still_unsaved else None,
        last_epoch=max(roster.claimed_epoch, roster.epoch),
        refusal=roster.refusal,
        offers_hand_over=state.offers_hand_over,
        waited_seconds=state.waited_seconds if usual_wait else 0.0,
        waits_for=(state.waits_for or usual_wait) if usual_wait else "",
        spare_steps=plan.step - plan.start + sync.spare_steps(state),
        lighthouse_lost_seconds=0.0 if lost_at is None else state.now - lost_at,
        failed_fetches=state.heal.num_failures,
        last_fetch=state.heal.last_fetch,
        trouble=state.group.trouble,
        rejection=state.past_syncs.rejection,
        failure=state.shutdown.failure,
        ending=state.shutdown.ending,
        ends_job=state.shutdown.ends_job,
        inherited=tuple(roster.excused.values()) if roster.was_replaced else (),
        awaited=tuple(state.awaited) if roster_may_lack_members else (),
    )


def _is_original_copy(state: ReplicaState) -> bool:
    """Return whether these processes helped to make their commit, in this turn or in an earlier one."""
    own = state.member
    return any(each.slot == own.slot and each.attempt == own.attempt for each in state.copy.commit.members)
