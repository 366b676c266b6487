"""How a replica ends without losing the last copy of the model.

    closing -> saving -> closing -> ended      with the others, at the last step or at a stop
    parked -> rescuing -> parked -> ended      alone, after an error or a notice

Closing replicas vote as in a sync (`sync.step_voting`), so their copies are compared once more. One of them
then writes the last checkpoint, and all end when its ballot says that it has. A lone replica that only makes
way for another first offers the roster a memory copy instead.

A parked replica trains no more, but keeps its state until that is known not to be the last copy.
"""

from typing import assert_never

from msgspec.structs import replace

from torchtitan_monarch.ft.protocol.ledger import NO_COMMIT
from torchtitan_monarch.ft.protocol.messages import Ending, Failure, Unsaved
from torchtitan_monarch.ft.protocol.replica import actions, shared_step
from torchtitan_monarch.ft.protocol.replica import effects as fx
from torchtitan_monarch.ft.protocol.replica import events as ev
from torchtitan_monarch.ft.protocol.replica.actions import ASK_AGAIN_SECONDS
from torchtitan_monarch.ft.protocol.replica.effects import Effects
from torchtitan_monarch.ft.protocol.replica.state import NO_COPY, HealInProgress, ReplicaState
from torchtitan_monarch.ft.protocol.verdict import Verdict

_MAX_WRITERS = 16
_SAVE_AGAIN_SECONDS = 5.0
_RESCUE_STAGGER_SECONDS = 3.0
# The roster gives a replica that it cannot reach only so long to save.
_LONGEST_STAGGER_SECONDS = 45.0


# Closing


def end_job_at_commit(state: ReplicaState) -> None:
    """Note that the commit that the replica holds is the job's last, because the data has run out."""
    commit = state.copy.commit
    state.copy.commit = replace(commit, data_end_step=commit.step)


def prepare_hand_over(state: ReplicaState, verdict: Verdict, effects: Effects, *, is_save_due: bool) -> None:
    """Copy the last commit to memory, if the members leave and the job goes on without them."""
    is_job_over = verdict.wants_stop or state.is_complete
    if is_job_over or (verdict.ends_job and not state.rules.can_restart):
        return
    commit = state.copy.commit
    effects.append(fx.TakeCopy(commit, is_urgent=True))
    owes_checkpoint = is_save_due or state.save.may_be_writing
    if len(commit.members) == 1 and not owes_checkpoint:
        state.shutdown.hand_over = commit.commit_index


def become_closing(state: ReplicaState, effects: Effects) -> None:
    """Check the copy against its digest. The replica votes once it has the result."""
    actions.enter(state, "closing")
    state.sync.abandon()
    effects.append(fx.Check(state.task))


def act_on_close_verdict(state: ReplicaState, verdict: Verdict, effects: Effects) -> None:
    """Take the next step towards the job's last checkpoint, after a quorum in which someone was closing."""
    shutdown = state.shutdown
    shutdown.ends_job = shutdown.ends_job or verdict.ends_job
    if not state.is_complete and any(ballot.is_complete for ballot in verdict.members):
        end_job_at_commit(state)
    commit = state.copy.commit

    if state.phase != "closing":
        effects.append(fx.RewindToCommit())
        become_closing(state, effects)
        return
    if any(ballot.has_saved for ballot in verdict.members):
        state.save.note_on_disk(commit)
        ending: Ending = "completed" if state.is_complete else "stopped"
        ends_job = shutdown.ends_job or state.is_complete
        become_ended(state, effects, ending, has_written=shutdown.has_saved_last, ends_job=ends_job)
        return

    if state.offers_hand_over and not state.orders.must_save and not state.is_roster_away:
        state.waits_for = "its memory copy to reach the hosts that stay"
        actions.request_quorum(state, effects, ASK_AGAIN_SECONDS)
        return

    writers = [ballot.member for ballot in verdict.members if ballot.is_closing][:_MAX_WRITERS]
    if verdict.writer == state.member:
        become_saving(state, effects, len(writers))
        return
    if state.member in writers and shutdown.helped_save != commit.commit_index:
        effects.append(fx.HelpSave(commit, state.is_complete, writers.index(state.member), len(writers)))
        shutdown.helped_save = commit.commit_index
    state.waits_for = "the last checkpoint to be written"
    actions.request_quorum(state, effects, ASK_AGAIN_SECONDS)


