"""The controller's handles on Monarch meshes. The methods that wait are called off its loop."""

import contextlib
import queue
import threading
import time
from dataclasses import dataclass, field
from typing import Any

from monarch.actor import context, this_host

from torchtitan_monarch.adapters.titan.shims import private
from torchtitan_monarch.launcher import processes
from torchtitan_monarch.launcher.controller.watchdog import Pulse
from torchtitan_monarch.launcher.host import rank_main
from torchtitan_monarch.launcher.host.agent import AgentActor, LighthouseActor
from torchtitan_monarch.launcher.job import Job
from torchtitan_monarch.launcher.messages import Orders, ProcessId
from torchtitan_monarch.launcher.rank.actor import WorkerActor
from torchtitan_monarch.launcher.schedulers.base import Allocation
from torchtitan_monarch.supervision import Holding, Member

_SPAWN_TIMEOUT_SECONDS = 120.0
_AGENT_TIMEOUT_SECONDS = 10.0
_CHECK_TIMEOUT_SECONDS = 90.0
_STOP_TIMEOUT_SECONDS = 10.0


class _Undertaker:
    """Lets Monarch forget meshes whose processes are already dead. Nobody waits for it.

    It has one thread, because a stop that times out on a lost host leaks a pipe for each thread that tries.
    """

    def __init__(self) -> None:
        self._meshes: queue.SimpleQueue[tuple[Any, Any]] = queue.SimpleQueue()
        threading.Thread(target=self._run, name="undertaker", daemon=True).start()

    def stop(self, hosts: Any, procs: Any) -> None:
        if procs is not None:
            self._meshes.put((hosts, procs))

    def _run(self) -> None:
        while True:
            hosts, procs = self._meshes.get()
            with contextlib.suppress(Exception):
                procs.stop().get(timeout=_STOP_TIMEOUT_SECONDS)
            private.forget_proc_mesh(context().actor_instance, hosts, procs)


_stop = _Undertaker().stop


class Hosts:
    """An allocation, with an agent on each of its hosts."""

    def __init__(self, allocation: Allocation, reports: Any) -> None:
        self.allocation = allocation
        self.name = allocation.name
        self._procs = allocation.mesh.spawn_procs(name=self.name)
        self._agents = self._procs.spawn(self.name, AgentActor, self.name, reports)
        self._agents.initialized.get(timeout=_SPAWN_TIMEOUT_SECONDS)
        self.heard_at = [time.monotonic()] * len(allocation.hosts)

    def watch(self, worker: str, ranks: list[ProcessId]) -> None:
        with contextlib.suppress(Exception):  # Hosts that have just died refuse, and their silence tells.
            self._agents.watch.broadcast(worker, self._by_host(ranks))

    def put_down(self, ranks: list[ProcessId], *, dump_stacks: bool) -> list[str]:
        """Each rank's stacks. Raises if a host does not answer."""
        call = self._agents.put_down.call(self._by_host(ranks), dump_stacks)
        return [stack for stacks in call.get(timeout=_AGENT_TIMEOUT_SECONDS).values() for stack in stacks]

    def check(self) -> dict[str, str]:
        """The hosts that are unfit for a restart, and why."""
        replies = self._agents.check.call(self.allocation.placement).get(timeout=_CHECK_TIMEOUT_SECONDS)
        return {
            host: problem
            for host, problem in zip(self.allocation.hosts, replies.values(), strict=True)
            if problem
        }

    def stop(self) -> None:
        _stop(self.allocation.mesh, self._procs)

    def _by_host(self, ranks: list[ProcessId]) -> list[list[ProcessId]]:
        num_hosts = len(self.allocation.hosts)
        per_host = len(ranks) // num_hosts
        return [ranks[host * per_host : (host + 1) * per_host] for host in range(num_hosts)]


@dataclass(eq=False)
class Worker:
    """One process mesh: a replica once it has a `member`, and a standby until then."""

    name: str
    hosts: Hosts
    started_at: float
    ranks: list[ProcessId] = field(default_factory=list)
    pulses: list[tuple[Pulse, float]] = field(default_factory=list)
    member: Member | None = None
    ready_ranks: set[int] = field(default_factory=set)
    done_ranks: set[int] = field(default_factory=set)
    holding: Holding = "nothing"
    addresses: tuple[str, ...] = ()
    may_restore: bool = False
    is_struck: bool = False
    """By [chaos], so its failure counts against neither its slot nor its host."""

    _procs: Any = None
    _actors: Any = None
    _rendezvous: str = ""
    _orders: Orders | None = None
    _ordered_at: float = 0.0

    @property
    def is_ready(self) -> bool:
        return bool(self.ranks) and len(self.ready_ranks) == len(self.ranks)

    def spawn(self, job: Job, controller: str, reports: Any) -> list[ProcessId]:
        allocation = self.hosts.allocation
        self._procs = allocation.mesh.spawn_procs(
            {"ranks": job.monarch.procs_per_host}, name=self.name, bootstrap_command=rank_main.command()
        )
        self._actors = self._procs.spawn(
            self.name, WorkerActor, job, self.name, allocation.placement, reports
        )
        replies = list(self._actors.prepare.call(controller).get(timeout=_SPAWN_TIMEOUT_SECONDS).values())
        self._rendezvous = replies[0][1]
        return [process for process, _ in replies]

    def order(self, orders: Orders, now: float, *, renew_after_seconds: float) -> None:
        """The first orders start it."""
        with contextlib.suppress(Exception):  # A mesh that has just died refuses, and Monarch reports that.
            if self._orders is None:
                self._actors.start.broadcast(self._rendezvous, orders)
            elif orders != self._orders or now - self._ordered_at > renew_after_seconds:
                self._actors.obey.broadcast(orders)
            else:
                return
        self._orders, self._ordered_at = orders, now

    def host_of(self, rank: int) -> str:
        hosts = self.hosts.allocation.hosts
        return hosts[rank * len(hosts) // max(1, len(self.ranks))]

    def stop(self) -> None:
        _stop(self.hosts.allocation.mesh, self._procs)


class Lighthouse:
    """On the controller's host, in a process of its own."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.url: str | None = None
        self.process: ProcessId | None = None
        self.heard_at = time.monotonic()
        self._procs: Any = None

    def spawn(self, job: Job, host: str, reports: Any) -> tuple[ProcessId, str]:
        self._procs = this_host().spawn_procs(name=self.name)
        log = job.run_dir / "logs" / job.id / "lighthouse.log"
        self._actor = self._procs.spawn(self.name, LighthouseActor, self.name, log, reports)
        return self._actor.serve.call_one(host).get(timeout=_SPAWN_TIMEOUT_SECONDS)

    def kill(self) -> None:
        if self.process is not None:
            processes.wait_for_exit(processes.kill_tree(self.process))

    def stop(self) -> None:
        self.kill()
        _stop(this_host(), self._procs)
