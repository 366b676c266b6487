"""A replica can hold the job up without reporting a failure. These rules excuse or end such a replica.

The evidence is of three kinds: stalls, which the watchdog finds from the pulses; the replicas' reports of
syncs that keep failing; and joiners' reports of their donors. No rule here ends the last copy of the model
before it is on disk.
"""

from collections import Counter

from msgspec.structs import replace

from torchtitan_monarch.ft.protocol.ledger import NO_COMMIT, Member
from torchtitan_monarch.ft.protocol.messages import DonorTry, Failure, FetchReport, MemberSet, Status, Trouble
from torchtitan_monarch.ft.protocol.roster import effects as fx
from torchtitan_monarch.ft.protocol.roster.actions import fail, kill, suspend
from torchtitan_monarch.ft.protocol.roster.failures import SAVE_SECONDS
from torchtitan_monarch.ft.protocol.roster.state import (
    DonorRecord,
    Effects,
    ReplicaEntry,
    RosterState,
    member_fields,
)
from torchtitan_monarch.ft.protocol.verdict import member_set_of, slots_of
from torchtitan_monarch.ft.protocol.watchdog import Stall
from torchtitan_monarch.store import events

_SYNCING_PHASES = ("voting", "reducing", "confirming")
_WAITING_PHASES = (*_SYNCING_PHASES, "closing")
_COMMITTING_PHASES = ("reducing", "confirming", "committing")
_STUCK_STOP_SECONDS = 30.0
_ALL_STUCK_SECONDS = 10.0

_LIGHTHOUSE_SECONDS = 10.0
_MAX_FAILED_FETCHES = 5
_MAX_TRIES = 3
_MAX_STRIKES = 2
# After an outage, reports of what is unreachable take this long to be brought up to date.
_CALM_SECONDS = 6.0

_MIN_DONOR_FAILURES = 3
# A donor that dies fails all its joiners at once, a moment before the roster hears of its death.
_MIN_DONOR_FAILING_SECONDS = 2.5


# Laggards and stalls.


def note_overdue_sync(s: RosterState, laggards: frozenset[str]) -> RosterState:
    """Declare the next sync overdue once it waits for nobody but replicas that are slow or have stalled."""
    if s.rules.is_per_step:
        return _note_stalled_step(s)
    if not laggards or s.progress.overdue == s.newest.commit_index:
        return s
    parent = s.newest.commit_index
    seated = s.seated
    others = [entry.status for entry in seated if entry.name not in laggards and entry.status]
    have_offered = all(status.commit_index == parent and status.phase in _SYNCING_PHASES for status in others)
    if have_offered and 0 < len(others) < len(seated):
        return s.with_progress(overdue=parent)
    return s


def _note_stalled_step(s: RosterState) -> RosterState:
    """Have the members abort their groups once all have stalled, since only one of them may be at fault.

    A GPU that waits for a peer's gradients can hold up its own replica's step, until the framework's
    watchdog ends that replica too.
    """
    stalls = [entry.stall for entry in s.seated]
    stuck_seconds = [stall.seconds for stall in stalls if stall is not None and stall.kind == "stuck"]
    if len(stalls) < 2 or None in stalls or not stuck_seconds:
        return s
    is_anyone_unreachable = len(stuck_seconds) < len(stalls)
    if is_anyone_unreachable or min(stuck_seconds) > _ALL_STUCK_SECONDS:
        return s.with_progress(overdue=s.newest.commit_index)
    return s


def watch_stalls(s: RosterState, out: Effects) -> RosterState:
    """Excuse a stalled replica once it holds the others up, and end it at the watchdog's limit."""
    seated = s.seated
    well = [entry for entry in seated if entry.is_well]
    is_troubled = not well if seated else _is_everyone_silent(s)
    if is_troubled:
        s = s.with_progress(troubled_at=s.now)
    for entry in s.entries.values():
        if entry.stall is not None and entry.failed is None and not entry.is_dying and s.knows_the_seats:
            s = _watch_stall(s, entry, entry.stall, well, out)
    return s


def _is_everyone_silent(s: RosterState) -> bool:
    return all(entry.stall and entry.stall.kind == "silent" for entry in s.entries.values())


def _watch_stall(
    s: RosterState, entry: ReplicaEntry, stall: Stall, well: list[ReplicaEntry], out: Effects
) -> RosterState:
    """Judge one stalled replica. `well` are the seated replicas that look well."""
    cause = "host_lost" if stall.kind == "silent" else "hang"
    failure = Failure(cause=cause, detail=stall.description, rank=stall.rank)
    # Only time in which another replica was well counts, since no replica is to blame when all stall at once.
    seconds = min(stall.seconds, s.now - s.progress.troubled_at)
    is_past_limit = seconds > stall.limit_seconds
    can_be_spared = bool(well) or not _may_hold_last_copy(s, entry)
    if can_be_spared and is_past_limit and s.rules.can_restart:
        return kill(s, entry.name, failure, out)
    is_in_the_way = seconds > stall.grace_seconds and _has_anyone_waited(s, well, stall)
    if can_be_spared and entry.is_admitted and entry.status and (is_in_the_way or is_past_limit):
        return suspend(s, entry.name, stall.description, out)
    if well:
        return s
    return _watch_stall_in_outage(s, entry, stall, failure, out)