# Saving


def become_saving(state: ReplicaState, effects: Effects, num_writers: int) -> None:
    actions.enter(state, "saving")
    state.shutdown.hand_over = NO_COMMIT
    state.shutdown.is_precaution = False
    effects.append(fx.SaveLast(state.task, state.copy.commit, state.is_complete, num_writers=num_writers))


def become_saving_as_precaution(state: ReplicaState, effects: Effects) -> None:
    """Save the last copy before a step that might end this process. The replica tries that only once."""
    state.save.tried_as_precaution = state.copy.index
    state.sync.abandon()
    become_saving(state, effects, num_writers=1)
    state.shutdown.is_precaution = True


def step_saving(state: ReplicaState, event: ev.Saved, effects: Effects) -> None:
    """Tell the others that the last checkpoint is written, or try to write it again."""
    if state.shutdown.is_precaution and not event.is_hopeless:
        commit = state.copy.commit
        if event.problem:
            state.save.unsaved = Unsaved(
                commit_index=commit.commit_index, step=commit.step, detail=event.problem
            )
        else:
            state.save.note_on_disk(commit)
        shared_step.vote_for_workers(state, effects)
    elif not event.problem:
        actions.enter(state, "closing")
        state.shutdown.has_saved_last = True
        actions.request_quorum(state, effects)
    elif event.is_hopeless:
        _set_aside_or_drop(state, effects, event.problem)
    elif _wait_for_storage(state, effects, event.problem):
        task = actions.new_task(state)
        effects.append(fx.SaveLast(task, state.copy.commit, state.is_complete, _SAVE_AGAIN_SECONDS))


def _set_aside_or_drop(state: ReplicaState, effects: Effects, problem: str) -> None:
    """Handle a copy that the job's history cannot take, however often the replica tries."""
    become_parked(state, effects, Failure(cause="exception", detail=f"Its state cannot be saved: {problem}"))
    if state.shutdown.sets_aside:
        state.copy.commit = NO_COPY
        state.heal = HealInProgress(reason="corrupt")
    else:  # The copy may be sound, and only its epoch over.
        state.shutdown.sets_aside = True
        become_rescuing(state, effects, 0.0)


def _wait_for_storage(state: ReplicaState, effects: Effects, problem: str) -> bool:
    """Note a failed write, and return whether to try again. Past the outage timeout the replica parks."""
    commit = state.copy.commit
    state.save.unsaved = Unsaved(commit_index=commit.commit_index, step=commit.step, detail=problem)
    if state.waited_seconds > state.rules.outage_seconds:
        detail = f"The checkpoint of step {commit.step} could not be written: {problem}"
        state.shutdown.failure = None  # The lost work matters more than any earlier reason to park.
        state.shutdown.has_tried_rescue = True
        become_parked(state, effects, Failure(cause="fatal", detail=detail))
        return False
    state.waits_for = f"storage that takes the checkpoint of step {commit.step} ({problem})"
    return True


# Parked


def become_parked(state: ReplicaState, effects: Effects, failure: Failure) -> None:
    if state.phase == "fetching":
        effects.append(fx.Cancel(state.task))
        state.copy.commit = NO_COPY  # The fetch may have begun to overwrite it.
    elif state.phase == "committing":
        effects.append(fx.Cancel(state.task))  # A commit that the trainer applied later would go unreported.
    actions.drop_work_under_way(state, effects)
    actions.enter(state, "parked")
    state.shutdown.failure = state.shutdown.failure or failure


