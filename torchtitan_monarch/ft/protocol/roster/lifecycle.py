"""These rules start a job, start it again after a total loss, and end it.

When no replica has a seat, nobody can commit, and only the roster can open a new epoch. It does so from the
newest state there is: a replica's copy, a memory copy, a checkpoint, or the seed. Most of the care here goes
into waiting, because an epoch that opens while some replica may still commit in the old one would fork the
history.
"""

from msgspec.structs import replace

from torchtitan_monarch.errors import EXIT_COMPLETED, EXIT_FAILED, EXIT_STOPPED
from torchtitan_monarch.ft.protocol.ledger import NO_COMMIT, CommitIndex
from torchtitan_monarch.ft.protocol.memory import MemorySource
from torchtitan_monarch.ft.protocol.messages import Donor, Ending, Failure, Start, Status
from torchtitan_monarch.ft.protocol.roster import commands, memory_copies, memory_sources, spills
from torchtitan_monarch.ft.protocol.roster import effects as fx
from torchtitan_monarch.ft.protocol.roster.actions import (
    begin_stopping,
    excuse_members,
    fail,
    kill,
    require_new_reports,
    suspend,
)
from torchtitan_monarch.ft.protocol.roster.state import (
    Effects,
    JobResult,
    ReplicaEntry,
    RosterState,
    Stopping,
    WindDown,
)
from torchtitan_monarch.ft.protocol.watchdog import HOST_SILENCE_SECONDS
from torchtitan_monarch.store import events

WIND_DOWN_SECONDS = 20.0
"""Once the job's result is decided, the seated replicas have this long to close."""

# How long replicas that are ready wait, so that all start together: for those that are still
# building, and for slots that have no process yet.
_BUILDING_SECONDS = 60.0
_VACANT_SECONDS = 5.0
_MIN_READERS = 4
_REPLICAS_PER_READER = 8
_MAY_GAIN_A_SEAT = ("restoring", "fetching", "reducing", "confirming", "committing")
_SIGNALS_TO_END = 3
_ENDINGS: dict[int, Ending] = {EXIT_COMPLETED: "completed", EXIT_STOPPED: "stopped"}


# Deciding that an epoch is needed.


def keep_an_epoch_open(s: RosterState, out: Effects) -> RosterState:
    """Open a new epoch if no replica has a seat, once it is certain that none can commit in the old one."""
    seated = s.seated
    if s.epoch and seated:
        s = _excuse_unknown_members(s, seated)
        s = _note_who_cannot_go_on(s, seated)
        return s if s.epochs.ready_at is None else s.with_epochs(ready_at=None)

    built = [entry for entry in s.entries.values() if entry.status is not None and not entry.is_dying]
    if not _have_all_reported(s, built):
        return s
    if s.epoch:
        if any(_may_gain_a_seat(s, entry) for entry in built):
            return s
    else:  # This roster is new, and under torchrun the job may not be.
        is_patient = s.now < s.rules.outage_seconds
        if s.unheard and is_patient:
            return s
        if _can_carry_on(s):
            return require_new_reports(s.with_epochs(current=s.newest.commit_index.epoch))
        if s.observed.unreachable and is_patient:
            return s  # A replica may be training on behind a cut link, and a new epoch would end its history.
        if any(e.status and e.status.phase == "committing" and e.is_well for e in built):
            return s

    in_doubt = [entry for entry in built if _may_adopt_unheard(entry)]
    for entry in in_doubt:
        s = suspend(s, entry.name, "no seated replica is left to settle the commit that it was in", out)
    if in_doubt or any(_may_have_gone_on(s, entry) for entry in built):
        return s
    return _go_on_from_newest_state(s, built, out)


