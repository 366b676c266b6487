"""Heartbeats and requests between the replicas and the Lighthouses."""

from simulator.lighthouse import Lighthouse
from simulator.world import carries_out

from torchtitan_monarch.ft.protocol.replica import effects as fx
from torchtitan_monarch.ft.protocol.replica import events as ev

HEARTBEAT_TIMEOUT_SECONDS = 0.5
# A replica that waits asks twenty times a second. The world is slower to send them, to save time.
_SLOWEST_ASK_SECONDS = 1.0


def start(w, url, address):
    lighthouse = Lighthouse(w.new_name("lighthouse"), address, HEARTBEAT_TIMEOUT_SECONDS)
    w.nodes[lighthouse.name] = w.lighthouses[url] = lighthouse


def stop(w, url):
    if (lighthouse := w.lighthouses.pop(url, None)) is None:
        return
    del w.nodes[lighthouse.name]
    for _, _, caller in lighthouse.calls:
        _answer(w, lighthouse, caller, None)
    if lighthouse.healthy_until:
        refresh_all(w)


def refresh_all(w, _=None):
    for process in w.processes.values():
        refresh(w, process)


def refresh(w, p):
    """Start or stop its heartbeats, after a change to it, its links or its Lighthouse."""
    lighthouse = w.lighthouses.get(p.lighthouse)
    is_beating = lighthouse and p.paused_until <= w.now and not w.is_cut(p.name, lighthouse.address)
    if p.beats_at != (lighthouse.name if is_beating else None):
        stop_heartbeats(w, p)
        if is_beating:
            p.beats_at = lighthouse.name
            lighthouse.start_heartbeats(p.heartbeat_id)
    if p.lighthouse is None or p.paused_until > w.now:
        return
    is_answered = bool(is_beating) and lighthouse.paused_until <= w.now
    is_answered = is_answered and not w.is_cut(lighthouse.address, p.name)
    if is_answered != p.is_answered:
        p.is_answered = is_answered
        w.soon(_tell_of_heartbeats, p, p.heartbeat_id, is_answered, lane=("heartbeat", p.name))
    if is_answered and p.unsent_ask:
        _send(w, p, p.unsent_ask)


def stop_heartbeats(w, p):
    if lighthouse := w.nodes.get(p.beats_at):
        lighthouse.stop_heartbeats(p.heartbeat_id, w.now)
        w.later(lighthouse.timeout + 1e-6, time_out, lighthouse, p.heartbeat_id, lane=("out", p.heartbeat_id))
    p.beats_at = None


def time_out(w, lighthouse, id):
    if w.is_timeless and lighthouse.healthy_until.get(id, 0.0) <= w.now + lighthouse.timeout:
        lighthouse.healthy_until = {key: time for key, time in lighthouse.healthy_until.items() if key != id}
    _form_quorum(w, lighthouse)


def _tell_of_heartbeats(w, p, id, is_answered):
    if id == p.heartbeat_id:
        w.feed(p, ev.HeartbeatChanged(is_answered))


@carries_out(fx.SendHeartbeats)
def _attend(w, p, effect):
    stop_heartbeats(w, p)
    p.lighthouse, p.heartbeat_id = effect.lighthouse, w.new_name(f"{p.name}.")
    p.is_answered, p.unsent_ask = True, None
    refresh(w, p)


@carries_out(fx.RequestQuorum)
def _ask(w, p, ask):
    if not ask.delay_seconds or w.is_timeless:
        p.num_delayed_asks = 0
        return _send(w, p, ask)
    p.num_delayed_asks += 1
    slow = min(_SLOWEST_ASK_SECONDS, 0.02 * p.num_delayed_asks**2)
    w.later(max(ask.delay_seconds, slow), _send, p, ask)


def _send(w, p, ask):
    p.unsent_ask = None if p.unsent_ask is ask else p.unsent_ask
    if ask.task != p.machine.task:
        return
    if p.lighthouse not in w.lighthouses or not p.is_answered:
        p.unsent_ask = ask
        return
    lighthouse, caller = w.lighthouses[p.lighthouse], (p.name, ask.task)
    if not w.send(request, lighthouse, p.heartbeat_id, ask.ballot, caller, lane=("ask", *caller)):
        fail_call(w, p, ask.task)


def request(w, lighthouse, id, ballot, caller):
    if id not in lighthouse.healthy_until or lighthouse.healthy_until[id] <= w.now + lighthouse.timeout:
        w.later(lighthouse.timeout + 1e-6, time_out, lighthouse, id, lane=("out", id))
    lighthouse.ask(id, ballot, caller, w.now)
    _form_quorum(w, lighthouse)


def _form_quorum(w, lighthouse):
    ballots, callers = lighthouse.form_quorum(w.now)
    for caller in callers:
        _answer(w, lighthouse, caller, ballots)


def _answer(w, lighthouse, caller, ballots):
    name, task = caller
    p = w.processes.get(name)
    if p is None or task != p.machine.task or w.is_cut(lighthouse.address, name):
        return
    if not w.send(answer, p, ev.QuorumAnswered(task, ballots), lane=("answer", name)):
        fail_call(w, p, task)


def fail_call(w, p, task):
    w.soon(answer, p, ev.QuorumAnswered(task, None), lane=("answer", p.name))


def answer(w, p, event):
    w.feed(p, event)
