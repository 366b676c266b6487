"""The roster's host, and the lives of the processes: under a controller, and under torchrun."""

from typing import assert_never

from msgspec.structs import replace
from simulator import checks, collectives, fleet, leases, memory_checks, placement, quorums, stores
from simulator.nodes import Host, Process
from simulator.world import carries_out

from torchtitan_monarch.errors import EXIT_COMPLETED
from torchtitan_monarch.ft.protocol import watchdog
from torchtitan_monarch.ft.protocol.hosts import view
from torchtitan_monarch.ft.protocol.hosts.events import RosterOrder
from torchtitan_monarch.ft.protocol.messages import Addresses, Failure
from torchtitan_monarch.ft.protocol.replica import effects as fx
from torchtitan_monarch.ft.protocol.replica import events as ev
from torchtitan_monarch.ft.protocol.replica.state import UNASSIGNED, ReplicaState
from torchtitan_monarch.ft.protocol.roster import effects as roster_fx
from torchtitan_monarch.ft.protocol.roster import events as roster_ev
from torchtitan_monarch.ft.protocol.roster import machine as roster
from torchtitan_monarch.ft.protocol.roster import membership
from torchtitan_monarch.ft.protocol.roster.state import new_roster
from torchtitan_monarch.store.events import JobRestartedEvent, RollbackEvent

_TICK_SECONDS = 0.05
_BUILD_SECONDS = 1.0
_EXIT_SECONDS = 1.0
_SEEN_SLOW_SECONDS = 3.0
_TICK = ev.ReplicaTick()
_STARTUP = watchdog.Pulse("startup")
_WAIT = watchdog.Pulse("wait")


def start_job(world, _=None):
    world.job_began_at = world.now
    world.is_stop_asked = False
    world.written_off = {}
    world.listed_but_dead = {}
    start_roster(world)
    num_standbys = world.settings.standbys if world.rules.can_restart else 0
    for number in range(world.size + num_standbys):
        spawn(world, None, number, len(world.results))


def _is_wanted(world, slot):
    """The controller keeps a process for each slot, each standby and each replica on its way out."""
    if not world.rules.can_restart:
        taken = [process.slot for process in world.processes.values() if not process.is_doomed]
        return slot < world.size and slot not in taken
    state = world.host.machine
    going = [entry for entry in state.entries.values() if membership.is_going(state, entry)]
    return len(world.processes) < state.size + world.settings.standbys + len(going)


def start_roster(world, _=None):
    name = world.new_name("roster")
    saved = world.storage.next_start
    rules = replace(world.rules, num_replicas=world.size)
    saved_step = saved.commit.step if saved else None
    world.nodes[name] = world.host = Host(name, new_roster(rules, name, saved_step), world.now)
    if world.settings.has_fleet:
        fleet.start(world, world.host)
    _start_lighthouse(world, world.host, None if world.rules.can_restart else "lighthouse")


def restart_roster(world, _, job):
    if job == len(world.results):
        start_roster(world)


def orphan_all(world):
    """The controller has died. Processes that are still being built have nothing to save."""
    world.note_mishap()
    if not world.processes:
        _end_job(world, None)
    for process in list(world.processes.values()):
        if process.machine is None or process.machine.phase == "ended":
            die(world, process, None)
        else:
            world.soon(tell_replica, process, ev.RosterDied(), channel=("orders", process.name))


def tell_replica(world, process, event):
    if isinstance(event, ev.RosterDied) and process.machine.phase == "ended":
        return die(world, process, None)
    world.feed(process, event)


def stop_roster(world):
    quorums.stop(world, world.host.url)
    del world.nodes[world.host.name]
    for process in world.processes.values():  # An order to quit that has not arrived is lost with its roster.
        process.is_doomed = process.is_doomed and process.has_ended
    world.host = None


def _start_lighthouse(world, host, url):
    host.url = url or world.new_name("url")
    quorums.start(world, host.url, "lighthouse")
    quorums.refresh_all(world)
    tell(world, host, roster_ev.LighthouseMoved(host.url))


def replace_lighthouse(world, host):
    quorums.stop(world, host.url)
    world.soon(tell, host, roster_ev.LighthouseMoved(None), channel="lighthouse")
    world.later(0.3, _start_lighthouse, host, None, channel="lighthouse")


def spawn(world, _, slot, job, is_replacement=False):
    """Start a process, unless launch number `job` is over or has no use for one, or `fleet.py` does that."""
    if job != len(world.results) or world.settings.has_fleet:
        return
    if world.rules.can_restart and world.host is None:
        return
    if is_replacement or _is_wanted(world, slot):
        start_process(world, world.new_name("p"), placement.find_hosts(world, slot), slot)


