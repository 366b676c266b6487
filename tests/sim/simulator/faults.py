"""The kinds of fault. One is counted only when it has found something to strike."""

from simulator import checks, hosts, operations, quorums, trainer

from torchtitan_monarch.errors import EXIT_STOPPED
from torchtitan_monarch.ft.protocol.messages import Failure
from torchtitan_monarch.ft.protocol.replica import effects as fx
from torchtitan_monarch.ft.protocol.replica import events as ev
from torchtitan_monarch.ft.protocol.roster import events as roster_ev

_PENDING = ("break", "half_reduce", "half_commit", "nan_update", "huge_update", "corrupt_commit")
_OF_MESSAGES = ("lose", "delay", "repeat")
_OF_STORAGE = {"stall_storage": "stalled_until", "fill_storage": "full_until", "read_only": "read_only_until"}


def plan(w, fault):
    if fault.kind not in KINDS:
        raise ValueError(f"There is no fault named {fault.kind!r}; choose from {', '.join(KINDS)}.")
    w.later(fault.at, _arm, None, fault)


def _arm(w, _, fault):
    if fault.phase:
        w.armed.append((fault, inflict))
    else:
        inflict(w, None, fault, None)


def end_all(w, _):
    w.armed, w.noise = [], {}
    for p in w.processes.values():
        p.pending = frozenset()


def inflict(w, _, fault, name):
    if w.now >= w.settings.quiet_at:
        return
    kind, until = fault.kind, min(w.now + fault.seconds, w.settings.quiet_at)
    if kind in _OF_MESSAGES:
        w.noise[kind] = (w.noise.get(kind, (0,))[0] + fault.number, min(fault.seconds, until - w.now))
    elif kind in ("bug", "bad_batch"):
        w.bugs.append((fault, until))
    elif kind in _OF_STORAGE:
        setattr(w.storage, _OF_STORAGE[kind], max(until, getattr(w.storage, _OF_STORAGE[kind])))
        w.strike(kind)
    elif kind in operations.KINDS:
        if w.host:
            w.soon(operations.begin, w.host, fault, lane="operator")
            w.strike(kind)
    elif kind in _OF_HOST:
        if w.host and _OF_HOST[kind](w, w.host, until) is not False:
            w.strike(kind)
    else:
        for p in _victims(w, fault.slot, name):
            if kind in _PENDING:
                p.pending |= {kind}
            elif p.name in w.processes and _OF_PROCESS[kind](w, p, fault, until) is not False:
                w.strike(kind if fault.way == "both" else "cut_one_way", p.name)


def _victims(w, slot, name):
    everyone = list(w.processes.values())
    if slot == "all":
        return everyone
    if name is not None:
        return [p for p in everyone if p.name == name]
    if slot == "any":
        return everyone and [everyone[int(w.random() * len(everyone))]]
    return [p for p in everyone if p.slot == slot][-1:]


def _mend_at(w, until):
    quorums.refresh_all(w)
    w.later(until - w.now, _mend, None)


def _mend(w, _):
    w.cuts = {link: until for link, until in w.cuts.items() if until > w.now + 1e-9}
    w.later(1e-6, quorums.refresh_all, None)


def crash(w, p, fault=None, until=None, cause="signal"):
    checks.on_copy_lost(w, p)
    hosts.die(w, p, Failure(cause=cause, detail="it was killed"))


def _raise(w, p, fault, until):
    if p.machine is None or p.has_crashed or p.paused_until > w.now:
        return False
    detail = f"Traceback (most recent call last):\nRuntimeError: at {w.now:.1f} s"
    trainer.crash(w, p, Failure(cause="exception", detail=detail))


def _pause(w, p, fault, until):
    p.paused_until = w.lighthouses[p.name].paused_until = max(until, p.paused_until)
    _mend_at(w, until)


def _stick(w, p, fault, until):
    if p.machine is None:
        return False
    p.stuck_since = p.stuck_since if p.stuck_until > w.now else w.now
    p.stuck_until = max(until, p.stuck_until)


def _slow(w, p, fault, until):
    if p.machine is None:
        return False
    p.slow_since = p.slow_since if p.slow_until > w.now else w.now
    p.slow_until = max(until, p.slow_until)


def _seek(w, p, fault, until):
    p.seeks_until = max(until, p.seeks_until)


def _cut(w, p, fault, until):
    if isinstance(fault.peer, int) or fault.peer == "all":
        peers = [peer.name for peer in _victims(w, fault.peer, None) if peer is not p]
    else:
        peers = {"controller": ["roster", "lighthouse"], "world": ["*"]}.get(fault.peer, [fault.peer])
    for peer in peers:
        for link, way in (((p.name, peer), "out"), ((peer, p.name), "in")):
            if fault.way in (way, "both"):
                w.cuts[link] = max(until, w.cuts.get(link, 0.0))
    _mend_at(w, until)
    return bool(peers)


def _break_always(w, p, fault, until):
    p.breaks_until = until
    return False  # Each collective that it breaks is counted.


def _refuse_joiners(w, p, fault, until):
    p.refuses_until = max(until, p.refuses_until)


def _corrupt(w, p, fault, until):
    """Between a digest's check and the commit, a flip is what `corrupt_commit` does."""
    if p.held is None or isinstance(p.chore, fx.FetchState):
        return False
    checks.on_copy_lost(w, p)
    p.held = trainer.flip(w, p.held)


def _preempt(w, p, fault, until):
    if p.machine is None:
        return False
    w.is_stop_asked = True
    w.soon(hosts.tell_replica, p, ev.PreemptionNoticed(), lane=("notice", p.name))
    w.later(until - w.now, crash, p, None, None, "preempted")


def _stop(w, host, until):
    host.num_signals += 1
    w.soon(hosts.tell, host, roster_ev.StopAsked(EXIT_STOPPED, "a signal came"), lane="signal")


def _pause_roster(w, host, until):
    host.paused_until = max(until, host.paused_until)


def _kill_roster(w, host, until):
    hosts.stop_roster(w)
    if not w.rules.can_restart:
        return w.later(until - w.now, hosts.restart_roster, None, len(w.results))
    hosts.orphan_all(w)


def _kill_lighthouse(w, host, until):
    if host.url not in w.lighthouses:
        return False
    hosts.replace_lighthouse(w, host)


_OF_PROCESS = {
    "crash": crash,
    "raise": _raise,
    "pause": _pause,
    "stick": _stick,
    "slow": _slow,
    "seek": _seek,
    "cut": _cut,
    "break_always": _break_always,
    "refuse_joiners": _refuse_joiners,
    "corrupt": _corrupt,
    "preempt": _preempt,
}
_OF_HOST = {
    "stop": _stop,
    "pause_roster": _pause_roster,
    "kill_roster": _kill_roster,
    "kill_lighthouse": _kill_lighthouse,
}
KINDS = (
    *_OF_PROCESS,
    *_PENDING,
    "bug",
    "bad_batch",
    *_OF_MESSAGES,
    *_OF_STORAGE,
    *_OF_HOST,
    *operations.KINDS,
)
