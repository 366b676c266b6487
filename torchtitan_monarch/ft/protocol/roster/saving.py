"""The two commands that wait for a checkpoint: `save`, and `rollback`, which saves first.

The roster answers at once. While the answer is pending, the command repeats its request with what the first
answer gave it, so a roster that has been replaced meanwhile takes up the same work.
"""

from msgspec.structs import replace

from torchtitan_monarch.ft.protocol.ledger import NO_COMMIT
from torchtitan_monarch.ft.protocol.messages import Failure, Status
from torchtitan_monarch.ft.protocol.roster import effects as fx
from torchtitan_monarch.ft.protocol.roster.requests import (
    Answer,
    RollbackRequest,
    SaveBaseline,
    SaveRequest,
    cannot,
    not_yet,
)
from torchtitan_monarch.ft.protocol.roster.state import Out, RollingBack, RosterState, dismiss, kill
from torchtitan_monarch.store import events

_GO_AHEAD = Answer(detail="The rollback can go ahead.")
_LOADING = "The job is loading a checkpoint."


def on_save(s: RosterState, request: SaveRequest, out: Out) -> tuple[RosterState, Answer]:
    """The save is done once a commit that follows the first request is on disk."""
    if s.ending is not None:
        return s, _GO_AHEAD if request.is_for_rollback else cannot("The job is ending.")
    if request.is_for_rollback and _is_loading(s) and not _has_stood_still(s, since=s.committed_at):
        return s, Answer(detail=_LOADING, is_pending=True)
    after = request.after
    if after is None and s.newest.commit_index != NO_COMMIT:
        after = SaveBaseline(s.newest.commit_index, s.newest.step)
    if request.is_for_rollback and _need_not_wait_for_save(s, after):
        return s, _GO_AHEAD
    if after is not None and s.saved > after.commit_index:
        if (s.saved_step or 0) > after.step:
            return s, Answer(detail=f"Step {s.saved_step} is saved.", after=after)
        return s, cannot(f"The job went back to step {s.saved_step} before it had saved.")
    if (
        after is not None
        and s.unsaved is not None
        and s.unsaved.commit_index > after.commit_index
        and s.stop is None
    ):
        return s, cannot(f"Step {s.unsaved.step} could not be saved: {s.unsaved.detail}")
    if _has_stood_still(s, since=s.committed_at):
        return s, cannot(f"The job makes no commit to save ({s.waiting or 'see its status'}).")
    if after is None:
        return s, Answer(detail="The job has yet to start training.", is_pending=True)
    if request.after is None:
        out.append(fx.RecordEvent(events.SaveRequestedEvent(step=after.step)))
    if request.after is None or s.save_after is None or s.save_after < after.commit_index:
        s = _ask_for_save(replace(s, save_after=after.commit_index))
    detail = f"The job saves its next commit, which follows step {after.step}."
    return s, Answer(detail=detail, is_pending=True, after=after)


def on_rollback(s: RosterState, request: RollbackRequest, out: Out) -> tuple[RosterState, Answer]:
    """The checkpoint folder holds the order, so the next start from disk carries it out."""
    under_way = Answer(detail=f"The job starts again from step {request.step}.", is_pending=True)
    if s.rollback is not None and s.rollback.request.id == request.id:
        if not s.rollback.is_saving and s.is_started:  # The command then looks whether it was obeyed.
            return s, cannot("The job has started again.")
        if _has_stood_still(s, since=s.rollback.accepted_at):
            return s, cannot(f"The job does not start again ({s.waiting or 'see its status'}).")
        return s, under_way
    if s.ending is not None or s.stop is not None:
        return s, not_yet("The job is ending.")
    if s.unheard or not (s.epoch or s.rules.can_restart):
        return s, not_yet("The job has yet to hear from all its replicas.")
    if request.was_accepted and not s.is_started:
        return s, under_way  # An earlier roster ended the replicas, and this start will find the order.
    if _is_loading(s) and not _has_stood_still(s, since=s.committed_at):
        return s, not_yet(_LOADING)

    s = replace(s, rollback=RollingBack(request, s.now))
    for entry in s.entries.values():
        is_founder = entry.member is not None and (entry.status is not None or s.epoch)
        if is_founder and entry.failure is None:
            s = dismiss(s, entry.name, _rolled_back(request))
    return s, under_way


def watch(s: RosterState, out: Out) -> RosterState:
    """Runs on each tick, before an epoch can be opened."""
    if s.rollback is not None and s.rollback.is_saving:
        for entry in s.entries.values():
            if entry.status is not None and entry.status.is_used and entry.failure is None:
                s = dismiss(s, entry.name, _rolled_back(s.rollback.request))
    if s.save_after is None:
        return s
    has_failed = s.unsaved is not None and s.unsaved.commit_index > s.save_after
    if s.saved > s.save_after or has_failed:
        return replace(s, save_after=None)
    return s if s.save_asked_amid == _hazards(s) else _ask_for_save(s)


def _hazards(s: RosterState) -> tuple[object, ...]:
    """A save is lost with its writer, with its writer's seat, or behind another that was under way."""
    return s.settled_serial, s.discarded, s.saved, s.unsaved


def _ask_for_save(s: RosterState) -> RosterState:
    return replace(s, saves_asked=s.saves_asked + 1, save_asked_amid=_hazards(s))


def _rolled_back(request: RollbackRequest) -> Failure:
    return Failure(cause="restart", detail=f"the job is rolled back to step {request.step}")


def _need_not_wait_for_save(s: RosterState, after: SaveBaseline | None) -> bool:
    """Whether a rollback has nothing to gain from the next commit. What is unsaved is then rescued."""
    if s.stop is not None:
        return False
    if after is None or s.newest.commit_index <= s.saved <= after.commit_index or not _can_commit(s):
        return True
    # A state that cannot be saved, such as one that is not finite, is the very reason to go back.
    return s.unsaved is not None and s.unsaved.commit_index > after.commit_index and not s.unsaved.is_storage


def _is_loading(s: RosterState) -> bool:
    """Whether a start from disk is under way, of which nobody could say whether it finds a new order."""
    if s.start is None or s.start.copy is not None or s.newest.commit_index.epoch >= s.start.epoch:
        return False
    return any(
        e.member in s.start.members and e.failure is None and not e.is_dying for e in s.entries.values()
    )


def _can_commit(s: RosterState) -> bool:
    return not s.waiting and any(entry.is_well for entry in s.seated)


def _has_stood_still(s: RosterState, since: float) -> bool:
    return s.now - max(since, s.committed_at) > s.rules.outage_seconds and not _can_commit(s)


def go_back(s: RosterState, out: Out) -> RosterState:
    """Forget the old branch, now that its newest commit is on disk or beyond saving."""
    rollback = s.rollback
    assert rollback is not None
    request = rollback.request
    for entry in s.entries.values():
        if entry.status is not None and entry.status.is_used:
            s = kill(s, entry.name, entry.failure or _rolled_back(request), out)
    out.append(
        fx.RecordEvent(events.RollbackEvent(step=request.step, skip_data=request.skips_data, id=request.id))
    )
    out.append(
        fx.RecordEvent(events.JobRestartedEvent(detail="All start again from disk, for the rollback."))
    )
    return replace(
        s,
        rollback=rollback._replace(is_saving=False),
        newest=Status(),
        saved=NO_COMMIT,
        saved_step=request.step,
        furthest_step=request.step,
        save_after=None,
        unsaved=None,
        is_started=False,
        slots=tuple(replace(slot, step_to_pass=-1) for slot in s.slots),
    )
