"""Who is excused or ended, and when. No rule here ends the last copy of the model before it is on disk."""

from collections import Counter

from msgspec.structs import replace

from torchtitan_monarch.ft.protocol.ledger import NO_COMMIT
from torchtitan_monarch.ft.protocol.messages import Failure, MemberSet, Trouble
from torchtitan_monarch.ft.protocol.roster import donors, failures
from torchtitan_monarch.ft.protocol.roster import effects as fx
from torchtitan_monarch.ft.protocol.roster.failures import SAVE_SECONDS
from torchtitan_monarch.ft.protocol.roster.state import (
    Out,
    ReplicaEntry,
    RosterState,
    change,
    dismiss,
    kill,
    suspend,
)
from torchtitan_monarch.ft.protocol.verdict import member_set_of, slots_of
from torchtitan_monarch.ft.protocol.watchdog import Stall

_STUCK_STOP_SECONDS = 30.0
_LIGHTHOUSE_SECONDS = 10.0
_MAX_FAILED_FETCHES = 5
_MAX_TRIES = 3
_MAX_STRIKES = 2
# After an outage, reports of what cannot be reached take this long to be brought up to date.
_CALM_SECONDS = 6.0
_COMMITTING_PHASES = ("reducing", "confirming", "committing")
_WAITING_PHASES = ("voting", "reducing", "confirming", "closing")


def watch(s: RosterState, out: Out) -> RosterState:
    s = failures.watch(s, out)
    seated = s.seated
    well = [entry for entry in seated if entry.is_well]
    anyone_heard = any(not (e.stall and e.stall.kind == "silent") for e in s.entries.values())
    if not well if seated else not anyone_heard:
        s = replace(s, troubled_at=s.now)
    for entry in s.entries.values():
        if entry.is_dying or entry.failure is not None:
            continue
        if entry.stall is not None and (s.epoch or s.rules.can_restart):
            s = _watch_stall(s, entry, entry.stall, well, out)
    if s.epoch and s.now - s.troubled_at > 0:
        s = _watch_links(s, out)
    return s


def _is_only_holder(s: RosterState, entry: ReplicaEntry) -> bool:
    """With no seated replica that is well: whether ending it could lose a commit."""
    if entry.commit_index <= s.saved or entry.commit_index == NO_COMMIT:
        return False
    return not any(
        e.is_well and e.commit_index >= entry.commit_index and e is not entry for e in s.entries.values()
    )


def _watch_stall(
    s: RosterState, entry: ReplicaEntry, stall: Stall, well: list[ReplicaEntry], out: Out
) -> RosterState:
    cause = "host_lost" if stall.kind == "silent" else "hang"
    failure = Failure(cause=cause, detail=stall.description, rank=stall.rank)
    # Only time in which another replica was well counts. What strikes all at once is no fault of theirs.
    seconds = min(stall.seconds, s.now - s.troubled_at)
    is_backed = bool(well) or not (entry.has_seat or _is_only_holder(s, entry) or _may_hold_more(s, entry))
    if is_backed and seconds > stall.limit_seconds and s.rules.can_restart:
        return kill(s, entry.name, failure, out)
    is_in_the_way = seconds > stall.grace_seconds and any(_has_waited(s, other, stall) for other in well)
    if is_backed and entry.is_admitted and entry.status and (is_in_the_way or seconds > stall.limit_seconds):
        return suspend(s, entry.name, stall.description, out)
    if well:
        return s
    is_overdue = stall.seconds > max(s.rules.outage_seconds, stall.limit_seconds)
    if stall.kind == "stuck" and entry.commit_index != NO_COMMIT:
        if is_overdue or (s.stop is not None and s.now - s.stop_at > _STUCK_STOP_SECONDS):
            return dismiss(s, entry.name, failure)
    elif is_overdue and (stall.kind == "frozen" or stall.seconds > s.rules.outage_seconds + SAVE_SECONDS):
        return kill(s, entry.name, failure, out)
    is_hung = stall.kind == "stuck" and stall.seconds > stall.limit_seconds
    if is_hung and entry.has_seat and _has_heir(s, entry):
        return suspend(s, entry.name, f"{stall.description}, and a joiner has a copy of its state", out)
    return s


def _may_hold_more(s: RosterState, entry: ReplicaEntry) -> bool:
    """Its last report may be older than a state that it has since fetched, loaded or committed."""
    if entry.status is None:
        return False
    return entry.status.phase != "standby" or (entry.is_admitted and s.is_started)


def _has_heir(s: RosterState, entry: ReplicaEntry) -> bool:
    """A joiner has the newest commit, and nothing suggests that the stalled replica has made another."""
    if entry.status is None or entry.status.phase in _COMMITTING_PHASES:
        return False
    joiners = [e.status for e in s.entries.values() if e.status and e.is_well and e.is_admitted]
    newest = s.newest.commit_index
    return any(j.commit_index >= newest for j in joiners) and all(j.newest_seen <= newest for j in joiners)


