"""Connects the roster to the job's processes.

The roster knows replicas only by name, and the hosts' machine knows nothing of training. The fleet ticks
both, and passes each link's messages and each of the roster's effects to the part that they concern.
"""

from concurrent.futures import Future

from msgspec.structs import replace

from torchtitan_monarch import net
from torchtitan_monarch.errors import EXIT_BAD_INPUT, EXIT_COMPLETED
from torchtitan_monarch.ft.protocol.ledger import Member
from torchtitan_monarch.ft.protocol.messages import Message
from torchtitan_monarch.ft.protocol.roster import effects as fx
from torchtitan_monarch.ft.protocol.roster import events as ev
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
    RankDone,
    Welcome,
)
from torchtitan_monarch.ft.roster.safeguards import SafeguardMonitor
from torchtitan_monarch.launcher.controller.assignments import AssignmentSender, Epilogue
from torchtitan_monarch.launcher.controller.context import ControllerContext
from torchtitan_monarch.launcher.controller.host_driver import HostDriver
from torchtitan_monarch.launcher.controller.lighthouse import LighthouseSupervisor
from torchtitan_monarch.launcher.controller.spawners import SpawnerPool
from torchtitan_monarch.launcher.job import Job
from torchtitan_monarch.launcher.schedulers.base import Scheduler
from torchtitan_monarch.store import events

_DIFFERENT_SEEDS = (
    "The replicas began with different weights. Build the model from the same seed in every process, "
    "and not from the time, the host or the pid."
)


class Fleet:
    """Holds the roster, the Lighthouse, and the driver of the hosts' machine.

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
            job,
            lambda name, report: loop.post(lambda: self._hosts.on_mesh_failure(name, report)),
        )
        self._context = ControllerContext(
            job=job,
            loop=loop,
            scheduler=scheduler,
            spawners=spawners,
            roster=self.roster,
            address=f"{host}:{listener.getsockname()[1]}",
            emit=emit,
        )
        self._lighthouse = LighthouseSupervisor(self._context)
        self._hosts = HostDriver(self._context)
        self._assignments = AssignmentSender(self._context, server, self._lighthouse, self._hosts)
        self._epilogue = Epilogue(self._context)
        self._safeguards = SafeguardMonitor(
            "local" if job.monarch.scheduler == "local" else "cluster",
            emit,
            has_idle_hosts=bool(job.num_spare_hosts or job.monarch.num_standbys),
        )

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
        closing = [ranks for name, ranks in self._hosts.live_ranks().items() if name in closers]
        return state.result if all(len(each.done_ranks) == each.num_ranks for each in closing) else None

    @property
    def _is_in_epilogue(self) -> bool:
        result = self.roster.state.result
        return self._job.workload.has_epilogue and result is not None and result.exit_status == EXIT_COMPLETED

    def ask(self, request: Request) -> Answer:
        """Pass an operator's request to the roster, from any thread but the loop's, and return its answer."""
        answer: Future[Answer] = Future()
        self._context.loop.post(lambda: answer.set_result(self.roster.ask(request, self._hosts.supply())))
        return answer.result()

    def tick(self) -> None:
        """Let the hosts' machine and then the roster decide, and send what has changed."""
        self._hosts.tick()
        self._lighthouse.tick()
        self.roster.decide(self._hosts.host_silence, self._hosts.facts_for_roster())
        self._safeguards.watch(self.roster.state)
        if self._is_in_epilogue:
            self._epilogue.tick(self._hosts.live_ranks())
        self._assignments.tick(self._epilogue.runner)
        self.roster.send_orders()

    def close(self) -> None:
        """End the Lighthouse and Monarch's processes. The scheduler ends the ranks."""
        self._lighthouse.kill()
        self._context.spawners.close()

    def _greet(self, hello: Hello) -> list[Message]:
        """Return the first messages for an agent, a copy store or a rank that has connected."""
        is_host = hello.is_store or self._hosts.is_agent(hello.name)
        is_known = is_host or hello.name in self.roster.state.entries
        if hello.job != self._job.id or not is_known:
            return [LinkRefusal(detail="The controller has written this replica off.")]
        welcome = Welcome(roster=self.roster.state.id)
        return [welcome] if is_host else [welcome, *self._assignments.last_sent(hello.name)]

    def _on_message(self, name: str, rank: int, message: Message) -> None:
        """Handle what concerns the launcher, and pass the rest to the roster."""
        if self._hosts.is_agent(name):
            self._hosts.on_agent_message(name, message)
        elif isinstance(message, RankDone):
            self._hosts.on_rank_done(name, rank)
        elif isinstance(message, FaultStriking):
            self._assignments.on_striking(name, message)
        else:
            self.roster.on_message(name, rank, message)

    def _carry_out(self, effect: fx.LauncherEffect) -> None:
        if isinstance(effect, fx.ReplaceLighthouse):
            self._lighthouse.replace(effect.detail)
        else:
            self._hosts.feed(effect)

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
