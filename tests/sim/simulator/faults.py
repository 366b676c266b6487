"""The kinds of fault. A fault counts only if it strikes something, so its function returns False if not."""

import itertools

from simulator import checks, fleet, hosts, leases, operations, quorums, trainer

from torchtitan_monarch.errors import EXIT_STOPPED
from torchtitan_monarch.ft.protocol.hosts.events import HostLost
from torchtitan_monarch.ft.protocol.messages import Failure
from torchtitan_monarch.ft.protocol.replica import effects as fx
from torchtitan_monarch.ft.protocol.replica import events as ev
from torchtitan_monarch.ft.protocol.roster import events as roster_ev

_PENDING = (
    "break",
    "half_reduce",
    "half_commit",
    "nan_update",
    "huge_update",
    "corrupt_commit",
    "nan_commit",
)
_OF_STEPS = ("bug", "bad_host", "bad_batch", "bad_line", "deadly_batch", "nan_batch")
_OF_MESSAGES = ("lose", "delay", "repeat")
_OF_STORAGE = {"stall_storage": "stalled_until", "fill_storage": "full_until", "read_only": "read_only_until"}


def plan(world, fault):
    if fault.kind not in KINDS:
        raise ValueError(f"There is no fault named {fault.kind!r}; choose from {', '.join(KINDS)}.")
    world.later(fault.at, _arm, None, fault)


def _arm(world, _, fault):
    if fault.phase:
        world.armed.append((fault, inflict))
    else:
        inflict(world, None, fault, None)


def end_all(world, _):
    """Begin the quiet phase, by dropping every fault that is still waiting to strike."""
    world.armed = []
    world.noise = {}
    for process in world.processes.values():
        process.pending = frozenset()


def inflict(world, _, fault, name):
    """Strike now. `name` is the process that has set the fault off by entering its phase, if any has."""
    if world.now >= world.settings.quiet_at:
        return
    kind = fault.kind
    until = min(world.now + fault.seconds, world.settings.quiet_at)
    if kind in _OF_MESSAGES:
        number_left, _ = world.noise.get(kind, (0, 0.0))
        longest_delay = min(fault.seconds, until - world.now)
        world.noise[kind] = (number_left + fault.number, longest_delay)
    elif kind in _OF_STEPS:
        world.bugs.append((fault, until))
    elif kind in _OF_STORAGE:
        setattr(world.storage, _OF_STORAGE[kind], max(until, getattr(world.storage, _OF_STORAGE[kind])))
        world.strike(kind)
    elif kind in operations.KINDS:
        if world.host:
            world.soon(operations.begin, world.host, fault, channel="operator")
            world.strike(kind)
    elif kind in _OF_LEASED_HOST:
        host = _find_leased_host(world, fault, name)
        if host is not None and _OF_LEASED_HOST[kind](world, host, fault, until) is not False:
            world.strike(kind, host.name)
    elif kind in _OF_HOST:
        if world.host and _OF_HOST[kind](world, world.host, until) is not False:
            world.strike(kind)
    else:
        for process in _victims(world, fault.slot, name):
            if kind in _PENDING:
                process.pending |= {kind}
            elif process.name in world.processes:
                has_struck = _OF_PROCESS[kind](world, process, fault, until) is not False
                if has_struck:
                    world.strike(kind if fault.way == "both" else "cut_one_way", process.name)


def _victims(world, slot, name):
    everyone = list(world.processes.values())
    if slot == "all":
        return everyone
    if name is not None:
        return [process for process in everyone if process.name == name]
    if slot == "any":
        return everyone and [everyone[int(world.random() * len(everyone))]]
    return [process for process in everyone if process.slot == slot][-1:]


def _mend_at(world, until):
    quorums.refresh_all(world)
    world.later(until - world.now, _mend, None)


def _mend(world, _):
    world.cuts = {link: until for link, until in world.cuts.items() if until > world.now + 1e-9}
    world.later(1e-6, quorums.refresh_all, None)


def crash(world, process, fault=None, until=None, cause="signal"):
    checks.on_copy_lost(world, process)
    hosts.die(world, process, Failure(cause=cause, detail="it was killed"))


