"""Defines the controller's handles on Monarch's meshes. The methods that wait are called off its loop.

No mesh spans two hosts. So a call to one host never waits for another, and a worker that outlives its
replica's other hosts need not be attached again.
"""

import contextlib
import itertools
import threading
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import NamedTuple, cast

from torchtitan_monarch.background import in_background
from torchtitan_monarch.ft.protocol.rules import Rules
from torchtitan_monarch.ft.protocol.watchdog import HOST_SILENCE_SECONDS
from torchtitan_monarch.ft.roster.link.wire import Hello
from torchtitan_monarch.launcher import monarch_settings, processes
from torchtitan_monarch.launcher.controller.spawners import Spawner, SpawnerPool
from torchtitan_monarch.launcher.host import copy_store
from torchtitan_monarch.launcher.job import Job
from torchtitan_monarch.launcher.processes import ProcessId
from torchtitan_monarch.launcher.schedulers.base import LeasedHost
from torchtitan_monarch.rocm import DeviceFault
from torchtitan_monarch.store import run_folder

_SPAWN_TIMEOUT_SECONDS = monarch_settings.SPAWN_SECONDS
_TEMPLATE_SECONDS = 90
_TEMPLATE_POLL_SECONDS = 10
_AGENT_TIMEOUT_SECONDS = 10.0
_CHECK_TIMEOUT_SECONDS = 90.0


class _Mesh(NamedTuple):
    name: str
    spawner: Spawner

    def call(self, endpoint: str, *arguments: object, seconds: float) -> list[object]:
        return cast(list[object], self.spawner.ask("call", self.name, endpoint, *arguments, seconds=seconds))