def step_parked(state: ReplicaState, event: ev.Examined | ev.ReplicaTick, effects: Effects) -> None:
    """Save, report a digest or end, as the roster orders.

    Only the roster knows whether this is the last copy. While the roster is away, assume that it is.
    """
    match event:
        case ev.ReplicaTick():
            orders = state.orders
            shutdown = state.shutdown
            is_unsaved = state.save.saved < state.copy.index
            may_rescue = is_unsaved and not shutdown.has_tried_rescue
            lacks_digest = state.copy.is_whole and state.copy.digest is None
            if may_rescue and orders.rescue:
                become_rescuing(state, effects, 0.0)
            elif may_rescue and state.is_roster_away:
                become_rescuing(state, effects, _rescue_delay_seconds(state))
            elif orders.examine and lacks_digest and not shutdown.is_examining:
                effects.append(fx.Examine(actions.new_task(state), state.copy.index))
                shutdown.is_examining = True
            elif _must_end_itself(state):
                failure = shutdown.failure
                is_blameless = failure is not None and failure.cause in ("outage", "preempted")
                ending: Ending = "stopped" if is_blameless and not is_unsaved else "failed"
                become_ended(state, effects, ending, failure, has_written=shutdown.has_tried_rescue)
        case ev.Examined():
            state.copy.examined_digest = event.digest
        case _:
            assert_never(event)


def _must_end_itself(state: ReplicaState) -> bool:
    """A controller that is only away will end the process itself, and needs to hear the cause first."""
    return state.has_given_up_on_roster or (state.is_roster_away and not state.rules.can_restart)


def _rescue_delay_seconds(state: ReplicaState) -> float:
    """With no roster to choose a writer, each member gives those before it time to write."""
    members = state.copy.commit.members
    place = members.index(state.member) if state.member in members else len(members)
    return place * min(_RESCUE_STAGGER_SECONDS, _LONGEST_STAGGER_SECONDS / len(members))


# Rescuing


def become_rescuing(state: ReplicaState, effects: Effects, delay_seconds: float) -> None:
    """Begin a try at saving the copy. All tries count as one wait, which the outage timeout bounds."""
    shutdown = state.shutdown
    state.phase = "rescuing"
    if not shutdown.has_tried_rescue:
        state.wait_began_at = state.now
    shutdown.has_tried_rescue = True
    shutdown.sets_aside = shutdown.sets_aside or state.copy.is_disputed
    effects.append(fx.Rescue(actions.new_task(state), delay_seconds, shutdown.sets_aside))


def step_rescuing(state: ReplicaState, event: ev.Saved, effects: Effects) -> None:
    """Park again once the copy is on disk, or try to write it again."""
    if not event.problem:
        state.phase = "parked"
        if state.shutdown.sets_aside:  # The copy is safe, and nobody may go on from it.
            state.copy.commit = NO_COPY
            state.heal = HealInProgress(reason="stale")
        else:
            state.save.note_on_disk(state.copy.commit)
    elif event.is_hopeless:
        _set_aside_or_drop(state, effects, event.problem)
    elif _wait_for_storage(state, effects, event.problem):
        become_rescuing(state, effects, _SAVE_AGAIN_SECONDS)


# Ended


def become_ended(
    state: ReplicaState,
    effects: Effects,
    ending: Ending,
    failure: Failure | None = None,
    *,
    has_written: bool = False,
    ends_job: bool = False,
) -> None:
    """Enter the last phase, in which the replica does nothing but report its status."""
    if state.phase == "fetching":
        effects.append(fx.Cancel(state.task))
    actions.drop_work_under_way(state, effects)
    closes_epoch = state.roster.epoch if ends_job else 0
    effects.append(fx.End(ending, failure, state.is_roster_away, has_written, closes_epoch))
    actions.enter(state, "ended")
    state.shutdown.ending = ending
