"""The roster's host, and the lives of the processes: under a controller, and under torchrun."""

from msgspec.structs import replace
from simulator import checks, collectives, quorums
from simulator.nodes import Host, Process
from simulator.world import carries_out

from torchtitan_monarch.errors import EXIT_COMPLETED
from torchtitan_monarch.ft.protocol import watchdog
from torchtitan_monarch.ft.protocol.messages import Addresses, Failure
from torchtitan_monarch.ft.protocol.replica import effects as fx
from torchtitan_monarch.ft.protocol.replica import events as ev
from torchtitan_monarch.ft.protocol.replica.state import UNASSIGNED, ReplicaState
from torchtitan_monarch.ft.protocol.roster import effects as roster_fx
from torchtitan_monarch.ft.protocol.roster import events as roster_ev
from torchtitan_monarch.ft.protocol.roster import machine as roster
from torchtitan_monarch.ft.protocol.roster import membership
from torchtitan_monarch.ft.protocol.roster.state import new_roster
from torchtitan_monarch.store.events import JobRestartedEvent

_TICK_SECONDS = 0.05
_BUILD_SECONDS = 1.0
_EXIT_SECONDS = 1.0
_SEEN_SLOW_SECONDS = 3.0
_TICK = ev.ReplicaTick()
_STARTUP, _WAIT = watchdog.Pulse("startup"), watchdog.Pulse("wait")


def start_job(w, _=None):
    w.job_began_at, w.is_stop_asked, w.written_off, w.unsigned = w.now, False, {}, {}
    start_roster(w)
    for number in range(w.size + w.settings.standbys * w.rules.can_restart):
        spawn(w, None, number, len(w.results))


def _is_wanted(w, slot):
    """The controller keeps a process for each slot, each standby and each replica on its way out."""
    if not w.rules.can_restart:
        return slot < w.size and all(p.slot != slot or p.is_doomed for p in w.processes.values())
    s = w.host.machine
    return len(w.processes) < s.size + w.settings.standbys + sum(
        membership.is_going(s, e) for e in s.entries.values()
    )


def start_roster(w, _=None):
    name, saved = w.new_name("roster"), w.storage.next_start
    rules = replace(w.rules, num_replicas=w.size)
    w.nodes[name] = w.host = Host(name, new_roster(rules, name, saved and saved.commit.step), w.now)
    _start_lighthouse(w, w.host, None if w.rules.can_restart else "lighthouse")


def restart_roster(w, _, job):
    if job == len(w.results):
        start_roster(w)


def orphan_all(w):
    """The controller has died. Processes that are still being built have nothing to save."""
    w.note_mishap()
    if not w.processes:
        _end_job(w, None)
    for p in list(w.processes.values()):
        if p.machine is None or p.machine.phase == "ended":
            die(w, p, None)
        else:
            w.soon(tell_replica, p, ev.RosterDied(), lane=("orders", p.name))


def tell_replica(w, p, event):
    if isinstance(event, ev.RosterDied) and p.machine.phase == "ended":
        return die(w, p, None)
    w.feed(p, event)


def stop_roster(w):
    quorums.stop(w, w.host.url)
    del w.nodes[w.host.name]
    for p in w.processes.values():  # An order to quit that has not arrived is lost with its roster.
        p.is_doomed = p.is_doomed and p.machine is not None and p.machine.phase == "ended"
    w.host = None


def _start_lighthouse(w, host, url):
    host.url = url or w.new_name("url")
    quorums.start(w, host.url, "lighthouse")
    quorums.refresh_all(w)
    tell(w, host, roster_ev.LighthouseMoved(host.url))


def replace_lighthouse(w, host):
    quorums.stop(w, host.url)
    w.soon(tell, host, roster_ev.LighthouseMoved(None), lane="lighthouse")
    w.later(0.3, _start_lighthouse, host, None, lane="lighthouse")


def spawn(w, _, slot, job, is_replacement=False):
    if job != len(w.results) or (w.rules.can_restart and w.host is None):
        return
    if not is_replacement and not _is_wanted(w, slot):
        return
    p = Process(w.new_name("p"))
    w.nodes[p.name] = w.processes[p.name] = p
    if not w.rules.can_restart:
        p.slot, p.wanted = slot, (slot, w.names[slot])
        w.names[slot] += 1
    quorums.start(w, p.name, p.name)
    _connect(w, p)
    w.later(_BUILD_SECONDS * (1 + w.random()), _build, p)


def _connect(w, p):
    if w.host and (w.rules.can_restart or w.are_linked(p.name, "roster")):
        p.roster, w.pulses[p.name] = w.host.name, (_pulse(w, p), w.now, w.now)
        was_admitted = p.machine is not None and p.machine.member != UNASSIGNED
        application = (*p.wanted, w.storage.epoch, was_admitted) if p.wanted else ()
        w.soon(tell, w.host, roster_ev.Arrived(p.name, {}, *application), lane=("status", p.name))


