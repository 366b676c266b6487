"""Says what the job is waiting for, once that has lasted."""

from msgspec.structs import replace

from torchtitan_monarch.ft.protocol.roster import effects as fx
from torchtitan_monarch.ft.protocol.roster.state import Out, RosterState
from torchtitan_monarch.ft.protocol.verdict import TOO_FEW
from torchtitan_monarch.ft.protocol.watchdog import LONG_ACTIVITIES, Activity
from torchtitan_monarch.store import events

PATIENCE_SECONDS = 10.0


def announce(s: RosterState, long_activities: dict[str, Activity], out: Out) -> RosterState:
    waiting = _find(s, long_activities)
    if waiting and waiting != s.waiting:
        out.append(fx.RecordEvent(events.WaitingEvent(detail=waiting)))
    return s if waiting == s.waiting else replace(s, waiting=waiting)


def _find(s: RosterState, long_activities: dict[str, Activity]) -> str:
    seated = s.seated
    well = [entry.status for entry in seated if entry.is_well and entry.status]
    for status in well:
        if status.waits_for.startswith(TOO_FEW):
            return status.waits_for.removeprefix(TOO_FEW)
    if s.now - s.committed_at < PATIENCE_SECONDS:
        return ""
    if busy := next((entry for entry in seated if entry.name in long_activities and entry.is_well), None):
        return f"waiting for {busy.label} to {LONG_ACTIVITIES[long_activities[busy.name]]}"
    if well:
        longest = max(well, key=lambda status: (status.phase == "saving", status.waited_seconds))
        if longest.waited_seconds < PATIENCE_SECONDS:
            return ""
        is_cut_off = longest.lighthouse_lost_seconds or s.lighthouse is None
        return s.waiting or f"waiting for {'the Lighthouse' if is_cut_off else longest.waits_for}"
    timeout = f"{s.rules.outage_seconds:g} s (fault_tolerance.outage_timeout_seconds)"
    if rescued := [
        entry for entry in s.entries.values() if entry.rescue_at is not None and not entry.is_dying
    ]:
        return f"waiting for {rescued[0].label} to save the last copy of the model, for up to {timeout}"
    if stalls := [entry.stall for entry in seated if entry.stall is not None]:
        what = {
            "stuck": "stuck in a step, as on a slow data store",
            "frozen": "paused or frozen",
            "silent": "out of reach",
        }[stalls[0].kind]
        return f"every replica that holds the model is {what}; waiting for up to {timeout}"
    if not s.epoch and s.unheard:
        return f"waiting to hear from replica {s.unheard[0]}, which is alive, for up to {timeout}"
    if not s.epoch and s.unreachable:
        return (
            f"waiting to hear from replica {s.unreachable[0]}, whose host does not answer and which may hold "
            f"newer work, for up to {timeout}"
        )
    if not s.was_ever_ready:
        return ""
    statuses = [entry.status for entry in s.entries.values() if entry.status and entry.is_admitted]
    if any(status.phase == "restoring" for status in statuses):
        return "waiting for a checkpoint to load"
    return "waiting for replicas to start" if s.lighthouse else "waiting for the Lighthouse"
