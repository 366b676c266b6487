"""A stand-in for whoever gives each process its hosts: the controller, or the scheduler under torchrun.

A new process starts where an old one ran, and a spare or a new host takes the place of each that is unfit.
"""

from simulator import leases
from simulator.nodes import Vacancy

from torchtitan_monarch.ft.protocol.roster import memory_copies

_VACANT_SECONDS = 5.0


def place(world, process):
    """Give a new process its hosts."""
    vacancy = next(
        (each for each in world.vacated if world.rules.can_restart or each.slot == process.slot), None
    )
    world.vacated = tuple(each for each in world.vacated if each is not vacancy)
    names = vacancy.hosts if vacancy else (None,) * world.settings.hosts_per_replica
    fit = _fit_hosts(world)
    spares = [name for name in _idle_hosts(world) if name in fit and name not in names]
    hosts = []
    for name in names:
        if name not in fit:
            name = spares.pop(0) if spares and vacancy else leases.lease(world).name
        world.leased[name].process = process.name
        hosts.append(name)
    process.hosts = tuple(hosts)


def vacate(world, process):
    """Take the hosts from a process that has ended. Under torchrun an agent that is not needed ends too."""
    hosts = [world.leased[name] for name in process.hosts if name in world.leased]
    for host in hosts:
        host.process = None
    has_successor = any(
        other.slot == process.slot and other is not process for other in world.processes.values()
    )
    if not world.rules.can_restart and (has_successor or process.slot >= world.size):
        for host in hosts:
            leases.forget(world, host)
    elif process.hosts:
        world.vacated += (Vacancy(process.name, process.slot, process.hosts, world.now),)
    process.hosts = ()


def give_up_unreachable(world, process):
    """The roster has ended a replica for a lost host, so the controller does not wait to reach it."""
    for name in process.hosts:
        host = world.leased.get(name)
        if host is not None and (host.is_dead or world.is_cut(name, "roster")):
            leases.forget(world, host)
    vacate(world, process)


def let_go(world, names):
    """Have these hosts given back as soon as the job can do without them."""
    for name in names:
        if name in world.leased:
            world.leased[name].is_leaving = True


def tick(world):
    """Give back the hosts that the controller has no use for, and keep up the spares."""
    if world.host is None or world.host.paused_until > world.now or not world.rules.can_restart:
        return
    world.vacated = tuple(each for each in world.vacated if world.now - each.since < _VACANT_SECONDS)
    silent = leases.silent_hosts(world)
    fit = _fit_hosts(world)
    spares = [name for name in _idle_hosts(world) if name in fit]
    unwanted = [name for name, host in world.leased.items() if host.process is None and name not in fit]
    unwanted += spares[world.settings.spares :]
    needed = memory_copies.needed_hosts(world.host.machine) if unwanted else ()
    for name in unwanted:
        if name not in needed:
            (leases.forget if name in silent else leases.release)(world, world.leased[name])
    for _ in range(world.settings.spares - len(spares)):
        leases.lease(world)


def observations(world):
    """Return the fields of the roster's tick that are about hosts."""
    if not world.settings.copies:
        return {}
    fields = {"silent_hosts": leases.silent_hosts(world)}
    if world.rules.can_restart:
        fields["leaving_hosts"] = frozenset(name for name, host in world.leased.items() if host.is_leaving)
        fields["noticed_hosts"] = frozenset(name for name, host in world.leased.items() if host.has_notice)
    return fields


def _fit_hosts(world):
    """Nothing starts on a host that is dead, whether or not that is known."""
    silent = leases.silent_hosts(world) if world.rules.can_restart else ()
    return {
        name
        for name, host in world.leased.items()
        if not (host.is_dead or host.is_leaving or host.has_notice or name in silent)
    }


def _idle_hosts(world):
    if not world.rules.can_restart:
        return []
    reserved = {name for vacancy in world.vacated for name in vacancy.hosts}
    return [name for name, host in world.leased.items() if host.process is None and name not in reserved]