def _build(w, p):
    if w.storage.read_only_until > w.now:
        return die(w, p, Failure(cause="storage", detail="the run folder is read-only"))
    p.machine = ReplicaState(rules=w.rules, addresses=Addresses(state=(p.name,), lighthouse=p.name))
    if not w.is_cut(p.name, "roster"):
        w.pulses[p.name] = (_WAIT, w.now, w.now)
    w.feed(p, ev.OrdersReceived(p.early_orders) if p.early_orders else _TICK)


def die(w, p, failure):
    collectives.disband(w, p)
    quorums.stop_heartbeats(w, p)
    del w.nodes[p.name], w.processes[p.name]
    quorums.stop(w, p.name)
    if w.host and p.roster == w.host.name:
        w.soon(_notice_death, w.host, p.name, failure, lane=("status", p.name))
    if not w.rules.can_restart:
        if not (p.machine and p.machine.phase == "ended") and not w.are_linked(p.name, "roster"):
            w.unsigned = w.unsigned | {p.name: p.slot}
        w.later(1.0, spawn, None, p.slot, len(w.results))
    elif w.host is None and not w.processes:
        _end_job(w, None)


def _notice_death(w, host, name, failure):
    if not w.are_linked(name, "roster"):
        return w.later(1.0, _notice_death, host, name, failure)
    tell(w, host, roster_ev.Died(name))
    w.later(0.1, _notice_gone, host, name, failure, lane=("status", name))


def _notice_gone(w, host, name, failure):
    tell(w, host, roster_ev.Gone(name, failure))
    if w.rules.can_restart:
        w.later(0.2, spawn, None, None, len(w.results))


def _kill(w, _, name, failure):
    if (p := w.processes.get(name)) is None or w.host is None:
        return
    if w.are_linked(name, "roster"):
        return die(w, p, failure)
    w.later(1.0, _kill, None, name, failure)


@carries_out(fx.End)
def _end(w, p, effect):
    """Under a controller the process stays until it is killed, unless the controller is gone."""
    if effect.is_alone or not w.rules.can_restart:
        checks.on_destroyed(w, p, "and ended itself")
        p.is_doomed = True
        w.later(_EXIT_SECONDS, die, p, effect.failure or Failure(cause="preempted", detail="it ended"))


def _end_job(w, result):
    w.results.append(result)
    for name in [*w.processes, *(lighthouse.name for lighthouse in w.lighthouses.values())]:
        del w.nodes[name]
    w.processes, w.lighthouses = {}, {}
    if w.host:
        stop_roster(w)
    w.newest = w.storage.checkpoint
    w.is_over = not w.settings.reruns or (result is not None and result.exit_status == EXIT_COMPLETED)
    w.later(0.5, start_job, None)


@carries_out(fx.ReportStatus)
def _report(w, p, effect):
    if w.host and p.roster == w.host.name and not w.is_cut(p.name, "roster"):
        w.send(hear, w.host, roster_ev.StatusReceived(p.name, effect.status), lane=("status", p.name))


@carries_out(Failure)
def _raise(w, p, failure):
    if w.host and p.roster == w.host.name and not w.is_cut(p.name, "roster"):
        w.soon(tell, w.host, roster_ev.RankRaised(p.name, failure), lane=("status", p.name))


def obey(w, p, orders):
    if w.host is None or orders.roster != w.host.name:
        return
    if p.machine is None:
        p.early_orders, p.slot = orders, orders.member.slot if orders.member else p.slot
    else:
        w.feed(p, ev.OrdersReceived(orders))


def hear(w, host, event):
    """A status that only shows the training's pace can wait for the next beat."""
    entry, new = host.machine.entries.get(event.name), event.status
    old = entry and entry.status
    is_behind = old and old.phase != new.phase and any(p.slow_until > w.now for p in w.processes.values())
    tell(w, host, event, is_news=not old or old.phase == "standby" or is_behind or _gist(old) != _gist(new))


def _gist(status):
    return status.serial, status.has_seat, status.doubt, status.withdrawn, status.failure, status.ending


def tell(w, host, event, is_news=True):
    before = host.machine
    host.machine, effects = roster.step(host.machine, event, w.now)
    if host.machine.excusals.members is not before.excusals.members:
        host.wait_began_at = host.machine.now
        excused = host.machine.excusals.members
        w.written_off = w.written_off | {n: max(m, w.written_off.get(n, m)) for n, m in excused.items()}
    w.is_stop_asked |= host.machine.stop is not None
    if host.machine.epochs.start is not before.epochs.start:
        host.newest_at_start = host.machine.newest.commit_id
        checks.on_epoch_ordered(w, host.machine.epoch)
    if w.trace is not None:
        w.note(host.name, event, *effects)
    for effect in effects:
        _carry_out(w, host, effect)
    if (result := host.machine.result) is not None:
        checks.on_job_ended(w, result, host.num_signals)
        _end_job(w, result)
    elif is_news and not host.is_tick_due:
        host.is_tick_due = True
        w.later(_TICK_SECONDS * w.random(), tick, host, lane="tick")


