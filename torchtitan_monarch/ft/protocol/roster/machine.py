"""The roster takes in facts, runs its rules on each tick, and tells each replica what has changed."""

import math
from typing import assert_never

from msgspec.structs import replace

from torchtitan_monarch.ft.protocol.ledger import Member
from torchtitan_monarch.ft.protocol.messages import Donor, Orders, Status, View
from torchtitan_monarch.ft.protocol.roster import (
    bad_steps,
    commands,
    failures,
    hand_over,
    health,
    lifecycle,
    membership,
    memory_copies,
    partners,
    spills,
)
from torchtitan_monarch.ft.protocol.roster import effects as fx
from torchtitan_monarch.ft.protocol.roster import events as ev
from torchtitan_monarch.ft.protocol.roster.actions import excuse, excuse_members, fail, require_new_reports
from torchtitan_monarch.ft.protocol.roster.state import (
    Effects,
    JobResult,
    LighthouseAddress,
    Observations,
    Outbox,
    ReplicaEntry,
    RosterState,
    SlotClaim,
)
from torchtitan_monarch.ft.protocol.verdict import TOO_FEW
from torchtitan_monarch.ft.protocol.watchdog import LONG_ACTIVITIES, Activity
from torchtitan_monarch.store import events

PATIENCE_SECONDS = 10.0
"""A wait is announced once it has lasted this long."""

_RENEW_ORDERS_SECONDS = 1.5
# Every replica is sent the list of donors, so with no limit the traffic would be quadratic in the job's size.
_MAX_DONORS = 16
_STALL_WORDS = {
    "stuck": "stuck in a step, as on a slow data store",
    "frozen": "paused or frozen",
    "silent": "out of reach",
}


def step(s: RosterState, event: ev.RosterEvent, now: float) -> tuple[RosterState, Effects]:
    """Return the state after one event, and the effects that the host must carry out, in order.

    News of a replica may come after the roster has forgotten that replica, and then changes nothing.
    """
    out: Effects = []
    s = replace(s, clock=s.clock.at(now))
    match event:
        case ev.StatusReceived(name, status):
            if name not in s.entries:
                membership.turn_away(s, name, status, out)
            elif not s.entries[name].is_dying:
                s = _on_status(s, s.entries[name], status, out)
        case ev.RosterTick():
            s = tick(s, event, out)
        case ev.Arrived(name):
            if name not in s.entries:
                s = _on_arrived(s, event)
        case ev.RankRaised(name, failure):
            if name in s.entries and s.entries[name].failed is None:
                s = fail(s, name, failure)
        case ev.ChaosStruck(name):
            if name in s.entries:
                s = s.with_health(name, has_injected_fault=True)
        case ev.Died(name, crash):
            if name in s.entries:
                s = excuse(s, name).with_entry(name, is_dying=True, crash=crash)
        case ev.Gone(name, failure):
            if name in s.entries:
                s = membership.on_gone(excuse(s, name), name, failure, out)
        case ev.StoreReported(name, report):
            if report.spill is not None:
                s = spills.on_result(s, report.spill, out)
            s = memory_copies.on_report(s, name, report, out)
        case ev.StoreGone(name):
            s = memory_copies.on_store_gone(s, name)
        case ev.LighthouseMoved(url):
            s = replace(s, lighthouse=None if url is None else LighthouseAddress(url, s.now))
        case ev.StragglersFound(slots):
            s = membership.on_stragglers(s, slots)
        case ev.RequestReceived(request, supply):
            s = commands.on_request(s, request, supply, out)
        case ev.StopAsked(exit_status, detail):
            s = lifecycle.on_stop_asked(s, JobResult(exit_status, detail), out)
        case _:
            assert_never(event)
    return s, out


def tick(s: RosterState, event: ev.RosterTick, out: Effects) -> RosterState:
    """Run every rule once. The order matters: an epoch opens only after the tick's excusals and kills."""
    s = _note_observations(s, event)
    s = memory_copies.watch_stores(s)
    s = lifecycle.watch_for_end(s)
    if s.ending is None:
        s = membership.fill_slots(s, out)
        s = health.note_overdue_sync(s, event.laggards)
        s = failures.end_failed_replicas(s, out)
        s = bad_steps.judge_data(s, out)
        s = health.watch_stalls(s, out)
        s = health.watch_links(s, out)
        s = membership.let_replicas_leave(s, event.replaceable, out)
        s = partners.choose_partners(s)
        s = hand_over.take_hand_over(s, out)
        s = hand_over.write_off_silent_replica(s, out)
        s = commands.follow_up_rollback(s)
        s = commands.follow_up_save(s)
        s = lifecycle.keep_an_epoch_open(s, out)
        s = _announce_wait(s, event.long_activities, out)
    s = memory_copies.send_store_orders(s, out)
    return _send_orders(s, out)


