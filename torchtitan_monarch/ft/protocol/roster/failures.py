"""When a replica can train no more, these rules first secure its copy of the model, and then free its slot.

A peer that looks well may have died a moment ago, or may hold a corrupt copy. So `end_failed_replicas` keeps
a failed replica until another has made a later commit. If none can, the failed replica saves its copy first.
Copies are compared before one is saved, and if they differ with no majority, each is set aside.

Once the processes are gone, `assign_blame` decides whether the host, the batch, the code or nobody was at
fault, and when the slot is filled again.
"""

import re
from typing import NamedTuple

from msgspec.structs import replace

from torchtitan_monarch.errors import EXIT_BAD_INPUT, EXIT_FAILED
from torchtitan_monarch.ft.protocol.ledger import NO_COMMIT, CommitIndex
from torchtitan_monarch.ft.protocol.messages import Failure
from torchtitan_monarch.ft.protocol.restart_policy import restart_delay
from torchtitan_monarch.ft.protocol.roster import effects as fx
from torchtitan_monarch.ft.protocol.roster import memory_copies
from torchtitan_monarch.ft.protocol.roster.actions import fail, kill, stop_job
from torchtitan_monarch.ft.protocol.roster.state import (
    Dispute,
    Effects,
    ErrorSighting,
    FailedReplica,
    JobResult,
    ReplicaEntry,
    RosterState,
    SharedFailure,
    member_fields,
)
from torchtitan_monarch.ft.protocol.spans import Spans, overlap
from torchtitan_monarch.ft.protocol.verdict import find_majority
from torchtitan_monarch.store import events

SAVE_SECONDS = 120.0
"""Replicas that are cut off save and end by themselves at the outage timeout. This gives them time to."""

# A digest runs at the speed of memory, so one that takes this long will not come.
_EXAMINE_SECONDS = 20.0
_CHANGING_PHASES = ("committing", "fetching")
_PLANNED = ("preempted", "surplus")
_OUTVOTED = Failure(cause="restart", detail="its copy of the model differs from the majority's")

_BLAMELESS = ("preempted", "restart", "rescue", "outage", "replaced", "refused", "storage")
_HOST_CAUSES = ("signal", "hang", "exception", "startup", "collective", "unreachable")
_STORAGE_RETRY_SECONDS = 5.0
_MAX_REMEMBERED_ERRORS = 16
_NO_SLOT = -1
_SEVERAL_SLOTS = -2


# Keeping the last copy.


def end_failed_replicas(s: RosterState, out: Effects) -> RosterState:
    """Kill each failed replica that can go, and have the last copy saved."""
    has_failures = any(entry.failed is not None and not entry.is_dying for entry in s.entries.values())
    if has_failures or not s.epoch or not s.seated:  # An epoch may be about to open from one of the copies.
        s = _compare_copies(s, out)
    s = _spread_dispute(s)
    well = s.seated_and_well
    for name in s.entries:
        entry = s.entries[name]
        if entry.failed is not None and not entry.is_dying:
            s = _end_failed(s, entry, entry.failed, well, out)
    return s


def _end_failed(
    s: RosterState, entry: ReplicaEntry, failed: FailedReplica, well: list[ReplicaEntry], out: Effects
) -> RosterState:
    """Take one failed replica a step further. `well` are the seated replicas that look well."""
    if _is_rescue_overdue(s, entry, failed):
        return kill(s, entry.name, failed.failure, out)
    may_hold_state = entry.status is None and entry.claim is not None and entry.claim.was_admitted
    if may_hold_state and s.now - failed.failed_at < s.rules.outage_seconds:
        return s  # The replica has yet to tell this roster what it holds.
    if entry.status is not None and not entry.is_unreachable:
        if not s.is_up_to_date(entry):
            return s  # The replica may have committed since its last report.
        if entry.status.phase in _CHANGING_PHASES:
            return _order_digest(s, entry, failed)
    if well and not s.is_urgent:
        return _end_beside_others(s, entry, failed, well, out)
    may_hold_more = entry.is_unreachable and entry.commit_index != NO_COMMIT
    if failed.failure.cause == "fatal" or not (_is_last_copy(s, entry) or may_hold_more):
        return kill(s, entry.name, failed.failure, out)
    return _order_rescue(s, entry, failed)