def _has_waited(s: RosterState, entry: ReplicaEntry, stall: Stall) -> bool:
    """An excusal costs a replica its round, so it comes only when half the others' spare steps are gone."""
    status = entry.status
    assert status is not None
    patience = max(stall.grace_seconds / 4, status.spare_steps * s.step_seconds / 2)
    return status.phase in _WAITING_PHASES and status.waited_seconds > patience


def _watch_links(s: RosterState, out: Out) -> RosterState:
    """Faults that the replicas report of each other, and of the Lighthouse."""
    is_calm = s.now - s.troubled_at > _CALM_SECONDS
    heard = {e.name: e.status for e in s.entries.values() if e.status and e.is_well and e.is_admitted}
    seated = {entry.name for entry in s.seated} & heard.keys()
    if is_calm and s.now - s.lighthouse_at > _LIGHTHOUSE_SECONDS and s.lighthouse is not None:
        lost = {name: status.lighthouse_lost_seconds for name, status in heard.items()}
        cut_off = [name for name, seconds in lost.items() if seconds > _LIGHTHOUSE_SECONDS]
        if cut_off and any(not lost[name] for name in seated):
            return _accuse(s, s.entries[cut_off[0]], "it cannot reach the Lighthouse, and others can", out)
        if cut_off and seated:
            out.append(fx.ReplaceLighthouse("no seated replica can reach it"))
            return replace(s, lighthouse=None)
    for name, status in heard.items():
        has_failed = status.failed_fetches >= _MAX_FAILED_FETCHES and name not in seated
        if is_calm and seated and has_failed:
            detail = f"{status.failed_fetches} fetches in a row failed; it waits for {status.waits_for}"
            cause = "donor" if donors.are_to_blame(s, status.last_fetch) else "unreachable"
            s = dismiss(s, name, Failure(cause=cause, detail=detail))
    troubles = {
        name: status.trouble
        for name, status in heard.items()
        if status.trouble is not None and s.is_up_to_date(s.entries[name])
    }
    current = {
        member_set for member_set in {t.members for t in troubles.values()} if _is_intact(s, member_set)
    }
    troubles = {name: trouble for name, trouble in troubles.items() if trouble.members in current}
    if any(t.tries >= _MAX_TRIES or (is_calm and t.unreachable) for t in troubles.values()):
        return _find_culprit(s, troubles, seated, out)
    return s


def _group(s: RosterState, member_set: MemberSet) -> dict[int, ReplicaEntry]:
    slots = set(slots_of(member_set))
    return {e.member.slot: e for e in s.entries.values() if e.member and e.member.slot in slots}


def _is_intact(s: RosterState, member_set: MemberSet) -> bool:
    """Once one of its members is on its way out, a group's trouble says nothing of the rest, or of heirs."""
    group = _group(s, member_set).values()
    return member_set == member_set_of(e.member for e in group if e.member and e.is_admitted and e.is_well)


def _find_culprit(s: RosterState, troubles: dict[str, Trouble], seated: set[str], out: Out) -> RosterState:
    """The one whose own collectives raise, else the one with most cut links, else the newest to join.

    With no evidence the members are excused one at a time, until the rest can commit.
    """
    worst = max(troubles.values(), key=lambda trouble: (bool(trouble.unreachable), trouble.tries))
    group, cuts = _group(s, worst.members), Counter[int]()
    own = dict.fromkeys(group, 0)
    for slot, entry in group.items():
        if (trouble := troubles.get(entry.name)) and trouble.members == worst.members:
            own[slot] = trouble.own_errors
            cuts.update([*trouble.unreachable, *[slot] * len(trouble.unreachable)])
    suspects = [slot for slot, entry in group.items() if seated - {entry.name}]
    if len(group) < 2 or not suspects:
        return s
    slot = max(suspects, key=lambda n: (own[n] > 1, cuts[n], group[n].name not in seated, own[n], n))
    culprit = group[slot]
    if own[slot] > 1 and sum(count > 1 for count in own.values()) == 1:
        detail = f"its collectives keep failing, and the others' do not: {troubles[culprit.name].detail}"
        return dismiss(s, culprit.name, Failure(cause="collective", detail=detail))
    if cuts[slot]:
        return _accuse(s, culprit, "the link between it and other replicas is cut", out)
    return _accuse(s, culprit, f"syncs with it keep failing: {worst.detail}", out)


def _accuse(s: RosterState, entry: ReplicaEntry, detail: str, out: Out) -> RosterState:
    if entry.strikes >= _MAX_STRIKES:
        return dismiss(s, entry.name, Failure(cause="unreachable", detail=detail))
    return suspend(change(s, entry.name, strikes=entry.strikes + 1), entry.name, detail, out)
