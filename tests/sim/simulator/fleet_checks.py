"""Rule 7: the job holds the hosts that it needs and no others, and each has one replica at most.

`memory_checks.on_host_released` checks that no host is given back with the last copy.
"""

from simulator.checks import require

from torchtitan_monarch.ft.protocol.roster import membership, memory_copies
from torchtitan_monarch.ft.protocol.watchdog import HOST_SILENCE_SECONDS

# The machine may have given up on a host that was out of its reach this lately.
_IMPAIRED_SECONDS = HOST_SILENCE_SECONDS + 2.0
_SETTLE_SECONDS = 15.0


def on_spawn(world, controller, name, names):
    """A host that has stayed in its group has the same ranks as before."""
    chosen = [world.leased[each] for each in names]
    require(len(set(names)) == world.settings.hosts_per_replica, 7, f"{name} is spawned on {names}")
    for host in chosen:
        require(host.process is None, 7, f"{host.name} gets {name}, and still has {host.process}")
    group = controller.fleet.group_running(name).number
    for position, host in enumerate(chosen):
        is_in_place = host.group != group or host.last_place[1] == position
        require(is_in_place, 7, f"{host.name} has changed its place in {name}")
        host.group = group
        host.last_place = (name, position)
        host.spawned_at = world.now


def on_start(world, controller, names):
    for host in (world.leased[name] for name in names):
        require(not host.is_unprobed, 7, f"ranks start on {host.name}, which was not probed after the last")
        is_barred = host.name in controller.barred or host.is_leaving
        require(not is_barred, 7, f"ranks start on {host.name}, which is retired or drained")
        host.is_unprobed = True


def on_replica_drained(world, order):
    """A slow replica's hosts are to leave only if the scheduler retires them."""
    for host in world.leased.values():
        if host.last_place and host.last_place[0] == order.name and not order.is_slow:
            host.is_leaving = True


def on_hosts_changed(world, controller):
    """Judge each host when the machine takes it out of use, which may be long before its release."""
    groups = controller.fleet.groups
    for name, held in controller.fleet.hosts.items():
        host = world.leased[name]
        if host.group not in groups or name not in groups[host.group].leases:
            host.group = None
        if held.leaving is not None and not host.is_taken_out:
            on_taken_out(world, controller, host)


def on_taken_out(world, controller, host):
    """A sound host keeps its lease while the job has a use for it, or for the outage timeout if it waits."""
    if _is_sound(world, controller, host):
        kept = world.leased.keys() - controller.barred - {host.name}
        has_enough = len(kept) >= _count_wanted(world, controller)
        has_waited = world.now - host.spawned_at > world.rules.outage_seconds
        require(has_enough or has_waited, 7, f"{host.name} is sound, and is given up")
    host.is_taken_out = True


def on_tick(world, controller):
    """Look for what is wrong with the job's hosts. That may last a moment, while effects are under way."""
    require(world.leased.keys() == controller.fleet.hosts.keys(), 7, "a lease is forgotten, or made up")
    if world.now < controller.fleet_checked_at + 1.0:
        return
    if world.now > controller.fleet_checked_at + 3.0:  # The controller was paused.
        controller.fleet_was_right_at = world.now
    controller.fleet_checked_at = world.now
    problem = _find_problem(world, controller)
    if problem is None:
        controller.fleet_was_right_at = world.now
    require(world.now - controller.fleet_was_right_at < _SETTLE_SECONDS, 7, problem)


def _find_problem(world, controller):
    fleet = controller.fleet
    roster = controller.machine
    if any(host.is_dead or _is_impaired(world, host) for host in world.leased.values()):
        return None
    needed = memory_copies.needed_hosts(roster)
    running = {name for process in world.processes.values() for name in process.hosts}
    sound = [host for host in world.leased.values() if _is_sound(world, controller, host)]
    if useless := world.leased.keys() - running - needed - {host.name for host in sound}:
        return f"{min(useless)} is of no use, and is not given back"

    num_wanted = _count_wanted(world, controller)
    num_asked = sum(controller.requests.values())
    if len([host for host in sound if host.name not in needed]) + num_asked > num_wanted:
        return f"the job holds or asks for more than {num_wanted} hosts"

    back_offs = [fleet.spare_back_off, *(group.back_off for group in fleet.groups.values())]
    is_resting = any(group.rests_until > fleet.now for group in fleet.groups.values())
    is_backing_off = any(each.not_before > fleet.now for each in back_offs)
    if roster.stop or roster.ending or roster.num_given_up or is_resting or is_backing_off:
        return None
    idle = [host for host in sound if host.name not in running]
    if len(world.processes) < roster.size and len(idle) >= world.settings.hosts_per_replica:
        return f"a slot is empty, and {len(idle)} hosts are idle"
    if not num_asked and len(world.leased) < num_wanted:
        return f"the job has fewer than {num_wanted} hosts, and asks for none"
    return None


def _count_wanted(world, controller):
    """Count the hosts that are not drained, for the replicas, their replacements, the standbys and spares."""
    roster = controller.machine
    settings = world.settings
    going = [entry for entry in roster.entries.values() if membership.is_going(roster, entry)]
    whole = [entry for entry in going if not membership.keeps_a_host(roster, entry)]
    num_going = len({host for entry in whole for host in entry.hosts} - roster.drained_hosts)
    return (roster.size + settings.standbys) * settings.hosts_per_replica + num_going + settings.spares


def _is_impaired(world, host):
    return host.impaired_at > world.now - _IMPAIRED_SECONDS


def _is_sound(world, controller, host):
    is_going = host.name in controller.barred or host.is_leaving or host.is_taken_out or host.has_notice
    return not (is_going or host.is_dead or _is_impaired(world, host))