def _carry_out(w, host, effect):
    p = w.processes.get(getattr(effect, "name", None))
    match effect:
        case roster_fx.SendOrders() if p and not w.is_cut("roster", p.name):
            w.send(obey, p, effect.orders, lane=("orders", p.name))
        case roster_fx.RecordEvent(event):
            w.log(event)
            if isinstance(event, JobRestartedEvent):
                host.has_declared_loss = True
            if isinstance(event, JobRestartedEvent) and event.step is None:
                checks.on_restart_declared(w)
        case roster_fx.Kill(name, failure) if p:
            checks.on_destroyed(w, p, f"and was killed ({failure.cause}: {failure.headline})")
            p.is_doomed = True
            if w.rules.can_restart:
                w.later(0.05, _kill, None, name, failure, lane=("kill", name))
        case roster_fx.Reply(answer):
            w.emit("answer", {"detail": answer.detail, "exit_status": answer.exit_status})
            w.size, host.answer = host.machine.size, answer
        case roster_fx.BlameHost(name):
            w.emit("host_blamed", {"name": name})
        case roster_fx.ReplaceLighthouse():
            w.emit("lighthouse_replaced", {})
            replace_lighthouse(w, host)


def tick(w, host):
    host.is_tick_due, stalls, long_activities = False, {}, {}
    times = (w.rules.hang_seconds, w.rules.pulse_seconds, w.settings.step_seconds)
    laggards = {
        p.name for p in w.processes.values() if p.slow_since + _SEEN_SLOW_SECONDS < w.now < p.slow_until
    }
    for name in host.machine.entries:
        signs = _unusual_signs(w, name)
        if signs and (stall := watchdog.find_stall(signs, *times)):
            stalls[name] = stall
        if signs and watchdog.is_late(signs, *times):
            laggards.add(name)
        if signs and (long_activity := watchdog.find_long_activity(signs)):
            long_activities[name] = long_activity
    strangers, unreachable = _find_absentees(w, host)
    slow = tuple(p.slot for p in w.processes.values() if p.slow_until > w.now)
    if slow or any(entry.health.slow_since is not None for entry in host.machine.entries.values()):
        tell(w, host, roster_ev.StragglersFound(slow), is_news=False)
    event = roster_ev.RosterTick(
        stalls, strangers, long_activities, frozenset(laggards), w.settings.step_seconds, unreachable
    )
    tell(w, host, event, is_news=False)
    checks.on_roster_tick(w, host)


def _find_absentees(w, host):
    """Under torchrun: slots with a process that the roster has not met, whose host answers or does not."""
    if w.rules.can_restart:
        return (), ()
    listed = {p.name: p.slot for p in w.processes.values()} | w.unsigned
    absent = {name: slot for name, slot in listed.items() if name not in host.machine.entries}
    answers = {name: w.are_linked(name, "roster") for name in absent}
    strangers = tuple(slot for name, slot in absent.items() if answers[name] and name in w.processes)
    return strangers, tuple(slot for name, slot in absent.items() if not answers[name])


def _unusual_signs(w, name):
    pulse, heard_at, host_heard_at = w.pulses.get(name) or (_STARTUP, w.now, w.now)
    if pulse is _WAIT and w.now - heard_at <= w.rules.pulse_seconds:
        return None
    return [
        watchdog.LastPulse(pulse, w.now - heard_at, w.now - host_heard_at if w.rules.can_restart else None)
    ]


def _pulse(w, p):
    if p.machine is None:
        return _STARTUP
    if not isinstance(p.chore, fx.Train | fx.TrainOn) or p.has_crashed:
        return _WAIT
    if p.seeks_until > w.now:
        return watchdog.Pulse("seek", p.step, w.now - p.busy_since)
    if p.stuck_until > w.now:
        return watchdog.Pulse("compute", p.step, w.now - max(p.busy_since, p.stuck_since))
    return _WAIT


def beat(w, _):
    """Once a pulse, each process that is running sends its pulse and ticks its machine."""
    w.later(w.rules.pulse_seconds, beat, None)
    host, now = w.host, w.now
    is_listening = host is not None and host.paused_until <= now
    for p in list(w.processes.values()):
        is_running = p.paused_until <= now
        if is_running and host and p.roster != host.name:
            _connect(w, p)
        pulse, is_heard = _pulse(w, p), is_listening and not w.is_cut(p.name, "roster")
        if is_heard and is_running:
            w.pulses[p.name] = (pulse, now, now)
        else:
            last, heard_at, host_heard_at = w.pulses.get(p.name) or (_STARTUP, now, now)
            w.pulses[p.name] = (last, heard_at, now if is_heard else host_heard_at)
        is_in_reach = is_running and is_listening and w.are_linked(p.name, "roster")
        p.out_of_reach_since = None if is_in_reach else p.out_of_reach_since or now
        if not is_in_reach or pulse.activity == "compute":
            p.impaired_at = now
        if is_running and p.machine:
            w.is_stop_asked |= p.machine.has_given_up_on_roster
            if p.collective:
                collectives.watch(w, p)
            w.feed(p, _TICK)
    if is_listening and not host.is_tick_due:
        host.is_tick_due = True
        w.later(_TICK_SECONDS, tick, host, lane="tick")