def _raise(world, process, fault, until):
    if process.machine is None or process.has_crashed or process.paused_until > world.now:
        return False
    detail = f"Traceback (most recent call last):\nRuntimeError: at {world.now:.1f} s"
    trainer.crash(world, process, Failure(cause="exception", detail=detail))


def _pause(world, process, fault, until):
    process.paused_until = world.lighthouses[process.name].paused_until = max(until, process.paused_until)
    _mend_at(world, until)


def _stick(world, process, fault, until):
    if process.machine is None:
        return False
    if process.stuck_until <= world.now:
        process.stuck_since = world.now
    process.stuck_until = max(until, process.stuck_until)


def _slow(world, process, fault, until):
    if process.machine is None:
        return False
    if process.slow_until <= world.now:
        process.slow_since = world.now
    process.slow_until = max(until, process.slow_until)


def _seek(world, process, fault, until):
    process.seeks_until = max(until, process.seeks_until)


def _cut(world, process, fault, until):
    if isinstance(fault.peer, int) or fault.peer == "all":
        peers = [peer.name for peer in _victims(world, fault.peer, None) if peer is not process]
    else:
        peers = {"controller": ["roster", "lighthouse"], "world": ["*"]}.get(fault.peer, [fault.peer])
    _cut_links(world, [process.name], peers, fault.way, until)
    if world.settings.copies:
        far_ends = [end for peer in peers for end in getattr(world.processes.get(peer), "hosts", [peer])]
        _cut_links(world, process.hosts, far_ends, fault.way, until)
    _mend_at(world, until)
    return bool(peers)


def _cut_links(world, names, peers, ways, until):
    for name, peer in itertools.product(names, peers):
        for link, way in (((name, peer), "out"), ((peer, name), "in")):
            if ways in (way, "both"):
                world.cuts[link] = max(until, world.cuts.get(link, 0.0))


def _break_always(world, process, fault, until):
    process.breaks_until = until
    return False  # Each collective that it breaks is counted.


def _refuse_joiners(world, process, fault, until):
    process.refuses_until = max(until, process.refuses_until)


def _corrupt(world, process, fault, until):
    """Between a digest's check and the commit, a flip is what `corrupt_commit` does."""
    if process.held is None or isinstance(process.running_effect, fx.FetchState):
        return False
    checks.on_copy_lost(world, process)
    process.held = trainer.flip(world, process.held)


def _preempt(world, process, fault, until):
    if process.machine is None:
        return False
    world.is_stop_asked = True
    world.soon(hosts.tell_replica, process, ev.PreemptionNoticed(), channel=("notice", process.name))
    world.later(until - world.now, crash, process, None, None, "preempted")


def _find_leased_host(world, fault, name):
    """Return the slot's host with the fault's `number`, or for any slot one of all, spares included."""
    if name is None and fault.slot in ("any", "all"):
        alive = [host for host in world.leased.values() if not host.is_dead]
        return alive[int(world.random() * len(alive))] if alive else None
    for process in _victims(world, fault.slot, name):
        if process.hosts:
            return world.nodes.get(process.hosts[(fault.number - 1) % len(process.hosts)])
    return None


def _lose_host(world, host, fault=None, until=None, cause="host_lost"):
    """The host dies, and under the controller its scheduler says so in a moment."""
    leases.power_off(world, host)
    if process := world.processes.get(host.process):
        crash(world, process, cause=cause)
    if world.rules.can_restart:
        world.later(0.3 if until is None else min(0.3, until - world.now), _learn_of_loss, None, host.name)


def _learn_of_loss(world, _, name):
    if world.host and world.host.fleet:
        world.later(0.0, fleet.feed, world.host, HostLost(name, "its scheduler says that it is gone"))
    elif name in world.leased:
        leases.forget(world, world.leased[name])


def _lose_partner(world, host, fault, until):
    partner = world.nodes.get(host.orders.partner)
    return False if partner is None else _lose_host(world, partner)


def _lose_pair(world, host, fault, until):
    if _lose_partner(world, host, fault, until) is False:
        return False
    if host.name in world.nodes:  # The first loss may have ended an agent, or the whole job.
        _lose_host(world, host)


