"""The machine takes in what has become of hosts and ranks, and runs its rules on each tick."""

from typing import assert_never

from msgspec.structs import replace

from torchtitan_monarch.ft.protocol.hosts import events as ev
from torchtitan_monarch.ft.protocol.hosts import losses, pool, ranks
from torchtitan_monarch.ft.protocol.hosts.state import Effects, HostsState
from torchtitan_monarch.ft.protocol.roster import effects as roster_fx


def step(s: HostsState, event: ev.HostsEvent, now: float) -> tuple[HostsState, Effects]:
    """Return the state after one event, and the effects that the driver must carry out, in order.

    `now` is by the roster's clock, which stands still while the controller is paused. News of a lease or of
    ranks may come after the machine has forgotten them, and then changes nothing.
    """
    out: Effects = []
    s = replace(s, now=now)
    match event:
        case ev.HostsTick(roster, silence):
            s = tick(replace(s, roster=roster, silence=silence), out)
        case ev.HostsAcquired(request, hosts):
            s = pool.on_acquired(s, request, hosts, out)
        case ev.AcquireFailed():
            s = pool.on_acquire_failed(s, event, out)
        case ev.AgentStarted(lease, error):
            s = pool.on_agent_started(s, lease, error, out)
        case ev.HostReleased(lease):
            s = replace(s, releasing={each: until for each, until in s.releasing.items() if each != lease})
        case ev.HostLost(lease, why):
            s = pool.on_lost(s, lease, why, out)
        case ev.NoticeGiven(lease):
            if lease in s.hosts:
                s = s.with_host(lease, noticed_at=now)
        case ev.HostUnanswered(lease):
            s = losses.on_unanswered(s, lease, out)
        case ev.HostProbed(lease, fault):
            s = losses.on_probed(s, lease, fault, out)
        case ev.RetireAnswered(order, is_retired):
            s = losses.on_retire_answered(s, order, is_retired, out)
        case ev.RanksSpawned(name, failure):
            s = ranks.on_spawned(s, name, failure, out)
        case ev.RankExited(name, failure):
            s = ranks.on_rank_exited(s, name, failure, out)
        case ev.RanksKilled(lease):
            if lease in s.hosts and s.hosts[lease].phase == "killing":
                s = s.with_host(lease, phase="unchecked")
        case roster_fx.Kill(name, failure):
            s = losses.on_kill(s, name, failure, out)
        case roster_fx.BlameHost(name):
            s = losses.blame(s, name, out)
        case roster_fx.ClearHostFailure(name):
            s = losses.clear_last_failure(s, name)
        case roster_fx.ReleaseHosts(name, is_slow):
            s = losses.on_replica_drained(s, name, is_slow, out)
        case roster_fx.BarHost(host):
            s = losses.bar(s, host, out)
        case _:
            assert_never(event)
    return s, out


def tick(s: HostsState, out: Effects) -> HostsState:
    """Run every rule once. Exits come last, so the roster judges each before its hosts get new ranks."""
    s = losses.watch_hosts(s, out)
    s = ranks.watch_startups(s, out)
    s = pool.fit_to_size(s, out)
    s = pool.give_up_partial_groups(s, out)
    s = pool.fill_vacancies(s, out)
    s = losses.take_hosts_back(s, out)
    s = pool.release_hosts(s, out)
    s = pool.request_hosts(s, out)
    s = ranks.probe_hosts(s, out)
    s = ranks.spawn_and_start(s, out)
    return ranks.kill_and_forget(s, out)
