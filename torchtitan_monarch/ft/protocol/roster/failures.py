"""What becomes of a replica that will train no more, and of the copy of the model that it holds.

A peer that looks well may have died a moment ago, or may hold a corrupt copy. So a failed replica is kept
until another has made a later commit. If none can, it saves its copy first. Copies are compared before one
is saved, and if they differ with no majority, each is set aside.
"""

from msgspec.structs import replace

from torchtitan_monarch.ft.protocol.ledger import NO_COMMIT, CommitIndex
from torchtitan_monarch.ft.protocol.messages import Failure
from torchtitan_monarch.ft.protocol.roster import blame
from torchtitan_monarch.ft.protocol.roster.state import (
    Dispute,
    Out,
    ReplicaEntry,
    RosterState,
    change,
    dismiss,
    kill,
)
from torchtitan_monarch.ft.protocol.verdict import find_majority

# Replicas that are cut off save and end by themselves at the outage timeout. This gives them time to.
SAVE_SECONDS = 120.0
# A digest runs at the speed of memory, so one that takes this long will not come.
_EXAMINE_SECONDS = 20.0
_CHANGING = ("committing", "fetching")
_PLANNED = ("preempted", "surplus")
_OUTVOTED = Failure(cause="restart", detail="its copy of the model differs from the majority's")


def watch(s: RosterState, out: Out) -> RosterState:
    """Run on each tick: end each failed replica that can go, and have the last copy saved."""
    has_failures = any(entry.failure is not None and not entry.is_dying for entry in s.entries.values())
    if has_failures or not s.epoch or not s.seated:  # An epoch may be about to open from one of the copies.
        s = _compare(s, out)
    s = _spread_dispute(s)
    well = [entry for entry in s.seated if entry.is_well]
    for name in s.entries:
        entry = s.entries[name]
        if entry.failure is not None and not entry.is_dying:
            s = _end_failed(s, entry, entry.failure, well, out)
    return s


def _end_failed(
    s: RosterState, entry: ReplicaEntry, failure: Failure, well: list[ReplicaEntry], out: Out
) -> RosterState:
    if entry.rescue_at is not None and _is_rescue_overdue(s, entry, entry.rescue_at):
        return kill(s, entry.name, failure, out)
    if entry.status is None and entry.was_admitted and s.now - entry.failed_at < s.rules.outage_seconds:
        return s  # It has yet to tell this roster what it holds.
    if entry.status is not None and not entry.is_unreachable:
        if not s.is_up_to_date(entry):
            return s  # It may have committed since its last report.
        if entry.status.phase in _CHANGING:
            return _have_examined(s, entry)
    if well and not s.is_urgent:
        return _end_beside_others(s, entry, failure, well, out)
    may_hold_more = entry.is_unreachable and entry.commit_index != NO_COMMIT
    if failure.cause == "fatal" or not (_is_last_copy(s, entry) or may_hold_more):
        return kill(s, entry.name, failure, out)
    return _have_saved(s, entry)


def _end_beside_others(
    s: RosterState, entry: ReplicaEntry, failure: Failure, well: list[ReplicaEntry], out: Out
) -> RosterState:
    """`well` are the seated replicas that look well."""
    if not any(other.commit_index >= entry.commit_index for other in well):
        return s  # One that is behind will catch up, unless it has given up its seat and we have yet to hear.
    if not _is_last_copy(s, entry) or failure.cause in (*_PLANNED, "fatal"):
        return kill(s, entry.name, failure, out)
    if not entry.is_failure_announced and failure.cause != "refused" and s.stop is None:
        blame.announce_failure(entry, failure, out)
        s = change(s, entry.name, is_failure_announced=True)
    can_others_commit = len(well) >= s.rules.min_replicas
    if can_others_commit and s.now - entry.failed_at < s.rules.outage_seconds:
        return s
    if entry.is_unreachable or entry.cannot_save:
        return kill(s, entry.name, failure, out)  # The others cannot go on until its slot is filled again.
    return _have_saved(s, entry)


def _is_last_copy(s: RosterState, entry: ReplicaEntry) -> bool:
    """Whether its commit is neither on disk nor followed by another, so that no other copy is proven."""
    status = entry.status
    if status is None or status.commit_index <= s.saved:
        return False
    if s.dispute is not None and s.is_disputed(entry):
        return status.commit_index >= s.dispute.commit_index
    # An epoch that is opened from a copy gives the same state a later mark.
    later = (
        e.status
        for e in s.entries.values()
        if e.status and e.is_well and e.commit_index > status.commit_index
    )
    return all(other.step == status.step for other in later)