def _watch_stall_in_outage(
    s: RosterState, entry: ReplicaEntry, stall: Stall, failure: Failure, out: Effects
) -> RosterState:
    """No seated replica is well, so a stalled replica is waited for until the outage timeout."""
    is_overdue = stall.seconds > max(s.rules.outage_seconds, stall.limit_seconds)
    if stall.kind == "stuck" and entry.commit_index != NO_COMMIT:
        # Only the training thread is stuck, so the replica can still save its copy.
        holds_up_stop = s.stop is not None and s.now - s.stop.requested_at > _STUCK_STOP_SECONDS
        if is_overdue or holds_up_stop:
            return fail(s, entry.name, failure)
    elif is_overdue and (stall.kind == "frozen" or stall.seconds > s.rules.outage_seconds + SAVE_SECONDS):
        return kill(s, entry.name, failure, out)
    is_hung = stall.kind == "stuck" and stall.seconds > stall.limit_seconds
    if is_hung and entry.has_seat and _has_successor(s, entry):
        return suspend(s, entry.name, f"{stall.description}, and a joiner has a copy of its state", out)
    return s


def _may_hold_last_copy(s: RosterState, entry: ReplicaEntry) -> bool:
    """With no seated replica that is well, say whether ending this replica could lose a commit."""
    if entry.has_seat:
        return True
    if entry.status is None:
        return False
    if entry.status.phase != "standby" or (entry.is_admitted and s.epochs.is_started):
        return True  # Its last report may be older than a state that it has since fetched, loaded or made.
    if entry.commit_index <= s.saves.saved or entry.commit_index == NO_COMMIT:
        return False
    return not any(
        e.is_well and e.commit_index >= entry.commit_index and e is not entry for e in s.entries.values()
    )


def _has_successor(s: RosterState, entry: ReplicaEntry) -> bool:
    """Say whether a joiner has the newest commit, with no sign that the stalled replica has made another."""
    if entry.status is None or entry.status.phase in _COMMITTING_PHASES:
        return False
    joiners = [e.status for e in s.entries.values() if e.status and e.is_well and e.is_admitted]
    newest = s.newest.commit_index
    return any(j.commit_index >= newest for j in joiners) and all(j.newest_seen <= newest for j in joiners)


def _has_anyone_waited(s: RosterState, well: list[ReplicaEntry], stall: Stall) -> bool:
    """An excusal costs a replica its round, so it comes only when half a peer's spare steps are gone."""
    for status in (entry.status for entry in well if entry.status):
        patience = max(stall.grace_seconds / 4, status.spare_steps * s.observed.step_seconds / 2)
        # A replica that shares its steps waits for its peers as it begins each.
        if status.phase in (*_WAITING_PHASES, "training") and status.waited_seconds > patience:
            return True
    return False


# Faults that the replicas report of each other, and of the Lighthouse.


def watch_links(s: RosterState, out: Effects) -> RosterState:
    """Act on reports that the Lighthouse, the donors or the other members of a sync are unreachable."""
    untroubled_seconds = s.now - s.progress.troubled_at
    if not s.epoch or untroubled_seconds <= 0:
        return s
    is_calm = untroubled_seconds > _CALM_SECONDS
    reports = {e.name: e.status for e in s.entries.values() if e.status and e.is_well and e.is_admitted}
    seated = {entry.name for entry in s.seated} & reports.keys()

    if is_calm and s.lighthouse is not None and s.now - s.lighthouse.since > _LIGHTHOUSE_SECONDS:
        cut_off = [
            name for name, each in reports.items() if each.lighthouse_lost_seconds > _LIGHTHOUSE_SECONDS
        ]
        if cut_off and any(not reports[name].lighthouse_lost_seconds for name in seated):
            return _accuse(s, s.entries[cut_off[0]], "it cannot reach the Lighthouse, and others can", out)
        if cut_off and seated:
            out.append(fx.ReplaceLighthouse("no seated replica can reach it"))
            return replace(s, lighthouse=None)

    if is_calm and seated:
        for name, status in reports.items():
            if status.failed_fetches >= _MAX_FAILED_FETCHES and name not in seated:
                s = _give_up_on_joiner(s, name, status)

    troubles = _current_troubles(s, reports)
    if any(each.tries >= _MAX_TRIES or (is_calm and each.unreachable) for each in troubles.values()):
        return _find_culprit(s, troubles, seated, out)
    return s


def _give_up_on_joiner(s: RosterState, name: str, status: Status) -> RosterState:
    detail = f"{status.failed_fetches} fetches in a row failed; it waits for {status.waits_for}"
    cause = "donor" if _are_donors_to_blame(s, status.last_fetch) else "unreachable"
    return fail(s, name, Failure(cause=cause, detail=detail))


