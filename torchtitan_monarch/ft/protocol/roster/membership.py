"""These rules decide who gets which slot, and who leaves by plan.

Under the controller the roster gives each vacant slot to a standby. Under torchrun each process claims a slot
of its own, and the roster settles between rivals for one slot.

A replica leaves by plan if it is beyond the job's size, drained, or slow for too long, and loses no work.
"""

from torchtitan_monarch.ft.protocol.ledger import Member
from torchtitan_monarch.ft.protocol.messages import Failure, Orders, Status
from torchtitan_monarch.ft.protocol.roster import effects as fx
from torchtitan_monarch.ft.protocol.roster import failures
from torchtitan_monarch.ft.protocol.roster.actions import excuse, fail, kill
from torchtitan_monarch.ft.protocol.roster.state import (
    Draining,
    Effects,
    ReplicaEntry,
    RosterState,
    member_fields,
)
from torchtitan_monarch.store import events

REPLACEMENT_SECONDS = 30.0
"""Under torchrun, the time that an operator has to start a drained replica's replacement."""

SURPLUS = Failure(cause="surplus", detail="the job has no more use for it")
"""The cause with which the controller ends a standby that it no longer needs."""

_REPLACED = Failure(cause="replaced", detail="a later attempt has had its slot")
_NO_WORK = Failure(cause="preempted", detail="it was to leave, and had no work in hand")
# Long enough for a holder that has just died to be found dead or silent.
_RIVAL_SECONDS = 5.0
_SLOW_IN_HANG_TIMEOUTS = 3
_USUAL_HANG_SECONDS = 20.0
_FIRST_SWAP_REST_SECONDS = 600.0


# Joining.


def fill_slots(s: RosterState, out: Effects) -> RosterState:
    """Admit excused replicas again, and give slots to the processes that have none, built ones first."""
    spares = []
    for entry in s.entries.values():
        if entry.is_dying:
            continue
        if entry.member is not None:
            s = _readmit(s, entry, entry.member, out)
        elif entry.failed is None:
            spares.append(entry)
    if not spares:
        return s
    held = {entry.member.slot for entry in s.entries.values() if entry.member}
    vacant = [n for n in range(s.size) if n not in held and s.now >= s.slots[n].not_before]
    homes = _former_slots(s, spares, held) if vacant and s.memory.stores else {}
    for entry in sorted(spares, key=lambda entry: (entry.status is None, entry.arrived_at)):
        if entry.claim is not None:
            s = _settle_claim(s, entry, entry.claim.member, out)
        elif vacant and s.stop is None and entry.stall is None:
            number = _choose_slot(entry, vacant, homes)
            if number is not None:
                vacant.remove(number)
                s = _admit(s, entry, Member(number, s.slots[number].attempt + 1), out)
    return s


def _former_slots(s: RosterState, spares: list[ReplicaEntry], held: set[int]) -> dict[str, int]:
    """Return, by the process's name, the empty slot whose memory copies are on that process's hosts."""
    by_host = {host: n for n in range(s.size) if n not in held for host in s.slots[n].hosts}
    return {entry.name: by_host[host] for entry in spares for host in entry.hosts if host in by_host}


def _choose_slot(entry: ReplicaEntry, vacant: list[int], homes: dict[str, int]) -> int | None:
    """Processes that start again together do not swap slots, or each would read the other's hosts."""
    home = homes.get(entry.name)
    if home is None:
        return vacant[0]
    if home in vacant:
        return home
    wanted = set(homes.values())
    return next((number for number in vacant if number not in wanted), None)


def turn_away(s: RosterState, name: str, status: Status, out: Effects) -> None:
    """Repeat the order to quit to a process whose slot went to another, unless its copy may still count."""
    is_copy_spare = status.commit_index <= s.saves.saved or bool(s.seated_and_well)
    if status.ending is None and is_copy_spare:
        out.append(fx.SendOrders(name, Orders(roster=s.id, serial=s.outbox.serial + 1, quit=_REPLACED)))


