"""The hosts under the processes: how they are leased and given back, and how they are lost."""

from simulator import checks, memory_checks, stores
from simulator.nodes import LeasedHost

from torchtitan_monarch.ft.protocol.roster import events as roster_ev
from torchtitan_monarch.ft.protocol.watchdog import HOST_SILENCE_SECONDS


def lease(world):
    """Return a new host, whose copy store starts at once."""
    rack = f"rack{world.names['h'] % world.settings.racks}" if world.settings.racks else ""
    host = LeasedHost(world.new_name("h"), rack, heard_at=world.now)
    world.nodes[host.name] = world.leased[host.name] = host
    stores.report(world, host)
    return host


def release(world, host):
    """Give back by plan a host that has no process."""
    memory_checks.on_host_released(world, host)
    forget(world, host)


def forget(world, host):
    """End the host's lease and its store, whatever they hold, and tell the roster."""
    if world.leased.pop(host.name, None) is None:
        return
    if not host.is_dead:
        power_off(world, host)
    if world.host and world.settings.copies:
        world.soon(
            stores.tell_roster, world.host, roster_ev.StoreGone(host.name), channel=("store", host.name)
        )


def power_off(world, host):
    """The host dies, and nobody is told. The caller deals with its process."""
    del world.nodes[host.name]
    host.is_dead = True
    if host.own or host.for_partner:
        checks.on_host_lost(world, host)


def forget_all(world):
    for name, host in world.leased.items():
        if not host.is_dead:
            del world.nodes[name]
    world.leased = {}
    world.vacated = ()


def beat(world):
    """Once a pulse, each host that is alive is heard if it can be, and its store does its work."""
    is_listening = world.host is not None and world.host.paused_until <= world.now
    for host in world.leased.values():
        if not is_listening:  # The roster's clock stands still meanwhile.
            host.heard_at += world.rules.pulse_seconds
        if host.is_dead:
            continue
        if not world.are_linked(host.name, "roster"):
            host.impaired_at = world.now
        if is_listening and not world.is_cut(host.name, "roster"):
            host.heard_at = world.now
        stores.beat(world, host)


def silent_hosts(world):
    longest_ago = world.now - HOST_SILENCE_SECONDS
    return frozenset(name for name, host in world.leased.items() if host.heard_at < longest_ago)
