"""The controller's real machine for hosts, on a model of its driver, of the scheduler and of the agents.

A job under the controller runs this if it takes memory copies. `placement.py` stands in for it elsewhere.
"""

from typing import assert_never

from simulator import fleet_checks, hosts, leases

from torchtitan_monarch.ft.protocol.hosts import effects as fx
from torchtitan_monarch.ft.protocol.hosts import events as ev
from torchtitan_monarch.ft.protocol.hosts import machine, view
from torchtitan_monarch.ft.protocol.hosts.state import HostsState
from torchtitan_monarch.ft.protocol.messages import Failure
from torchtitan_monarch.ft.protocol.roster import effects as roster_fx
from torchtitan_monarch.ft.protocol.roster import events as roster_ev

# The driver's timeouts.
_AGENT_SECONDS = 25.0
_KILL_SECONDS = 10.0
_PROBE_SECONDS = 90.0
_SPAWN_SECONDS = 120.0
_POLL_SECONDS = 0.5
# The world's nodes keep their names, so each launch has numbers of its own.
_NAMES_IN_A_LAUNCH = 10_000


# The driver


def start(world, controller):
    first_number = _NAMES_IN_A_LAUNCH * len(world.results)
    controller.fleet = HostsState(rules=world.settings.host_rules(), num_named=first_number)


def tick(world, controller):
    controller.is_fleet_tick_due = False
    held = controller.fleet.hosts
    for name, host in world.leased.items():
        if host.has_notice and not held[name].has_notice:
            feed(world, controller, ev.NoticeGiven(name))
    silence = {name: world.now - host.heard_at for name, host in world.leased.items() if host.has_agent}
    feed(world, controller, ev.HostsTick(view.view_of_roster(controller.machine), silence))
    fleet_checks.on_tick(world, controller)


def feed(world, controller, event):
    """Step the real machine, and carry out its effects. An event that comes of an effect waits its turn."""
    controller.fleet_events += (event,)
    if len(controller.fleet_events) > 1:
        return
    while controller.fleet_events:
        event = controller.fleet_events[0]
        before = controller.fleet
        controller.fleet, effects = machine.step(before, event, controller.machine.now)
        is_tick = isinstance(event, ev.HostsTick)
        world.note("fleet", *([] if is_tick else [event]), *effects)
        if isinstance(event, roster_fx.ReleaseHosts):
            fleet_checks.on_replica_drained(world, event)
        for effect in effects:
            _carry_out(world, controller, effect)
        if controller.fleet.hosts is not before.hosts:
            fleet_checks.on_hosts_changed(world, controller)
        controller.fleet_events = controller.fleet_events[1:]
        if not is_tick:
            _tick_soon(world, controller)


def _tick_soon(world, controller):
    if not controller.is_fleet_tick_due:
        controller.is_fleet_tick_due = True
        world.later(0.001, tick, controller)


def supply(world, controller):
    return view.supply_of(controller.fleet, _capacity(world, controller))


def _carry_out(world, controller, effect):
    match effect:
        case fx.AcquireHosts(request, count):
            controller.requests = controller.requests | {request: count}
            world.later(world.settings.queue_seconds * world.random(), _try_to_grant, controller, request)
        case fx.CancelRequest(request):
            if world.random() < 0.2:  # It was about to be granted.
                world.later(0.01, _grant, controller, request, controller.requests[request])
            _drop_request(controller, request)
        case fx.ReleaseHost(name):
            _release(world, controller, world.leased[name])
        case fx.RetireHost(name, num_needed):
            capacity = _capacity(world, controller)
            is_retired = not num_needed or capacity is None or capacity > num_needed
            if is_retired:
                controller.barred |= {name}
            feed(world, controller, ev.RetireAnswered(effect, is_retired))
        case fx.ReinstateHost(name):
            controller.barred -= {name}
        case fx.StartAgent(name):
            _call(world, controller, [name], _AGENT_SECONDS, _on_agent_called, name)
        case fx.ProbeHost(name):
            _call(world, controller, [name], _PROBE_SECONDS, _on_probe_called, name)
        case fx.SpawnRanks(name, names):
            fleet_checks.on_spawn(world, controller, name, names)
            controller.placed = controller.placed | {name: names}
            _call(world, controller, names, _SPAWN_SECONDS, _on_spawn_called, name)
        case fx.StartRanks(name):
            _start_ranks(world, controller, name)
        case fx.KillRanks(name, host):
            _call(world, controller, [host], _KILL_SECONDS, _on_kill_called, name, host)
        case fx.NoteDeath(name, failure):
            process = world.processes.get(name)
            if process is not None and not process.is_doomed:
                hosts.doom(world, process, failure)
            hosts.tell(world, controller, roster_ev.Died(name, failure if failure.data else None))
        case fx.ForgetRanks(name, failure):
            _forget(world, controller, name, failure)
        case fx.StopJob(exit_status, detail):
            hosts.tell(world, controller, roster_ev.StopAsked(exit_status, detail))
        case roster_fx.RecordEvent(event):
            world.log(event)
        case _:
            assert_never(effect)