def _end_beside_others(
    s: RosterState, entry: ReplicaEntry, failed: FailedReplica, well: list[ReplicaEntry], out: Effects
) -> RosterState:
    """Keep a failed replica until its peers have proved their copies with a later commit, or cannot."""
    failure = failed.failure
    if not any(other.commit_index >= entry.commit_index for other in well):
        return s  # A peer that is behind will catch up, or has given up its seat and has yet to say so.
    if not _is_last_copy(s, entry) or failure.cause in (*_PLANNED, "fatal"):
        return kill(s, entry.name, failure, out)
    if not failed.is_announced and failure.cause != "refused" and s.stop is None:
        _announce_failure(entry, failure, out)
        failed = replace(failed, is_announced=True)
        s = s.with_entry(entry.name, failed=failed)
    can_others_commit = len(well) >= s.rules.min_replicas
    # Peers that have only just come back have yet to check their copies.
    waited_seconds = s.now - max(failed.failed_at, s.progress.troubled_at)
    if can_others_commit and waited_seconds < s.rules.outage_seconds:
        return s
    if entry.is_unreachable or entry.cannot_save:
        return kill(s, entry.name, failure, out)  # The others cannot go on until its slot is filled again.
    return _order_rescue(s, entry, failed)


def _is_last_copy(s: RosterState, entry: ReplicaEntry) -> bool:
    """Say whether the replica's commit is not on disk, and no later commit proves another copy sound."""
    status = entry.status
    if status is None or status.commit_index <= s.saves.saved:
        return False
    if s.dispute is not None and s.is_disputed(entry):
        return status.commit_index >= s.dispute.commit_index
    # An epoch that is opened from a copy begins with a later commit that has the same state.
    later = (
        e.status
        for e in s.entries.values()
        if e.status and e.is_well and e.commit_index > status.commit_index
    )
    return all(other.step == status.step for other in later)


def _is_rescue_overdue(s: RosterState, entry: ReplicaEntry, failed: FailedReplica) -> bool:
    if failed.rescue_at is None:
        return False
    if not entry.is_unreachable and s.now - entry.health.reached_at < SAVE_SECONDS:
        return False  # The replica has just come back, and has only now heard its order.
    return s.now - failed.rescue_at > s.rules.outage_seconds + SAVE_SECONDS


def _order_digest(s: RosterState, entry: ReplicaEntry, failed: FailedReplica) -> RosterState:
    """Order the replica to come to rest, and to report the digest of what it then holds."""
    if failed.examine_at is not None:
        return s
    return s.with_entry(entry.name, failed=replace(failed, examine_at=s.now))


def _order_rescue(s: RosterState, entry: ReplicaEntry, failed: FailedReplica) -> RosterState:
    """Order the replica to save its copy, once the digests are in, unless another's rescue covers that."""
    if failed.rescue_at is not None:
        return s
    if not entry.is_unreachable:
        if failed.examine_at is None:
            return _order_digest(s, entry, failed)
        is_early = s.now - failed.examine_at < _EXAMINE_SECONDS
        if is_early and any(_may_give_a_digest(s, other, entry.commit_index) for other in s.entries.values()):
            return s
        if any(_rescue_covers(s, other, entry) for other in s.entries.values()):
            return s
    return s.with_entry(entry.name, failed=replace(failed, rescue_at=s.now))


def _rescue_covers(s: RosterState, other: ReplicaEntry, entry: ReplicaEntry) -> bool:
    """Say whether `other` is already saving the same state as `entry` holds, or a later one."""
    if not other.has_rescue_order or other.stall is not None:
        return False
    if s.is_disputed(entry):
        return other.commit_index == entry.commit_index and other.digest == entry.digest
    return other.commit_index >= entry.commit_index


# Comparing the copies.


