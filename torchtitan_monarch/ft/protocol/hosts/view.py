"""Before each of its ticks, the roster's machine and the hosts' machine each learn this of the other."""

from torchtitan_monarch.ft.protocol.hosts.events import RosterView
from torchtitan_monarch.ft.protocol.hosts.state import HostsState
from torchtitan_monarch.ft.protocol.roster import membership, memory_copies
from torchtitan_monarch.ft.protocol.roster.events import HostSupply, RosterTick
from torchtitan_monarch.ft.protocol.roster.state import RosterState
from torchtitan_monarch.ft.protocol.watchdog import HOST_SILENCE_SECONDS


def view_of_roster(roster: RosterState) -> RosterView:
    entries = roster.entries.values()
    leaving = [entry for entry in entries if membership.is_going(roster, entry)]
    return RosterView(
        size=roster.size,
        num_given_up=roster.num_given_up,
        is_open=roster.stop is None and roster.ending is None,
        has_seats=bool(roster.seated),
        with_slot=frozenset(entry.name for entry in entries if entry.member is not None),
        built=frozenset(entry.name for entry in entries if entry.status is not None),
        going=frozenset(entry.name for entry in leaving if not membership.keeps_a_host(roster, entry)),
        needed_hosts=memory_copies.needed_hosts(roster),
    )


def facts_for_roster(s: HostsState) -> RosterTick:
    """Return a tick for the roster that has only what this machine knows."""
    held = s.hosts.values()
    leaving = {each.host for each in held if each.leaving is not None or each.host in s.drained}
    for group in s.groups.values():
        if group.ranks is not None and group.ranks.name in s.roster.going:
            leaving.update(group.ranks.hosts)
    silent = (each.host for each in held if s.silence.get(each.lease, 0.0) > HOST_SILENCE_SECONDS)
    return RosterTick(
        silent_hosts=frozenset(silent),
        leaving_hosts=frozenset(leaving),
        noticed_hosts=frozenset(each.host for each in held if each.has_notice),
        replaceable=s.replaceable,
    )


def supply_of(s: HostsState, capacity: int | None) -> HostSupply:
    """Return what the roster needs to answer `scale` and `drain`. `capacity` is the scheduler's."""
    held = frozenset(each.host for each in s.hosts.values() if each.leaving is None)
    return HostSupply(capacity, s.rules.hosts_per_replica, held)
