"""Says that a sync is overdue once it waits for nobody but replicas that are slow or have stalled."""

from msgspec.structs import replace

from torchtitan_monarch.ft.protocol.roster.state import RosterState

SYNCING = ("voting", "reducing", "confirming")


def watch(s: RosterState, laggards: frozenset[str]) -> RosterState:
    commit_index = s.newest.commit_index
    if not laggards or s.overdue == commit_index:
        return s
    seated = s.seated
    others = [entry.status for entry in seated if entry.name not in laggards and entry.status]
    have_offered = all(status.commit_index == commit_index and status.phase in SYNCING for status in others)
    return replace(s, overdue=commit_index) if have_offered and 0 < len(others) < len(seated) else s