def _power_cut(world, host, fault, until):
    """The host dies with no sign of it, and its replica falls silent, until `seconds` have passed."""
    leases.power_off(world, host)
    if process := world.processes.get(host.process):
        _cut_links(world, [process.name], ["*"], "both", until)
        _mend_at(world, until)
        _pause(world, process, fault, until + 1.0)
        checks.on_copy_lost(world, process)
        process.held = None
        # The controller starts nothing on the replica's other hosts until it knows.
        world.later(
            until - world.now if world.rules.can_restart else 0.0, _crash_if_alive, None, process.name
        )
    if world.rules.can_restart:
        world.later(until - world.now, _learn_of_loss, None, host.name)


def _crash_if_alive(world, _, name):
    if name in world.processes:
        crash(world, world.processes[name], cause="host_lost")


def _notice_host(world, host, fault, until):
    host.has_notice = True
    process = world.processes.get(host.process)
    if process is not None and process.machine is not None:
        world.is_stop_asked = True
        world.soon(hosts.tell_replica, process, ev.PreemptionNoticed(), channel=("notice", process.name))
    world.later(until - world.now, _lose_host, host, None, None, "preempted")


def _spoil_host(world, host, fault, until):
    """The host fails its probes from now on, and its ranks crash."""
    host.is_unsound = True
    if process := world.processes.get(host.process):
        crash(world, process)


def _cut_store(world, host, fault, until):
    _cut_links(world, [host.name], ["roster" if fault.peer == "roster" else "*"], fault.way, until)
    _mend_at(world, until)


def _rot(world, host, fault, until):
    """A bit flips in the newest part that the host has."""
    parts = host.own or host.for_partner
    return bool(parts) and _rot_part([host], max(parts, key=lambda part: part.index).identity)


def _rot_everywhere(world, host, fault, until):
    """The same part is corrupt wherever it is."""
    if not host.own:
        return False
    return _rot_part(world.leased.values(), max(host.own, key=lambda part: part.index).identity)


def _rot_part(struck_hosts, identity):
    def rot(parts):
        return tuple(part._replace(is_rotten=True) if part.identity == identity else part for part in parts)

    for host in struck_hosts:
        host.own = rot(host.own)
        host.for_partner = rot(host.for_partner)
    return True


def _stop(world, host, until):
    host.num_signals += 1
    world.soon(hosts.tell, host, roster_ev.StopAsked(EXIT_STOPPED, "a signal came"), channel="signal")


def _pause_roster(world, host, until):
    host.paused_until = max(until, host.paused_until)


def _kill_roster(world, host, until):
    hosts.stop_roster(world)
    if not world.rules.can_restart:
        return world.later(until - world.now, hosts.restart_roster, None, len(world.results))
    hosts.orphan_all(world)


def _withhold_hosts(world, host, until):
    world.has_no_hosts_until = max(until, world.has_no_hosts_until)
    return host.fleet is not None


def _refuse_hosts(world, host, until):
    world.refuses_hosts_until = max(until, world.refuses_hosts_until)
    return host.fleet is not None


def _kill_lighthouse(world, host, until):
    if host.url not in world.lighthouses:
        return False
    hosts.replace_lighthouse(world, host)


_OF_PROCESS = {
    "crash": crash,
    "raise": _raise,
    "pause": _pause,
    "stick": _stick,
    "slow": _slow,
    "seek": _seek,
    "cut": _cut,
    "break_always": _break_always,
    "refuse_joiners": _refuse_joiners,
    "corrupt": _corrupt,
    "preempt": _preempt,
}
_OF_LEASED_HOST = {
    "lose_host": _lose_host,
    "lose_partner": _lose_partner,
    "lose_pair": _lose_pair,
    "power_cut": _power_cut,
    "notice_host": _notice_host,
    "spoil_host": _spoil_host,
    "cut_store": _cut_store,
    "rot": _rot,
    "rot_everywhere": _rot_everywhere,
}
_OF_HOST = {
    "stop": _stop,
    "pause_roster": _pause_roster,
    "kill_roster": _kill_roster,
    "kill_lighthouse": _kill_lighthouse,
    "withhold_hosts": _withhold_hosts,
    "refuse_hosts": _refuse_hosts,
}
KINDS = (
    *_OF_PROCESS,
    *_PENDING,
    *_OF_STEPS,
    *_OF_MESSAGES,
    *_OF_STORAGE,
    *_OF_LEASED_HOST,
    *_OF_HOST,
    *operations.KINDS,
)
