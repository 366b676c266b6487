"""The controller's handles on Monarch meshes. The methods that wait are called off its loop."""

import contextlib
import queue
import threading
from dataclasses import dataclass, field
from typing import Any

from monarch.actor import context, this_host

from torchtitan_monarch.ft.protocol.rules import Rules
from torchtitan_monarch.launcher import processes
from torchtitan_monarch.launcher.controller import private
from torchtitan_monarch.launcher.host import rank_main
from torchtitan_monarch.launcher.host.agent import AgentActor
from torchtitan_monarch.launcher.host.lighthouse_actor import LighthouseActor
from torchtitan_monarch.launcher.job import Job
from torchtitan_monarch.launcher.processes import ProcessId
from torchtitan_monarch.launcher.rank.actor import RankActor
from torchtitan_monarch.launcher.schedulers.base import Allocation

_SPAWN_TIMEOUT_SECONDS = 120.0
_AGENT_TIMEOUT_SECONDS = 10.0
_CHECK_TIMEOUT_SECONDS = 90.0
_STOP_TIMEOUT_SECONDS = 10.0


class _MeshStopper:
    """Lets Monarch forget meshes whose processes are already dead. Nobody waits for it.

    It has one thread, because a stop that times out on a lost host leaks a pipe for each thread that tries.
    """

    def __init__(self) -> None:
        self._meshes: queue.SimpleQueue[tuple[Any, Any]] = queue.SimpleQueue()
        threading.Thread(target=self._run, name="mesh-stopper", daemon=True).start()

    def stop(self, hosts: Any, procs: Any) -> None:
        if procs is not None:
            self._meshes.put((hosts, procs))

    def _run(self) -> None:
        while True:
            hosts, procs = self._meshes.get()
            with contextlib.suppress(Exception):
                procs.stop().get(timeout=_STOP_TIMEOUT_SECONDS)
            private.forget_proc_mesh(context().actor_instance, hosts, procs)


_stop = _MeshStopper().stop


class Hosts:
    """An allocation, with an agent on each of its hosts."""

    def __init__(self, allocation: Allocation, job: str, controller: str) -> None:
        self.allocation = allocation
        self.name = allocation.name
        self._procs = allocation.mesh.spawn_procs(name=self.name)
        self._agents = self._procs.spawn(self.name, AgentActor, job, self.name, controller)
        self._agents.initialized.get(timeout=_SPAWN_TIMEOUT_SECONDS)
        self.heard_at: list[float] = []
        """When each agent was last heard, by the roster's clock."""

    def watch(self, name: str, ranks: list[ProcessId]) -> None:
        with contextlib.suppress(Exception):  # Hosts that have just died refuse, and their silence tells.
            self._agents.watch.broadcast(name, self._by_host(ranks))

    def kill(self, ranks: list[ProcessId], *, dump_stacks: bool) -> list[str]:
        """Returns each rank's stacks. Raises if a host does not answer."""
        call = self._agents.kill.call(self._by_host(ranks), dump_stacks)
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
class RankMesh:
    """The processes of one replica or standby."""

    name: str
    hosts: Hosts
    started_at: float
    ranks: list[ProcessId] = field(default_factory=list)
    done_ranks: set[int] = field(default_factory=set)
    _procs: Any = None
    _actors: Any = None
    _rendezvous: str = ""

    def spawn(self, job: Job, rules: Rules, controller: str) -> list[ProcessId]:
        allocation = self.hosts.allocation
        self._procs = allocation.mesh.spawn_procs(
            {"ranks": job.monarch.procs_per_host}, name=self.name, bootstrap_command=rank_main.command()
        )
        self._actors = self._procs.spawn(
            self.name, RankActor, job, rules, self.name, allocation.placement, controller
        )
        replies = list(self._actors.prepare.call().get(timeout=_SPAWN_TIMEOUT_SECONDS).values())
        self._rendezvous = replies[0][1]
        return [process for process, _ in replies]

    def start(self) -> None:
        with contextlib.suppress(Exception):  # A mesh that has just died refuses, and its agent reports that.
            self._actors.start.broadcast(self._rendezvous)

    def host_index(self, rank: int) -> int:
        return rank * len(self.hosts.allocation.hosts) // max(1, len(self.ranks))

    def stop(self) -> None:
        _stop(self.hosts.allocation.mesh, self._procs)


class LighthouseMesh:
    def __init__(self, name: str) -> None:
        self.name = name
        self.process: ProcessId | None = None
        self._procs: Any = None

    def spawn(self, job: Job, host: str) -> tuple[ProcessId, str]:
        self._procs = this_host().spawn_procs(name=self.name)
        log = job.run_dir / "logs" / job.id / "lighthouse.log"
        self._actor = self._procs.spawn(self.name, LighthouseActor, log)
        return self._actor.serve.call_one(host).get(timeout=_SPAWN_TIMEOUT_SECONDS)

    def kill(self) -> None:
        if self.process is not None:
            processes.wait_for_exit(processes.kill_tree(self.process))

    def stop(self) -> None:
        self.kill()
        _stop(this_host(), self._procs)