def _current_troubles(s: RosterState, reports: dict[str, Status]) -> dict[str, Trouble]:
    """Return the reports of failing syncs that still say something, by the reporter's name."""
    troubles = {
        name: status.trouble
        for name, status in reports.items()
        if status.trouble is not None and s.is_up_to_date(s.entries[name])
    }
    if not troubles:
        return troubles
    groups = {trouble.members for trouble in troubles.values()}
    intact = {members for members in groups if _is_intact(s, members)}
    return {name: trouble for name, trouble in troubles.items() if trouble.members in intact}


def _entries_by_slot(s: RosterState, members: MemberSet) -> dict[int, ReplicaEntry]:
    slots = set(slots_of(members))
    return {e.member.slot: e for e in s.entries.values() if e.member and e.member.slot in slots}


def _is_intact(s: RosterState, members: MemberSet) -> bool:
    """Once one member is on its way out, a group's trouble says nothing of the rest, or of a replacement."""
    group = _entries_by_slot(s, members).values()
    return members == member_set_of(e.member for e in group if e.member and e.is_admitted and e.is_well)


def _find_culprit(
    s: RosterState, troubles: dict[str, Trouble], seated: set[str], out: Effects
) -> RosterState:
    """Blame the member whose own collectives raise, else the one with most cut links, else a joiner.

    With no evidence the members are excused one at a time, until the rest can commit.
    """
    worst = max(troubles.values(), key=lambda trouble: (bool(trouble.unreachable), trouble.tries))
    group = _entries_by_slot(s, worst.members)
    own_errors = dict.fromkeys(group, 0)
    cut_links = Counter[int]()
    for slot, entry in group.items():
        trouble = troubles.get(entry.name)
        if trouble is not None and trouble.members == worst.members:
            own_errors[slot] = trouble.own_errors
            cut_links.update(trouble.unreachable)  # A cut link counts against both its ends.
            cut_links[slot] += len(trouble.unreachable)
    suspects = [slot for slot, entry in group.items() if seated - {entry.name}]  # Never the last seat.
    if len(group) < 2 or not suspects:
        return s

    def evidence(slot: int) -> tuple[bool, int, bool, int, int]:
        return own_errors[slot] > 1, cut_links[slot], group[slot].name not in seated, own_errors[slot], slot

    slot = max(suspects, key=evidence)
    culprit = group[slot]
    raising = [number for number, count in own_errors.items() if count > 1]
    if raising == [slot]:
        detail = f"its collectives keep failing, and the others' do not: {troubles[culprit.name].detail}"
        return fail(s, culprit.name, Failure(cause="collective", detail=detail))
    if cut_links[slot]:
        return _accuse(s, culprit, "the link between it and other replicas is cut", out)
    return _accuse(s, culprit, f"syncs with it keep failing: {worst.detail}", out)


def _accuse(s: RosterState, entry: ReplicaEntry, detail: str, out: Effects) -> RosterState:
    """Excuse a likely culprit, or replace it if it has been accused too often."""
    if entry.health.strikes >= _MAX_STRIKES:
        return fail(s, entry.name, Failure(cause="unreachable", detail=detail))
    s = s.with_health(entry.name, strikes=entry.health.strikes + 1)
    return suspend(s, entry.name, detail, out)


# Donors that train on but fail every joiner. The joiners' hosts must not be blamed for that.


def on_fetch(s: RosterState, joiner: ReplicaEntry, report: FetchReport, out: Effects) -> RosterState:
    """Enter each of a joiner's tries in the record of its donor."""
    for attempt in report.tries:
        donor = _find_seated(s, attempt.donor)
        if donor is None or not donor.is_well:
            continue
        record = _after_failed_fetch(s, donor, joiner, attempt, out) if attempt.problem else None
        s = s.with_health(donor.name, donor=record)
    return s


def _after_failed_fetch(
    s: RosterState, donor: ReplicaEntry, joiner: ReplicaEntry, attempt: DonorTry, out: Effects
) -> DonorRecord:
    record = donor.health.donor or DonorRecord(since=s.now)
    if attempt.is_reached:
        record = replace(record, num_failures=record.num_failures + 1)
    else:
        record = replace(record, cut_off=record.cut_off | {" ".join(joiner.hosts)})
    # Replicas that sync with each other are reachable, so a cut link counts only against a lone donor.
    is_unreachable = len(record.cut_off) > 1 and len(s.seated) == 1
    is_failing = record.num_failures >= _MIN_DONOR_FAILURES or is_unreachable
    if record.is_announced or not is_failing or s.now - record.since < _MIN_DONOR_FAILING_SECONDS:
        return record
    who = member_fields(attempt.donor)
    out.append(fx.RecordEvent(events.DonorFailingEvent(**who, detail=attempt.problem, hosts=donor.hosts)))
    return replace(record, is_announced=True)


def _are_donors_to_blame(s: RosterState, report: FetchReport | None) -> bool:
    """Say whether every donor of a failed fetch is known to fail every joiner."""
    if report is None or not report.tries:
        return False
    donors = [_find_seated(s, attempt.donor) for attempt in report.tries]
    return all(donor and donor.health.donor and donor.health.donor.is_announced for donor in donors)


def _find_seated(s: RosterState, member: Member) -> ReplicaEntry | None:
    return next((entry for entry in s.seated if entry.member == member), None)
