"""Keeps the job's processes running, and carries out what the roster decides about them."""

import re
from concurrent.futures import Future

from msgspec.structs import replace

from torchtitan_monarch import net
from torchtitan_monarch.errors import EXIT_BAD_INPUT, EXIT_COMPLETED, EXIT_FAILED
from torchtitan_monarch.ft.protocol.ledger import Member
from torchtitan_monarch.ft.protocol.messages import Message
from torchtitan_monarch.ft.protocol.restart_policy import HostFailures
from torchtitan_monarch.ft.protocol.roster import effects as fx
from torchtitan_monarch.ft.protocol.roster import events as ev
from torchtitan_monarch.ft.protocol.roster import membership
from torchtitan_monarch.ft.protocol.roster.ending import WIND_DOWN_SECONDS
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
from torchtitan_monarch.launcher.controller.assignments import Assignments
from torchtitan_monarch.launcher.controller.context import ControllerContext
from torchtitan_monarch.launcher.controller.epilogue import Epilogue
from torchtitan_monarch.launcher.controller.lighthouse import LighthouseSupervisor
from torchtitan_monarch.launcher.controller.replica_hosts import ReplicaHosts
from torchtitan_monarch.launcher.controller.seeds import SeedWatch
from torchtitan_monarch.launcher.controller.spawners import SpawnerPool
from torchtitan_monarch.launcher.job import Job
from torchtitan_monarch.launcher.processes import describe_signal
from torchtitan_monarch.launcher.schedulers.base import Scheduler
from torchtitan_monarch.store import events

_RECENT_SECONDS = 4.0
_SLOW_HOST_SECONDS = 1800.0