def _compare_copies(s: RosterState, out: Effects) -> RosterState:
    """Compare the digests as a quorum does, but with those of replicas that do not vote."""
    for entry in s.entries.values():
        status = entry.status
        if status is not None and status.is_disputed and entry.failed is not None and not entry.is_dying:
            s = _open_dispute(s, Dispute(status.commit_index, entry.failed.failure))
    holders = [entry for entry in s.entries.values() if entry.commit_index == s.newest.commit_index]
    opinions = [(e.status.digest, e.status.is_original_copy) for e in holders if e.status and e.status.digest]
    if len({digest for digest, _ in opinions}) < 2 or s.is_disputed(holders[0]):
        return s
    if any(_is_digest_awaited(s, entry) for entry in s.entries.values()):
        return s
    majority = find_majority(opinions)
    if majority is None:
        found = ", ".join(f"{entry.label} has {entry.digest}" for entry in holders if entry.digest)
        detail = f"the shared state differs and has no majority: {found}"
        return _open_dispute(s, Dispute(s.newest.commit_index, Failure(cause="no_majority", detail=detail)))
    for entry in holders:
        if entry.digest and entry.digest != majority:
            if entry.member is not None:
                s = memory_copies.note_outvoted(s, entry.member.slot, entry.commit_index)
            s = kill(s, entry.name, entry.failure or _OUTVOTED, out)
    return s


def _is_digest_awaited(s: RosterState, entry: ReplicaEntry) -> bool:
    """Say whether a digest that could make a majority is on its way from this replica."""
    if entry.failed is None and not entry.has_seat:
        return False
    if entry.has_seat and entry.commit_index < s.newest.commit_index and not entry.is_unreachable:
        return True  # The replica is about to make the same commit.
    examine_at = entry.failed.examine_at if entry.failed else None
    is_late = examine_at is not None and s.now - examine_at > _EXAMINE_SECONDS
    return _may_give_a_digest(s, entry, s.newest.commit_index) and not is_late


def _may_give_a_digest(s: RosterState, entry: ReplicaEntry, commit_index: CommitIndex) -> bool:
    """Say whether the replica holds that commit and has given no digest of it, or may be about to hold it."""
    if entry.status is None or entry.is_unreachable or entry.is_dying:
        return False
    if entry.status.phase == "committing" or not s.is_up_to_date(entry):
        return True
    if entry.status.phase == "fetching" and entry.failed is not None:
        return True
    return entry.commit_index == commit_index and entry.status.digest is None


def _open_dispute(s: RosterState, dispute: Dispute) -> RosterState:
    last_disputed_epoch = s.dispute.commit_index.epoch if s.dispute else 0
    return replace(s, dispute=dispute) if dispute.commit_index.epoch > last_disputed_epoch else s


def _spread_dispute(s: RosterState) -> RosterState:
    """A joiner may hold a copy of either side, so nobody who holds a state of that epoch may go on."""
    if s.dispute is None:
        return s
    failure = Failure(cause="no_majority", detail=s.dispute.failure.detail)
    for entry in s.entries.values():
        if entry.failed is None and s.is_disputed(entry):
            s = fail(s, entry.name, failure)
    return s


# Finding what was to blame.


def assign_blame(s: RosterState, entry: ReplicaEntry, failure: Failure, out: Effects) -> RosterState:
    """Judge the failure of a replica that is gone, and no longer among the entries of `s`."""
    if s.ending is not None or failure.cause == "refused" or (s.stop and failure.cause == "rescue"):
        return s
    if entry.failed is None or not entry.failed.is_announced:
        _announce_failure(entry, failure, out)

    if failure.cause in ("fatal", "data"):
        return stop_job(s, JobResult(EXIT_FAILED, failure.detail), out)
    if failure.cause == "config" and not s.seated:
        return stop_job(s, JobResult(EXIT_BAD_INPUT, failure.detail), out)
    if failure.cause == "storage" and entry.member is not None:
        return s.with_slot(entry.member.slot, not_before=s.now + _STORAGE_RETRY_SECONDS)
    if entry.health.has_injected_fault or failure.cause in _BLAMELESS:
        return s
    if failure.cause == "config" and overlap(failure.data, s.errors.skips):  # The loader cannot skip it.
        return stop_job(s, JobResult(EXIT_FAILED, failure.detail), out)

    if s.rules.is_per_step and overlap(failure.data, s.errors.bad_data):
        return s  # `bad_steps.py` has blamed the data already.

    first_crash = _find_first_crash(s, _slot_of(entry), failure)
    is_shared = False
    if failure.cause in ("exception", "config") or failure.data:
        origin = first_crash.slot if first_crash else _slot_of(entry)
        s, is_shared = _note_error(s, origin, failure, out)
    is_host_suspect = failure.cause in _HOST_CAUSES and not is_shared
    if entry.member is None:
        if is_host_suspect:
            out.append(fx.BlameHost(entry.name))
        return s

    if first_crash is not None and (may_skip(s) or (s.seated and not is_shared)):
        out.append(fx.ClearHostFailure(entry.name))
        return _blame_batch(s, entry.member.slot, first_crash, failure, out)
    has_live_state = any(other.failed is None for other in s.seated)
    if failure.cause == "exception" and entry.status is not None and not has_live_state:
        s = _blame_code(s, failure, out)
    elif is_host_suspect:
        out.append(fx.BlameHost(entry.name))
    return _spend_restart(s, entry.member.slot, failure, out)