def start_process(world, name, names_of_hosts, slot=None):
    process = world.nodes[name] = world.processes[name] = Process(name, hosts=names_of_hosts)
    for host in names_of_hosts:
        world.leased[host].process = name
    if not world.rules.can_restart:
        process.slot = slot
        process.wanted = (slot, world.names[slot])
        world.names[slot] += 1
    quorums.start(world, name, name)
    if world.settings.has_fleet:
        process.roster = world.host.name
    else:
        _connect(world, process)
    world.later(_BUILD_SECONDS * (1 + world.random()), _build, process)


def announce(world, host, name, names_of_hosts):
    """The driver of the hosts' machine tells the roster of new ranks at once."""
    world.pulses[name] = (_STARTUP, world.now, world.now)
    tell(world, host, roster_ev.Arrived(name, {"hosts": list(names_of_hosts)}))


def _connect(world, process):
    if world.host and (world.rules.can_restart or world.are_linked(process.name, "roster")):
        process.roster = world.host.name
        world.pulses[process.name] = (_pulse(world, process), world.now, world.now)
        was_admitted = process.machine is not None and process.machine.member != UNASSIGNED
        application = (*process.wanted, world.storage.epoch, was_admitted) if process.wanted else ()
        arrived = roster_ev.Arrived(process.name, {"hosts": list(process.hosts)}, *application)
        world.soon(tell, world.host, arrived, channel=("status", process.name))


def _build(world, process):
    if world.storage.read_only_until > world.now:
        return die(world, process, Failure(cause="storage", detail="the run folder is read-only"))
    addresses = Addresses(state=(process.name,), lighthouse=process.name)
    process.machine = ReplicaState(rules=world.rules, addresses=addresses)
    if not world.is_cut(process.name, "roster"):
        world.pulses[process.name] = (_WAIT, world.now, world.now)
    world.feed(process, ev.OrdersReceived(process.early_orders) if process.early_orders else _TICK)


def die(world, process, failure):
    """Remove a process. The roster's host notices that once it can reach the process's host."""
    collectives.leave_groups(world, process)
    quorums.stop_heartbeats(world, process)
    del world.nodes[process.name], world.processes[process.name]
    placement.vacate(world, process)
    quorums.stop(world, process.name)
    if world.host and process.roster == world.host.name:
        world.soon(_notice_death, world.host, process.name, failure, channel=("status", process.name))
    if not world.rules.can_restart:
        if not process.has_ended and not world.are_linked(process.name, "roster"):
            world.listed_but_dead = world.listed_but_dead | {process.name: process.slot}
        world.later(1.0, spawn, None, process.slot, len(world.results))
    elif world.host is None and not world.processes:
        _end_job(world, None)


def _notice_death(world, host, name, failure):
    if not world.are_linked(name, "roster"):
        return world.later(1.0, _notice_death, host, name, failure)
    if host.fleet:
        return fleet.on_death(world, host, name, failure)
    tell(world, host, roster_ev.Died(name, failure if failure and failure.data else None))
    world.later(0.1, _notice_gone, host, name, failure, channel=("status", name))


def _notice_gone(world, host, name, failure):
    tell(world, host, roster_ev.Gone(name, failure))
    if world.rules.can_restart:
        world.later(0.2, spawn, None, None, len(world.results))


def kill_when_in_reach(world, _, name, failure):
    process = world.processes.get(name)
    if process is None or world.host is None:
        return
    if world.are_linked(name, "roster"):
        return die(world, process, failure)
    world.later(1.0, kill_when_in_reach, None, name, failure)


@carries_out(fx.End)
def _end(world, process, effect):
    """Under a controller the process stays until it is killed, unless the controller is gone."""
    if effect.is_alone or not world.rules.can_restart:
        checks.on_destroyed(world, process, "and ended itself")
        process.is_doomed = True
        failure = effect.failure or Failure(cause="preempted", detail="it ended")
        world.later(_EXIT_SECONDS, die, process, failure)


def _end_job(world, result):
    world.results.append(result)
    for name in [*world.processes, *(lighthouse.name for lighthouse in world.lighthouses.values())]:
        del world.nodes[name]
    world.processes = {}
    world.lighthouses = {}
    leases.forget_all(world)
    if world.host:
        stop_roster(world)
    world.newest = world.storage.checkpoint
    world.is_over = not world.settings.reruns or (result is not None and result.exit_status == EXIT_COMPLETED)
    world.later(0.5, start_job, None)


@carries_out(fx.ReportStatus)
def _report(world, process, effect):
    if world.host and process.roster == world.host.name and not world.is_cut(process.name, "roster"):
        event = roster_ev.StatusReceived(process.name, effect.status)
        world.send(hear, world.host, event, channel=("status", process.name))


