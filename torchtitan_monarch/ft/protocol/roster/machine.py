"""Takes in the facts, runs the roster's rules on each tick, and tells each replica what has changed."""

from msgspec.structs import replace

from torchtitan_monarch.errors import EXIT_COMPLETED, EXIT_STOPPED
from torchtitan_monarch.ft.protocol.ledger import Member
from torchtitan_monarch.ft.protocol.messages import Donor, Ending, Orders, Status, View
from torchtitan_monarch.ft.protocol.roster import (
    blame,
    commands,
    donors,
    ending,
    health,
    lifecycle,
    membership,
    pace,
    saving,
    slots,
    waits,
)
from torchtitan_monarch.ft.protocol.roster import effects as fx
from torchtitan_monarch.ft.protocol.roster import events as ev
from torchtitan_monarch.ft.protocol.roster.state import (
    JobResult,
    Out,
    ReplicaEntry,
    RosterState,
    change,
    change_slot,
    dismiss,
    excuse,
    with_slots,
)
from torchtitan_monarch.store import events

_RENEW_ORDERS_SECONDS = 1.5
# Every replica is sent the list, so a whole one would grow with the square of the job's size.
_MAX_DONORS = 16
ENDINGS: dict[int, Ending] = {EXIT_COMPLETED: "completed", EXIT_STOPPED: "stopped"}


def step(s: RosterState, event: ev.RosterEvent, now: float) -> tuple[RosterState, list[fx.RosterEffect]]:
    out: Out = []
    s = replace(s, clock=s.clock.at(now))
    match event:
        case ev.StatusReceived(name, status) if name in s.entries and not s.entries[name].is_dying:
            s = _on_status(s, s.entries[name], status, out)
        case ev.StatusReceived(name, status) if name not in s.entries:
            slots.turn_away(s, name, status, out)
        case ev.RosterTick():
            s = _on_tick(s, event, out)
        case ev.Arrived(name, location, slot, attempt, last_epoch, was_admitted) if name not in s.entries:
            s = replace(s, last_epoch=max(s.last_epoch, last_epoch))
            wanted = None if slot is None else Member(slot, attempt)
            entry = ReplicaEntry(
                name=name, location=location, arrived_at=s.now, wanted=wanted, was_admitted=was_admitted
            )
            s = with_slots(replace(s, entries=s.entries | {name: entry}), (slot or 0) + 1)
        case ev.RankRaised(name, failure) if name in s.entries and s.entries[name].failure is None:
            s = dismiss(s, name, failure)
        case ev.ChaosStruck(name) if name in s.entries:
            s = change(s, name, is_struck=True)
        case ev.Died(name) if name in s.entries:
            s = change(excuse(s, name), name, is_dying=True)
        case ev.Gone(name, failure) if name in s.entries:
            s = membership.on_gone(excuse(s, name), name, failure, out)
        case ev.LighthouseMoved(url):
            s = replace(s, lighthouse=url, lighthouse_at=s.now)
        case ev.StragglersFound(slow):
            s = membership.on_paced(s, slow)
        case ev.RequestReceived():
            s = commands.on_asked(s, event, out)
        case ev.StopAsked(exit_status, detail):
            s = ending.on_stop_asked(s, JobResult(exit_status, detail), out)
    return s, out


def _on_status(s: RosterState, entry: ReplicaEntry, status: Status, out: Out) -> RosterState:
    last, name = entry.status, entry.name
    if last is not None and status.roster == last.roster == s.id and status.serial < last.serial:
        return s
    if last is not None and status.sent_at < last.sent_at:
        return s
    s = change(s, name, status=status)
    if last is None:
        s = s if s.was_ever_ready else replace(s, was_ever_ready=True, committed_at=s.now)
        if entry.member is None and entry.wanted is None:
            out.append(fx.RecordEvent(events.StandbyReadyEvent(name=name, **entry.location)))
    if status.commit_index > s.newest.commit_index:
        furthest_step = max(s.furthest_step, status.step)
        s = replace(s, newest=status, committed_at=s.now, furthest_step=furthest_step, is_started=True)
    if entry.has_seat and not status.has_seat and not s.seated:
        # A joiner may have gained a seat since its last report, so all must report again before a new epoch.
        s = replace(s, settled_serial=s.serial + 1)
    if status.saved > s.saved:
        s = replace(s, saved=status.saved, saved_step=status.saved_step)
    if status.unsaved is not None and (
        s.unsaved is None or status.unsaved.commit_index >= s.unsaved.commit_index
    ):
        s = replace(s, unsaved=status.unsaved)
    if s.unsaved is not None and s.unsaved.commit_index <= s.saved:
        s = replace(s, unsaved=None)
    if status.discarded > s.discarded:
        s = replace(s, discarded=status.discarded)
    if status.last_epoch > s.last_epoch:
        s = replace(s, last_epoch=status.last_epoch)
    if newer := {m.slot: m for m in status.inherited if m > s.excused.get(m.slot, Member(m.slot, -1))}:
        s = replace(s, excused=s.excused | newer, settled_serial=s.serial + 1)
    if (member := status.member) is not None:
        if status.withdrawn and (member, status.withdrawn) > s.withdrawn.get(member.slot, (member, 0)):
            s = replace(s, withdrawn=s.withdrawn | {member.slot: (member, status.withdrawn)})
        if last is not None and status.progress_step > last.progress_step:
            s = change(s, name, strikes=0) if entry.strikes else s
            slot = s.slots[member.slot]
            if slot.failures_in_a_row and status.progress_step > slot.step_to_pass:
                s = change_slot(s, member.slot, failures_in_a_row=0)
    if status.last_fetch is not None and (last is None or status.last_fetch != last.last_fetch):
        s = donors.on_fetch(s, entry, status.last_fetch, out)
    if status.failure is not None and (entry.failure is None or status.failure.cause == "fatal"):
        s = dismiss(s, name, status.failure)
    elif entry.failure is not None:  # It may have failed before this roster knew which member it was.
        s = excuse(s, name)
    return s