def announce_crashes(s: RosterState, out: Effects) -> RosterState:
    """Record the errors of replicas that are still kept, since the job may end before they are gone."""
    for entry in s.entries.values():
        failed = entry.failed
        if failed is not None and not failed.is_announced and failed.failure.cause in ("exception", "data"):
            _announce_failure(entry, failed.failure, out)
            s = s.with_entry(entry.name, failed=replace(failed, is_announced=True))
    return s


def _announce_failure(entry: ReplicaEntry, failure: Failure, out: Effects) -> None:
    event: events.StandbyFailedEvent | events.ReplicaFailedEvent
    if entry.member is None:
        event = events.StandbyFailedEvent(name=entry.name, cause=failure.cause, detail=failure.detail)
    else:
        who = member_fields(entry.member)
        event = events.ReplicaFailedEvent(**who, cause=failure.cause, detail=failure.detail)
    shard = failure.data[0].shard if failure.data else None
    event = replace(event, **entry.location, step=failure.step, batch=failure.batch, shard=shard)
    out.append(fx.RecordEvent(event))


def _slot_of(entry: ReplicaEntry) -> int:
    return entry.member.slot if entry.member else _NO_SLOT


class _FirstCrash(NamedTuple):
    slot: int
    data: Spans
    """What both crashes were training on."""


def _find_first_crash(s: RosterState, own_slot: int, failure: Failure) -> _FirstCrash | None:
    """Find the same error on the same data. Data moves after a crash, so the first may be in any slot."""
    for number, slot in enumerate(s.slots):
        first = slot.failure
        if first is None or not overlap(first.data, failure.data) or not are_alike(first, failure):
            continue
        # A slot that fails at every step meets the same rows whenever the job takes that step again.
        is_same_share = s.rules.is_per_step and number == own_slot and first.step == failure.step
        if not is_same_share or not s.seated:
            return _FirstCrash(number, overlap(failure.data, first.data))
    return None


def are_alike(one: Failure, other: Failure) -> bool:
    return _kind_of(one) == _kind_of(other)


def _kind_of(failure: Failure) -> str:
    """Numbers in a message, such as a rank or an address, differ between two instances of one error."""
    return re.sub(r"0x[0-9a-f]+|\d+", "#", failure.headline)


def _num_skips(s: RosterState) -> int:
    """Count the skipped batches of the whole run, with those that no commit has counted yet."""
    return max(s.errors.num_skips, s.newest.num_skipped)


def may_skip(s: RosterState) -> bool:
    return _num_skips(s) < s.rules.max_skipped


def _note_error(s: RosterState, slot: int, failure: Failure, out: Effects) -> tuple[RosterState, bool]:
    """Remember an error, and say whether another slot has raised it, on other data, within the last round."""
    kind = _kind_of(failure)
    furthest_step = s.progress.furthest_step
    earlier = s.errors.recent.get(kind)
    is_shared = False
    if earlier is not None:
        if not s.progress.was_ever_ready:
            s = stop_job(s, JobResult(EXIT_FAILED, f"No replica can start: {failure.headline}"), out)
        is_recent = furthest_step <= earlier.furthest_step + s.rules.schedule.round_steps
        is_shared = earlier.slot != slot and is_recent
    recent = dict(list(s.errors.recent.items())[-_MAX_REMEMBERED_ERRORS:])
    recent[kind] = ErrorSighting(_SEVERAL_SLOTS if is_shared else slot, furthest_step)
    return s.with_errors(recent=recent), is_shared


