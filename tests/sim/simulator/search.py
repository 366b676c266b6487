"""Every order in which a sync's events can happen, up to a depth, with a small budget of faults.

The clock stands still. What a timeout would do is a fault instead: the roster may excuse anyone, and
a Lighthouse may stop counting anyone's heartbeats.
"""

from collections.abc import Callable
from typing import NamedTuple

import msgspec
import xxhash
from msgspec.structs import replace
from simulator import collectives, faults, hosts, quorums, runs
from simulator.scenario import Scenario

from torchtitan_monarch.ft.protocol.replica import events as ev
from torchtitan_monarch.ft.protocol.roster.actions import suspend

_encode = msgspec.msgpack.Encoder(enc_hook=lambda function: function.__name__).encode


class Entry(NamedTuple):
    """This names the parts of a tuple in the world's queue, which keeps plain tuples for speed."""

    time: float
    serial: int
    channel: object
    action: Callable
    node: str | None
    args: tuple


class Found(AssertionError):
    """The search has broken a rule. The message has the order of events that led there."""


def world_at(settings, phase, index=1):
    """Return a job without faults, just as the first replica enters this phase after that many commits."""
    world = runs.new_world(Scenario(replace(settings, quiet_at=0.0), ()))
    while not any(_is_at(process.machine, phase, index) for process in world.processes.values()):
        world.advance()
    world.is_timeless = True
    world.random = lambda: 0.5
    world.settings = replace(settings, quiet_at=world.now + 1.0)
    return world


def _is_at(machine, phase, index):
    return machine is not None and machine.copy.index.index == index and machine.phase == phase


def search(start, depth, budget, finish_every=0):
    """Search breadth first, and count the states. Every `finish_every`th also gets a quiet phase."""
    seen = set()
    level = [(start, budget, ())]
    for _ in range(depth):
        parents = level
        level = []
        for world, left, path in parents:
            for label, cost, action, args in _choices(world, left):
                child = world.copy()
                try:
                    action(child, *args)
                    _settle(child)
                    key = _fingerprint(child, left - cost)
                    if key in seen:
                        continue
                    seen.add(key)
                    if finish_every and len(seen) % finish_every == 0:
                        _finish(child.copy())
                except AssertionError as error:
                    raise Found("\n".join([str(error), *path, label])) from error
                level.append((child, left - cost, (*path, label)))
    return len(seen)


def _deliverable(world):
    """Return the entries of the queue that are no timers, and whose node is alive."""
    entries = (Entry(*entry) for entry in world.queue)
    return [entry for entry in entries if entry.channel is not None and entry.node in world.nodes]


def _heads(world):
    """Return the first entry of each channel, since only those can happen next."""
    heads = {}
    for entry in sorted(_deliverable(world)):
        heads.setdefault(entry.channel, entry)
    return heads.values()


def _choices(world, budget):
    """Yield all that can happen next: its label, its cost in faults, its function and the arguments."""
    for entry in _heads(world):
        _, _, channel, action, name, args = entry
        yield f"{action.__name__} {channel}", 0, _deliver, (entry, args)
        if budget and action is collectives.succeed:
            yield f"FAULT break {name}", 1, _break, (entry,)
        if budget and action is quorums.answer and args[0].ballots:
            no_answer = ev.QuorumAnswered(args[0].task, None)
            yield f"FAULT lose the answer to {name}", 1, _deliver, (entry, (no_answer,))
    if not budget:
        return
    for name in world.processes:
        for fault in (_crash, _excuse, _overlook):
            yield f"FAULT {fault.__name__[1:]} {name}", 1, fault, (name,)


def _deliver(world, entry, args):
    world.queue.remove(entry)
    entry.action(world, world.nodes[entry.node], *args)


def _break(world, entry):
    world.queue.remove(entry)
    collectives.fail(world, world.nodes[entry.node], entry.args[0])


def _crash(world, name):
    faults.crash(world, world.processes[name])


def _excuse(world, name):
    world.host.machine = suspend(world.host.machine, name, "", [])
    hosts.tick(world, world.host)


def _overlook(world, name):
    quorums.stop_heartbeats(world, world.processes[name])


def _settle(world):
    """The roster hears at once, and only its orders can be late. That keeps the search small."""
    while world.host:
        entries = [entry for entry in _deliverable(world) if entry.node == world.host.name]
        if not entries:
            return
        first = min(entries)
        _deliver(world, first, first.args)


def _fingerprint(world, budget):
    """Hash all that decides a world's future, so that two ways to one state are searched once."""
    entries = sorted(_deliverable(world), key=lambda entry: (repr(entry.channel), entry.time, entry.serial))
    pending = [(repr(entry.channel), entry.action, entry.args) for entry in entries]
    state = (budget, world.nodes, world.storage, list(world.history), pending)
    return xxhash.xxh3_128_digest(_encode(state))


def _finish(world):
    world.is_timeless = False
    world.queue.sort()
    for process in world.processes.values():
        process.collective_at = world.now
    quorums.refresh_all(world)
    runs.run_on(world)
