"""One step of a job that syncs at every step. Its workers share the rows, and sum their gradients in place.

    fast      training -> voting, over the workers' group -> confirming -> committing
    careful   training -> voting, at the Lighthouse -> reducing -> confirming -> committing

A step is fast while the members stay the same. Its gradients leave during the backward pass, and its quorum
stands: the workers gather the same ballots among themselves, and run the same `verdict.decide` on them. That
keeps one history, because the workers are the parent's members, and a gather needs every one of them.

A careful step is a sync as `sync.py` has it. The Lighthouse lets joiners in, and each ballot has its sender's
own norm, which shows whose gradients are bad.

Each worker divides its loss by the tokens of all, and a sum in place that fails leaves nothing to send again.
So after a loss or an error the step is void. The replica votes at the Lighthouse with no update, and the
verdict has those who are left compute the step again, carefully.
"""

import math
from typing import assert_never

from msgspec.structs import replace

from torchtitan_monarch.ft.protocol import outliers
from torchtitan_monarch.ft.protocol import verdict as verdicts
from torchtitan_monarch.ft.protocol.messages import Ballot, Update, Workers
from torchtitan_monarch.ft.protocol.replica import actions, heal, retries, shutdown, sync
from torchtitan_monarch.ft.protocol.replica import effects as fx
from torchtitan_monarch.ft.protocol.replica import events as ev
from torchtitan_monarch.ft.protocol.replica.effects import Effects
from torchtitan_monarch.ft.protocol.replica.state import ROSTER_AWAY_SECONDS, ReplicaState, SyncInProgress
from torchtitan_monarch.ft.protocol.verdict import Verdict
from torchtitan_monarch.store import events

# With the roster away nobody is excused, and a GPU that waits for a peer must not be left to TorchTitan's
# watchdog, which ends a replica after 100 s.
_LONGEST_UNWATCHED_WAIT_SECONDS = 45.0

# Beginning a step


def begin_next(state: ReplicaState, effects: Effects, verdict: Verdict) -> None:
    """Begin the step after the commit that `verdict` has led to."""
    if state.sync.is_void:  # The replica has left its groups, and only a quorum can name new ones.
        vote_for_workers(state, effects)
        return
    staying = tuple(ballot for ballot in verdict.members if not ballot.is_leaving)
    is_steady = len(staying) == len(verdict.members) and not verdict.excluded
    is_fast = is_steady and not any(ballot.sees_joiner for ballot in staying)
    _become_training(state, effects, verdict.workers(staying, may_reuse_group=True), staying, is_fast=is_fast)


def vote_for_workers(state: ReplicaState, effects: Effects) -> None:
    """Vote before any work is done. The verdict says who shares the step."""
    state.sync = SyncInProgress(plan=state.rules.sync_after(state.copy.commit), is_void=True)
    sync.become_voting(state, effects, None)


def begin_again(state: ReplicaState, effects: Effects, verdict: Verdict) -> None:
    """Compute the step among the seated members of a quorum that could not commit it."""
    seated = tuple(ballot for ballot in verdict.members if ballot.has_seat)
    if len(seated) == 1 and _awaits_judgement(state):
        state.sync.is_void = True
        state.waits_for = "the roster's word on its data"
        actions.request_quorum(state, effects, actions.ASK_AGAIN_SECONDS)
        return
    if len(seated) == 1 and _must_save_first(state):
        _save_first(state, effects)
        return
    num_retries = state.sync.num_retries
    probed_at = state.sync.probed_at
    _become_training(state, effects, verdict.workers(seated, may_reuse_group=False), seated, is_fast=False)
    if num_retries:
        state.sync.num_retries = num_retries
        state.sync.probed_at = probed_at


