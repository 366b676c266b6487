"""The queue of things that are about to happen, the links between nodes, and the way into a replica."""

import copy
import random
from collections import Counter
from heapq import heappop, heappush

from simulator.nodes import Storage

from torchtitan_monarch.ft.protocol.replica import machine as replica
from torchtitan_monarch.store.events import to_raw

CARRIERS = {}
"""For each type of effect, the function that carries it out."""


def carries_out(*effects):
    def register(function):
        CARRIERS.update(dict.fromkeys(effects, function))
        return function

    return register


class World:
    def __init__(self, settings, trace=None, keeps_commits=False):
        self.settings, self.rules = settings, settings.rules()
        self.random = random.Random(settings.seed).random
        self.now, self.serial, self.queue, self.lanes = 0.0, 0, [], {}
        self.nodes, self.names = {}, Counter()
        self.processes, self.host, self.lighthouses, self.storage = {}, None, {}, Storage()
        self.size = settings.replicas
        """As the run folder has it, so it outlives a roster."""

        self.cuts = {}
        """When each link from one address to another is mended. `*` is every address."""

        self.noise = {}
        """For each kind of fault of messages: how many more it strikes, and the longest delay."""

        self.pulses = {}
        """For each process: its last pulse, when that came, and when its host was last heard."""

        self.is_timeless = False
        """In the search, which chooses the order of events itself and leaves the clock alone."""

        self.armed, self.bugs, self.is_over, self.keeps_commits = [], [], False, keeps_commits
        self.history, self.newest, self.lost_copy_at, self.full_commits = {}, None, None, 0
        self.job_began_at = 0.0
        self.num_commands = 0
        """Those that have not returned yet."""

        self.made_at = {}
        """The time of each commit, by its mark."""

        self.mishap_epoch = 0
        """The last in which a save failed, or a copy or a controller was lost."""

        self.is_stop_asked = False
        """In this launch, by a roster, by a notice, or because the roster was away for too long."""

        self.unsound_epochs = frozenset()
        """Those in which a flip got into a commit, where no check of the replica's own can find it."""

        self.written_off = {}
        """For each slot, the last stay that any roster of this launch has excused."""

        self.unsigned = {}
        """Under torchrun, the slot of each dead process that the run folder still lists as running."""

        self.results, self.events, self.struck, self.trace = [], [], Counter(), trace

    def copy(self):
        other = copy.copy(self)
        for name, value in vars(self).items():
            if isinstance(value, dict | list | Storage):
                setattr(other, name, copy.copy(value))
        other.nodes = nodes = {name: copy.copy(node) for name, node in self.nodes.items()}
        other.processes = {name: nodes[name] for name in self.processes}
        other.lighthouses = {url: nodes[node.name] for url, node in self.lighthouses.items()}
        other.host = self.host and nodes[self.host.name]
        return other

    def new_name(self, prefix):
        self.names[prefix] += 1
        return f"{prefix}{self.names[prefix] - 1}"

    def later(self, seconds, action, node, *args, lane=None):
        """Call `action(world, node, *args)`, unless the node has died. A paused node gets it on waking.

        What is in one lane happens in order. What is in no lane is a timer, which the search leaves out.
        """
        time = self.now + seconds
        if lane is not None:
            time = self.lanes[lane] = max(time, self.lanes.get(lane, 0.0))
        self.serial += 1
        heappush(self.queue, (time, self.serial, lane, action, node and node.name, args))

    def soon(self, action, node, *args, lane):
        self.later(0.001 + 0.02 * self.random() ** 3, action, node, *args, lane=lane)

    def advance(self):
        time, serial, lane, action, name, args = heappop(self.queue)
        self.now, node = time, self.nodes.get(name)
        if node is not None and node.paused_until > time:
            heappush(self.queue, (node.paused_until, serial, lane, action, name, args))
        elif node is not None or name is None:
            action(self, node, *args)

    def is_cut(self, source, target):
        cuts, now = self.cuts, self.now
        if not cuts or source == target:
            return False
        return any(cuts.get(link, 0.0) > now for link in ((source, target), (source, "*"), ("*", target)))

    def are_linked(self, one, other):
        return not self.cuts or not (self.is_cut(one, other) or self.is_cut(other, one))

    def send(self, action, node, *args, lane):
        """A message, which may be lost, late or repeated. False if it was lost."""
        kind = next(iter(self.noise)) if self.noise and self.random() < 0.5 else None
        if kind is not None:
            number, seconds = self.noise.pop(kind)
            if number > 1:
                self.noise[kind] = (number - 1, seconds)
            self.strike(kind, f"{action.__name__} for {node.name}")
        if kind in (None, "repeat"):
            self.soon(action, node, *args, lane=lane)
        if kind in ("delay", "repeat"):
            self.later(seconds * self.random() ** 3, action, node, *args, lane=lane)
        return kind != "lose"

    def strike(self, kind, target=""):
        self.struck[kind] += 1
        self.note("FAULT", kind, target)

    def note_mishap(self):
        self.mishap_epoch = self.storage.epoch

    def note(self, who, *what):
        if self.trace is not None:
            self.trace.append((self.now, who, what))

    def emit(self, event, fields):
        self.events.append({"event": event, "time": self.now, **fields})

    def log(self, event, **fields):
        """Record an event of the real machines."""
        self.events.append({"time": self.now, **fields, **to_raw(event)})

    def feed(self, process, event):
        before = process.machine
        process.machine, effects = replica.step(before, event, self.now)
        if self.trace is not None:
            self.note(process.name, event, process.machine.phase, *effects)
        for effect in effects:
            CARRIERS[type(effect)](self, process, effect)
        if self.armed and process.machine.phase != before.phase:
            self.reach(process, process.machine.phase)

    def reach(self, process, phase):
        """Set off the faults that were waiting for this."""
        sync = process.machine and process.machine.sync.plan
        for waiting in [each for each in self.armed if each[0].phase == phase]:
            fault, action = waiting
            if fault.slot in ("any", "all", process.slot) and (sync.step if sync else 0) >= fault.step:
                self.armed.remove(waiting)
                self.later(fault.after, action, None, fault, process.name)
