"""Keeps the job's processes running, and carries out what the roster decides about them.

The roster knows replicas only by name, and a `ReplicaHosts` knows only its own processes. The fleet passes
messages and effects between the two, and keeps as many `ReplicaHosts` as the job's size needs.
"""

import re
from concurrent.futures import Future
from typing import assert_never

from msgspec.structs import replace

from torchtitan_monarch import net
from torchtitan_monarch.errors import EXIT_BAD_INPUT, EXIT_COMPLETED, EXIT_FAILED
from torchtitan_monarch.ft.protocol.ledger import Member
from torchtitan_monarch.ft.protocol.messages import Message
from torchtitan_monarch.ft.protocol.restart_policy import HostFailures
from torchtitan_monarch.ft.protocol.roster import effects as fx
from torchtitan_monarch.ft.protocol.roster import events as ev
from torchtitan_monarch.ft.protocol.roster import membership
from torchtitan_monarch.ft.protocol.roster.lifecycle import WIND_DOWN_SECONDS
from torchtitan_monarch.ft.protocol.roster.requests import Answer, Request
from torchtitan_monarch.ft.protocol.roster.state import JobResult
from torchtitan_monarch.ft.protocol.rules import Rules
from torchtitan_monarch.ft.roster.event_loop import EventLoop
from torchtitan_monarch.ft.roster.host import RosterHost
from torchtitan_monarch.ft.roster.link.server import LinkServer
from torchtitan_monarch.ft.roster.link.wire import (
    FaultStriking,
    Hello,
    LinkRefusal,
    RankDied,
    RankDone,
    Welcome,
)
from torchtitan_monarch.launcher.controller.assignments import AssignmentSender, Epilogue
from torchtitan_monarch.launcher.controller.context import ControllerContext
from torchtitan_monarch.launcher.controller.lighthouse import LighthouseSupervisor
from torchtitan_monarch.launcher.controller.meshes import RankMesh
from torchtitan_monarch.launcher.controller.replica_hosts import ReplicaHosts
from torchtitan_monarch.launcher.controller.spawners import SpawnerPool
from torchtitan_monarch.launcher.job import Job
from torchtitan_monarch.launcher.processes import describe_signal
from torchtitan_monarch.launcher.schedulers.base import Scheduler
from torchtitan_monarch.store import events

_RECENT_SECONDS = 4.0
_SLOW_HOST_SECONDS = 1800.0
_DIFFERENT_SEEDS = (
    "The replicas began with different weights. Build the model from the same seed in every process, "
    "and not from the time, the host or the pid."
)


