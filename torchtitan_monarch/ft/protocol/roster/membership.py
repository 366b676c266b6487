"""Replicas that go by plan: beyond the job's size, drained, or slow for too long. None loses work."""

from msgspec.structs import replace

from torchtitan_monarch.ft.protocol.messages import Failure
from torchtitan_monarch.ft.protocol.roster import blame
from torchtitan_monarch.ft.protocol.roster import effects as fx
from torchtitan_monarch.ft.protocol.roster.state import (
    DrainReason,
    Out,
    ReplicaEntry,
    RosterState,
    change,
    change_slot,
    dismiss,
    identity,
    kill,
)
from torchtitan_monarch.store import events

REPLACEMENT_SECONDS = 30.0
"""Under torchrun, the time that an operator has to start a drained replica's replacement."""

SURPLUS = Failure(cause="surplus", detail="the job has no more use for it")
"""Ends a standby."""

_NO_WORK = Failure(cause="preempted", detail="it was to leave, and had no work in hand")
_SLOW_IN_HANG_TIMEOUTS = 3
_USUAL_HANG_SECONDS = 20.0
_FIRST_SWAP_REST_SECONDS = 600.0


def is_surplus(s: RosterState, entry: ReplicaEntry) -> bool:
    return entry.member is not None and entry.member.slot >= s.size


def is_going(s: RosterState, entry: ReplicaEntry) -> bool:
    return entry.drain is not None or is_surplus(s, entry)


def is_unwanted(s: RosterState, entry: ReplicaEntry) -> bool:
    """Nobody should start it again where it runs."""
    is_replaced = entry.drain is not None and bool(_rivals(s, entry))
    return is_surplus(s, entry) or is_replaced or not s.drained_hosts.isdisjoint(entry.hosts)


def drain(s: RosterState, entry: ReplicaEntry, reason: DrainReason, detail: str, out: Out) -> RosterState:
    out.append(fx.RecordEvent(events.ReplicaDrainingEvent(**identity(entry), reason=reason, detail=detail)))
    return change(s, entry.name, drain=reason, drain_at=s.now)


def on_paced(s: RosterState, slow: tuple[int, ...]) -> RosterState:
    for entry in s.entries.values():
        is_slow = entry.member is not None and entry.member.slot in slow
        if is_slow != (entry.slow_since is not None):
            s = change(s, entry.name, slow_since=s.now if is_slow else None)
    return s


def on_gone(s: RosterState, name: str, failure: Failure, out: Out) -> RosterState:
    """An end by plan is no failure."""
    entry = s.entries[name]
    if entry.drain is not None:
        out.append(fx.ReleaseHosts(name, is_slow=entry.drain == "slow"))
    if failure.cause != "surplus" and not (entry.is_leaving and failure.cause == "preempted"):
        return blame.on_gone(s, name, failure, out)
    if entry.member is not None and s.ending is None:
        step = entry.status.step if entry.status else 0
        left = events.ReplicaLeftEvent(
            **identity(entry), reason=entry.drain or "scale", step=step, **entry.location
        )
        out.append(fx.RecordEvent(left))
    return replace(s, entries={key: other for key, other in s.entries.items() if key != name})


def watch(s: RosterState, out: Out) -> RosterState:
    """Decided afresh on each tick, so an order to leave is taken back if those who were to stay fail."""
    if not any(e.is_leaving or e.slow_since is not None or is_going(s, e) for e in s.entries.values()):
        return s
    s = _swap_slow(s, out)
    # A new roster under torchrun does not know yet who has a seat.
    is_open = s.stop is None and bool(s.epoch or s.rules.can_restart)
    staying = {entry.name for entry in s.seated if entry.is_well}
    members = [entry for entry in s.entries.values() if entry.member and not entry.is_dying]
    num_spares = _num_ready_spares(s)
    for entry in sorted(members, key=lambda e: (e.failure is None, not e.is_leaving, not is_surplus(s, e))):
        if entry.failure is not None:
            num_spares -= not is_surplus(s, entry)
            continue
        others = len(staying - {entry.name})
        if not is_open or not is_going(s, entry):
            leaves = False
        elif is_surplus(s, entry):
            leaves = not entry.has_seat or others >= s.rules.min_replicas
        else:
            leaves = _may_hand_over(s, entry, others, num_spares > 0)
            num_spares -= leaves
        if leaves and not entry.has_seat:
            # It has no work in hand. An order could arrive late, when its copy had become the last.
            # The newest unsaved commit stays in its hands until the next one shows that others hold it too.
            leaves = s.newest.commit_index <= s.saved or (
                bool(staying) and entry.commit_index < s.newest.commit_index
            )
            if leaves and staying:
                s = kill(s, entry.name, _NO_WORK, out)
            elif leaves:  # Its next report may show a commit that is not saved.
                s = dismiss(s, entry.name, _NO_WORK)
        elif leaves:
            staying.discard(entry.name)
        if leaves != entry.is_leaving:
            s = change(s, entry.name, is_leaving=leaves)
    return s


def _may_hand_over(s: RosterState, entry: ReplicaEntry, others: int, has_spare: bool) -> bool:
    """`others` are the seated replicas that stay."""
    least, rivals = s.rules.min_replicas, _rivals(s, entry)
    is_replaced = has_spare if s.rules.can_restart else any(rival.status for rival in rivals)
    if not is_replaced:
        is_overdue = not (s.rules.can_restart or rivals) and s.now - entry.drain_at > REPLACEMENT_SECONDS
        return is_overdue and others >= least
    if not entry.has_seat:
        return True
    if others == 0:  # Its state then passes through a checkpoint, so wait if another replica could carry it.
        return s.size - s.num_given_up == 1
    return others + 1 >= least


def _rivals(s: RosterState, entry: ReplicaEntry) -> list[ReplicaEntry]:
    """Under torchrun: processes that wait for its slot."""
    assert entry.member is not None
    return [e for e in _spares(s) if e.wanted is not None and e.wanted.slot == entry.member.slot]


def _spares(s: RosterState) -> list[ReplicaEntry]:
    return [e for e in s.entries.values() if e.member is None and e.is_well and not e.is_dying]


def _num_ready_spares(s: RosterState) -> int:
    """Less those that the slots of dying replicas are about to take."""
    ready = sum(e.status is not None and e.wanted is None for e in _spares(s))
    dying = (e for e in s.entries.values() if e.is_dying and e.member and not is_surplus(s, e))
    return ready - sum(1 for _ in dying)


def _swap_slow(s: RosterState, out: Out) -> RosterState:
    """One at a time. A slot whose data is slow stays slow on any host, so its swaps grow ever rarer."""
    if s.stop is not None or _num_ready_spares(s) < 1 or any(is_going(s, e) for e in s.entries.values()):
        return s
    patience = _SLOW_IN_HANG_TIMEOUTS * (s.rules.hang_seconds or _USUAL_HANG_SECONDS)
    for entry in s.seated:
        assert entry.member is not None
        slot = s.slots[entry.member.slot]
        if entry.slow_since is not None and s.now > max(entry.slow_since + patience, slot.swap_not_before):
            rest = _FIRST_SWAP_REST_SECONDS * 2**slot.num_swaps
            s = change_slot(s, entry.member.slot, num_swaps=slot.num_swaps + 1, swap_not_before=s.now + rest)
            return drain(s, entry, "slow", f"it has been slow for {s.now - entry.slow_since:.0f} s", out)
    return s
