"""Every order in which a sync's events can happen, up to a depth, with a small budget of faults.

The clock stands still. What a timeout would do is a fault instead: the roster may excuse anyone, and
a Lighthouse may stop counting anyone's heartbeats.
"""

import msgspec
import xxhash
from msgspec.structs import replace
from simulator import collectives, faults, hosts, quorums, runs
from simulator.scenario import Scenario

from torchtitan_monarch.ft.protocol.replica import events as ev
from torchtitan_monarch.ft.protocol.roster.state import suspend

_encode = msgspec.msgpack.Encoder(enc_hook=lambda function: function.__name__).encode


class Found(AssertionError):
    pass


def world_at(settings, phase):
    """A job without faults, at the moment that the first replica enters this phase of the second sync."""
    w = runs.new_world(Scenario(replace(settings, quiet_at=0.0), ()))
    while not any(_is_at(p.machine, phase) for p in w.processes.values()):
        w.advance()
    w.is_timeless, w.random = True, lambda: 0.5
    w.settings = replace(settings, quiet_at=w.now + 1.0)
    return w


def _is_at(machine, phase):
    return machine is not None and machine.copy.index.index == 1 and machine.phase == phase


def search(start, depth, budget, finish_every=0):
    """Returns the number of distinct states. Every `finish_every`th also gets a quiet phase."""
    seen, level = set(), [(start, budget, ())]
    for _ in range(depth):
        level, parents = [], level
        for w, left, path in parents:
            for label, cost, action, args in _choices(w, left):
                child = w.copy()
                try:
                    action(child, *args)
                    _settle(child)
                    if (key := _fingerprint(child, left - cost)) in seen:
                        continue
                    seen.add(key)
                    if finish_every and len(seen) % finish_every == 0:
                        _finish(child.copy())
                except AssertionError as error:
                    raise Found("\n".join([str(error), *path, label])) from error
                level.append((child, left - cost, (*path, label)))
    return len(seen)


def _heads(w):
    """The first event of each lane."""
    heads = {}
    for entry in sorted(w.queue):
        if entry[2] is not None and entry[4] in w.nodes:
            heads.setdefault(entry[2], entry)
    return heads.values()


def _choices(w, budget):
    for entry in _heads(w):
        _, _, lane, action, name, args = entry
        yield f"{action.__name__} {lane}", 0, _deliver, (entry, args)
        if budget and action is collectives.finish and not isinstance(args[0], ev.CollectiveFailed):
            yield f"FAULT break {name}", 1, _deliver, (entry, (ev.CollectiveFailed(args[0].task, "reset"),))
        if budget and action is quorums.answer and args[0].ballots:
            yield (
                f"FAULT lose the answer to {name}",
                1,
                _deliver,
                (entry, (ev.QuorumAnswered(args[0].task, None),)),
            )
    for name in w.processes if budget else ():
        for fault in (_crash, _excuse, _overlook):
            yield f"FAULT {fault.__name__[1:]} {name}", 1, fault, (name,)


def _deliver(w, entry, args):
    w.queue.remove(entry)
    entry[3](w, w.nodes[entry[4]], *args)


def _crash(w, name):
    faults.crash(w, w.processes[name])


def _excuse(w, name):
    w.host.machine = suspend(w.host.machine, name, "", [])
    hosts.tick(w, w.host)


def _overlook(w, name):
    quorums.stop_heartbeats(w, w.processes[name])


def _settle(w):
    """The roster hears at once, and only its orders can be late. That keeps the search small."""
    while entry := min((e for e in w.queue if e[2] and w.host and e[4] == w.host.name), default=None):
        _deliver(w, entry, entry[5])


def _fingerprint(w, budget):
    pending = sorted((repr(e[2]), e[0], e[1], e[3], e[5]) for e in w.queue if e[2] and e[4] in w.nodes)
    state = (budget, w.nodes, w.storage, list(w.history), [(e[0], *e[3:]) for e in pending])
    return xxhash.xxh3_128_digest(_encode(state))


def _finish(w):
    w.is_timeless = False
    w.queue.sort()
    for p in w.processes.values():
        p.collective_at = w.now
    quorums.refresh_all(w)
    runs.run_on(w)