# Taking in facts.


def _on_arrived(s: RosterState, arrived: ev.Arrived) -> RosterState:
    s = s.with_epochs(highest_known=max(s.epochs.highest_known, arrived.last_epoch))
    claim = None
    if arrived.slot is not None:
        claim = SlotClaim(Member(arrived.slot, arrived.attempt), arrived.was_admitted)
    entry = ReplicaEntry(name=arrived.name, location=arrived.location, arrived_at=s.now, claim=claim)
    s = replace(s, entries=s.entries | {entry.name: entry})
    return s.with_at_least_slots((arrived.slot or 0) + 1)


def _note_observations(s: RosterState, event: ev.RosterTick) -> RosterState:
    changed = {}
    for name, entry in s.entries.items():
        stall = event.stalls.get(name)
        if stall != entry.stall:
            record = replace(entry.health, reached_at=s.now) if entry.is_unreachable else entry.health
            changed[name] = replace(entry, stall=stall, health=record)
    observed = Observations(
        event.absent,
        event.unreachable,
        event.step_seconds,
        event.silent_hosts,
        event.leaving_hosts,
        event.noticed_hosts,
    )
    return replace(s, entries=s.entries | changed if changed else s.entries, observed=observed)


def _on_status(s: RosterState, entry: ReplicaEntry, status: Status, out: Effects) -> RosterState:
    """Take in a replica's report. Here and below, `entry` still has the report before this one."""
    last = entry.status
    if last is not None and _is_stale(s, status, last):
        return s
    s = s.with_entry(entry.name, status=status)
    if last is None:
        s = _on_first_status(s, entry, out)
    s = _note_commit(s, status)
    if entry.has_seat and not status.has_seat and not s.seated:
        # A joiner may have gained a seat since its last report, so all must report again before a new epoch.
        s = require_new_reports(s)
    s = _note_saves(s, status)
    s = _note_excusals(s, status)
    if status.member is not None:
        s = memory_copies.note_outvoted(s, status.member.slot, status.outvoted)
    if status.refusal is not None and (last is None or status.refusal != last.refusal):
        s = memory_copies.on_refusal(s, status.refusal)
    if last is not None and status.member is not None and status.progress_step > last.progress_step:
        s = _note_own_progress(s, entry, status.member.slot, status.progress_step)
    if status.last_fetch is not None and (last is None or status.last_fetch != last.last_fetch):
        s = health.on_fetch(s, entry, status.last_fetch, out)
    if status.failure is not None and (entry.failed is None or status.failure.cause == "fatal"):
        s = fail(s, entry.name, status.failure)
    elif entry.failed is not None:  # The replica may have failed before this roster knew its member.
        s = excuse(s, entry.name)
    return s


def _is_stale(s: RosterState, status: Status, last: Status) -> bool:
    obeys_older_orders = status.roster == last.roster == s.id and status.serial < last.serial
    return obeys_older_orders or status.sent_at < last.sent_at


def _on_first_status(s: RosterState, entry: ReplicaEntry, out: Effects) -> RosterState:
    if not s.progress.was_ever_ready:
        s = s.with_progress(was_ever_ready=True, committed_at=s.now)
    if entry.member is None and entry.claim is None:
        out.append(fx.RecordEvent(events.StandbyReadyEvent(name=entry.name, **entry.location)))
    return s


def _note_commit(s: RosterState, status: Status) -> RosterState:
    if status.commit_index > s.newest.commit_index:
        furthest_step = max(s.progress.furthest_step, status.step)
        s = s.with_progress(newest=status, committed_at=s.now, furthest_step=furthest_step)
        if not s.epochs.is_started:
            s = s.with_epochs(is_started=True)
    if status.last_epoch > s.epochs.highest_known:
        s = s.with_epochs(highest_known=status.last_epoch)
    return s


