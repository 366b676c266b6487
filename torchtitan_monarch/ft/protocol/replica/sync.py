"""A sync, from one commit to the next.

    training -> voting -> reducing -> confirming -> committing -> training

The replica trains to the start of the sync and offers its update. It votes, which means that it sends the
Lighthouse a ballot, and gets every member's ballot back. `verdict.decide` tells all of them alike what
follows. They all-reduce their updates, pass a barrier, and only then apply the result.

A sync is retried and never skipped: after an error the replica votes again, with the same update. A joiner
takes the same path with no update, and begins in "joining" in place of "training".

`shared_step.py` has what differs with a sync at every step, where a retry computes the step again.
"""

from typing import assert_never

from msgspec.structs import replace

from torchtitan_monarch.ft.protocol import data_plan, outliers, spans
from torchtitan_monarch.ft.protocol import verdict as verdicts
from torchtitan_monarch.ft.protocol.messages import Failure, Rejection, Update
from torchtitan_monarch.ft.protocol.replica import actions, heal, retries, shared_step, shutdown
from torchtitan_monarch.ft.protocol.replica import effects as fx
from torchtitan_monarch.ft.protocol.replica import events as ev
from torchtitan_monarch.ft.protocol.replica.actions import ASK_AGAIN_SECONDS
from torchtitan_monarch.ft.protocol.replica.effects import Effects
from torchtitan_monarch.ft.protocol.replica.state import (
    HealInProgress,
    Proposal,
    ReplicaState,
    SyncInProgress,
)
from torchtitan_monarch.ft.protocol.schedule import crosses_multiple
from torchtitan_monarch.ft.protocol.verdict import Exclusion, Verdict
from torchtitan_monarch.store import events

_CHECK_AGAIN_SECONDS = 3.0
_MAX_REJECTIONS_IN_A_ROW = 3
_REJECTION = "its update is not finite, or far larger than usual"

# A reduce is late once it has taken both this long, and this many times as long as the last one.
_MIN_LATE_REDUCE_SECONDS = 2.0
_LATE_IN_REDUCES = 3


# Training and joining


def become_training(
    state: ReplicaState, effects: Effects, *, is_joining: bool = False, after: Verdict | None = None
) -> None:
    """Begin the sync that follows the replica's commit, or close if the job ends at that commit.

    `after` is the verdict that has led here, if any has.
    """
    parent = state.copy.base
    if parent.stops or parent.step >= parent.end_step(state.rules.total_steps):
        state.sync.abandon()
        if state.copy.is_whole:
            shutdown.become_closing(state, effects)
        else:
            heal.become_announcing(state, effects)
    elif is_joining or not state.rules.is_per_step:
        actions.enter(state, "joining" if is_joining else "training")
        state.sync = SyncInProgress(plan=state.rules.sync_after(parent))
        effects.append(fx.Train(state.task, state.sync.plan, is_joining, state.orders.skips))
    elif after is None:
        shared_step.vote_for_workers(state, effects)
    elif after.action == "resume":
        shared_step.begin_again(state, effects, after)
    else:
        shared_step.begin_next(state, effects, after)


def step_training(
    state: ReplicaState, event: ev.Offered | ev.DataRanOut | ev.ReplicaTick, effects: Effects
) -> None:
    """Wait for the trainer to offer its update. A joiner's trainer offers none."""
    match event:
        case ev.ReplicaTick():
            if _is_sync_overdue(state) and not state.sync.is_hurried:
                effects.append(fx.Hurry(state.task))
                state.sync.is_hurried = True
        case ev.Offered() if not event.is_intact:
            heal.drop_corrupt_copy(state, effects)
        case ev.Offered():
            become_voting(state, effects, event.update)
        case ev.DataRanOut():
            effects.append(fx.RewindToCommit())
            shutdown.end_job_at_commit(state)
            shutdown.become_closing(state, effects)
        case _:
            assert_never(event)


# Voting


def become_voting(state: ReplicaState, effects: Effects, update: Update | None) -> None:
    actions.enter(state, "voting")
    state.sync.update = None if update is None else with_usual_norms(state, update)
    actions.request_quorum(state, effects)