class Fleet:
    """Holds the roster, the Lighthouse, and a `ReplicaHosts` for each replica and standby.

    Only `ask` is for other threads. All else runs on the controller's loop.
    """

    def __init__(
        self,
        job: Job,
        rules: Rules,
        loop: EventLoop,
        scheduler: Scheduler,
        host: str,
        emit: events.EventSink,
        saved_step: int | None,
        size: int,
    ) -> None:
        self._job = job
        self._emit = emit
        self._seeds = _SeedWatch()
        listener = net.listen(host)
        server = LinkServer("roster", listener, job.token, loop, self._greet, self._on_message)
        self.roster = RosterHost(rules, server, self._emit_with_log, self._carry_out, saved_step, size)
        spawners = SpawnerPool(
            host,
            scheduler.authority_key(),
            job.num_allocations,
            lambda name, report: loop.post(lambda: self._on_mesh_failure(name, report)),
        )
        self._context = ControllerContext(
            job=job,
            loop=loop,
            scheduler=scheduler,
            spawners=spawners,
            roster=self.roster,
            address=f"{host}:{listener.getsockname()[1]}",
            emit=emit,
            host_failures=HostFailures(job.monarch.max_host_failures),
        )
        self._lighthouse = LighthouseSupervisor(self._context)
        self._assignments = AssignmentSender(self._context, server, self._lighthouse)
        self._epilogue = Epilogue(self._context)
        self._replicas: list[ReplicaHosts] = []
        self._replica_of: dict[str, ReplicaHosts] = {}
        """The owner of each mesh, by the mesh's name, as of the last tick."""

        self._slow_hosts: dict[str, float] = {}
        """When each slow host may be used again."""

    @property
    def result(self) -> JobResult | None:
        """The job's result, once the job is over and the replicas that closed it have finished logging."""
        state = self.roster.state
        if self._is_in_epilogue:
            return self._epilogue.result
        if state.ending is None or state.result is None:
            return state.result
        if state.now - state.ending.began_at > WIND_DOWN_SECONDS:
            return state.result
        closers = {entry.name for entry in state.seated if entry.status and entry.status.ending}
        meshes = [mesh for name, mesh in self._rank_meshes().items() if name in closers]
        return state.result if all(len(mesh.done_ranks) == len(mesh.ranks) for mesh in meshes) else None

    @property
    def _is_in_epilogue(self) -> bool:
        result = self.roster.state.result
        return self._job.workload.has_epilogue and result is not None and result.exit_status == EXIT_COMPLETED

    def ask(self, request: Request) -> Answer:
        """Pass an operator's request to the roster, from any thread but the loop's, and return its answer."""
        answer: Future[Answer] = Future()
        capacity = self._context.scheduler.capacity()
        if capacity is not None:
            capacity //= self._job.monarch.hosts_per_replica
        self._context.loop.post(lambda: answer.set_result(self.roster.ask(request, capacity)))
        return answer.result()

    def tick(self) -> None:
        """Take the next step for every replica, let the roster decide, and send what has changed."""
        in_use = self._fit_to_size()
        state = self.roster.state
        is_open = state.stop is None and state.ending is None
        self._tick_replicas(in_use, is_open=is_open)
        if is_open:
            self._stop_if_too_few_can_start(in_use)
        self._take_back_slow_hosts(in_use)
        self._take_back_retired_hosts()
        self._lighthouse.tick()
        self.roster.decide(self._host_silence)
        if self._is_in_epilogue:
            self._epilogue.tick(self._rank_meshes())
        self._assignments.tick(self._epilogue.runner)
        self.roster.send_orders()

    def close(self) -> None:
        """End the Lighthouse and Monarch's processes. The scheduler ends the ranks."""
        self._lighthouse.kill()
        self._context.spawners.close()

    def _rank_meshes(self) -> dict[str, RankMesh]:
        return {replica.mesh.name: replica.mesh for replica in self._replicas if replica.mesh}

    def _fit_to_size(self) -> list[ReplicaHosts]:
        """Add or dismiss `ReplicaHosts`, and return those in use.

        The job needs one for each slot and standby, and another for each replica on its way out.
        """
        state = self.roster.state
        going = [entry for entry in state.entries.values() if membership.is_going(state, entry)]
        num_wanted = self._context.num_allocations + len(going)
        in_use = [replica for replica in self._replicas if not replica.is_dismissed]
        if len(in_use) > num_wanted:
            for replica in self._least_useful_first(in_use)[: len(in_use) - num_wanted]:
                replica.dismiss()
        self._replicas = [replica for replica in self._replicas if not replica.is_closed]
        self._replicas += [ReplicaHosts(self._context) for _ in range(num_wanted - len(in_use))]
        return [replica for replica in self._replicas if not replica.is_dismissed]

    def _least_useful_first(self, replicas: list[ReplicaHosts]) -> list[ReplicaHosts]:
        """Return the replicas that hold no slot, beginning with the furthest from being able to train."""
        entries = self.roster.state.entries
        members = {name for name, entry in entries.items() if entry.member}
        built = {name for name, entry in entries.items() if entry.status}

        def progress(replica: ReplicaHosts) -> tuple[bool, bool, bool]:
            is_built = not built.isdisjoint(replica.names)
            return is_built, replica.mesh is not None, replica.agents is not None

        return sorted((replica for replica in replicas if members.isdisjoint(replica.names)), key=progress)

    def _tick_replicas(self, in_use: list[ReplicaHosts], *, is_open: bool) -> None:
        """Tick each replica. A slot that the roster has given up gets no new ranks."""
        state = self.roster.state
        heard = [
            replica
            for replica in self._replicas
            if replica.agents and state.now - max(replica.agents.heard_at) < _RECENT_SECONDS
        ]
        running = [replica for replica in in_use if replica.mesh is not None]
        num_to_start = len(in_use) - state.num_given_up - len(running)
        for replica in self._replicas:
            had_mesh = replica.mesh is not None
            are_others_heard = any(other is not replica for other in heard)
            replica.tick(wants_mesh=is_open and num_to_start > 0, are_others_heard=are_others_heard)
            if replica.mesh is not None and not had_mesh:
                num_to_start -= 1
        self._replica_of = {name: replica for replica in self._replicas for name in replica.names}

    def _stop_if_too_few_can_start(self, in_use: list[ReplicaHosts]) -> None:
        given_up = [replica for replica in in_use if replica.is_given_up]
        num_usable = len(in_use) - len(given_up)
        if num_usable < self.roster.state.rules.min_replicas:
            detail = f"{num_usable} replicas can still start, fewer than min_replica_size. Last error: "
            self.roster.feed(ev.StopAsked(EXIT_FAILED, detail + given_up[-1].last_error))

    def _release_hosts(self, replica: ReplicaHosts, is_slow: bool) -> None:
        """Give up a drained replica's hosts. Slow hosts stay out of the job for a while.

        If the scheduler has no others, the replica keeps its hosts idle, and the job is a standby short.
        """
        context = self._context
        if is_slow and replica.agents:
            for host in replica.agents.allocation.hosts:
                if not context.scheduler.retire(host, context.num_allocations * len(replica.agents.heard_at)):
                    replica.rest_until(context.now + _SLOW_HOST_SECONDS)
                    return
                self._slow_hosts[host] = context.now + _SLOW_HOST_SECONDS
        replica.dismiss()

    def _take_back_slow_hosts(self, in_use: list[ReplicaHosts]) -> None:
        """Use slow hosts again after their time, or at once if a slot would be empty without them."""
        state = self.roster.state
        usable = [replica for replica in in_use if replica.agents is not None and not replica.is_resting]
        is_short = len(usable) < state.size
        if is_short:
            for replica in in_use:
                replica.rest_until(0.0)
        for host, until in list(self._slow_hosts.items()):
            if is_short or until < state.now:
                del self._slow_hosts[host]
                self._context.scheduler.reinstate(host)

    def _take_back_retired_hosts(self) -> None:
        """Use retired hosts again after their time, unless an operator has drained them.

        A replica that gets such a host checks it first.
        """
        for host in self._context.host_failures.take_rested(self._context.now):
            if host not in self.roster.state.drained_hosts:
                self._context.scheduler.reinstate(host)
                self._emit(events.HostReinstatedEvent(host=host))

    def _on_mesh_failure(self, mesh_name: str, report: str) -> None:
        """Act only on a death. Monarch also reports meshes that it could not reach, which may be training."""
        name = mesh_name.partition("-")[0]
        killed = re.search(r"Killed\(sig=(\d+)", report)
        replica = self._replica_of.get(name)
        if killed and replica:
            replica.on_rank_died(name, describe_signal(int(killed[1])), None)

    def _greet(self, hello: Hello) -> list[Message]:
        """Return the first messages for an agent or a rank that has connected."""
        is_agent = hello.name.startswith("hosts")
        is_known = is_agent or hello.name in self.roster.state.entries
        if hello.job != self._job.id or not is_known:
            return [LinkRefusal(detail="The controller has written this replica off.")]
        welcome = Welcome(roster=self.roster.state.id)
        return [welcome] if is_agent else [welcome, *self._assignments.last_sent(hello.name)]

    def _on_message(self, name: str, rank: int, message: Message) -> None:
        """Handle what concerns the launcher, and pass the rest to the roster."""
        replica = self._replica_of.get(name)
        if replica is not None and replica.agents is not None and name == replica.agents.name:
            replica.agents.heard_at[rank] = self._context.now
        mesh = self._running_mesh(name)
        match message:
            case RankDied() if replica is not None:
                replica.on_rank_died(message.name, message.detail, message.rank)
            case RankDone() if mesh is not None:
                mesh.done_ranks.add(rank)
            case FaultStriking():
                self._assignments.on_striking(name, message)
            case _:
                self.roster.on_message(name, rank, message)

    def _running_mesh(self, name: str) -> RankMesh | None:
        """Return the mesh of ranks with that name, unless it has ended or is being killed."""
        replica = self._replica_of.get(name)
        if replica is None or replica.mesh is None or replica.mesh.name != name:
            return None
        return replica.mesh

    def _host_silence(self, name: str, rank: int) -> float | None:
        """Return how long the agent on a rank's host has been silent, to tell a hang from a lost host."""
        mesh = self._running_mesh(name)
        if mesh is None:
            return None
        return self._context.now - mesh.agents.heard_at[mesh.host_index(rank)]

    def _carry_out(self, effect: fx.LauncherEffect) -> None:
        match effect:
            case fx.Kill(name, failure):
                if self._running_mesh(name):
                    self._replica_of[name].kill(failure)
            case fx.BlameHost(name):
                if replica := self._replica_of.get(name):
                    replica.blame(name)
            case fx.ClearHostFailure(name):
                if replica := self._replica_of.get(name):
                    replica.clear_last_failure(name)
            case fx.ReleaseHosts(name, is_slow):
                if replica := self._replica_of.get(name):
                    self._release_hosts(replica, is_slow)
            case fx.BarHost(host):
                self._slow_hosts.pop(host, None)
                self._context.scheduler.retire(host, 0)
            case fx.ReplaceLighthouse(detail):
                self._lighthouse.replace(detail)
            case _:
                assert_never(effect)

    def _emit_with_log(self, event: events.RunEvent) -> None:
        """Record an event of the roster's, with the name that the replica's log has under its slot."""
        if isinstance(
            event, events.ReplicaStartedEvent | events.ReplicaFailedEvent | events.ReplicaLeftEvent
        ):
            event = replace(event, log=str(self._job.log_path("", Member(event.replica, event.attempt))))
        self._emit(event)
        if detail := self._seeds.on_event(event):
            self._context.loop.post(lambda: self.roster.feed(ev.StopAsked(EXIT_BAD_INPUT, detail)))


class _SeedWatch:
    """Notices replicas that begin from different weights, which no restart can bring to agree."""

    def __init__(self) -> None:
        self._digests: set[object] = set()

    def on_event(self, event: events.RunEvent) -> str | None:
        """Say why the job must stop, if it must. Where there is a majority, the rest heal from it instead."""
        if isinstance(event, events.RestoredEvent) and event.path is None and not event.is_from_memory:
            self._digests.add(event.digest)
        elif isinstance(event, events.CommitEvent):
            self._digests.clear()
        has_no_majority = isinstance(event, events.ReplicaFailedEvent) and event.cause == "no_majority"
        return _DIFFERENT_SEEDS if has_no_majority and len(self._digests) > 1 else None