def _is_rescue_overdue(s: RosterState, entry: ReplicaEntry, rescue_at: float) -> bool:
    """One that has just come back within reach has only now heard its order."""
    if not entry.is_unreachable and s.now - entry.reached_at < SAVE_SECONDS:
        return False
    return s.now - rescue_at > s.rules.outage_seconds + SAVE_SECONDS


def _have_saved(s: RosterState, entry: ReplicaEntry) -> RosterState:
    """Order a rescue, unless a replica with the same state or a later one is at it already."""
    if entry.rescue_at is not None:
        return s
    if entry.is_unreachable:
        return change(s, entry.name, rescue_at=s.now)
    if entry.examine_at is None:
        return _have_examined(s, entry)
    is_early = s.now - entry.examine_at < _EXAMINE_SECONDS
    if is_early and any(_may_give_a_digest(s, other, entry.commit_index) for other in s.entries.values()):
        return s
    for other in s.entries.values():
        is_same = other.commit_index == entry.commit_index and (
            _digest(other) == _digest(entry) or not s.is_disputed(entry)
        )
        is_later = other.commit_index > entry.commit_index and not s.is_disputed(entry)
        if other.rescue_at is not None and other.stall is None and (is_same or is_later):
            return s
    return change(s, entry.name, rescue_at=s.now)


def _have_examined(s: RosterState, entry: ReplicaEntry) -> RosterState:
    """Order it to come to rest, and to report the digest of what it then holds."""
    return s if entry.examine_at is not None else change(s, entry.name, examine_at=s.now)


def _digest(entry: ReplicaEntry) -> str | None:
    return entry.status.digest if entry.status else None


def _compare(s: RosterState, out: Out) -> RosterState:
    """Compare the digests as a quorum does, but with those of replicas that do not vote."""
    for entry in s.entries.values():
        status = entry.status
        if status is not None and status.is_disputed and entry.failure is not None and not entry.is_dying:
            s = _open_dispute(s, Dispute(status.commit_index, entry.failure))
    holders = [entry for entry in s.entries.values() if entry.commit_index == s.newest.commit_index]
    opinions = [(e.status.digest, e.status.is_original_copy) for e in holders if e.status and e.status.digest]
    if len({digest for digest, _ in opinions}) < 2 or s.is_disputed(holders[0]):
        return s
    if any(_is_yet_to_speak(s, entry) for entry in s.entries.values()):
        return s
    majority = find_majority(opinions)
    if majority is None:
        found = ", ".join(f"{entry.label} has {_digest(entry)}" for entry in holders if _digest(entry))
        detail = f"the shared state differs and has no majority: {found}"
        return _open_dispute(s, Dispute(s.newest.commit_index, Failure(cause="no_majority", detail=detail)))
    for entry in holders:
        if _digest(entry) and _digest(entry) != majority:
            s = kill(s, entry.name, entry.failure or _OUTVOTED, out)
    return s


def _is_yet_to_speak(s: RosterState, entry: ReplicaEntry) -> bool:
    """Whether a digest that could make a majority is on its way from this replica."""
    if entry.failure is None and not entry.has_seat:
        return False
    is_late = entry.examine_at is not None and s.now - entry.examine_at > _EXAMINE_SECONDS
    is_behind = entry.has_seat and entry.commit_index < s.newest.commit_index and not entry.is_unreachable
    return is_behind or (_may_give_a_digest(s, entry, s.newest.commit_index) and not is_late)


def _may_give_a_digest(s: RosterState, entry: ReplicaEntry, commit_index: CommitIndex) -> bool:
    """Whether it holds that commit and has given no digest of it, or may be about to hold it."""
    if entry.status is None or entry.is_unreachable or entry.is_dying:
        return False
    if entry.status.phase == "committing" or not s.is_up_to_date(entry):
        return True
    if entry.status.phase == "fetching" and entry.failure is not None:
        return True
    return entry.commit_index == commit_index and entry.status.digest is None


def _open_dispute(s: RosterState, dispute: Dispute) -> RosterState:
    is_new = dispute.commit_index.epoch > (s.dispute.commit_index.epoch if s.dispute else 0)
    return replace(s, dispute=dispute) if is_new else s


def _spread_dispute(s: RosterState) -> RosterState:
    """A joiner may hold a copy of either side, so nobody who holds a state of that epoch may go on."""
    if s.dispute is None:
        return s
    failure = Failure(cause="no_majority", detail=s.dispute.failure.detail)
    for entry in s.entries.values():
        if entry.failure is None and s.is_disputed(entry):
            s = dismiss(s, entry.name, failure)
    return s