def _note_saves(s: RosterState, status: Status) -> RosterState:
    if status.saved > s.saves.saved:
        s = s.with_saves(saved=status.saved, saved_step=status.saved_step)
    known = s.saves.unsaved
    if status.unsaved is not None and (known is None or status.unsaved.commit_index >= known.commit_index):
        s = s.with_saves(unsaved=status.unsaved)
    if s.saves.unsaved is not None and s.saves.unsaved.commit_index <= s.saves.saved:
        s = s.with_saves(unsaved=None)
    if status.discarded > s.saves.discarded:
        s = s.with_saves(discarded=status.discarded)
    return s


def _note_excusals(s: RosterState, status: Status) -> RosterState:
    """Take over the excusals of earlier rosters, and pass on that the replica has given up on a ballot."""
    inherited = {member.slot: member for member in status.inherited if not s.excusals.cover(member)}
    if inherited:
        s = excuse_members(s, inherited)
    member = status.member
    if member is None or not status.withdrawn:
        return s
    withdrawal = (member, status.withdrawn)
    if withdrawal > s.excusals.withdrawn.get(member.slot, (member, 0)):
        withdrawn = s.excusals.withdrawn | {member.slot: withdrawal}
        s = replace(s, excusals=replace(s.excusals, withdrawn=withdrawn))
    return s


def _note_own_progress(s: RosterState, entry: ReplicaEntry, slot_number: int, step: int) -> RosterState:
    """A commit with the replica's own work in it clears the replica's record, and perhaps its slot's."""
    if entry.health.strikes:
        s = s.with_health(entry.name, strikes=0)
    slot = s.slots[slot_number]
    if slot.failures_in_a_row and step > slot.step_to_pass:
        s = s.with_slot(slot_number, failures_in_a_row=0)
    return s


# Saying what the job is waiting for.


def _announce_wait(s: RosterState, long_activities: dict[str, Activity], out: Effects) -> RosterState:
    waiting = _describe_wait(s, long_activities)
    if waiting == s.progress.waiting:
        return s
    if waiting:
        out.append(fx.RecordEvent(events.WaitingEvent(detail=waiting)))
    return s.with_progress(waiting=waiting)


def _describe_wait(s: RosterState, long_activities: dict[str, Activity]) -> str:
    """Return what holds the job up, or an empty string if nothing has for long."""
    well = s.seated_and_well
    statuses = [entry.status for entry in well if entry.status]
    for status in statuses:
        if status.waits_for.startswith(TOO_FEW):
            return status.waits_for.removeprefix(TOO_FEW)
    if s.now - s.progress.committed_at < PATIENCE_SECONDS:
        return ""
    for entry in well:
        if entry.name in long_activities:
            return f"waiting for {entry.label} to {LONG_ACTIVITIES[long_activities[entry.name]]}"
    if not statuses:
        return _describe_outage(s)
    longest = max(statuses, key=lambda status: (status.phase == "saving", status.waited_seconds))
    if longest.waited_seconds < PATIENCE_SECONDS:
        return ""
    is_cut_off = longest.lighthouse_lost_seconds or s.lighthouse is None
    return s.progress.waiting or f"waiting for {'the Lighthouse' if is_cut_off else longest.waits_for}"


def _describe_outage(s: RosterState) -> str:
    """Return what the job is waiting for while no seated replica is well."""
    timeout = f"{s.rules.outage_seconds:g} s (fault_tolerance.outage_timeout_seconds)"
    with_save = (
        f"{s.rules.outage_seconds + failures.SAVE_SECONDS:g} s (fault_tolerance.outage_timeout_seconds, and "
        f"{failures.SAVE_SECONDS:g} s to save)"
    )
    for entry in s.entries.values():
        if entry.has_rescue_order and not entry.is_dying:
            return f"waiting for {entry.label} to save the last copy of the model, for up to {with_save}"
    for entry in s.seated:
        if entry.stall is not None:
            what = _STALL_WORDS[entry.stall.kind]
            limit = with_save if entry.stall.kind == "silent" else timeout
            return f"every replica that holds the model is {what}; waiting for up to {limit}"
    if s.memory.spilling is not None:
        step = s.memory.spilling.source.step
        return f"waiting for the hosts to write their memory copy of step {step}, for up to {with_save}"
    if not s.epoch and s.unheard:
        return f"waiting to hear from replica {s.unheard[0]}, which is alive, for up to {timeout}"
    if not s.epoch and s.observed.unreachable:
        return (
            f"waiting to hear from replica {s.observed.unreachable[0]}, whose host does not answer and which "
            f"may hold newer work, for up to {timeout}"
        )
    if not s.progress.was_ever_ready:
        return ""
    statuses = [entry.status for entry in s.entries.values() if entry.status and entry.is_admitted]
    for status in statuses:
        if status.phase == "restoring":
            return f"waiting for {status.waits_for}"
    survey = s.memory.survey
    if survey.asked_for == s.outbox.settled_serial and not survey.is_complete:
        return f"waiting to hear which memory copies the hosts have, for up to {timeout}"
    return "waiting for replicas to start" if s.lighthouse else "waiting for the Lighthouse"


