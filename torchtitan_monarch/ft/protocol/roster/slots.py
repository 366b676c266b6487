"""Who gets which slot."""

from torchtitan_monarch.ft.protocol.ledger import Member
from torchtitan_monarch.ft.protocol.messages import Failure, Orders, Status
from torchtitan_monarch.ft.protocol.roster import effects as fx
from torchtitan_monarch.ft.protocol.roster import membership
from torchtitan_monarch.ft.protocol.roster.state import (
    Out,
    ReplicaEntry,
    RosterState,
    change,
    change_slot,
    dismiss,
    excuse,
    identity,
    kill,
)
from torchtitan_monarch.store import events

# Long enough for a holder that has just died to be found dead or silent.
_RIVAL_SECONDS = 5.0
_REPLACED = Failure(cause="replaced", detail="a later attempt has had its slot")


def fill(s: RosterState, out: Out) -> RosterState:
    spares = []
    for entry in s.entries.values():
        if entry.member is None and entry.failure is None and not entry.is_dying:
            spares.append(entry)
        elif entry.member is not None and not entry.is_dying:
            s = _readmit(s, entry, out)
    if not spares:
        return s
    holders = {entry.member.slot: entry for entry in s.entries.values() if entry.member}
    vacant = [n for n in range(s.size) if n not in holders and s.now >= s.slots[n].not_before]
    for entry in sorted(spares, key=lambda entry: (entry.status is None, entry.arrived_at)):
        if entry.wanted is not None:
            s = _seat_at_its_own_slot(s, entry, entry.wanted, out)
        elif vacant and s.stop is None and entry.stall is None:
            number = vacant.pop(0)
            s = _admit(s, entry, Member(number, s.slots[number].attempt + 1), out)
    return s


def turn_away(s: RosterState, name: str, status: Status, out: Out) -> None:
    """A process whose slot went to another has missed its order to quit. It stays if its copy may count."""
    if status.ending is None and (status.commit_index <= s.saved or any(entry.is_well for entry in s.seated)):
        out.append(fx.SendOrders(name, Orders(roster=s.id, serial=s.serial + 1, quit=_REPLACED)))


def _admit(s: RosterState, entry: ReplicaEntry, member: Member, out: Out) -> RosterState:
    s = change(change_slot(s, member.slot, attempt=member.attempt), entry.name, member=member)
    if entry.status is None or entry.status.member is None:
        was_standby = entry.status is not None and not entry.wanted
        who = identity(s.entries[entry.name])
        out.append(fx.RecordEvent(events.ReplicaStartedEvent(**who, standby=was_standby, **entry.location)))
    return s


def _readmit(s: RosterState, entry: ReplicaEntry, out: Out) -> RosterState:
    """An excused replica that is well again, and knows that it was excused, gets a new turn."""
    member, status = entry.member, entry.status
    assert member is not None
    if status is not None and status.member is not None and status.member > member:  # An earlier roster's.
        s = change(s, entry.name, member=status.member, is_excused=False)
        return s if entry.failure is None else excuse(s, entry.name)
    last = s.excused.get(member.slot)
    if last is None or member > last:
        return s
    if not entry.is_excused:
        return change(s, entry.name, is_excused=True)
    if not entry.is_well or entry.rescue_at is not None or status is None or status.phase != "standby":
        return s
    if last.attempt > member.attempt:
        return dismiss(s, entry.name, _REPLACED)
    out.append(fx.RecordEvent(events.ReplicaReadmittedEvent(**identity(entry))))
    return change(s, entry.name, member=member._replace(turn=last.turn + 1), is_excused=False)


def _is_dispensable(s: RosterState, holder: ReplicaEntry) -> bool:
    is_spare_copy = holder.commit_index < s.newest.commit_index or any(entry.is_well for entry in s.seated)
    # One that is forgotten before it has been told to quit would live on, and nobody would speak to it.
    is_ending = holder.is_dying and (holder.failure is None or bool(s.sent.get(holder.name, Orders()).quit))
    return holder.is_excused and (is_ending or (holder.stall is not None and is_spare_copy))


def _has_a_senior(s: RosterState, entry: ReplicaEntry, wanted: Member) -> bool:
    """A new roster may meet a replacement before the replica that is still training in the slot."""
    if s.epoch or s.now > _RIVAL_SECONDS:
        return False
    return wanted.slot in s.absent + s.unreachable or any(
        other.wanted is not None and other.wanted.slot == wanted.slot and other.wanted < wanted
        for other in s.entries.values()
    )


def _seat_at_its_own_slot(s: RosterState, entry: ReplicaEntry, wanted: Member, out: Out) -> RosterState:
    holder = next((e for e in s.entries.values() if e.member and e.member.slot == wanted.slot), None)
    if holder is not None and _is_dispensable(s, holder):
        failure = holder.failure or Failure(cause="unknown", detail="another process took its slot")
        s, holder = membership.on_gone(kill(s, holder.name, failure, out), holder.name, failure, out), None
    if holder is None:
        return s if _has_a_senior(s, entry, wanted) else _admit(s, entry, wanted, out)
    if (
        entry.commit_index > holder.commit_index
        and not holder.has_seat
        and holder.member
        and holder.failure is None
    ):
        # Earlier rosters gave the slot to both, and only the later attempt can be seated again.
        return dismiss(s, holder.name if holder.member < wanted else entry.name, _REPLACED)
    if (
        holder.is_well
        and holder.drain is None
        and s.now - max(entry.arrived_at, s.troubled_at) > _RIVAL_SECONDS
    ):
        detail = (
            f"Another live replica has fault_tolerance.replica_id {wanted.slot}; "
            f"give each its own, from 0 to {s.size - 1}."
        )
        return dismiss(s, entry.name, Failure(cause="refused", detail=detail))
    return s