def _admit(s: RosterState, entry: ReplicaEntry, member: Member, out: Effects) -> RosterState:
    s = s.with_slot(member.slot, attempt=member.attempt, hosts=tuple(entry.hosts))
    s = s.with_entry(entry.name, member=member)
    if entry.status is None or entry.status.member is None:  # Otherwise an earlier roster has announced it.
        was_standby = entry.status is not None and entry.claim is None
        started = events.ReplicaStartedEvent(**member_fields(member), standby=was_standby, **entry.location)
        out.append(fx.RecordEvent(started))
    return s


def _readmit(s: RosterState, entry: ReplicaEntry, member: Member, out: Effects) -> RosterState:
    """Give a new turn to an excused replica that is well again, and knows that it was excused."""
    status = entry.status
    if status is not None and status.member is not None and status.member > member:
        # An earlier roster gave the replica a later turn.
        s = s.with_entry(entry.name, member=status.member, is_excused=False)
        return s if entry.failed is None else excuse(s, entry.name)
    last_excused = s.excusals.members.get(member.slot)
    if last_excused is None or member > last_excused:
        return s
    if not entry.is_excused:
        return s.with_entry(entry.name, is_excused=True)
    if not entry.is_well or status is None or status.phase != "standby":
        return s
    if last_excused.attempt > member.attempt:
        return fail(s, entry.name, _REPLACED)
    out.append(fx.RecordEvent(events.ReplicaReadmittedEvent(**member_fields(member))))
    return s.with_entry(entry.name, member=member._replace(turn=last_excused.turn + 1), is_excused=False)


def _settle_claim(s: RosterState, entry: ReplicaEntry, claimed: Member, out: Effects) -> RosterState:
    """Under torchrun: admit a process to the slot that it came with, let it wait, or refuse it."""
    holder = next((e for e in s.entries.values() if e.member and e.member.slot == claimed.slot), None)
    if holder is not None and _is_dispensable(s, holder):
        failure = holder.failure or Failure(cause="unknown", detail="another process took its slot")
        s = kill(s, holder.name, failure, out)
        s = on_gone(s, holder.name, failure, out)
        holder = None
    if holder is None:
        return s if _may_have_earlier_attempt(s, claimed) else _admit(s, entry, claimed, out)

    is_holder_behind = entry.commit_index > holder.commit_index and not holder.has_seat
    if is_holder_behind and holder.member and holder.failed is None:
        # Earlier rosters gave the slot to both, and only the later attempt can be seated again.
        earlier = holder if holder.member < claimed else entry
        return fail(s, earlier.name, _REPLACED)
    has_waited = s.now - max(entry.arrived_at, s.progress.troubled_at) > _RIVAL_SECONDS
    if holder.is_well and holder.drain is None and has_waited:
        detail = (
            f"Another live replica has fault_tolerance.replica_id {claimed.slot}; "
            f"give each its own, from 0 to {s.size - 1}."
        )
        return fail(s, entry.name, Failure(cause="refused", detail=detail))
    return s


def _is_dispensable(s: RosterState, holder: ReplicaEntry) -> bool:
    """Say whether the holder of a slot can be forgotten, so that a rival gets the slot."""
    if not holder.is_excused:
        return False
    # A process that is forgotten before it has been told to quit would live on, with nobody to speak to it.
    is_told_to_quit = s.outbox.sent.get(holder.name, Orders()).quit is not None
    if holder.is_dying and (holder.failed is None or is_told_to_quit):
        return True
    is_copy_spare = holder.commit_index < s.newest.commit_index or bool(s.seated_and_well)
    return holder.stall is not None and is_copy_spare


def _may_have_earlier_attempt(s: RosterState, claimed: Member) -> bool:
    """A new roster may meet a replacement before the earlier attempt that is still training in the slot."""
    if s.epoch or s.now > _RIVAL_SECONDS:
        return False
    if claimed.slot in s.observed.absent + s.observed.unreachable:
        return True
    others = (entry.claim.member for entry in s.entries.values() if entry.claim)
    return any(other.slot == claimed.slot and other < claimed for other in others)


