"""A model of TorchFT's Lighthouse, and of the heartbeats and requests that replicas send it."""

import math

from msgspec import Struct
from simulator.world import carries_out

from torchtitan_monarch.ft.protocol.replica import effects as fx
from torchtitan_monarch.ft.protocol.replica import events as ev

HEARTBEAT_TIMEOUT_SECONDS = 0.5
# A replica that waits asks twenty times a second. The world is slower to send them, to save time.
_SLOWEST_ASK_SECONDS = 1.0


class Lighthouse(Struct):
    """This follows TorchFT's quorum rules, with min_replicas = 1 and a join timeout that never passes."""

    name: str
    address: str
    """The address by which a cut link names this Lighthouse."""

    timeout: float
    paused_until: float = 0.0
    healthy_until: dict[str, float] = {}
    ballots: dict[str, object] = {}
    calls: tuple[tuple[str, object, object], ...] = ()
    """The id, ballot and caller of each request that has no answer yet."""

    last_quorum: frozenset[str] | None = None

    def start_heartbeats(self, id):
        self.healthy_until = self.healthy_until | {id: math.inf}

    def stop_heartbeats(self, id, now):
        self.healthy_until = self.healthy_until | {id: now + self.timeout}

    def ask(self, id, ballot, caller, now):
        """A request counts as a heartbeat, and replaces an earlier ballot under the same id."""
        if self.healthy_until.get(id, 0.0) < now + self.timeout:
            self.stop_heartbeats(id, now)
        self.ballots = self.ballots | {id: ballot}
        self.calls = (*self.calls, (id, ballot, caller))

    def form_quorum(self, now):
        """Return the ballots of a new quorum, and the callers that get them. Both may be empty."""
        healthy = {id for id, until in self.healthy_until.items() if until > now}
        present = healthy & self.ballots.keys()
        is_as_before = self.last_quorum is not None and self.last_quorum <= present
        if not present or not (is_as_before or present == healthy):
            return (), ()
        ballots = tuple(self.ballots[id] for id in sorted(present))
        callers = tuple(caller for id, _, caller in self.calls if id in present)
        self.calls = tuple(call for call in self.calls if call[0] not in present)
        self.ballots = {id: ballot for id, ballot, _ in self.calls}
        self.healthy_until = {id: self.healthy_until[id] for id in sorted(healthy)}
        self.last_quorum = frozenset(present)
        return ballots, callers


def start(world, url, address):
    lighthouse = Lighthouse(world.new_name("lighthouse"), address, HEARTBEAT_TIMEOUT_SECONDS)
    world.nodes[lighthouse.name] = world.lighthouses[url] = lighthouse


def stop(world, url):
    """End a Lighthouse. Every request that waits there fails."""
    if (lighthouse := world.lighthouses.pop(url, None)) is None:
        return
    del world.nodes[lighthouse.name]
    for _, _, caller in lighthouse.calls:
        _answer(world, lighthouse, caller, None)
    if lighthouse.healthy_until:
        refresh_all(world)


def refresh_all(world, _=None):
    for process in world.processes.values():
        refresh(world, process)


def refresh(world, process):
    """Start or stop a process's heartbeats, after a change to the process, its links or its Lighthouse."""
    lighthouse = world.lighthouses.get(process.lighthouse)
    is_running = process.paused_until <= world.now
    is_beating = lighthouse and is_running and not world.is_cut(process.name, lighthouse.address)
    if process.beats_at != (lighthouse.name if is_beating else None):
        stop_heartbeats(world, process)
        if is_beating:
            process.beats_at = lighthouse.name
            lighthouse.start_heartbeats(process.heartbeat_id)
    if process.lighthouse is None or process.paused_until > world.now:
        return
    is_answered = bool(is_beating) and lighthouse.paused_until <= world.now
    is_answered = is_answered and not world.is_cut(lighthouse.address, process.name)
    if is_answered != process.is_answered:
        process.is_answered = is_answered
        channel = ("heartbeat", process.name)
        world.soon(_tell_of_heartbeats, process, process.num_sessions, is_answered, channel=channel)
    if is_answered and process.unsent_ask:
        _send(world, process, process.unsent_ask)


def stop_heartbeats(world, process):
    if lighthouse := world.nodes.get(process.beats_at):
        lighthouse.stop_heartbeats(process.heartbeat_id, world.now)
        _time_out_later(world, lighthouse, process.heartbeat_id)
    process.beats_at = None


def _time_out_later(world, lighthouse, id):
    world.later(lighthouse.timeout + 1e-6, time_out, lighthouse, id, channel=("out", id))


def time_out(world, lighthouse, id):
    """Give up on a replica whose heartbeats have stopped, which may let a quorum form without it."""
    if world.is_timeless and lighthouse.healthy_until.get(id, 0.0) <= world.now + lighthouse.timeout:
        lighthouse.healthy_until = {key: time for key, time in lighthouse.healthy_until.items() if key != id}
    _form_quorum(world, lighthouse)


def _tell_of_heartbeats(world, process, session, is_answered):
    if session == process.num_sessions:
        world.feed(process, ev.HeartbeatChanged(is_answered))


@carries_out(fx.SendHeartbeats)
def _send_heartbeats(world, process, effect):
    stop_heartbeats(world, process)
    process.lighthouse = effect.lighthouse
    process.num_sessions += 1
    process.heartbeat_id = process.name if world.rules.is_per_step else world.new_name(f"{process.name}.")
    process.is_answered = True
    process.unsent_ask = None
    refresh(world, process)


@carries_out(fx.RequestQuorum)
def _ask(world, process, ask):
    if not ask.delay_seconds or world.is_timeless:
        process.num_delayed_asks = 0
        return _send(world, process, ask)
    process.num_delayed_asks += 1
    slow = min(_SLOWEST_ASK_SECONDS, 0.02 * process.num_delayed_asks**2)
    world.later(max(ask.delay_seconds, slow), _send, process, ask)


def _send(world, process, ask):
    if process.unsent_ask is ask:
        process.unsent_ask = None
    if ask.task != process.machine.task:
        return
    if process.lighthouse not in world.lighthouses or not process.is_answered:
        process.unsent_ask = ask
        return
    lighthouse = world.lighthouses[process.lighthouse]
    caller = (process.name, ask.task)
    channel = ("ask", *caller)
    if not world.send(request, lighthouse, process.heartbeat_id, ask.ballot, caller, channel=channel):
        fail_call(world, process, ask.task)


def request(world, lighthouse, id, ballot, caller):
    if id not in lighthouse.healthy_until or lighthouse.healthy_until[id] <= world.now + lighthouse.timeout:
        _time_out_later(world, lighthouse, id)
    lighthouse.ask(id, ballot, caller, world.now)
    _form_quorum(world, lighthouse)


def _form_quorum(world, lighthouse):
    ballots, callers = lighthouse.form_quorum(world.now)
    for caller in callers:
        _answer(world, lighthouse, caller, ballots)


def _answer(world, lighthouse, caller, ballots):
    name, task = caller
    process = world.processes.get(name)
    if process is None or task != process.machine.task or world.is_cut(lighthouse.address, name):
        return
    if not world.send(answer, process, ev.QuorumAnswered(task, ballots), channel=("answer", name)):
        fail_call(world, process, task)


def fail_call(world, process, task):
    world.soon(answer, process, ev.QuorumAnswered(task, None), channel=("answer", process.name))


def answer(world, process, event):
    world.feed(process, event)
