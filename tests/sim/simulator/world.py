"""The queue of things that are about to happen, the links between nodes, and the way into a replica."""

import copy
import random
from collections import Counter
from heapq import heappop, heappush

from simulator.nodes import Storage

from torchtitan_monarch.ft.protocol.replica import machine as replica
from torchtitan_monarch.store.events import to_raw

EFFECT_MODELS = {}
"""For each type of effect, the function that carries it out."""


def carries_out(*effects):
    """Register the decorated function as the model of what the runtime does for these types of effect."""

    def register(function):
        EFFECT_MODELS.update(dict.fromkeys(effects, function))
        return function

    return register


class World:
    """The world holds the nodes, a clock, and a queue of what happens next. One seed decides every chance.

    It also keeps the true history of the job, against which `checks.py` judges the machines.
    """

    def __init__(self, settings, trace=None, keeps_commits=False):
        self.settings = settings
        self.rules = settings.rules()
        self.random = random.Random(settings.seed).random

        # Time
        self.now = 0.0
        self.serial = 0
        self.queue = []
        self.channels = {}
        """For each channel, the time of the last thing that was put in it."""

        self.is_timeless = False
        """Set in the search, which chooses the order of events itself and leaves the clock alone."""

        self.is_over = False

        # Nodes
        self.nodes = {}
        self.names = Counter()
        self.processes = {}
        self.host = None
        self.leased = {}
        """The hosts that the job has, or believes that it has."""

        self.vacated = ()
        self.lighthouses = {}
        self.storage = Storage()
        self.size = settings.replicas
        """The number of replicas as the run folder has it, so it outlives a roster."""

        self.pulses = {}
        """For each process: its last pulse, when that came, and when its host was last heard."""

        self.listed_but_dead = {}
        """Under torchrun, the slot of each dead process that the run folder still lists as running."""

        # Faults
        self.armed = []
        """The faults that wait for a replica to enter a phase."""

        self.bugs = []
        self.cuts = {}
        """When each link from one address to another is mended. `*` is every address."""

        self.has_no_hosts_until = 0.0
        self.refuses_hosts_until = 0.0
        """Until then the scheduler keeps requests waiting, or fails them."""

        self.noise = {}
        """For each kind of fault of messages: how many more it strikes, and the longest delay."""

        # What the checks go by
        self.history = {}
        """Each commit that any replica has applied, by its index."""

        self.made_at = {}
        """The time of each commit, by its index."""

        self.forks = {}
        """For each epoch that was opened, the commit that it began at, or None for the disk."""

        self.newest = None
        self.full_commits = 0
        """The commits since the last fault that have work of every slot."""

        self.lost_copy_at = None
        """The roster's name and the time by its clock, when a fault last took a copy."""

        self.job_began_at = 0.0
        self.num_commands = 0
        """The operator's commands that have not returned yet."""

        self.mishap_epoch = 0
        """The last epoch in which a save failed, or a copy or a controller was lost."""

        self.is_stop_asked = False
        """This launch may stop: a roster or a notice has asked it to, or the roster was away for too long."""

        self.unsound_epochs = frozenset()
        """The epochs in which a flip got into a commit, where no check of the replica's own can find it."""

        self.written_off = {}
        """For each slot, the latest member that any roster of this launch has excused."""

        self.lost_hosts = ()
        """Each host that has died with memory copies, and the roster's name and time by its clock then."""

        self.given_up_copies = frozenset()
        """The memory copies that the job has gone back beyond, as it was allowed to at the time."""

        self.failed_loads = frozenset()
        self.failed_spills = frozenset()
        self.cannot_save_since = None
        """Since when every write of a checkpoint has failed."""

        # What a run leaves for its reader
        self.results = []
        self.events = []
        self.struck = Counter()
        self.trace = trace
        self.keeps_commits = keeps_commits

    def copy(self):
        """Return a world that can go on without changing this one."""
        other = copy.copy(self)
        for name, value in vars(self).items():
            if isinstance(value, dict | list | Storage):
                setattr(other, name, copy.copy(value))
        other.nodes = nodes = {name: copy.copy(node) for name, node in self.nodes.items()}
        other.processes = {name: nodes[name] for name in self.processes}
        other.leased = {name: nodes.get(name, host) for name, host in self.leased.items()}
        other.lighthouses = {url: nodes[node.name] for url, node in self.lighthouses.items()}
        other.host = self.host and nodes[self.host.name]
        return other

    def new_name(self, prefix):
        self.names[prefix] += 1
        return f"{prefix}{self.names[prefix] - 1}"

    def later(self, seconds, action, node, *args, channel=None):
        """Call `action(world, node, *args)`, unless the node has died. A paused node gets it on waking.

        What is in one channel happens in order. What is in none is a timer, which the search leaves out.
        """
        time = self.now + seconds
        if channel is not None:
            time = self.channels[channel] = max(time, self.channels.get(channel, 0.0))
        self.serial += 1
        heappush(self.queue, (time, self.serial, channel, action, node and node.name, args))

    def soon(self, action, node, *args, channel):
        """Call the action after a network's usual delay."""
        self.later(0.001 + 0.02 * self.random() ** 3, action, node, *args, channel=channel)

    def advance(self):
        """Move the clock to the next thing in the queue, and do it."""
        time, serial, channel, action, name, args = heappop(self.queue)
        self.now = time
        node = self.nodes.get(name)
        if node is not None and node.paused_until > time:
            heappush(self.queue, (node.paused_until, serial, channel, action, name, args))
        elif node is not None or name is None:
            action(self, node, *args)

    def is_cut(self, source, target):
        cuts = self.cuts
        now = self.now
        if not cuts or source == target:
            return False
        return any(cuts.get(link, 0.0) > now for link in ((source, target), (source, "*"), ("*", target)))

    def are_linked(self, one, other):
        return not self.cuts or not (self.is_cut(one, other) or self.is_cut(other, one))

    def send(self, action, node, *args, channel):
        """Send a message, which may be lost, late or repeated. Return False if it was lost."""
        kind = next(iter(self.noise)) if self.noise and self.random() < 0.5 else None
        if kind is not None:
            number, seconds = self.noise.pop(kind)
            if number > 1:
                self.noise[kind] = (number - 1, seconds)
            self.strike(kind, f"{action.__name__} for {node.name}")
        if kind in (None, "repeat"):
            self.soon(action, node, *args, channel=channel)
        if kind in ("delay", "repeat"):
            self.later(seconds * self.random() ** 3, action, node, *args, channel=channel)
        return kind != "lose"

    def strike(self, kind, target=""):
        """Count a fault that has found something to strike."""
        self.struck[kind] += 1
        self.note("FAULT", kind, target)

    def note_mishap(self):
        self.mishap_epoch = self.storage.epoch

    def note(self, who, *what):
        if self.trace is not None:
            self.trace.append((self.now, who, what))

    def emit(self, event, fields):
        """Record an event of the models."""
        self.events.append({"event": event, "time": self.now, **fields})

    def log(self, event, **fields):
        """Record an event of the real machines."""
        self.events.append({"time": self.now, **fields, **to_raw(event)})

    def feed(self, process, event):
        """Step the process's real machine, and carry out its effects."""
        before = process.machine
        process.machine, effects = replica.step(before, event, self.now)
        if self.trace is not None:
            self.note(process.name, event, process.machine.phase, *effects)
        for effect in effects:
            EFFECT_MODELS[type(effect)](self, process, effect)
        if self.armed and process.machine.phase != before.phase:
            self.fault_point(process, process.machine.phase)

    def fault_point(self, process, phase):
        """Set off the faults that were waiting for a process to enter this phase."""
        step = process.machine.sync.plan.step if process.machine else 0
        for waiting in list(self.armed):
            fault, action = waiting
            if fault.phase == phase and fault.slot in ("any", "all", process.slot) and step >= fault.step:
                self.armed.remove(waiting)
                self.later(fault.after, action, None, fault, process.name)