def _excuse_unknown_members(s: RosterState, seated: list[ReplicaEntry]) -> RosterState:
    """Under torchrun a joiner can gain a seat, and die, before a new roster has heard of it."""
    if s.rules.can_restart:
        return s
    awaited = {member for entry in seated if entry.status for member in entry.status.awaited}
    if not awaited:
        return s
    known = {(e.claim.member.slot, e.claim.member.attempt) for e in s.entries.values() if e.claim}
    expected = s.observed.absent
    if s.now < HOST_SILENCE_SECONDS:
        expected += s.observed.unreachable
    gone = (m for m in awaited if (m.slot, m.attempt) not in known and m.slot not in expected)
    unexcused = {member.slot: member for member in gone if not s.excusals.cover(member)}
    return excuse_members(s, unexcused) if unexcused else s


def _note_who_cannot_go_on(s: RosterState, seated: list[ReplicaEntry]) -> RosterState:
    """Once a seated replica knows of an excusal, each of its ballots tells the excused replica of it."""
    unsure = [entry.name for entry in s.entries.values() if entry.may_go_on]
    newest = s.newest.commit_index
    if unsure and any(s.is_up_to_date(entry) and entry.commit_index == newest for entry in seated):
        for name in unsure:
            s = s.with_entry(name, may_go_on=False)
    return s


def _have_all_reported(s: RosterState, built: list[ReplicaEntry]) -> bool:
    """A replica that has stalled is not waited for if it is excused, or has no slot."""
    return all(s.is_up_to_date(e) or (e.stall is not None and not e.is_admitted) for e in built)


def _may_gain_a_seat(s: RosterState, entry: ReplicaEntry) -> bool:
    status = entry.status
    if status is None or not entry.is_admitted:
        return False
    is_told_to_adopt = status.doubt is not None and status.doubt == s.newest.commit_id
    return is_told_to_adopt or status.phase in _MAY_GAIN_A_SEAT


def _can_carry_on(s: RosterState) -> bool:
    """A roster that starts in mid-job keeps the epoch only if it has heard every member of the last commit.

    A member that it has not heard may have been told that the others were excused, and gone on without them.
    """
    seated = [entry for entry in s.seated if entry.commit_index.epoch == s.epochs.highest_known]
    heard = {entry.status.member for entry in s.entries.values() if entry.status and s.is_up_to_date(entry)}
    awaited = {member for entry in seated if entry.status for member in entry.status.awaited}
    # This roster's own excusal of a later attempt covers the earlier ones too, and is no news of them.
    inherited = [member for entry in s.entries.values() if entry.status for member in entry.status.inherited]
    excused = {member.slot: member for member in sorted(inherited)}
    return bool(seated) and all(m.slot in excused and m <= excused[m.slot] for m in awaited - heard)


def _may_adopt_unheard(entry: ReplicaEntry) -> bool:
    """A joiner in doubt can commit on an answer that is on its way, until it knows that it is excused."""
    return entry.is_admitted and not entry.has_seat and entry.status is not None and bool(entry.status.doubt)


def _may_have_gone_on(s: RosterState, entry: ReplicaEntry) -> bool:
    """Say whether a replica may have made commits that the roster has not heard of, despite its excusal."""
    is_committing = entry.status is not None and entry.status.phase == "committing"
    if is_committing and entry.commit_index >= s.newest.commit_index:
        return entry.is_excused
    if is_committing and _will_hold_only_copy(s, entry):
        return True
    return entry.may_go_on and entry.stall is not None and not s.is_up_to_date(entry)


def _will_hold_only_copy(s: RosterState, entry: ReplicaEntry) -> bool:
    """Say whether the commit that the replica is applying is the newest, which nobody else still has."""
    newest = s.newest.commit_index
    is_next = entry.commit_index == newest._replace(index=newest.index - 1)
    return is_next and newest > s.saves.saved and all(e.commit_index < newest for e in s.entries.values())


# Opening an epoch.


