"""Gives each process its hosts where the hosts' machine of `fleet.py` does not.

Under torchrun a new process starts where its slot's last ran, and a new host takes the place of each that is
unfit. Under a controller whose job takes no memory copies, hosts hold nothing, so each process has new ones.
"""

from simulator import leases
from simulator.nodes import Vacancy


def find_hosts(world, slot):
    vacancy = next((each for each in world.vacated if each.slot == slot), None)
    world.vacated = tuple(each for each in world.vacated if each is not vacancy)
    names = vacancy.hosts if vacancy else (None,) * world.settings.hosts_per_replica
    return tuple(name if _is_fit(world, name) else leases.lease(world).name for name in names)


def vacate(world, process):
    """Take the hosts from a process that has ended. Under torchrun an agent that is not needed ends too."""
    hosts = [world.leased[name] for name in process.hosts if name in world.leased]
    for host in hosts:
        host.process = None
    has_successor = any(
        other.slot == process.slot and other is not process for other in world.processes.values()
    )
    if not world.rules.can_restart and not has_successor and process.slot < world.size:
        world.vacated += (Vacancy(process.slot, process.hosts),)
    elif not world.settings.has_fleet:
        for host in hosts:
            leases.forget(world, host)
    process.hosts = ()


def _is_fit(world, name):
    """Nothing starts on a host that is dead, whether or not that is known."""
    return name in world.nodes and not world.leased[name].has_notice