class HostAgent:
    """Holds a leased host, and the agent there. The agent's link has the lease's name."""

    def __init__(self, leased: LeasedHost, spawners: SpawnerPool, job: Job, controller: str) -> None:
        self.leased = leased
        self.heard_at: float | None = None
        """When the agent was last heard, by the roster's clock. None until it has started."""

        self.missed_at: float | None = None
        """When the host's copy store was first heard after that."""

        self._spawners = spawners
        self._job = job
        self._controller = controller
        self._mesh: _Mesh | None = None
        self._replaced: Future[None] = Future()
        """Done once another agent has taken the place of `_mesh`."""

        self._watched: tuple[str, int, list[ProcessId]] | None = None
        self._generations = itertools.count()
        self._replacing = threading.Lock()
        self._checking = threading.Lock()
        """A sound agent is not replaced during a check, since only it knows which processes must exit."""

    def start(self) -> None:
        """Wait until ranks can start. Their own wait for the template must be short: `proxy.py` says why."""
        mesh = self.on_newest_spawner()
        if self._job.fault_tolerance.enable_memory_copies is not False:
            terms = copy_store.terms_of(self._job, self.leased, self._controller)
            mesh.call("introduce_store", terms, seconds=_SPAWN_TIMEOUT_SECONDS)
        seconds = _TEMPLATE_POLL_SECONDS + HOST_SILENCE_SECONDS
        for _ in range(_TEMPLATE_SECONDS // _TEMPLATE_POLL_SECONDS):
            if all(mesh.call("await_template", _TEMPLATE_POLL_SECONDS, seconds=seconds)):
                return

    def on_newest_spawner(self) -> _Mesh:
        """Return the agent's mesh. An agent of an older spawner is replaced, so no ranks may run here."""
        mesh = self._mesh
        if mesh is not None and self._spawners.is_newest(mesh.spawner):
            return mesh
        with self._checking:
            return self._replace(mesh)

    def restart(self) -> None:
        """Replace an agent that has died or is frozen. The ranks run on, and `watch_again` must follow."""
        self._replace(self._mesh)

    def _replace(self, old: _Mesh | None) -> _Mesh:
        with self._replacing:
            if self._mesh is old or self._mesh is None:
                new = self._spawn()
                self.stop()
                self._mesh = new
                replaced, self._replaced = self._replaced, Future()
                replaced.set_result(None)
            return self._mesh

    def _spawn(self) -> _Mesh:
        generation = next(self._generations)
        name = f"{self.leased.name}a{generation}"
        # The link's server numbers messages by name and rank, and each agent counts from the start.
        hello = Hello(job=self._job.id, name=self.leased.name, rank=generation)
        spawner = self._spawners.take(name)
        with contextlib.ExitStack() as on_error:
            on_error.callback(self._spawners.stop, name, spawner)
            arguments = (name, self.leased.worker, hello, self._job.token, self._controller)
            spawner.ask("spawn_agent", *arguments, seconds=_SPAWN_TIMEOUT_SECONDS)
            on_error.pop_all()
        return _Mesh(name, spawner)

    def watch(self, name: str, first_rank: int, ranks: list[ProcessId]) -> None:
        """Have the agent report the first death among these ranks. This does not wait."""
        self._watched = (name, first_rank, ranks)
        self.watch_again()

    def watch_again(self) -> None:
        mesh = self._mesh
        watched = self._watched
        if mesh is not None and watched is not None:
            mesh.spawner.tell("broadcast", mesh.name, "watch", *watched)

    def kill(self, ranks: list[ProcessId], *, dumps_stacks: bool) -> list[str]:
        """Kill these ranks, and return the stacks of each. Raises if the host does not answer."""
        self._watched = None
        return cast(list[str], self._call("kill", ranks, dumps_stacks, seconds=_AGENT_TIMEOUT_SECONDS))

    def check(self) -> DeviceFault | None:
        """Return what would keep ranks from starting here. Raises if the host does not answer."""
        with self._checking:
            fault = self._call("check", self.leased.placement, seconds=_CHECK_TIMEOUT_SECONDS)
        return cast(DeviceFault | None, fault)

    def _call(self, endpoint: str, *arguments: object, seconds: float) -> object:
        """Monarch would wait for a dead agent, so a call goes to its successor as soon as there is one."""
        replaced = self._replaced
        mesh = self._mesh
        assert mesh is not None
        answer = in_background(endpoint, lambda: mesh.call(endpoint, *arguments, seconds=seconds))
        wait([cast(Future[None], answer), replaced], return_when=FIRST_COMPLETED)
        if not answer.done() or answer.exception() is not None:
            with self._replacing:  # A successor may be starting.
                is_replaced = replaced.done()
            if is_replaced:
                return self._call(endpoint, *arguments, seconds=seconds)
        return answer.result()[0]

    def lose_host(self) -> None:
        if self._mesh is not None:
            self._mesh.spawner.tell("broadcast", self._mesh.name, "lose_host")

    def stop(self) -> None:
        if self._mesh is not None:
            self._spawners.stop(*self._mesh)


class HostRanks:
    """Holds one host's ranks of the replica `name`."""

    def __init__(self, name: str, first_rank: int, agent: HostAgent, spawners: SpawnerPool) -> None:
        self.agent = agent
        self.processes: list[ProcessId] = []
        self.rendezvous = ""
        """An address of this host's first rank, at which the replica's ranks can meet."""

        self._name = name
        self.first_rank = first_rank
        self._spawners = spawners
        self._mesh: _Mesh | None = None

    @staticmethod
    def replica_of(mesh_name: str) -> str:
        """Return the name of the replica whose mesh Monarch reports under that name."""
        return mesh_name.partition("from")[0]

    def spawn(self, job: Job, rules: Rules, controller: str) -> None:
        """Spawn the ranks, and wait until each is ready for `start`."""
        agent = self.agent.on_newest_spawner()
        name = f"{self._name}from{self.first_rank}"
        mesh = self._mesh = _Mesh(name, self._spawners.take(name, agent.spawner))
        arguments = (job, rules, self._name, self.first_rank, self.agent.leased.placement, controller)
        mesh.spawner.ask("spawn_ranks", name, agent.name, *arguments, seconds=_SPAWN_TIMEOUT_SECONDS)
        replies = cast(list[tuple[ProcessId, str]], mesh.call("prepare", seconds=_SPAWN_TIMEOUT_SECONDS))
        self.rendezvous = replies[0][1]
        self.processes = [process for process, _ in replies]

    def start(self, rendezvous: str) -> None:
        """Have the agent report the first death among the ranks, and let them run. This does not wait."""
        assert self._mesh is not None
        self.agent.watch(self._name, self.first_rank, self.processes)
        self._mesh.spawner.tell("broadcast", self._mesh.name, "start", rendezvous)

    def kill(self, *, dumps_stacks: bool) -> dict[int, str]:
        """Kill the ranks, and return the stacks of each by its rank. Raises if the host does not answer."""
        return dict(enumerate(self.agent.kill(self.processes, dumps_stacks=dumps_stacks), self.first_rank))

    def stop(self) -> None:
        if self._mesh is not None:
            self._spawners.stop(*self._mesh)


class ReplicaRanks:
    """Holds the processes of one replica or standby."""

    def __init__(
        self, name: str, agents: list[HostAgent], spawners: SpawnerPool, procs_per_host: int
    ) -> None:
        self.name = name
        self.by_lease = {
            agent.leased.name: HostRanks(name, position * procs_per_host, agent, spawners)
            for position, agent in enumerate(agents)
        }
        self.agents = agents
        self.num_ranks = len(agents) * procs_per_host
        self.is_dying = False
        self.done_ranks: set[int] = set()
        self.stacks: dict[int, str] = {}

    @property
    def processes(self) -> list[ProcessId]:
        return [process for ranks in self.by_lease.values() for process in ranks.processes]

    def agent_of(self, rank: int) -> HostAgent:
        return self.agents[rank * len(self.agents) // self.num_ranks]

    def start(self) -> None:
        hosts = list(self.by_lease.values())
        for ranks in hosts:
            ranks.start(hosts[0].rendezvous)


class LighthouseMesh:
    """Holds the Lighthouse's process, on the controller's host."""

    def __init__(self, spawners: SpawnerPool, name: str) -> None:
        self.name = name
        self.process: ProcessId | None = None
        self._spawners = spawners
        self._spawner: Spawner = spawners.take(name)

    def spawn(self, job: Job, host: str) -> tuple[ProcessId, str]:
        """Start the Lighthouse on the address `host`, and return its process and its URL."""
        log = job.run_dir / "logs" / job.id / "lighthouse.log"
        arguments = (self.name, log, run_folder.describe_hold(log), host)
        reply = self._spawner.ask("spawn_lighthouse", *arguments, seconds=_SPAWN_TIMEOUT_SECONDS)
        return cast(tuple[ProcessId, str], reply)

    def kill(self) -> None:
        if self.process is not None:
            processes.wait_for_exit(processes.kill_tree(self.process))

    def stop(self) -> None:
        self.kill()
        self._spawners.stop(self.name, self._spawner)