def _go_on_from_newest_state(s: RosterState, built: list[ReplicaEntry], out: Effects) -> RosterState:
    """Go on from the best replica's copy. With none, carry out a rollback or a stop, or load a state."""
    best = max((entry.commit_index for entry in built), default=NO_COMMIT)
    if best != NO_COMMIT and best >= s.saves.saved:
        holders = [
            entry for entry in built if entry.commit_index == best and entry.is_well and entry.is_admitted
        ]
        # A new roster may find seated replicas, which can commit once more before they hear from it.
        seated = [entry for entry in holders if entry.has_seat]
        if holders and not seated and any(_is_being_rescued(entry, best) for entry in built):
            return s  # The run folder would take nothing more from the rescue's epoch.
        founders = seated or holders
        if founders and founders[0].status is not None:
            copy = founders[0].status
            if not seated:
                s = memory_copies.survey(s)
                if not s.memory.survey.is_complete:
                    return s
            if seated or not _is_memory_newer(s, copy):
                return _start_from_copy(s, founders, copy, out)
        elif _is_best_copy_awaited(s, built, best):
            return s
    if any(_awaits_judgement(entry) for entry in s.entries.values()):
        return s  # A failure is judged once its replica is gone, and may end the job instead.
    rollback = s.rollback if s.rollback is not None and s.rollback.is_saving else None
    is_stopping = s.stop is not None and rollback is None
    if is_stopping and any(e.has_rescue_order and e.commit_index >= s.saves.saved for e in built):
        return s  # That replica is unreachable, and may have committed since its last report.

    s = memory_copies.survey(s)
    if not s.memory.survey.is_complete:
        return s
    s, must_wait = spills.secure_last_copy(s, out)
    if must_wait:
        return s
    if rollback is not None:
        return commands.go_back(s, rollback, out)
    if s.stop is not None:
        return _finish(s, _result_with_what_is_saved(s, s.stop, "lost its last replica while stopping"))
    usable = memory_copies.usable_copies(s)
    return _start_from_memory(s, built, usable[0], out) if usable else _start_from_disk(s, built, out)


def _is_memory_newer(s: RosterState, copy: Status) -> bool:
    usable = memory_copies.usable_copies(s)
    return bool(usable) and usable[0].commit_index > copy.commit_index and usable[0].step > copy.step


def _is_being_rescued(entry: ReplicaEntry, commit_index: CommitIndex) -> bool:
    return (
        entry.failed is not None
        and entry.commit_index == commit_index
        and entry.stall is None
        and not entry.cannot_save
    )


def _is_best_copy_awaited(s: RosterState, built: list[ReplicaEntry], best: CommitIndex) -> bool:
    """Say whether the holder of the best copy is being rescued, waited for, or admitted again."""
    return best > s.saves.saved or any(entry.commit_index == best and entry.is_well for entry in built)


def _awaits_judgement(entry: ReplicaEntry) -> bool:
    """Say whether the replica has failed and will soon be gone, so that `assign_blame` is yet to run."""
    is_turned_away = entry.failure is not None and entry.failure.cause in ("rescue", "refused")
    if is_turned_away and entry.commit_index == NO_COMMIT:
        return False  # A scheduler can replace such processes as fast as they are turned away.
    return (entry.failed is not None or entry.is_dying) and entry.stall is None


def _start_from_copy(s: RosterState, founders: list[ReplicaEntry], copy: Status, out: Effects) -> RosterState:
    """Open an epoch from the state that the founders hold. `copy` is the first founder's report."""
    if s.lighthouse is None:
        return s
    if (s.saves.saved_step or 0) > copy.step:  # The new epoch sets that checkpoint aside.
        s = s.with_saves(saved_step=None)
    newest = s.newest
    is_same_state = bool(copy.digest) and copy.step == newest.step and copy.digest == newest.digest
    if copy.step < newest.step or (copy.commit_index.epoch < newest.commit_index.epoch and not is_same_state):
        holder = founders[0].label
        detail = f"No replica holds the last commit; all go back to {holder}'s copy of step {copy.step}."
        out.append(fx.RecordEvent(events.JobRestartedEvent(detail=detail, step=copy.step)))
    return _open_epoch(s, founders, copy=copy.commit_index)