def step_voting(
    state: ReplicaState, event: ev.QuorumAnswered | ev.Checked | ev.ReplicaTick, effects: Effects
) -> None:
    """Vote until a quorum can act. A replica in "closing" votes in the same way, with no update."""
    match event:
        case ev.ReplicaTick():
            in_doubt = state.commit_in_doubt
            if in_doubt is not None and in_doubt == state.orders.decided:
                become_committing(state, effects)  # The roster knows that another member has applied it.
                return
            if _is_seated_without_lighthouse(state) and _is_check_overdue(state):
                actions.withdraw(state, effects)
                check_digest(state, effects)
            else:
                actions.request_again_if_overdue(state, effects)
            _train_on_if_commit_is_late(state, effects)
        case ev.QuorumAnswered():
            verdict = read_answer(state, event, effects)
            if verdict is not None:
                _act_on_verdict(state, verdict, effects)
        case ev.Checked() if not event.is_intact:
            heal.drop_corrupt_copy(state, effects)
        case ev.Checked():
            state.copy.commit = replace(state.copy.commit, digest=event.digest)
            state.copy.checked_at = state.now
            actions.request_quorum(state, effects)
        case _:
            assert_never(event)


def read_answer(state: ReplicaState, event: ev.QuorumAnswered, effects: Effects) -> Verdict | None:
    """Return the verdict on a quorum's ballots.

    Return None if the replica's own ballot did not count. The replica has then asked again or stood by.
    """
    quorum = state.quorum
    ballots = event.ballots or ()
    if not any(ballot.member == state.member and ballot.term == quorum.term for ballot in ballots):
        actions.request_again(state, effects, ASK_AGAIN_SECONDS)
        return None
    quorum.ballot = None
    quorum.lost_at = None
    quorum.term = max(ballot.term for ballot in ballots)

    present = verdicts.counted(ballots, state.rules.job)
    if all(ballot.member != state.member for ballot in present):
        # Only the roster's own word on others counts, but anyone may tell a replica that it is excused.
        state.roster.excused = state.roster.excused | {state.member.slot: state.member}
        heal.stand_by_as_stale(state, effects)
        return None
    if state.copy.is_whole:
        index = state.copy.index
        state.copy.others_renounced |= {ballot.member for ballot in present if ballot.renounced >= index}
    return verdicts.decide(ballots, state.rules)


def _act_on_verdict(state: ReplicaState, verdict: Verdict, effects: Effects) -> None:
    if any(ballot.member == state.member for ballot in verdict.followers):
        become_reducing(state, effects, verdict)
        return
    if state.copy.followed is not None:
        heal.seek_donors_in(state, verdict, effects)
        return
    if verdict.action == "split" and verdict.parent == state.copy.index:
        heal.renounce_seat(state, effects, "corrupt", verdict.parent)
        state.copy.is_disputed = True
        shutdown.become_parked(state, effects, Failure(cause="no_majority", detail=verdict.detail))
        return
    prepared = state.prepared
    if verdict.action == "adopt" and prepared is not None and prepared.id == verdict.adopted:
        become_committing(state, effects)
        return

    exclusion = verdict.excluded.get(state.member)
    if verdict.members or exclusion == "rejected":
        # The quorum has compared the digests of the last commit, which a checkpoint may be waiting for.
        actions.decide_on_checkpoint(state, effects, is_confirmed=exclusion in (None, "rejected"))

    if exclusion is not None:
        _act_on_exclusion(state, verdict, exclusion, effects)
    elif verdict.action == "reduce":
        become_reducing(state, effects, verdict)
    elif verdict.action == "close":
        shutdown.act_on_close_verdict(state, verdict, effects)
    elif verdict.action == "resume":
        _note_lost_workers(state, effects)
        effects.append(fx.RewindToCommit())
        become_training(state, effects, is_joining=not state.has_seat, after=verdict)
    else:
        _wait_and_vote_again(state, verdict, effects)


def _note_lost_workers(state: ReplicaState, effects: Effects) -> None:
    """Say why sound gradients are dropped. A replica that has voided its own step has said so already."""
    if state.sync.update is not None and not state.sync.is_void:
        detail = "another replica's share of the step is lost"
        effects.append(fx.LogEvent(events.SyncRetriedEvent(step=state.sync.plan.step, detail=detail)))
        state.sync.num_retries += 1


