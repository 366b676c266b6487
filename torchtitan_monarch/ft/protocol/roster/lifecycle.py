"""Epochs. When no replica has a seat, nobody can commit, and only the roster can open a new history."""

from msgspec.structs import replace

from torchtitan_monarch.errors import EXIT_FAILED
from torchtitan_monarch.ft.protocol.ledger import NO_COMMIT, CommitIndex, Member
from torchtitan_monarch.ft.protocol.messages import Donor, Failure, Start
from torchtitan_monarch.ft.protocol.roster import effects as fx
from torchtitan_monarch.ft.protocol.roster import ending, saving
from torchtitan_monarch.ft.protocol.roster.state import (
    JobResult,
    Out,
    ReplicaEntry,
    RosterState,
    change,
    kill,
    suspend,
)
from torchtitan_monarch.ft.protocol.watchdog import HOST_SILENCE_SECONDS
from torchtitan_monarch.store import events

# How long replicas that are ready wait, so that all start together: for those that are still
# building, and for slots that have no process yet.
_BUILDING_SECONDS = 60.0
_VACANT_SECONDS = 5.0
_MIN_READERS = 4
_REPLICAS_PER_READER = 8
_MAY_GAIN_A_SEAT = ("restoring", "reducing", "confirming", "committing")


def keep_going(s: RosterState, out: Out) -> RosterState:
    if s.epoch and (seated := s.seated):
        s = _note_who_cannot_go_on(_excuse_the_unknown(s, seated), seated)
        return s if s.ready_at is None else replace(s, ready_at=None)
    built = [entry for entry in s.entries.values() if entry.status is not None and not entry.is_dying]
    if not s.epoch:
        if (s.unheard and s.now < s.rules.outage_seconds) or not _have_all_spoken(s, built):
            return s
        if _can_carry_on(s):
            return replace(s, epoch=s.newest.commit_index.epoch, settled_serial=s.serial + 1)
        if s.unreachable and s.now < s.rules.outage_seconds:
            return s  # It may be training on behind a cut link, and a new epoch would end its history.
        if any(e.status and e.status.phase == "committing" and e.is_well for e in built):
            return s
    elif not _have_all_spoken(s, built) or any(_may_gain_a_seat(s, entry) for entry in built):
        return s

    if doubters := [entry for entry in built if _may_adopt_unheard(entry)]:
        for entry in doubters:
            s = suspend(s, entry.name, "no seated replica is left to settle the commit that it was in", out)
        return s

    if any(_may_have_gone_on(s, entry) for entry in built):
        return s

    best = max((entry.commit_index for entry in built), default=NO_COMMIT)
    if best != NO_COMMIT and best >= s.saved:
        heirs = [
            entry for entry in built if entry.commit_index == best and entry.is_well and entry.is_admitted
        ]
        is_anyone_seated = any(entry.has_seat for entry in heirs)
        if heirs and not is_anyone_seated and any(_is_being_rescued(entry, best) for entry in built):
            return s  # The run folder would take nothing more from its epoch.
        if heirs:
            # A new roster may find seated replicas, which can commit once more before they hear from it.
            return _promote(s, [entry for entry in heirs if entry.has_seat] or heirs, best, out)
        if _is_best_copy_awaited(s, built, best):
            return s
    if any(_awaits_judgement(entry) for entry in s.entries.values()):
        return s  # Its failure is judged once it is gone, and may end the job instead.
    if s.rollback is not None and s.rollback.is_saving:
        return saving.go_back(s, out)
    if s.stop is not None:
        if any(entry.rescue_at is not None and entry.commit_index >= s.saved for entry in built):
            return s  # It is out of reach, and may have committed since its last report.
        return ending.end_with_what_is_saved(s, "lost its last replica while stopping")
    return _restore(s, built, out)


def _excuse_the_unknown(s: RosterState, seated: list[ReplicaEntry]) -> RosterState:
    """A joiner can gain a seat and die before a new roster has heard of it."""
    awaited = {member for entry in seated if entry.status for member in entry.status.awaited}
    if s.rules.can_restart or not awaited:
        return s
    known = {entry.wanted[:2] for entry in s.entries.values() if entry.wanted}
    expected = s.absent + (s.unreachable if s.now < HOST_SILENCE_SECONDS else ())
    gone = (m for m in awaited if m[:2] not in known and m.slot not in expected)
    newly = {m.slot: m for m in gone if m > s.excused.get(m.slot, Member(m.slot, -1))}
    return replace(s, excused=s.excused | newly, settled_serial=s.serial + 1) if newly else s


def _note_who_cannot_go_on(s: RosterState, seated: list[ReplicaEntry]) -> RosterState:
    """Once a seated replica knows of an excusal, each of its ballots tells the excused replica of it."""
    unsure = [entry.name for entry in s.entries.values() if entry.may_go_on]
    if unsure and any(
        s.is_up_to_date(entry) and entry.commit_index == s.newest.commit_index for entry in seated
    ):
        for name in unsure:
            s = change(s, name, may_go_on=False)
    return s


def _may_have_gone_on(s: RosterState, entry: ReplicaEntry) -> bool:
    """Whether it may have made commits that the roster has not heard of, in spite of its excusal."""
    if (
        entry.status is not None
        and entry.status.phase == "committing"
        and entry.commit_index >= s.newest.commit_index
    ):
        return entry.is_excused
    return entry.may_go_on and entry.stall is not None and not s.is_up_to_date(entry)