# Leaving by plan.


def is_surplus(s: RosterState, entry: ReplicaEntry) -> bool:
    """Say whether the replica's slot lies beyond the job's size."""
    return entry.member is not None and entry.member.slot >= s.size


def is_going(s: RosterState, entry: ReplicaEntry) -> bool:
    """Say whether the replica is to leave as soon as the job can do without it."""
    return entry.drain is not None or is_surplus(s, entry)


def keeps_a_host(s: RosterState, entry: ReplicaEntry) -> bool:
    """Say whether the replica is to leave only so that some of its hosts are replaced."""
    is_for_host = entry.drain is not None and entry.drain.is_for_host
    return is_for_host and not is_surplus(s, entry) and not s.drained_hosts.issuperset(entry.hosts)


def is_unwanted(s: RosterState, entry: ReplicaEntry) -> bool:
    """Say whether the replica should not be started again where it runs."""
    is_replaced = entry.drain is not None and bool(_rivals(s, entry))
    return is_surplus(s, entry) or is_replaced or not s.drained_hosts.isdisjoint(entry.hosts)


def drain(s: RosterState, entry: ReplicaEntry, draining: Draining, detail: str, out: Effects) -> RosterState:
    """Have a replica replaced. It trains on until `let_replicas_leave` finds its replacement ready."""
    if entry.member is None:  # A standby has no slot to leave.
        return s
    who = member_fields(entry.member)
    out.append(fx.RecordEvent(events.ReplicaDrainingEvent(**who, reason=draining.reason, detail=detail)))
    return s.with_entry(entry.name, drain=draining)


def on_stragglers(s: RosterState, slots: tuple[int, ...]) -> RosterState:
    """Note since when each replica has been slow."""
    for entry in s.entries.values():
        is_slow = entry.member is not None and entry.member.slot in slots
        was_slow = entry.health.slow_since is not None
        if is_slow != was_slow:
            s = s.with_health(entry.name, slow_since=s.now if is_slow else None)
    return s


def on_gone(s: RosterState, name: str, failure: Failure, out: Effects) -> RosterState:
    """Forget a replica whose processes have ended. Unless it left by plan, `failures.py` finds the blame."""
    entry = s.entries[name]
    if entry.drain is not None and not entry.drain.is_for_host:
        out.append(fx.ReleaseHosts(name, is_slow=entry.drain.reason == "slow"))
    is_planned = failure.cause == "surplus" or (entry.is_leaving and failure.cause == "preempted")
    if not is_planned:
        return failures.assign_blame(s.without_entry(name), entry, failure, out)
    if entry.member is not None and s.ending is None:
        left = events.ReplicaLeftEvent(
            **member_fields(entry.member),
            reason=entry.drain.reason if entry.drain else "scale",
            step=entry.status.step if entry.status else 0,
            **entry.location,
        )
        out.append(fx.RecordEvent(left))
    return s.without_entry(name)