def _wait_and_vote_again(state: ReplicaState, verdict: Verdict, effects: Effects) -> None:
    state.waits_for = verdict.detail
    joiner_needs_digest = bool(verdict.excluded) and state.copy.commit.digest is None
    if joiner_needs_digest or _is_check_overdue(state):
        check_digest(state, effects)
        return
    has_news = verdicts.member_set_of(state.awaited) != state.quorum.last_awaited
    actions.request_quorum(state, effects, 0.0 if has_news else ASK_AGAIN_SECONDS)


def _act_on_exclusion(state: ReplicaState, verdict: Verdict, exclusion: Exclusion, effects: Effects) -> None:
    """Give up the seat and heal. If every update was rejected, all replicas repeat the round instead."""
    if exclusion == "corrupt":
        state.copy.outvoted = verdict.parent
        heal.drop_corrupt_copy(state, effects)
        return
    if exclusion == "rejected" and verdict.action == "resume":
        _note_rejected_data(state)
        _count_rejection(state, effects, f"{_REJECTION}, and no replica has a sound one")
        if state.phase != "parked":
            become_training(state, effects, after=verdict)
        return
    if exclusion == "rejected":
        _note_rejected_data(state)
    heal.renounce_seat(state, effects, exclusion, verdict.parent)
    if exclusion == "rejected":
        _count_rejection(state, effects, _REJECTION)
    if state.phase != "parked":
        heal.become_announcing(state, effects)


def _note_rejected_data(state: ReplicaState) -> None:
    """Tell the roster which rows gave the bad gradients. It skips them if they do so on another replica."""
    workers = state.sync.workers
    if workers is None or state.sync.update is None:
        return
    shared = data_plan.share_among(state.copy.commit, workers.slots, state.rules)
    pieces = shared.assignment.by_slot[state.member.slot].pieces
    data = state.sync.update.data if pieces is None else spans.joined(piece.span for piece in pieces)
    data = spans.without(data, state.sync.skips)
    last = state.past_syncs.rejection
    repeated = spans.overlap(last.data, data) if last is not None and len(workers.members) == 1 else ()
    state.past_syncs.rejected_at = state.now
    state.past_syncs.rejection = Rejection(
        step=state.sync.plan.step, data=repeated or data, is_repeated=bool(repeated)
    )


def _count_rejection(state: ReplicaState, effects: Effects, detail: str) -> None:
    """Drop the work behind a rejected update, and park if that keeps happening."""
    step = state.sync.plan.step
    effects.append(fx.LogEvent(events.UpdateRejectedEvent(step=step, detail=detail)))
    effects.append(fx.RewindToCommit(clears_optimizer=not state.rules.is_per_step))
    state.past_syncs.num_rejections += 1
    count = state.past_syncs.num_rejections
    if count >= _MAX_REJECTIONS_IN_A_ROW:
        advice = (
            f"{count} updates in a row were not finite or far larger than usual. Look at the data "
            "and the learning rate, or raise fault_tolerance.outlier_factor."
        )
        shutdown.become_parked(state, effects, Failure(cause="exception", detail=advice, step=step))


def with_usual_norms(state: ReplicaState, update: Update) -> Update:
    """Replace the trainer's guess at each fragment's usual norm with what earlier commits suggest."""
    references = state.copy.base.reference_norms
    fragments = state.sync.plan.fragments
    usual_norms = []
    for fragment, lr_sum, guess in zip(fragments, update.lr_sums, update.usual_norms, strict=True):
        reference = references.get(fragment)
        expected = 0.0 if reference is None else outliers.scaled(reference, lr_sum)
        usual_norms.append(expected or guess)
    return replace(update, usual_norms=tuple(usual_norms), job_size=state.orders.view.size)


def _is_seated_without_lighthouse(state: ReplicaState) -> bool:
    ballot = state.quorum.ballot
    return ballot is not None and ballot.has_seat and state.quorum.lost_at is not None


def _is_check_overdue(state: ReplicaState) -> bool:
    """Return whether a waiting replica should check its digest again.

    While nothing is committed, a copy can go bad unseen. The roster counts on this copy, and because of it
    would end other replicas that have a sound one.
    """
    last_sound_at = max(state.wait_began_at, state.copy.checked_at)
    return state.copy.is_whole and state.now - last_sound_at > _CHECK_AGAIN_SECONDS


def check_digest(state: ReplicaState, effects: Effects) -> None:
    """Have the tensors checked against their digest. The replica votes again once it has the result."""
    effects.append(fx.Check(actions.new_task(state)))