def _become_training(
    state: ReplicaState, effects: Effects, workers: Workers, ballots: tuple[Ballot, ...], *, is_fast: bool
) -> None:
    actions.enter(state, "training")
    is_alone = len(ballots) == 1
    state.sync = SyncInProgress(
        plan=state.rules.sync_after(state.copy.commit),
        peers=ballots,
        probed_at=state.now,
        workers=workers,
        skips=state.orders.skips,
        since_term=state.quorum.term,
        is_fast=is_fast,
        awaits_counts=not is_alone,
    )
    state.group.workers_group = None if is_alone else workers.group
    effects.append(fx.Train(state.task, state.sync.plan, False, state.orders.skips, workers, is_fast))


def _awaits_judgement(state: ReplicaState) -> bool:
    """Return whether the roster may be about to skip the data. Short steps would use up their tries first."""
    past = state.past_syncs
    is_unjudged = past.rejection is not None and past.rejection != state.orders.judged
    return is_unjudged and state.now - past.rejected_at < ROSTER_AWAY_SECONDS


def _must_save_first(state: ReplicaState) -> bool:
    """Return whether the step has ended another replica's process, and could now take the last copy."""
    index = state.copy.index
    is_unsaved = index > max(state.save.saved, state.save.tried_as_precaution)
    return is_unsaved and state.orders.view.deadly_step == state.sync.plan.step


def _save_first(state: ReplicaState, effects: Effects) -> None:
    state.sync.is_void = True
    if state.copy.commit.digest is None:
        sync.check_digest(state, effects)  # The replica then votes again, and comes back here.
    else:
        shutdown.become_saving_as_precaution(state, effects)


# Training


def step_training(
    state: ReplicaState,
    event: ev.CountsExchanged | ev.Offered | ev.DataRanOut | ev.CollectiveFailed | ev.ReplicaTick,
    effects: Effects,
) -> None:
    """Wait for the trainer's answer, which comes even if the step has become void."""
    match event:
        case ev.ReplicaTick():
            _watch_workers(state, effects)
        case ev.CountsExchanged():
            state.sync.awaits_counts = False
        case ev.Offered() if not event.is_intact:
            heal.drop_corrupt_copy(state, effects)
        case ev.Offered():
            _take_offer(state, effects, event)
        case ev.DataRanOut():
            actions.withdraw(state, effects)
            sync.step_training(state, event, effects)
        case ev.CollectiveFailed():
            state.wait_began_at = state.now
            _vote_after_failure(state, effects, event)
        case _:
            assert_never(event)


def _watch_workers(state: ReplicaState, effects: Effects) -> None:
    """Give the step up as soon as it cannot be committed. On a GPU, a dead peer can hold up the passes."""
    step = state.sync
    if step.is_void:
        return
    # A careful step needs no group between the exchange of counts and its reduce, which can connect one.
    needs_groups = step.is_fast or step.awaits_counts
    if retries.abandon_if_peer_is_lost(state, effects, heeds_withdrawals=needs_groups):
        return
    if step.is_fast and not step.is_alone and state.orders.view.overdue == state.copy.index:
        retries.abandon_try(state, effects, "every replica has stalled, perhaps because it waits for another")
    elif step.awaits_counts:
        retries.probe_now_and_then(state, effects)


def _take_offer(state: ReplicaState, effects: Effects, offered: ev.Offered) -> None:
    step = state.sync
    if offered.digest is not None:
        state.copy.commit = replace(state.copy.commit, digest=offered.digest)
    update = offered.update
    if update is None or step.workers is None or step.is_void:
        sync.become_voting(state, effects, None)
        return
    update = replace(update, workers=verdicts.member_set_of(step.workers.members).check)
    if not step.is_fast:
        sync.become_voting(state, effects, update)
        return

    actions.enter(state, "voting")
    step.probed_at = state.now
    step.update = _with_last_norm(state, update)
    ballot = actions.cast_ballot(state)
    if not step.is_alone:
        effects.append(fx.GatherBallots(state.task, ballot))
    else:
        step_voting(state, ev.QuorumAnswered(state.task, (ballot,)), effects)


def _with_last_norm(state: ReplicaState, update: Update) -> Update:
    """A commit follows from its ballots alone, so each sum's norm gets into the history a step late."""
    return sync.with_usual_norms(state, replace(update, norms=(state.past_syncs.last_norm,)))