# Telling the replicas.


def _send_orders(s: RosterState, out: Effects) -> RosterState:
    """Send each replica its orders if they have changed, and every so often if they have not."""
    outbox = s.outbox
    view = _current_view(s)
    if view == outbox.view:  # With the same objects, each comparison of orders below is quick.
        view = outbox.view
        view_without_start = outbox.view_without_start
    else:
        view_without_start = replace(view, start=None)
    view_without_donors = replace(view_without_start, donors=())
    suspect_data = failures.SuspectData(s)
    is_renewal_due = s.now - outbox.renewed_at >= _RENEW_ORDERS_SECONDS
    next_serial = outbox.serial + 1

    sent = {}
    for name, entry in s.entries.items():
        if entry.status is None:
            # A replica that healed before it was first heard could hold the last copy, unknown to the roster.
            own_view = view_without_donors
        elif entry.commit_index.epoch >= s.epochs.current:
            own_view = view_without_start  # A start names every founder, so it goes only where it is needed.
        elif view.start is not None and name in s.epochs.sources:
            own_view = replace(view, start=replace(view.start, memory=s.epochs.sources[name]))
        else:
            own_view = view

        last = outbox.sent.get(name)
        serial = last.serial if last and last.serial >= outbox.settled_serial else next_serial
        orders = _orders_for(s, entry, serial, own_view, suspect_data)
        if orders != last:
            orders = replace(orders, serial=next_serial)
        if is_renewal_due or orders.serial == next_serial:
            out.append(fx.SendOrders(name, _shorten_if_known(orders, entry.status)))
        sent[name] = orders

    has_news = any(orders.serial == next_serial for orders in sent.values())
    outbox = Outbox(
        serial=next_serial if has_news else outbox.serial,
        settled_serial=outbox.settled_serial,
        view=view,
        view_without_start=view_without_start,
        sent=sent,
        renewed_at=s.now if is_renewal_due else outbox.renewed_at,
    )
    return replace(s, outbox=outbox)


def _current_view(s: RosterState) -> View:
    seated = s.seated
    stride = max(1, math.ceil(len(seated) / _MAX_DONORS))
    donors = [Donor(e.member, e.status.addresses.state) for e in seated[::stride] if e.member and e.status]
    return View(
        epoch=s.epochs.current,
        start=s.epochs.start,
        lighthouse=s.lighthouse.url if s.lighthouse else None,
        excused=s.excusals.members,
        withdrawn=s.excusals.withdrawn,
        donors=tuple(donors),
        size=s.size,
        saves_asked=s.saves.num_asked,
        overdue=s.progress.overdue,
        has_joiners=s.rules.is_per_step and any(entry.is_joiner for entry in s.entries.values()),
        deadly_step=bad_steps.find_deadly_step(s),
        stop=s.stop is not None,
        ending=lifecycle.ending_of(s.ending.result) if s.ending else None,
    )


def _orders_for(
    s: RosterState, entry: ReplicaEntry, serial: int, view: View, suspect_data: failures.SuspectData
) -> Orders:
    doubt = entry.status.doubt if entry.status else None
    failed = entry.failed
    return Orders(
        roster=s.id,
        serial=serial,
        view=view,
        member=entry.member,
        decided=doubt if doubt == s.progress.newest.commit_id else None,
        skips=s.errors.skips,
        judged=entry.status.rejection if entry.status else None,
        suspects=suspect_data.for_replica(entry),
        leave=entry.is_leaving,
        must_save=entry.must_save,
        examine=failed is not None and failed.examine_at is not None,
        rescue=failed is not None and failed.rescue_at is not None,
        is_disputed=s.is_disputed(entry),
        quit=entry.failure if entry.is_dying else None,
    )


def _shorten_if_known(orders: Orders, status: Status | None) -> Orders:
    """A replica that has reported these orders only needs to hear that the roster is still there."""
    if status is not None and status.roster == orders.roster and status.serial == orders.serial:
        return Orders(roster=orders.roster, serial=orders.serial, is_renewal=True)
    return orders