# Reducing and confirming


def propose(state: ReplicaState, verdict: Verdict) -> None:
    """Take up a verdict to reduce. The wait that began with the vote goes on."""
    sync = state.sync
    group = state.group
    state.waits_for = ""
    if not sync.has_proposal:
        sync.reducing_since = state.now
    if not sync.num_retries:
        sync.probed_at = state.now
    sync.proposal = Proposal(verdict, verdict.commit(state.copy.base, sync.plan, state.rules))
    sync.peers = verdict.group_ballots
    sync.is_void = False
    group.name = verdict.group
    if group.trouble is not None and group.trouble.members != verdict.member_set:
        group.trouble = None


def become_reducing(state: ReplicaState, effects: Effects, verdict: Verdict) -> None:
    propose(state, verdict)
    state.phase = "reducing"
    outer = state.sync.proposal.commit.outer
    effects.append(fx.Reduce(actions.new_task(state), verdict, state.member, state.sync.plan, outer))


def become_confirming(state: ReplicaState, effects: Effects) -> None:
    """Enter the barrier, so that nobody applies the result before all members hold it."""
    state.phase = "confirming"
    state.sync.proposal = replace(state.sync.proposal, is_prepared=True)
    task = actions.new_task(state)
    if state.sync.is_alone:
        become_committing(state, effects)
    else:
        effects.append(fx.Confirm(task))


def step_reducing(
    state: ReplicaState,
    event: ev.Reduced | ev.Confirmed | ev.CollectiveFailed | ev.ReplicaTick,
    effects: Effects,
) -> None:
    """Wait for the all-reduce and then for the barrier. If either fails or cannot complete, vote again."""
    match event:
        case ev.ReplicaTick():
            if retries.abandon_if_peer_is_lost(state, effects):
                retries.vote_again(state, effects)
            else:
                retries.probe_now_and_then(state, effects)
            _train_on_if_commit_is_late(state, effects)
        case ev.Reduced():
            become_confirming(state, effects)
        case ev.Confirmed():
            become_committing(state, effects)
        case ev.CollectiveFailed():
            retries.retry_after(state, effects, event)
        case _:
            assert_never(event)


# Committing


def become_committing(state: ReplicaState, effects: Effects) -> None:
    """Have the trainer apply the prepared commit, which every member is now known to hold."""
    sync = state.sync
    is_adopted = state.phase != "confirming"
    if is_adopted and not state.sync.is_alone:
        actions.withdraw(state, effects)
    actions.enter(state, "committing")
    state.past_syncs.reduce_seconds = state.now - sync.reducing_since
    state.shutdown.ends_job = sync.proposal.verdict.ends_job
    commit = sync.proposal.commit
    is_digest_due = commit.step % state.rules.digest_steps == 0
    # The steps of a standing quorum never wait for the device. Their digests may come with the next offer.
    needs_digest = _is_digest_needed(state) or (is_digest_due and not sync.is_standing)
    wants_digest = is_digest_due and not needs_digest
    effects.append(fx.Apply(state.task, commit, needs_digest, sync.num_retries, wants_digest))


def step_committing(state: ReplicaState, event: ev.Applied, effects: Effects) -> None:
    """Take the applied commit as the replica's copy. Then close, leave or train on, and perhaps save."""
    verdict = state.sync.proposal.verdict
    state.group.forget_trouble()
    if state.copy.followed is not None:
        heal.fetch_the_rest(state, verdict, effects)
        return

    commit = replace(state.sync.proposal.commit, digest=event.digest)
    is_save_due = _is_save_due(state)
    update = state.sync.update
    if update is None:
        effects.append(fx.RewindToCommit())  # A joiner starts from the commit, and at its assigned data.
    else:
        state.past_syncs.num_rejections = 0
        state.past_syncs.rejection = None
        if update.new_tokens:
            state.past_syncs.progress_step = commit.step
    if verdict.writer == state.member:
        effects += map(fx.LogEvent, data_plan.news_of_batch(state.copy.base, commit, state.rules.data_spec))
    state.copy.replace_with(commit)
    state.heal = HealInProgress(is_needed=False)
    state.save.requests_met = max(state.save.requests_met, verdict.wants_save)

    may_copy = _may_take_copy(verdict, update)
    if commit.stops or state.is_complete:
        if may_copy:
            shutdown.prepare_hand_over(state, verdict, effects, is_save_due=is_save_due)
        shutdown.become_closing(state, effects)
        return
    if may_copy and (is_save_due or verdict.is_copy_due):
        effects.append(fx.TakeCopy(commit, is_urgent=is_save_due))
    if is_save_due and verdict.writer == state.member:
        effects.append(fx.Snapshot(commit))
        state.save.pending = commit.commit_index
        state.save.begun = commit.commit_index
    has_said_it_leaves = any(each.is_leaving and each.member == state.member for each in verdict.members)
    if has_said_it_leaves and not commit.is_winding_up:
        actions.decide_on_checkpoint(state, effects, is_confirmed=True)
        detail = f"it had notice, and left at step {commit.step} with its work committed"
        shutdown.become_parked(state, effects, Failure(cause="preempted", detail=detail))
        return
    become_training(state, effects, after=verdict)