@carries_out(Failure)
def _raise(world, process, failure):
    if world.host and process.roster == world.host.name and not world.is_cut(process.name, "roster"):
        event = roster_ev.RankRaised(process.name, failure)
        world.soon(tell, world.host, event, channel=("status", process.name))


def obey(world, process, orders):
    """Deliver the roster's orders. A process that is still being built keeps them for later."""
    if world.host is None or orders.roster != world.host.name:
        return
    if process.machine is None:
        process.early_orders = orders
        if orders.member:
            process.slot = orders.member.slot
    else:
        world.feed(process, ev.OrdersReceived(orders))


def hear(world, host, event):
    """Deliver a status to the roster. If it only shows how far training is, it brings no early tick."""
    entry = host.machine.entries.get(event.name)
    new = event.status
    old = entry and entry.status
    has_moved_on = old and old.phase != new.phase
    is_behind = has_moved_on and any(each.slow_until > world.now for each in world.processes.values())
    is_news = not old or old.phase == "standby" or is_behind or _gist(old) != _gist(new)
    tell(world, host, event, is_news)
    entry = host.machine.entries.get(event.name)
    if entry and entry.status is new and new.outvoted.epoch:
        host.outvoted |= {(new.member.slot, new.outvoted)}


@carries_out(roster_ev.StoreReported)
def _hear_store(world, host, event):
    """While a replica is training, no store's report needs an early tick."""
    tell(world, host, event, is_news=not host.machine.seated)


def _gist(status):
    return (
        status.serial,
        status.has_seat,
        status.doubt,
        status.withdrawn,
        status.failure,
        status.ending,
        status.rejection,
        status.refusal,
        status.offers_hand_over,
    )


def tell(world, host, event, is_news=True):
    """Step the roster's real machine, and carry out its effects. News brings a tick soon after."""
    before = host.machine
    host.machine, effects = roster.step(host.machine, event, world.now)
    if host.machine.excusals.members is not before.excusals.members:
        host.wait_began_at = host.machine.now
        for slot, member in host.machine.excusals.members.items():
            world.written_off[slot] = max(member, world.written_off.get(slot, member))
    world.is_stop_asked |= host.machine.stop is not None
    if host.machine.epochs.start is not before.epochs.start:
        host.newest_at_start = host.machine.newest.commit_id
        checks.on_epoch_ordered(world, host.machine.epoch)
        memory_checks.on_epoch_ordered(world, host.machine.epochs.start)
    if world.trace is not None:
        world.note(host.name, event, *effects)
    for effect in effects:
        _carry_out(world, host, effect)
    result = host.machine.result
    if result is not None:
        checks.on_job_ended(world, result, host.num_signals)
        memory_checks.on_job_ended(world, host.num_signals)
        _end_job(world, result)
    elif is_news and not host.is_tick_due:
        host.is_tick_due = True
        world.later(_TICK_SECONDS * world.random(), tick, host, channel="tick")


def _carry_out(world, host, effect):
    process = world.processes.get(getattr(effect, "name", None))
    match effect:
        case roster_fx.SendOrders():
            if process and not world.is_cut("roster", process.name):
                world.send(obey, process, effect.orders, channel=("orders", process.name))
        case roster_fx.SendStoreOrders():
            stores.send_orders(world, effect)
        case roster_fx.RecordEvent(event):
            world.log(event)
            if isinstance(event, JobRestartedEvent):
                host.has_declared_loss = True
            if isinstance(event, JobRestartedEvent) and (event.step is None or event.is_from_memory):
                checks.on_restart_declared(world)
            if isinstance(event, RollbackEvent):
                memory_checks.on_rolled_back(world)
        case roster_fx.Kill(name, failure):
            if process:
                doom(world, process, failure)
        case roster_fx.Reply(answer):
            world.emit("answer", {"detail": answer.detail, "exit_status": answer.exit_status})
            world.size = host.machine.size
            host.answer = answer
        case roster_fx.BlameHost(name):
            world.emit("host_blamed", {"name": name})
        case roster_fx.ReplaceLighthouse():
            world.emit("lighthouse_replaced", {})
            replace_lighthouse(world, host)
        case roster_fx.ClearHostFailure() | roster_fx.ReleaseHosts() | roster_fx.BarHost():
            pass
        case _:
            assert_never(effect)
    if host.fleet and isinstance(effect, RosterOrder):
        fleet.feed(world, host, effect)


def doom(world, process, failure):
    """Under torchrun nothing can kill the process, which ends itself when it gets its orders."""
    checks.on_destroyed(
        world, process, f"and was killed ({failure.cause}: {failure.headline})", memory_checks.can_replace
    )
    process.is_doomed = True
    if world.rules.can_restart and not world.settings.has_fleet:
        world.later(0.05, kill_when_in_reach, None, process.name, failure, channel=("kill", process.name))