def _blame_code(s: RosterState, failure: Failure, out: Effects) -> RosterState:
    """The error has taken the last replica too. The job gets one retry from the state that was saved."""
    last = s.errors.shared_failure
    if last is None or last.furthest_step < s.progress.furthest_step:
        return s.with_errors(shared_failure=SharedFailure(s.progress.furthest_step, s.epoch))
    if last.epoch == s.epoch:
        return s
    detail = f"Every replica fails with the same error, also after a restart:\n{failure.detail}"
    return stop_job(s, JobResult(EXIT_FAILED, detail), out)


def _blame_batch(
    s: RosterState, slot: int, first: _FirstCrash, failure: Failure, out: Effects
) -> RosterState:
    """The same data has crashed a replica twice, so neither crash counts against its slot."""
    if may_skip(s):
        s = s.with_slot(first.slot, failure=None)
        s = s.with_slot(slot, failure=None, failures_in_a_row=1)
    return blame_data(s, slot, first.data, failure, out)


def blame_data(s: RosterState, slot: int, data: Spans, failure: Failure, out: Effects) -> RosterState:
    """Skip data that has crashed a replica twice, or stop the job if no skip is left."""
    shard, batch, _ = data[0]
    detail = f"The data at {batch} in shard {shard} has crashed a replica twice: {failure.headline}"
    out.append(fx.RecordEvent(events.BadBatchEvent(replica=slot, shard=shard, batch=batch, detail=detail)))
    if may_skip(s):
        return skip_data(s, data)
    budget = s.rules.max_skipped
    fix = f"Mend the data, or raise fault_tolerance.max_skipped_batches above {budget} to skip it."
    return stop_job(s.with_errors(unskipped=data), JobResult(EXIT_FAILED, f"{detail}\n{fix}"), out)


def skip_data(s: RosterState, data: Spans) -> RosterState:
    return s.with_errors(skips=s.errors.skips + data, num_skips=_num_skips(s) + 1, shared_failure=None)


def _spend_restart(s: RosterState, number: int, failure: Failure, out: Effects) -> RosterState:
    """Count a failure against its slot, and rest the slot. Stop the job if too few slots are left."""
    rules = s.rules
    slot = s.slots[number]
    count = slot.failures_in_a_row + 1
    # A slot that would fail on any data fails at the first batch of each attempt, and that batch is the
    # same every time. Remembering only the slot's first crash keeps that batch from being blamed.
    keeps_first = count > 1 and slot.failure is not None and bool(slot.failure.data)
    first = slot.failure if keeps_first else failure
    s = s.with_slot(number, failures_in_a_row=count, step_to_pass=s.progress.furthest_step, failure=first)
    if not rules.can_restart or s.stop is not None:
        return s
    delay = restart_delay(count, rules.max_restarts, rules.backoff_seconds)
    s = s.with_slot(number, not_before=s.now + delay)
    if count <= rules.max_restarts:
        return s
    detail = (
        f"it failed {count} times with no progress (monarch.max_restarts); the next try is in {delay:.0f} s"
    )
    out.append(fx.RecordEvent(events.ReplicaGivenUpEvent(replica=number, detail=detail)))
    usable = rules.num_replicas - s.num_given_up
    if usable >= rules.min_replicas:
        return s
    detail = f"{usable} replicas can still start, fewer than min_replica_size. Last error: {failure.headline}"
    return stop_job(s, JobResult(EXIT_FAILED, detail), out)


class SuspectData:
    """Data on which a replica has crashed once may crash the next, so some replicas leave it for later.

    Every replica avoids the data of a crash that is yet to be judged. A replica that holds the only seat also
    avoids that of other slots' earlier crashes, because its copy is the last.
    """

    def __init__(self, s: RosterState) -> None:
        failed = (entry.failed for entry in s.entries.values() if entry.failed)
        self._unjudged = tuple(span for each in failed for span in each.failure.data)
        earlier = {number: slot.failure.data for number, slot in enumerate(s.slots) if slot.failure}
        self._earlier = earlier if earlier and len(s.seated) == 1 else {}

    def for_replica(self, entry: ReplicaEntry) -> Spans:
        """Return the data that this replica should leave for later."""
        spans = self._unjudged
        for number, data in self._earlier.items():
            if number != _slot_of(entry):
                spans += data
        return spans