def _is_best_copy_awaited(s: RosterState, built: list[ReplicaEntry], best: CommitIndex) -> bool:
    """Whether its holder is being rescued, waited for, or admitted again."""
    return best > s.saved or any(entry.commit_index == best and entry.is_well for entry in built)


def _is_being_rescued(entry: ReplicaEntry, commit_index: CommitIndex) -> bool:
    return (
        entry.failure is not None
        and entry.commit_index == commit_index
        and entry.stall is None
        and not entry.cannot_save
    )


def _awaits_judgement(entry: ReplicaEntry) -> bool:
    if (
        entry.failure is not None
        and entry.failure.cause in ("rescue", "refused")
        and entry.commit_index == NO_COMMIT
    ):
        return False  # A scheduler can replace such processes as fast as they are turned away.
    return (entry.failure is not None or entry.is_dying) and entry.stall is None


def _have_all_spoken(s: RosterState, built: list[ReplicaEntry]) -> bool:
    """One that has stalled with nothing in hand is not waited for."""
    return all(
        s.is_up_to_date(entry) or (entry.stall is not None and (entry.is_excused or entry.member is None))
        for entry in built
    )


def _may_gain_a_seat(s: RosterState, entry: ReplicaEntry) -> bool:
    status = entry.status
    assert status is not None
    if not entry.is_admitted:
        return False
    is_told_to_adopt = status.doubt is not None and status.doubt == s.newest.commit_id
    return is_told_to_adopt or status.phase in (*_MAY_GAIN_A_SEAT, "fetching")


def _may_adopt_unheard(entry: ReplicaEntry) -> bool:
    """A joiner in doubt can commit on an answer that is on its way, until it knows that it is excused."""
    return entry.is_admitted and not entry.has_seat and entry.status is not None and bool(entry.status.doubt)


def _can_carry_on(s: RosterState) -> bool:
    """A roster that starts in mid-job keeps the epoch only if it has heard every member of the last commit.

    One that it has not heard may have been told that the others were excused, and gone on without them.
    """
    seated = [entry for entry in s.seated if entry.commit_index.epoch == s.last_epoch]
    heard = {entry.status.member for entry in s.entries.values() if entry.status and s.is_up_to_date(entry)}
    awaited = {member for entry in seated if entry.status for member in entry.status.awaited}
    # This roster's own excusal of a later attempt covers the earlier ones too, and is no news of them.
    inherited = [member for entry in s.entries.values() if entry.status for member in entry.status.inherited]
    excused = {member.slot: member for member in sorted(inherited)}
    return bool(seated) and all(m.slot in excused and m <= excused[m.slot] for m in awaited - heard)


def _open(s: RosterState, founders: list[ReplicaEntry], copy: CommitIndex | None) -> RosterState:
    epoch = max(s.epoch, s.last_epoch) + 1
    donors = sorted(Donor(e.member, e.status.addresses.state) for e in founders if e.member and e.status)
    count = max(_MIN_READERS, len(donors) // _REPLICAS_PER_READER)
    readers = tuple(donors[:count]) if copy is None and count < len(donors) else ()
    start = Start(epoch=epoch, members=tuple(donor.member for donor in donors), copy=copy, readers=readers)
    return replace(s, epoch=epoch, start=start, committed_at=s.now, settled_serial=s.serial + 1)


def _promote(s: RosterState, heirs: list[ReplicaEntry], copy: CommitIndex, out: Out) -> RosterState:
    status = heirs[0].status
    assert status is not None
    if s.lighthouse is None:
        return s
    is_same_state = bool(status.digest) and (status.step, status.digest) == (s.newest.step, s.newest.digest)
    if (s.saved_step or 0) > status.step:  # The new epoch sets that checkpoint aside.
        s = replace(s, saved_step=None)
    if status.step < s.newest.step or (copy.epoch < s.newest.commit_index.epoch and not is_same_state):
        detail = (
            f"No replica holds the last commit; all go back to {heirs[0].label}'s copy of step {status.step}."
        )
        out.append(fx.RecordEvent(events.JobRestartedEvent(detail=detail, step=status.step)))
    return _open(s, heirs, copy)


def _restore(s: RosterState, built: list[ReplicaEntry], out: Out) -> RosterState:
    if s.is_started:
        if s.furthest_step and not s.saved_step and not s.rules.save_steps:
            detail = "No replica holds the model any more, and checkpoint.enable is off."
            return ending.finish(s, JobResult(EXIT_FAILED, detail))
        detail = "No replica holds the model any more; all start again from disk."
        out.append(fx.RecordEvent(events.JobRestartedEvent(detail=detail)))
        s = replace(s, is_started=False)
    for entry in built:
        if entry.status and entry.status.is_used and entry.failure is None:
            failure = Failure(cause="restart", detail="starting again from disk needs a fresh process")
            s = kill(s, entry.name, failure, out)
    admitted = [entry for entry in s.entries.values() if entry.is_admitted]
    ready = [entry for entry in admitted if entry.status is not None and entry.is_well]
    if len(ready) < s.rules.min_replicas or s.lighthouse is None:
        return replace(s, ready_at=None)
    ready_at = s.now if s.ready_at is None else s.ready_at
    patience = 0.0
    if len(ready) < len(admitted):
        patience = _BUILDING_SECONDS
    elif len(ready) < s.rules.num_replicas - s.num_given_up:
        patience = _BUILDING_SECONDS if len(s.entries) > len(ready) else _VACANT_SECONDS
    s = replace(s, ready_at=ready_at)
    return _open(s, ready, None) if s.now - ready_at >= patience else s
