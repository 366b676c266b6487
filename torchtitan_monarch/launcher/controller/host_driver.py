"""Runs the hosts' machine, and carries out its effects on the scheduler, on Monarch and on the roster."""

import math
import re
from collections import deque
from concurrent.futures import Future
from functools import partial
from typing import assert_never

from msgspec.structs import replace

from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.protocol.hosts import effects as fx
from torchtitan_monarch.ft.protocol.hosts import events as ev
from torchtitan_monarch.ft.protocol.hosts import machine, view
from torchtitan_monarch.ft.protocol.hosts.state import HostRules, HostsState
from torchtitan_monarch.ft.protocol.messages import Failure, Message
from torchtitan_monarch.ft.protocol.roster import events as roster_ev
from torchtitan_monarch.ft.protocol.roster.effects import RecordEvent
from torchtitan_monarch.ft.roster.link.wire import RankDied
from torchtitan_monarch.launcher import processes
from torchtitan_monarch.launcher.controller.context import ControllerContext
from torchtitan_monarch.launcher.controller.meshes import HostAgent, HostRanks, ReplicaRanks
from torchtitan_monarch.launcher.host.copy_store import store_name
from torchtitan_monarch.launcher.job import Job
from torchtitan_monarch.launcher.schedulers.base import LeasedHost
from torchtitan_monarch.rocm import DeviceFault, ReleaseWatch
from torchtitan_monarch.store import events

_MAX_STACKS = 4
_MISSED_AGENT_SECONDS = 5.0