def _may_take_copy(verdict: Verdict, own: Update | None) -> bool:
    """A joiner has not said whether it can take a memory copy, and tries to if any other member can."""
    updates = verdict.updates.values() if own is None else [own]
    return any(update.memory_copy != "unable" for update in updates)


def _is_save_due(state: ReplicaState) -> bool:
    """Return whether the proposed commit gets a checkpoint. The replica must still hold its parent."""
    proposal = state.sync.proposal
    if proposal.verdict.wants_save:
        return True
    interval = state.rules.save_steps
    if interval <= 0:
        return False
    parent_step = state.copy.base.step
    if state.rules.saves_first_commit and parent_step == 0:
        return True
    return crosses_multiple(parent_step, proposal.commit.step, interval)


def _is_digest_needed(state: ReplicaState) -> bool:
    """Return whether a checkpoint or a joiner will need the proposed commit's digest."""
    proposal = state.sync.proposal
    # A finite stream's last commit is known only once its data has been read.
    has_ended = proposal.commit.step >= proposal.commit.end_step(state.rules.total_steps)
    will_be_saved = _is_save_due(state) or proposal.commit.stops or state.sync.plan.is_last or has_ended
    return will_be_saved or proposal.verdict.has_joiners


# Uneven rounds
#
# A replica that is behind offers what it has, and a replica whose commit is late trains on. Both change the
# result, so both need evidence of a fault. The ordinary jitter of a healthy job is none.


def spare_steps(state: ReplicaState) -> int:
    """Return how many steps past the sync's end the replica may take while it waits for the commit."""
    update = state.sync.update
    if update is None or not state.copy.is_whole:
        return 0
    if state.sync.is_hurried:  # It would only be late again.
        return 0
    if state.wants_stop or state.is_leaving or update.wants_end:
        return 0
    return state.rules.spare_steps(state.copy.commit, state.sync.plan)


def _train_on_if_commit_is_late(state: ReplicaState, effects: Effects) -> None:
    if state.sync.is_training_on or not state.rules.has_uneven_rounds:
        return
    num_steps = spare_steps(state)
    if num_steps and (_is_sync_overdue(state) or _have_members_changed(state) or _is_reduce_late(state)):
        effects.append(fx.TrainOn(state.sync.plan.step + num_steps))
        state.sync.is_training_on = True


def _is_sync_overdue(state: ReplicaState) -> bool:
    """Return whether the roster has said that this sync waits only for replicas that are slow or stalled."""
    is_named = state.copy.is_whole and state.orders.view.overdue == state.copy.index
    return state.rules.has_uneven_rounds and is_named


def _has_lost_a_member(state: ReplicaState) -> bool:
    return len(state.awaited) < len(state.copy.commit.members)


def _have_members_changed(state: ReplicaState) -> bool:
    """The Lighthouse takes time to give up on a replica, and a new process group takes time to connect."""
    is_regrouping = state.sync.has_proposal and state.sync.proposal.verdict.is_regrouping(state.copy.commit)
    return is_regrouping or _has_lost_a_member(state)


def _is_reduce_late(state: ReplicaState) -> bool:
    usual_seconds = state.past_syncs.reduce_seconds
    if not state.sync.has_proposal or usual_seconds is None:
        return False
    limit = max(_MIN_LATE_REDUCE_SECONDS, _LATE_IN_REDUCES * usual_seconds)
    return state.now - state.sync.reducing_since > limit