# Voting, in a standing quorum


def step_voting(
    state: ReplicaState, event: ev.QuorumAnswered | ev.CollectiveFailed | ev.ReplicaTick, effects: Effects
) -> None:
    """Wait for the workers' ballots. Any verdict but to commit this very sum is left to the Lighthouse."""
    match event:
        case ev.ReplicaTick():
            _watch_fast_peers(state, effects)
            if state.sync.is_void:
                retries.vote_again(state, effects)
        case ev.QuorumAnswered():
            verdict = sync.read_answer(state, event, effects)
            if verdict is None:
                return
            if verdict.action == "reduce" and len(verdict.members) == len(state.sync.peers):
                _become_confirming(state, effects, verdict)
            else:
                retries.abandon_try(state, effects, "the replicas differ on who is there, or on their state")
                retries.vote_again(state, effects)
        case ev.CollectiveFailed():
            _vote_after_failure(state, effects, event)
        case _:
            assert_never(event)


def _watch_fast_peers(state: ReplicaState, effects: Effects) -> None:
    """Void the step if the peers that it waits for are lost, or may be."""
    if state.sync.is_void or state.sync.is_alone or retries.abandon_if_peer_is_lost(state, effects):
        return
    if state.is_roster_away and state.waited_seconds > _LONGEST_UNWATCHED_WAIT_SECONDS:
        retries.abandon_try(state, effects, "a replica is late, and the roster is not there to say why")
    else:
        retries.probe_now_and_then(state, effects)


# Confirming a fast step


def _become_confirming(state: ReplicaState, effects: Effects, verdict: Verdict) -> None:
    actions.decide_on_checkpoint(state, effects, is_confirmed=True)
    sync.propose(state, verdict)
    state.phase = "confirming"
    effects.append(fx.ReduceAndConfirm(actions.new_task(state), verdict, state.member, state.sync.plan))


def step_confirming(
    state: ReplicaState, event: ev.Confirmed | ev.CollectiveFailed | ev.ReplicaTick, effects: Effects
) -> None:
    """Wait for the sum and the barrier.

    The replica casts no ballot before it has the answer. One that said "not prepared" while the device was
    passing the barrier would let the others make a second commit in this place.
    """
    match event:
        case ev.ReplicaTick():
            _watch_fast_peers(state, effects)
        case ev.Confirmed(norm=norm) if _is_usual(state, norm):
            _note_prepared(state, norm)
            sync.become_committing(state, effects)
        case ev.Confirmed():
            # Every member has the same norm, so nobody applies the sum, and the groups are still in step.
            detail = "the gradients are not finite or far larger than usual, or a replica has a flipped bit"
            effects.append(fx.LogEvent(events.SyncRetriedEvent(step=state.sync.plan.step, detail=detail)))
            state.sync.num_retries += 1
            state.sync.is_void = True
            retries.vote_again(state, effects)
        case ev.CollectiveFailed(held_norm=norm):
            # If its own norm is bad then so is the largest, and nobody has applied the sum.
            if norm is not None and _is_usual(state, norm):
                _note_prepared(state, norm)
            _vote_after_failure(state, effects, event)
        case _:
            assert_never(event)


def _is_usual(state: ReplicaState, norm: float) -> bool:
    """Judge a sum's norm by the first member's ballot, so that all judge alike."""
    if not math.isfinite(norm):
        return False
    update = state.sync.proposal.verdict.members[0].update
    usual_norm = update.usual_norms[0] if update else 0.0
    return not outliers.may_hold_outlier(norm, usual_norm, state.rules.outlier_factor)


def _note_prepared(state: ReplicaState, norm: float) -> None:
    state.sync.proposal = replace(state.sync.proposal, is_prepared=True)
    state.past_syncs.last_norm = norm


def _vote_after_failure(state: ReplicaState, effects: Effects, failed: ev.CollectiveFailed) -> None:
    if state.sync.is_void:  # The replica gave the step up, so the error says nothing new.
        retries.vote_again(state, effects)
    else:
        retries.retry_after(state, effects, failed)