# The scheduler


def _capacity(world, controller):
    return world.settings.pool - len(controller.barred) if world.settings.pool else None


def _try_to_grant(world, controller, request):
    count = controller.requests.get(request)
    if count is None:
        return
    if world.refuses_hosts_until > world.now:
        _drop_request(controller, request)
        feed(world, controller, ev.AcquireFailed(request, "the scheduler refuses"))
    elif not _grant(world, controller, request, count):
        world.later(_POLL_SECONDS, _try_to_grant, controller, request)


def _grant(world, controller, request, count):
    capacity = _capacity(world, controller)
    is_full = capacity is not None and len(world.leased.keys() - controller.barred) + count > capacity
    if is_full or world.has_no_hosts_until > world.now:
        return False
    _drop_request(controller, request)
    names = [leases.lease(world).name for _ in range(count)]
    feed(world, controller, ev.HostsAcquired(request, {name: name for name in names}))
    return True


def _drop_request(controller, request):
    controller.requests = {name: count for name, count in controller.requests.items() if name != request}


def _release(world, controller, host):
    """Ranks on a host that cannot be reached live on, with no store."""
    is_in_reach = _answers(world, host.name)
    if process := world.processes.get(host.process):
        if is_in_reach:
            hosts.die(world, process, None)
        process.hosts = ()
    if host.is_dead:
        leases.forget(world, host)
    else:
        fleet_checks.on_taken_out(world, controller, host)
        leases.release(world, host)
    world.later(0.05 if is_in_reach else _KILL_SECONDS, feed, controller, ev.HostReleased(host.name))


# The agents


def _answers(world, name):
    return name in world.nodes and world.are_linked(name, "roster")


def _call(world, controller, names, seconds, then, *args):
    """Call `then` with whether those hosts have all answered in that time."""
    world.later(0.02 + 0.2 * world.random() ** 2, _poll, controller, names, seconds, then, args)


def _poll(world, controller, names, seconds, then, args):
    is_answered = all(_answers(world, name) for name in names)
    if is_answered or seconds <= 0:
        then(world, controller, is_answered, *args)
    else:
        world.later(_POLL_SECONDS, _poll, controller, names, seconds - _POLL_SECONDS, then, args)


def _on_agent_called(world, controller, is_answered, name):
    if is_answered:
        world.leased[name].has_agent = True
        world.leased[name].heard_at = world.now
    feed(world, controller, ev.AgentStarted(name, None if is_answered else "no answer"))


def _on_probe_called(world, controller, is_answered, name):
    if not is_answered:
        return feed(world, controller, ev.HostUnanswered(name))
    host = world.leased[name]
    host.is_unprobed = False
    feed(world, controller, ev.HostProbed(name, "a GPU is gone" if host.is_unsound else None))


def _on_spawn_called(world, controller, is_answered, name):
    failure = None if is_answered else Failure(cause="startup", detail="no answer")
    feed(world, controller, ev.RanksSpawned(name, failure))


def _on_kill_called(world, controller, is_answered, name, host):
    """A process stands for all its ranks, so it dies with the first of them."""
    if not is_answered:
        return feed(world, controller, ev.HostUnanswered(host))
    if process := world.processes.get(name):
        hosts.die(world, process, None)
    world.leased[host].process = None
    feed(world, controller, ev.RanksKilled(host))


# The ranks


def _start_ranks(world, controller, name):
    """Ranks whose host has died since their spawn arrive like any others, and are never heard."""
    names = controller.placed[name]
    fleet_checks.on_start(world, controller, names)
    if all(each in world.nodes for each in names):
        hosts.start_process(world, name, names)
    hosts.announce(world, controller, name, names)


def on_death(world, controller, name, failure):
    """A rank's agent reports its death, unless its host has died too."""
    if failure is not None and all(each in world.nodes for each in controller.placed.get(name, ())):
        for each in controller.placed.get(name, ()):
            if _answers(world, each):  # The driver counts any message of an agent as a sign of life.
                world.leased[each].heard_at = world.now
        feed(world, controller, ev.RankExited(name, failure))


def _forget(world, controller, name, failure):
    """A process that no agent could kill ends itself once it reaches the controller."""
    if name not in controller.machine.entries:
        hosts.announce(world, controller, name, controller.placed[name])
    controller.placed = {other: names for other, names in controller.placed.items() if other != name}
    hosts.tell(world, controller, roster_ev.Gone(name, failure))
    world.later(1.0, hosts.kill_when_in_reach, None, name, None)
    _tick_soon(world, controller)