def _start_from_memory(
    s: RosterState, built: list[ReplicaEntry], source: MemorySource, out: Effects
) -> RosterState:
    """Open an epoch from a memory copy, once enough fresh processes are ready."""
    if s.epochs.is_started or s.epochs.announced_copy != source.commit_index:
        detail = f"No replica holds the model any more; all go on from the memory copy of step {source.step}."
        restarted = events.JobRestartedEvent(detail=detail, step=source.step, is_from_memory=True)
        out.append(fx.RecordEvent(restarted))
        s = s.with_epochs(is_started=False, announced_copy=source.commit_index)
    s, founders = _gather_fresh_founders(s, built, out)
    return _open_epoch(s, founders, memory=source) if founders else s


def _start_from_disk(s: RosterState, built: list[ReplicaEntry], out: Effects) -> RosterState:
    """Open an epoch from a checkpoint or the seed, once enough fresh processes are ready."""
    if s.epochs.is_started or s.epochs.announced_copy is not None:
        has_trained = bool(s.progress.furthest_step) or s.epochs.announced_copy is not None
        if has_trained and not s.saves.saved_step and not s.rules.save_steps:
            detail = "No replica holds the model any more, and checkpoint.enable is off."
            return _finish(s, JobResult(EXIT_FAILED, detail))
        detail = "No replica holds the model any more; all start again from disk."
        out.append(fx.RecordEvent(events.JobRestartedEvent(detail=detail)))
        s = s.with_epochs(is_started=False, announced_copy=None)
    s, founders = _gather_fresh_founders(s, built, out)
    return _open_epoch(s, founders) if founders else s


def _gather_fresh_founders(
    s: RosterState, built: list[ReplicaEntry], out: Effects
) -> tuple[RosterState, list[ReplicaEntry]]:
    """Replace the replicas whose tensors are used. Return the founders once it is time, and else none."""
    for entry in built:
        if entry.is_used and entry.failed is None:
            failure = Failure(cause="restart", detail="starting again needs a fresh process")
            s = kill(s, entry.name, failure, out)

    admitted = [entry for entry in s.entries.values() if entry.is_admitted]
    ready = [entry for entry in admitted if entry.status is not None and entry.is_well]
    if len(ready) < s.rules.min_replicas or s.lighthouse is None:
        return s.with_epochs(ready_at=None), []
    patience = 0.0
    if len(ready) < len(admitted):
        patience = _BUILDING_SECONDS
    elif len(ready) < s.size - s.num_given_up:
        patience = _BUILDING_SECONDS if len(s.entries) > len(ready) else _VACANT_SECONDS
    ready_at = s.now if s.epochs.ready_at is None else s.epochs.ready_at
    s = s.with_epochs(ready_at=ready_at)
    return s, ready if s.now - ready_at >= patience else []