def _on_tick(s: RosterState, tick: ev.RosterTick, out: Out) -> RosterState:
    stalled = {
        name: replace(entry, stall=stall, reached_at=s.now if entry.is_unreachable else entry.reached_at)
        for name, entry in s.entries.items()
        if (stall := tick.stalls.get(name)) != entry.stall
    }
    s = replace(s, entries=s.entries | stalled if stalled else s.entries, absent=tick.absent)
    s = ending.watch(replace(s, step_seconds=tick.step_seconds, unreachable=tick.unreachable), out)
    if s.ending is None:
        s = slots.fill(s, out)
        s = pace.watch(s, tick.laggards)
        s = health.watch(s, out)
        s = membership.watch(s, out)
        s = saving.watch(s, out)
        s = lifecycle.keep_going(s, out)
        s = waits.announce(s, tick.long_activities, out)
    return _send_orders(s, out)


def _send_orders(s: RosterState, out: Out) -> RosterState:
    seated, suspects = s.seated, blame.suspects(s)
    offered = seated[:: -(-len(seated) // _MAX_DONORS) or 1]
    view = View(
        epoch=s.epoch,
        start=s.start,
        lighthouse=s.lighthouse,
        excused=s.excused,
        withdrawn=s.withdrawn,
        donors=tuple(Donor(e.member, e.status.addresses.state) for e in offered if e.member and e.status),
        saves_asked=s.saves_asked,
        overdue=s.overdue,
        stop=s.stop is not None,
        ending=s.ending and ENDINGS.get(s.ending.exit_status, "failed"),
    )
    # The same objects, if nothing changed, make each comparison below quick. A start names every
    # founder, so those that have made it are not sent it again.
    view, begun = s.views if view == s.views[0] else (view, replace(view, start=None))
    # A replica that healed before it was first heard could hold the last copy without the roster's knowing.
    unheard = replace(begun, donors=())
    renews, serial, sent = s.now - s.renewed_at >= _RENEW_ORDERS_SECONDS, s.serial + 1, {}
    for name, entry in s.entries.items():
        status, last = entry.status, s.sent.get(name)
        doubt = status.doubt if status else None
        orders = Orders(
            roster=s.id,
            serial=last.serial if last and last.serial >= s.settled_serial else serial,
            view=unheard if status is None else begun if entry.commit_index.epoch >= s.epoch else view,
            member=entry.member,
            decided=doubt if doubt == s.newest.commit_id else None,
            skips=blame.skips_for(s, entry),
            suspects=suspects(entry),
            leave=entry.is_leaving,
            examine=entry.examine_at is not None,
            rescue=entry.rescue_at is not None,
            is_disputed=s.is_disputed(entry),
            quit=entry.failure if entry.is_dying else None,
        )
        if orders != last:
            orders = replace(orders, serial=serial)
        if renews or orders.serial == serial:
            is_known = status is not None and (status.roster, status.serial) == (s.id, orders.serial)
            renewal = Orders(roster=s.id, serial=orders.serial, is_renewal=True)
            out.append(fx.SendOrders(name, renewal if is_known else orders))
        sent[name] = orders
    is_news = any(orders.serial == serial for orders in sent.values())
    return replace(
        s,
        views=(view, begun),
        sent=sent,
        serial=serial if is_news else s.serial,
        renewed_at=s.now if renews else s.renewed_at,
    )