def let_replicas_leave(s: RosterState, replaceable: frozenset[str], out: Effects) -> RosterState:
    """Decide who leaves at the next commit. A drained replica needs a standby, unless it is `replaceable`.

    Each tick decides afresh, so an order to leave is taken back if those who were to stay fail.
    """
    if not any(e.is_leaving or e.health.slow_since is not None or is_going(s, e) for e in s.entries.values()):
        return s
    s = _swap_a_slow_replica(s, out)
    may_anyone_leave = s.stop is None and s.knows_the_seats
    staying = {entry.name for entry in s.seated_and_well}
    num_spares = _num_ready_spares(s)
    members = [entry for entry in s.entries.values() if entry.member and not entry.is_dying]
    # Failed replicas have first call on the spares, and then those that already have orders to leave.
    members.sort(key=lambda entry: (entry.failed is None, not entry.is_leaving, not is_surplus(s, entry)))
    for entry in members:
        if entry.failed is not None:
            if not is_surplus(s, entry):
                num_spares -= 1
            continue

        num_others = len(staying - {entry.name})
        leaves = False
        if may_anyone_leave and is_surplus(s, entry):
            leaves = not entry.has_seat or num_others >= s.rules.min_replicas
        elif may_anyone_leave and entry.drain is not None:
            has_hosts = entry.name in replaceable
            has_spare = has_hosts or num_spares > 0
            leaves = _may_leave_for_replacement(s, entry, entry.drain, num_others, has_spare=has_spare)
            if leaves and not has_hosts:
                num_spares -= 1

        if leaves and entry.has_seat:
            staying.discard(entry.name)
        elif leaves:
            # With no seat the replica has no work to commit, so it is ended now: an order to leave could
            # arrive late, when its copy had become the last. But a replica that holds the newest unsaved
            # commit stays, until the next commit shows that others hold that state too.
            is_all_saved = s.newest.commit_index <= s.saves.saved
            is_overtaken = bool(staying) and entry.commit_index < s.newest.commit_index
            leaves = is_all_saved or is_overtaken
            if leaves and staying:
                s = kill(s, entry.name, _NO_WORK, out)
            elif leaves:  # Its next report may show a commit that is not saved.
                s = fail(s, entry.name, _NO_WORK)
        if leaves != entry.is_leaving:
            s = s.with_entry(entry.name, is_leaving=leaves)
    return s


def _may_leave_for_replacement(
    s: RosterState, entry: ReplicaEntry, draining: Draining, num_others: int, *, has_spare: bool
) -> bool:
    """Say whether a drained replica can leave now. `num_others` counts the seated replicas that stay."""
    rivals = _rivals(s, entry)
    has_replacement = has_spare if s.rules.can_restart else any(rival.status for rival in rivals)
    if not has_replacement:
        is_replacement_coming = s.rules.can_restart or bool(rivals)
        is_overdue = not is_replacement_coming and s.now - draining.began_at > REPLACEMENT_SECONDS
        return is_overdue and num_others >= s.rules.min_replicas
    if not entry.has_seat:
        return True
    if num_others == 0:  # Training then stops while its state is handed over, so wait for any peer.
        return s.size - s.num_given_up == 1
    return num_others + 1 >= s.rules.min_replicas


def _spares(s: RosterState) -> list[ReplicaEntry]:
    return [
        entry for entry in s.entries.values() if not entry.member and entry.is_well and not entry.is_dying
    ]


def _rivals(s: RosterState, entry: ReplicaEntry) -> list[ReplicaEntry]:
    """Under torchrun, list the processes that wait for this replica's slot."""
    if entry.member is None:
        return []
    return [spare for spare in _spares(s) if spare.claim and spare.claim.member.slot == entry.member.slot]


def _num_ready_spares(s: RosterState) -> int:
    """Count the standbys that are built, less those that the slots of dying replicas are about to take."""
    ready = [spare for spare in _spares(s) if spare.status is not None and spare.claim is None]
    dying = [e for e in s.entries.values() if e.is_dying and e.member and not is_surplus(s, e)]
    return len(ready) - len(dying)


def _swap_a_slow_replica(s: RosterState, out: Effects) -> RosterState:
    """Drain one slow replica at a time. Slow data is slow on any host, so a slot's swaps grow ever rarer."""
    if s.stop is not None or _num_ready_spares(s) < 1 or any(is_going(s, e) for e in s.entries.values()):
        return s
    patience = _SLOW_IN_HANG_TIMEOUTS * (s.rules.hang_seconds or _USUAL_HANG_SECONDS)
    for entry in s.seated:
        slow_since = entry.health.slow_since
        if slow_since is None or entry.member is None:
            continue
        slot = s.slots[entry.member.slot]
        if s.now > max(slow_since + patience, slot.swap_not_before):
            rest = _FIRST_SWAP_REST_SECONDS * 2**slot.num_swaps
            s = s.with_slot(entry.member.slot, num_swaps=slot.num_swaps + 1, swap_not_before=s.now + rest)
            detail = f"it has been slow for {s.now - slow_since:.0f} s"
            return drain(s, entry, Draining("slow", s.now), detail, out)
    return s