class HostDriver:
    """The driver holds the handles on hosts and ranks, and decides nothing about them.

    Every method runs on the controller's loop. An effect that waits runs on a thread of its own, and its
    outcome comes back to the loop as an event.
    """

    def __init__(self, context: ControllerContext) -> None:
        self._context = context
        self._state = HostsState(rules=_rules_of(context.job))
        self._agents: dict[str, HostAgent] = {}
        self._ranks: dict[str, ReplicaRanks] = {}
        self._events: deque[ev.HostsEvent] = deque()
        self._is_tick_due = False

    # The machine.

    def tick(self) -> None:
        """Ask the scheduler about each host, and let the machine decide."""
        context = self._context
        for lease, agent in list(self._agents.items()):
            if why := context.scheduler.why_lost(agent.leased):
                self.feed(ev.HostLost(lease, why))
            elif agent.leased.has_notice and not self._state.hosts[lease].has_notice:
                self.feed(ev.NoticeGiven(lease))
            else:
                self._keep_agent_running(agent)
        heard = {lease: agent.heard_at for lease, agent in self._agents.items() if agent.heard_at is not None}
        silence = {lease: context.now - heard_at for lease, heard_at in heard.items()}
        self._is_tick_due = False
        self.feed(ev.HostsTick(view.view_of_roster(context.roster.state), silence))

    def feed(self, event: ev.HostsEvent) -> None:
        """Run the machine on an event. An event that comes of an effect waits for the other effects."""
        self._events.append(event)
        if len(self._events) > 1:
            return
        while self._events:
            event = self._events[0]
            self._state, effects = machine.step(self._state, event, self._context.now)
            for effect in effects:
                self._carry_out(effect)
            self._events.popleft()
            if not isinstance(event, ev.HostsTick):
                self._tick_soon()

    def _tick_soon(self) -> None:
        """A restart has several steps, and none of them should wait for the loop's next tick."""
        if not self._is_tick_due:
            self._is_tick_due = True
            self._context.loop.post(lambda: self.tick() if self._is_tick_due else None)

    def _carry_out(self, effect: fx.HostsEffect) -> None:
        context = self._context
        match effect:
            case fx.AcquireHosts(request, count):
                acquire = partial(context.scheduler.acquire, request, count)
                context.loop.offload(acquire, partial(self._on_acquired, request))
            case fx.CancelRequest(request):
                context.scheduler.cancel(request)
            case fx.ReleaseHost(lease, is_surplus):
                self._release(self._agents.pop(lease), is_surplus=is_surplus)
            case fx.RetireHost(host, num_hosts_needed):
                self.feed(ev.RetireAnswered(effect, context.scheduler.retire(host, num_hosts_needed)))
            case fx.ReinstateHost(host):
                context.scheduler.reinstate(host)
            case fx.StartAgent(lease):
                agent = self._agents[lease]
                context.loop.offload(agent.start, partial(self._on_agent_started, agent))
            case fx.ProbeHost(lease):
                self._probe(self._agents[lease], None)
            case fx.SpawnRanks(name, leases):
                self._spawn(name, [self._agents[lease] for lease in leases])
            case fx.StartRanks(name):
                self._add_to_roster(self._ranks[name])
                self._ranks[name].start()
            case fx.KillRanks(name, lease, dumps_stacks):
                ranks = self._ranks[name]
                kill = partial(ranks.by_lease[lease].kill, dumps_stacks=dumps_stacks)
                context.loop.offload(kill, partial(self._on_killed, ranks, lease))
            case fx.NoteDeath(name, failure):
                self._ranks[name].is_dying = True
                context.roster.note_death(name, failure)
            case fx.ForgetRanks(name, failure):
                self._forget(self._ranks.pop(name), failure)
            case fx.StopJob(exit_status, detail):
                context.roster.feed(roster_ev.StopAsked(exit_status, detail))
            case RecordEvent(event):
                context.emit(event)
            case _:
                assert_never(effect)

    # What the rest of the controller asks, and passes on.

    def facts_for_roster(self) -> roster_ev.RosterTick:
        return view.facts_for_roster(self._state)

    def supply(self) -> roster_ev.HostSupply:
        return view.supply_of(self._state, self._context.scheduler.capacity())

    def live_ranks(self) -> dict[str, ReplicaRanks]:
        return {name: ranks for name, ranks in self._ranks.items() if not ranks.is_dying}

    def host_silence(self, name: str, rank: int) -> float | None:
        """Return how long the agent on a rank's host has been silent, to tell a hang from a lost host."""
        ranks = self._ranks.get(name)
        heard_at = ranks.agent_of(rank).heard_at if ranks and not ranks.is_dying else None
        return None if heard_at is None else self._context.now - heard_at

    def lose_a_spare(self) -> None:
        """Carry out the [chaos] fault `spare_loss`, if a spare host is ready."""
        spares = [lease for lease in self._state.spares or () if lease in self._agents]
        if spares:
            self._agents[spares[0]].lose_host()

    def is_agent(self, name: str) -> bool:
        return name in self._agents

    def on_agent_message(self, lease: str, message: Message) -> None:
        agent = self._agents[lease]
        if agent.heard_at is not None:
            agent.heard_at = self._context.now
            agent.missed_at = None
        if isinstance(message, RankDied):
            failure = Failure(cause="signal", detail=message.detail, rank=message.rank)
            self.feed(ev.RankExited(message.name, failure))

    def on_rank_done(self, name: str, rank: int) -> None:
        if name in self._ranks:
            self._ranks[name].done_ranks.add(rank)

    def on_mesh_failure(self, mesh_name: str, report: str) -> None:
        """Act only on a death. Monarch also reports meshes that it could not reach, which may be training."""
        killed = re.search(r"Killed\(sig=(\d+)", report)
        if killed:
            failure = Failure(cause="signal", detail=processes.describe_signal(int(killed[1])))
            self.feed(ev.RankExited(HostRanks.replica_of(mesh_name), failure))

    # Hosts.

    def _on_acquired(self, request: str, acquired: Future[list[LeasedHost]]) -> None:
        context = self._context
        error = acquired.exception()
        if error is not None:
            self.feed(ev.AcquireFailed(request, str(error), is_hopeless=isinstance(error, ConfigError)))
            return
        for leased in acquired.result():
            self._agents[leased.name] = HostAgent(leased, context.spawners, context.job, context.address)
        self.feed(ev.HostsAcquired(request, {leased.name: leased.host for leased in acquired.result()}))

    def _on_agent_started(self, agent: HostAgent, started: Future[None]) -> None:
        self._stop_if_released(agent)
        error = started.exception()
        if error is None:
            agent.heard_at = self._context.now
        self.feed(ev.AgentStarted(agent.leased.name, None if error is None else str(error)))

    def _keep_agent_running(self, agent: HostAgent) -> None:
        """Replace an agent that is silent while its host's store reports, or no rank's death would be seen.

        There is one try for each silence. If that fails, the machine deals with a silent host.
        """
        context = self._context
        store = context.roster.state.memory.stores.get(store_name(agent.leased.name))
        if store is None or agent.heard_at is None or store.heard_at <= agent.heard_at:
            return
        if agent.missed_at is None:
            agent.missed_at = store.heard_at
        elif store.heard_at - agent.missed_at > _MISSED_AGENT_SECONDS:
            agent.missed_at = math.inf
            context.loop.offload(agent.restart, partial(self._on_agent_restarted, agent))

    def _on_agent_restarted(self, agent: HostAgent, restarted: Future[None]) -> None:
        self._stop_if_released(agent)
        agent.watch_again()
        error = restarted.exception()
        outcome = "has been replaced" if error is None else f"cannot be replaced: {error}"
        detail = f"The agent on {agent.leased.host} has died or is frozen, and {outcome}."
        self._context.emit(events.WarningEvent(detail=detail))

    def _stop_if_released(self, agent: HostAgent) -> None:
        """A thread may have started an agent after its host's release."""
        if agent.leased.name not in self._agents:
            agent.stop()

    def _probe(self, agent: HostAgent, watch: ReleaseWatch | None) -> None:
        """`watch` follows the memory that earlier probes have found to be held."""
        context = self._context
        lease = agent.leased.name

        def on_probed(probed: Future[DeviceFault | None]) -> None:
            if probed.exception() is not None:
                self.feed(ev.HostUnanswered(lease))
                return
            fault = probed.result()
            held = watch or ReleaseWatch()
            if fault and lease in self._agents and held.is_worth_waiting(fault.held_bytes, context.now):
                if watch is None:
                    detail = f"Waiting for {agent.leased.host} to free its GPUs: {fault.detail}."
                    context.emit(events.NoteEvent(detail=detail))
                self._probe(agent, held)
            else:
                self.feed(ev.HostProbed(lease, fault.detail if fault else None))

        context.loop.offload(agent.check, on_probed)

    def _release(self, agent: HostAgent, *, is_surplus: bool) -> None:
        context = self._context
        leased = agent.leased
        leased.is_surplus = is_surplus
        agent.stop()
        context.roster.dismiss(leased.name)
        context.roster.remove_store(store_name(leased.name))

        def on_released(released: Future[None]) -> None:
            error = released.exception()
            if error is not None:
                context.emit(events.WarningEvent(detail=f"Could not give {leased.host} back: {error!r}"))
            self.feed(ev.HostReleased(leased.name))

        context.loop.offload(lambda: context.scheduler.release(leased), on_released)

    # Ranks.

    def _spawn(self, name: str, agents: list[HostAgent]) -> None:
        context = self._context
        ranks = ReplicaRanks(name, agents, context.spawners, context.job.monarch.procs_per_host)
        self._ranks[name] = ranks
        pending = set(ranks.by_lease.values())

        def on_spawned(host: HostRanks, spawned: Future[None]) -> None:
            pending.remove(host)
            error = spawned.exception()
            if name not in self._ranks:
                host.stop()
                self._stop_if_released(host.agent)
            elif error is not None:
                cause = "config" if isinstance(error, ConfigError) else "startup"
                self.feed(
                    ev.RanksSpawned(name, Failure(cause=cause, detail=str(error), rank=host.first_rank))
                )
            elif not pending:
                self.feed(ev.RanksSpawned(name))

        for host in ranks.by_lease.values():
            spawn = partial(host.spawn, context.job, context.roster.rules, context.address)
            context.loop.offload(spawn, partial(on_spawned, host))

    def _add_to_roster(self, ranks: ReplicaRanks) -> None:
        location: events.ProcessFields = {
            "pids": [process.pid for process in ranks.processes],
            "hosts": [agent.leased.host for agent in ranks.agents],
            "log": str(self._context.job.log_path(ranks.name, None)),
        }
        self._context.roster.add(roster_ev.Arrived(ranks.name, location), ranks.num_ranks)

    def _on_killed(self, ranks: ReplicaRanks, lease: str, stacks: Future[dict[int, str]]) -> None:
        if stacks.exception() is not None:
            self.feed(ev.HostUnanswered(lease))
        else:
            ranks.stacks |= stacks.result()
            self.feed(ev.RanksKilled(lease))

    def _forget(self, ranks: ReplicaRanks, failure: Failure) -> None:
        roster = self._context.roster
        for host in ranks.by_lease.values():
            host.stop()
        if ranks.name not in roster.state.entries:
            self._add_to_roster(ranks)
        if failure.cause in ("signal", "hang", "startup"):
            failure = _with_stacks(failure, ranks.stacks)
        roster.remove(ranks.name, failure)
        self._tick_soon()


def _with_stacks(failure: Failure, stacks: dict[int, str]) -> Failure:
    """Add a few ranks' stacks to a failure's detail, beginning with the rank at fault."""
    ranks = [rank for rank, stack in stacks.items() if stack]
    ranks.sort(key=lambda rank: (rank != failure.rank, rank))
    detail = "it crashed" if ranks and failure.detail == processes.UNKNOWN_END else failure.detail
    for rank in ranks[:_MAX_STACKS]:
        detail += f"\n\nrank {rank}:\n{stacks[rank]}"
    return replace(failure, detail=detail)


def _rules_of(job: Job) -> HostRules:
    monarch = job.monarch
    return HostRules(
        hosts_per_replica=monarch.hosts_per_replica,
        procs_per_host=monarch.procs_per_host,
        min_replicas=job.fault_tolerance.min_replica_size,
        num_standbys=monarch.num_standbys,
        num_spare_hosts=job.num_spare_hosts,
        max_restarts=monarch.max_restarts,
        backoff_seconds=monarch.restart_backoff_seconds,
        max_host_failures=monarch.max_host_failures,
        startup_seconds=monarch.startup_timeout_seconds,
        outage_seconds=job.fault_tolerance.outage_timeout_seconds,
    )