def tick(world, host):
    """Run the real watchdog on the last pulses, and give the roster its tick."""
    host.is_tick_due = False
    if host.fleet:
        fleet.tick(world, host)
    stalls = {}
    long_activities = {}
    times = (world.rules.hang_seconds, world.rules.pulse_seconds, world.settings.step_seconds)
    laggards = {
        process.name
        for process in world.processes.values()
        if process.slow_since + _SEEN_SLOW_SECONDS < world.now < process.slow_until
    }
    for name in host.machine.entries:
        last_pulses = _unusual_pulses(world, name)
        if last_pulses and (stall := watchdog.find_stall(last_pulses, *times)):
            stalls[name] = stall
        if last_pulses and watchdog.is_late(last_pulses, *times):
            laggards.add(name)
        if last_pulses and (long_activity := watchdog.find_long_activity(last_pulses)):
            long_activities[name] = long_activity
    reachable, unreachable = _find_absentees(world, host)
    slow = tuple(process.slot for process in world.processes.values() if process.slow_until > world.now)
    if slow or any(entry.health.slow_since is not None for entry in host.machine.entries.values()):
        tell(world, host, roster_ev.StragglersFound(slow), is_news=False)
    event = replace(
        _facts_of_hosts(world, host),
        stalls=stalls,
        absent=reachable,
        long_activities=long_activities,
        laggards=frozenset(laggards),
        step_seconds=world.settings.step_seconds,
        unreachable=unreachable,
    )
    tell(world, host, event, is_news=False)
    checks.on_roster_tick(world, host)


def _facts_of_hosts(world, host):
    if host.fleet:
        return view.facts_for_roster(host.fleet)
    silent_hosts = leases.silent_hosts(world) if world.settings.copies else frozenset()
    return roster_ev.RosterTick(silent_hosts=silent_hosts)


def _find_absentees(world, host):
    """Return the slots with a process that the roster has not met: reachable ones, and the rest."""
    if world.rules.can_restart:
        return (), ()
    listed = {process.name: process.slot for process in world.processes.values()} | world.listed_but_dead
    absent = {name: slot for name, slot in listed.items() if name not in host.machine.entries}
    answers = {name: world.are_linked(name, "roster") for name in absent}
    reachable = tuple(slot for name, slot in absent.items() if answers[name] and name in world.processes)
    return reachable, tuple(slot for name, slot in absent.items() if not answers[name])


def _unusual_pulses(world, name):
    """Return the last pulse of each rank, or None for a replica that is plainly well, to save time."""
    pulse, heard_at, host_heard_at = world.pulses.get(name) or (_STARTUP, world.now, world.now)
    if pulse is _WAIT and world.now - heard_at <= world.rules.pulse_seconds:
        return None
    host_silence = world.now - host_heard_at if world.rules.can_restart else None
    return [watchdog.LastPulse(pulse, world.now - heard_at, host_silence)]


def _pulse(world, process):
    if process.machine is None:
        return _STARTUP
    if not isinstance(process.running_effect, fx.Train | fx.TrainOn) or process.has_crashed:
        return _WAIT
    if process.seeks_until > world.now:
        return watchdog.Pulse("seek", process.step, world.now - process.busy_since)
    if process.stuck_until > world.now and not (process.collective and process.collective.kind == "counts"):
        stuck_seconds = world.now - max(process.busy_since, process.stuck_since)
        return watchdog.Pulse("compute", process.step, stuck_seconds)
    return _WAIT


def beat(world, _):
    """Once a pulse, each process that is running sends its pulse and ticks its machine."""
    world.later(world.rules.pulse_seconds, beat, None)
    host = world.host
    now = world.now
    is_listening = host is not None and host.paused_until <= now
    leases.beat(world)
    for process in list(world.processes.values()):
        is_running = process.paused_until <= now
        if is_running and host and process.roster != host.name:
            _connect(world, process)
        pulse = _pulse(world, process)
        is_heard = is_listening and not world.is_cut(process.name, "roster")
        if is_heard and is_running:
            world.pulses[process.name] = (pulse, now, now)
        else:
            last, heard_at, host_heard_at = world.pulses.get(process.name) or (_STARTUP, now, now)
            world.pulses[process.name] = (last, heard_at, now if is_heard else host_heard_at)
        is_in_reach = is_running and is_listening and world.are_linked(process.name, "roster")
        process.out_of_reach_since = None if is_in_reach else process.out_of_reach_since or now
        if not is_in_reach or pulse.activity == "compute":
            process.impaired_at = now
        if is_running and process.machine:
            world.is_stop_asked |= process.machine.has_given_up_on_roster
            if process.collective:
                collectives.watch(world, process)
            world.feed(process, _TICK)
    if is_listening and not host.is_tick_due:
        host.is_tick_due = True
        world.later(_TICK_SECONDS, tick, host, channel="tick")