def _open_epoch(
    s: RosterState,
    founders: list[ReplicaEntry],
    *,
    copy: CommitIndex | None = None,
    memory: MemorySource | None = None,
) -> RosterState:
    """Order an epoch that begins at the founders' `copy`, at a `memory` copy, or else at the disk."""
    parent = copy if memory is None else memory.commit_index
    epoch = max(s.epoch, s.epochs.highest_known) + 1
    donors = sorted(Donor(e.member, e.status.addresses.state) for e in founders if e.member and e.status)
    # In a large job only a few replicas read the checkpoint, and the rest take it from them.
    num_readers = max(_MIN_READERS, len(donors) // _REPLICAS_PER_READER)
    readers = tuple(donors[:num_readers]) if parent is None and num_readers < len(donors) else ()
    start = Start(epoch=epoch, members=tuple(donor.member for donor in donors), copy=copy, readers=readers)
    sources = {}
    if memory is not None:
        host_of = memory_copies.hosts_of_stores(s)
        sources = memory_sources.sources_by_founder(
            memory, founders, host_of, may_combine=s.rules.is_per_step
        )
        start = replace(start, memory=memory._replace(places=()))
    s = s.with_epochs(current=epoch, start=start, sources=sources)
    s = memory_copies.on_epoch_ordered(s, epoch, parent)
    s = s.with_progress(committed_at=s.now)
    return require_new_reports(s)


# Ending the job.


def ending_of(result: JobResult) -> Ending:
    """Return the word for a result that the replicas and the `job_finished` event are given."""
    return _ENDINGS.get(result.exit_status, "failed")


def on_stop_asked(s: RosterState, result: JobResult, out: Effects) -> RosterState:
    """The first request stops at the next sync. A signal after it saves now, and the third signal ends."""
    is_signal = result.exit_status == EXIT_STOPPED
    if s.stop is None:
        stop = begin_stopping(s, result, out)
        return replace(s, stop=replace(stop, num_signals=1 if is_signal else 0))
    if not is_signal:
        return s
    stop = replace(s.stop, num_signals=s.stop.num_signals + 1)
    if stop.num_signals < _SIGNALS_TO_END:
        return replace(s, stop=replace(stop, is_urgent=True))
    result = _result_with_what_is_saved(s, stop, "was stopped at once by a third signal")
    return replace(s, stop=stop, ending=WindDown(result, s.now, is_over=True))


def watch_for_end(s: RosterState) -> RosterState:
    """Decide the job's result once a replica has saved the last commit, and then let the others close."""
    if s.ending is not None:
        is_closing = any(e.has_seat and e.status and not e.status.ending for e in s.entries.values())
        is_over = not is_closing or s.now - s.ending.began_at > WIND_DOWN_SECONDS
        return replace(s, ending=replace(s.ending, is_over=True)) if is_over else s
    for entry in s.entries.values():
        status = entry.status
        if status is None or entry.failed is not None or entry.is_dying:
            continue
        if status.ending is not None:
            result = _result_after_closing(s, status)
            if result is not None:
                return _finish(s, result)
            failure = Failure(cause="preempted", detail=f"it saved and left at step {status.step}")
            s = fail(s, entry.name, failure)
        elif s.is_urgent and status.phase != "saving" and not _is_idle(s, status):
            failure = Failure(cause="rescue", detail="a second signal asked for the last commit to be saved")
            s = fail(s, entry.name, failure)
    return s


def _result_after_closing(s: RosterState, status: Status) -> JobResult | None:
    """Return the job's result if a replica's end is also the job's, and None if the replica only left."""
    commit_index = status.commit_index
    is_saved = commit_index > NO_COMMIT and status.saved == commit_index
    is_newest = commit_index >= s.newest.commit_index and commit_index.epoch >= s.epoch
    if not (is_saved and is_newest):
        return None
    if status.ending == "completed":
        return JobResult(EXIT_COMPLETED)
    if s.stop is not None:
        return s.stop.result
    if status.ends_job and not s.rules.can_restart:
        return JobResult(EXIT_STOPPED)
    return None


def _is_idle(s: RosterState, status: Status) -> bool:
    """Ending a replica that has nothing to save would only make its scheduler start another."""
    return status.phase == "standby" and status.commit_index == NO_COMMIT and not s.seated


def _result_with_what_is_saved(s: RosterState, stop: Stopping, how: str) -> JobResult:
    """Return the result of a stop that can save no more. It is a failure if any commit is lost."""
    saved_step = s.saves.saved_step or 0
    if s.newest.step <= saved_step:
        return stop.result
    loss = f"The job {how}; the work after step {saved_step} is not saved."
    if stop.result.exit_status == EXIT_STOPPED:
        return JobResult(EXIT_FAILED, loss)
    return JobResult(stop.result.exit_status, f"{stop.result.detail}\n{loss}")


def _finish(s: RosterState, result: JobResult) -> RosterState:
    return replace(s, ending=WindDown(result, s.now))
