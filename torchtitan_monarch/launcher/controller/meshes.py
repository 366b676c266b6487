"""Defines the controller's handles on Monarch's meshes. The methods that wait are called off its loop."""

import contextlib
from dataclasses import dataclass, field
from typing import cast

from torchtitan_monarch.ft.protocol.rules import Rules
from torchtitan_monarch.ft.protocol.watchdog import HOST_SILENCE_SECONDS
from torchtitan_monarch.launcher import monarch_settings, processes
from torchtitan_monarch.launcher.controller.spawners import Spawner, SpawnerPool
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


class Allocation:
    """Holds the hosts of one replica."""

    def __init__(self, name: str, leased: list[LeasedHost]) -> None:
        self.name = name
        self.leased = leased
        self.workers = [host.worker for host in leased]
        self.hosts = [host.host for host in leased]
        self.placement = leased[0].placement


class AgentMesh:
    """Holds an allocation, with an agent on each of its hosts. Making it waits until ranks can start."""

    def __init__(self, spawners: SpawnerPool, allocation: Allocation, job: Job, controller: str) -> None:
        self.allocation = allocation
        self.name = allocation.name
        self.spawners = spawners
        self.heard_at: list[float] = []
        """When each agent was last heard, by the roster's clock."""

        self._job = job
        self._controller = controller
        self.spawner = spawners.take(self.name)
        self._has_agents = False
        with contextlib.ExitStack() as on_error:
            on_error.callback(self.stop)
            self.spawn_agents()
            self.await_agents()
            self._await_templates()
            on_error.pop_all()

    @property
    def most_silent_host(self) -> str:
        return self.allocation.hosts[self.heard_at.index(min(self.heard_at))]

    def reset_silence(self, now: float) -> None:
        self.heard_at = [now] * len(self.allocation.hosts)

    def leave_old_spawner(self) -> bool:
        """Move to the newest spawner, while no ranks run here.

        Returns True if that stopped the agents, which the next spawn of ranks replaces.
        """
        if self.spawners.is_newest(self.spawner):
            return False
        self.stop()
        self.spawner = self.spawners.take(self.name)
        self._has_agents = False
        return True

    def spawn_agents(self) -> None:
        if not self._has_agents:
            self._has_agents = True
            arguments = (self.name, self.allocation.workers, self._job.id, self._job.token, self._controller)
            self.spawner.ask("spawn_agents", *arguments, seconds=_SPAWN_TIMEOUT_SECONDS)

    def await_agents(self) -> None:
        self.spawner.ask("await_actors", self.name, seconds=_SPAWN_TIMEOUT_SECONDS)

    def _await_templates(self) -> None:
        """A rank's own wait for its host's template must be short, for the reason that `proxy.py` gives.

        The agents answer at intervals, so that a host that is lost meanwhile is soon noticed.
        """
        arguments = (self.name, "await_template", _TEMPLATE_POLL_SECONDS)
        timeout = _TEMPLATE_POLL_SECONDS + HOST_SILENCE_SECONDS
        for _ in range(_TEMPLATE_SECONDS // _TEMPLATE_POLL_SECONDS):
            if all(cast(list[bool], self.spawner.ask("call", *arguments, seconds=timeout))):
                return

    def watch(self, name: str, ranks: list[ProcessId]) -> None:
        """Have the agents report the first death among the ranks of the mesh `name`."""
        self.spawner.tell("broadcast", self.name, "watch", name, self._by_host(ranks))

    def kill(self, ranks: list[ProcessId], *, dump_stacks: bool) -> list[str]:
        """Kill the ranks, and return each rank's stacks. Raises if a host does not answer."""
        replies = self.spawner.ask(
            "call", self.name, "kill", self._by_host(ranks), dump_stacks, seconds=_AGENT_TIMEOUT_SECONDS
        )
        return [stack for stacks in cast(list[list[str]], replies) for stack in stacks]

    def check(self) -> dict[str, DeviceFault]:
        """Return the hosts that are unfit for a restart, with the fault of each."""
        replies = self.spawner.ask(
            "call", self.name, "check", self.allocation.placement, seconds=_CHECK_TIMEOUT_SECONDS
        )
        faults = cast(list[DeviceFault | None], replies)
        return {host: fault for host, fault in zip(self.allocation.hosts, faults, strict=True) if fault}

    def stop(self) -> None:
        self.spawners.stop(self.name, self.spawner)

    def _by_host(self, ranks: list[ProcessId]) -> list[list[ProcessId]]:
        num_hosts = len(self.allocation.hosts)
        per_host = len(ranks) // num_hosts
        return [ranks[host * per_host : (host + 1) * per_host] for host in range(num_hosts)]


@dataclass(eq=False)
class RankMesh:
    """Holds the processes of one replica or standby."""

    name: str
    agents: AgentMesh
    started_at: float
    ranks: list[ProcessId] = field(default_factory=list)
    done_ranks: set[int] = field(default_factory=set)
    _rendezvous: str = ""

    def __post_init__(self) -> None:
        self._spawner = self.agents.spawners.take(self.name, self.agents.spawner)

    def spawn(self, job: Job, rules: Rules, controller: str) -> list[ProcessId]:
        """Spawn the ranks, and return their processes once each is ready for `start`."""
        self.agents.spawn_agents()
        arguments = (self.name, self.agents.name, job, rules, self.agents.allocation.placement, controller)
        self._spawner.ask("spawn_ranks", *arguments, seconds=_SPAWN_TIMEOUT_SECONDS)
        prepared = self._spawner.ask("call", self.name, "prepare", seconds=_SPAWN_TIMEOUT_SECONDS)
        replies = cast(list[tuple[ProcessId, str]], prepared)
        self.agents.await_agents()
        self._rendezvous = replies[0][1]
        return [process for process, _ in replies]

    def start(self) -> None:
        self._spawner.tell("broadcast", self.name, "start", self._rendezvous)

    def host_index(self, rank: int) -> int:
        return rank * len(self.agents.allocation.hosts) // max(1, len(self.ranks))

    def stop(self) -> None:
        self.agents.spawners.stop(self.name, self._spawner)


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