class Fleet:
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
        self._job, self._emit, self._seeds = job, emit, SeedWatch()
        listener = net.listen(host)
        self._server = LinkServer("roster", listener, job.token, loop, self._greet, self._on_message)
        self.roster = RosterHost(rules, self._server, self._emit_with_log, self._carry_out, saved_step, size)
        address, host_record = (
            f"{host}:{listener.getsockname()[1]}",
            HostFailures(job.monarch.max_host_failures),
        )
        self.spawners = SpawnerPool(
            host,
            scheduler.authority_key(),
            job.num_allocations,
            lambda name, report: loop.post(lambda: self._on_mesh_failure(name, report)),
        )
        self._context = ControllerContext(
            job, loop, scheduler, self.spawners, self.roster, address, emit, host_record
        )
        self.lighthouse = LighthouseSupervisor(self._context)
        self._assignments = Assignments(self._context, self._server, self.lighthouse)
        self._epilogue = Epilogue(self._context)
        self._berths: list[ReplicaHosts] = []
        self._slow_hosts: dict[str, float] = {}
        """When each may be used again."""

        self._berth_of: dict[str, ReplicaHosts] = {}

    @property
    def result(self) -> JobResult | None:
        """Set once the job is over, and the replicas that closed it have finished logging."""
        state = self.roster.state
        if self._is_in_epilogue:
            return self._epilogue.result
        if state.result is None or state.now - state.ending_at > WIND_DOWN_SECONDS:
            return state.result
        closers = {entry.name for entry in state.seated if entry.status and entry.status.ending}
        meshes = (berth.mesh for berth in self._berths if berth.mesh and berth.mesh.name in closers)
        return state.result if all(len(mesh.done_ranks) == len(mesh.ranks) for mesh in meshes) else None

    @property
    def _is_in_epilogue(self) -> bool:
        result = self.roster.state.result
        return self._job.workload.has_epilogue and result is not None and result.exit_status == EXIT_COMPLETED

    def ask(self, request: Request) -> Answer:
        """From any thread but the loop's."""
        answer: Future[Answer] = Future()
        capacity = self._context.scheduler.capacity
        self._context.loop.post(lambda: answer.set_result(self.roster.ask(request, capacity())))
        return answer.result()

    def tick(self) -> None:
        berths = self._fit_berths()
        state = self.roster.state
        is_open = state.stop is None and state.ending is None
        heard = [b for b in self._berths if b.hosts and state.now - max(b.hosts.heard_at) < _RECENT_SECONDS]
        spare = len(berths) - state.num_given_up - sum(berth.mesh is not None for berth in berths)
        for berth in self._berths:
            had_mesh = berth.mesh is not None
            berth.tick(wants_mesh=is_open and spare > 0, are_others_heard=heard not in ([], [berth]))
            spare -= berth.mesh is not None and not had_mesh
        self._berth_of = {name: berth for berth in self._berths for name in berth.names}
        given_up = [berth for berth in berths if berth.is_given_up]
        if (usable := len(berths) - len(given_up)) < state.rules.min_replicas and is_open:
            detail = f"{usable} replicas can still start, fewer than min_replica_size. Last error: "
            self.roster.feed(ev.StopAsked(EXIT_FAILED, detail + given_up[-1].last_error))
        self._take_back_slow_hosts(berths)
        self._take_back_retired_hosts()
        self.lighthouse.tick()
        self.roster.decide(self._host_silence)
        if self._is_in_epilogue:
            self._epilogue.tick({berth.mesh.name: berth.mesh for berth in self._berths if berth.mesh})
        self._assignments.tick(self._epilogue.runner)
        self.roster.send_orders()

    def _fit_berths(self) -> list[ReplicaHosts]:
        """Returns those in use: one for each slot and standby, and one for each replica on its way out."""
        state = self.roster.state
        wanted = self._context.num_allocations + sum(
            membership.is_going(state, e) for e in state.entries.values()
        )
        berths = [berth for berth in self._berths if not berth.is_dismissed]
        if len(berths) > wanted:
            members = {name for name, entry in state.entries.items() if entry.member}
            built = {name for name, entry in state.entries.items() if entry.status}
            idle = [berth for berth in berths if members.isdisjoint(berth.names)]
            idle.sort(key=lambda b: (not built.isdisjoint(b.names), b.mesh is not None, b.hosts is not None))
            for berth in idle[: len(berths) - wanted]:
                berth.dismiss()
        self._berths = [berth for berth in self._berths if not berth.is_closed]
        self._berths += [ReplicaHosts(self._context) for _ in range(wanted - len(berths))]
        return [berth for berth in self._berths if not berth.is_dismissed]

    def _vacate(self, berth: ReplicaHosts, is_slow: bool) -> None:
        """Slow hosts stay out for a while. If the job has no others, it is a standby short meanwhile."""
        context = self._context
        for host in berth.hosts.allocation.hosts if is_slow and berth.hosts else ():
            if not context.scheduler.retire(host, context.num_allocations):
                berth.rests_until = context.now + _SLOW_HOST_SECONDS
                return
            self._slow_hosts[host] = context.now + _SLOW_HOST_SECONDS
        berth.dismiss()

    def _take_back_slow_hosts(self, berths: list[ReplicaHosts]) -> None:
        """After their time, or at once if a slot would be empty without them."""
        state = self.roster.state
        is_short = sum(b.hosts is not None and b.rests_until <= state.now for b in berths) < state.size
        for berth in berths if is_short else ():
            berth.rests_until = 0.0
        for host in [host for host, until in self._slow_hosts.items() if is_short or until < state.now]:
            del self._slow_hosts[host]
            self._context.scheduler.reinstate(host)

    def _take_back_retired_hosts(self) -> None:
        """A berth that gets such a host checks it first. A host that an operator has drained stays out."""
        for host in self._context.host_record.take_rested(self._context.now):
            if host not in self.roster.state.drained_hosts:
                self._context.scheduler.reinstate(host)
                self._emit(events.HostReinstatedEvent(host=host))

    def _on_mesh_failure(self, mesh_name: str, report: str) -> None:
        """Only a death counts. Monarch also reports meshes that it could not reach, which may be training."""
        name = mesh_name.partition("-")[0]
        if (found := re.search(r"Killed\(sig=(\d+)", report)) and (berth := self._berth_of.get(name)):
            berth.on_rank_died(name, describe_signal(int(found[1])), None)

    def _greet(self, hello: Hello) -> list[Message]:
        is_agent = hello.name.startswith("hosts")
        if hello.job != self._job.id or not (is_agent or hello.name in self.roster.state.entries):
            return [LinkRefusal(detail="The controller has written this replica off.")]
        return [Welcome(roster=self.roster.state.id), *([] if is_agent else self._assignments.of(hello.name))]

    def _on_message(self, name: str, rank: int, message: Message) -> None:
        berth = self._berth_of.get(name)
        if berth is not None and berth.hosts is not None and name == berth.hosts.name:
            berth.hosts.heard_at[rank] = self._context.now
        match message:
            case RankDied() if berth is not None:
                berth.on_rank_died(message.name, message.detail, message.rank)
            case RankDone() if berth is not None and berth.mesh is not None and berth.mesh.name == name:
                berth.mesh.done_ranks.add(rank)
            case FaultStriking():
                self._assignments.on_striking(name, message)
            case _:
                self.roster.on_message(name, rank, message)

    def _host_silence(self, name: str, rank: int) -> float | None:
        berth = self._berth_of.get(name)
        if berth is None or berth.mesh is None or berth.mesh.name != name:
            return None
        return self._context.now - berth.mesh.hosts.heard_at[berth.mesh.host_index(rank)]

    def _carry_out(self, effect: fx.RosterEffect) -> None:
        match effect:
            case fx.Kill(name, failure) if (
                (berth := self._berth_of.get(name)) and berth.mesh and berth.mesh.name == name
            ):
                if failure.cause == "host_lost":
                    berth.lose_hosts(f"{berth.silent_host} does not answer: {failure.detail}")
                else:
                    berth.end_mesh(failure)
            case fx.BlameHost(name) if berth := self._berth_of.get(name):
                berth.blame(name)
            case fx.ClearHostFailure(name) if berth := self._berth_of.get(name):
                berth.clear_last_failure(name)
            case fx.ReleaseHosts(name, is_slow) if berth := self._berth_of.get(name):
                self._vacate(berth, is_slow)
            case fx.BarHost(host):
                self._slow_hosts.pop(host, None)
                self._context.scheduler.retire(host, 0)
            case fx.ReplaceLighthouse(detail):
                self.lighthouse.replace(detail)

    def _emit_with_log(self, event: events.RunEvent) -> None:
        if isinstance(
            event, events.ReplicaStartedEvent | events.ReplicaFailedEvent | events.ReplicaLeftEvent
        ):
            event = replace(event, log=str(self._job.log_path("", Member(event.replica, event.attempt))))
        self._emit(event)
        if detail := self._seeds.on_event(event):
            self._context.loop.post(lambda: self.roster.feed(ev.StopAsked(EXIT_BAD_INPUT, detail)))
