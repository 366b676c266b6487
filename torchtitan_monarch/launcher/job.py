"""Defines the description of a job that the controller sends to every rank."""

import contextlib
import os
import secrets
import sys
from dataclasses import dataclass, field
from pathlib import Path

from torchtitan_monarch.access.secret_files import new_secret
from torchtitan_monarch.config.schema import ChaosConfig, FaultToleranceConfig, MonarchConfig
from torchtitan_monarch.ft.protocol.ledger import Member
from torchtitan_monarch.ft.replica.workload import Workload
from torchtitan_monarch.store.run_folder import Identity


@dataclass(frozen=True)
class Job:
    """Holds everything that a replica's processes need to know about the job. It travels as a pickle."""

    monarch: MonarchConfig
    fault_tolerance: FaultToleranceConfig
    chaos: ChaosConfig
    run_dir: Path
    workload: Workload
    num_script_words: int = 0
    """How many words at the end of the command are a script and the script's own arguments."""

    run: Identity | None = None
    """The run's identity, which is known once the controller has taken the run folder."""

    cwd: str = field(default_factory=os.getcwd)
    python_path: tuple[str, ...] = field(default_factory=lambda: tuple(map(os.path.abspath, sys.path)))
    id: str = field(default_factory=lambda: secrets.token_hex(4))
    token: str = field(default_factory=new_secret, repr=False)
    """The job's secret."""

    @property
    def secret_file(self) -> Path:
        """Where the daemons that a scheduler starts for this job find its secret."""
        return self.run_dir / "job.secret"

    @property
    def num_allocations(self) -> int:
        """How many sets of hosts the job begins with: one for each replica and standby."""
        return self.fault_tolerance.num_replicas + self.monarch.num_standbys

    @property
    def num_spare_hosts(self) -> int:
        """How many idle hosts the job keeps. SkyPilot's table has a second name for the setting."""
        monarch = self.monarch
        if monarch.scheduler == "skypilot":
            return monarch.num_spare_hosts or monarch.skypilot.num_spare_nodes
        return monarch.num_spare_hosts

    @property
    def num_hosts(self) -> int:
        """How many hosts the job begins with, spare hosts included."""
        return self.num_allocations * self.monarch.hosts_per_replica + self.num_spare_hosts

    @property
    def num_ranks(self) -> int:
        """How many ranks each replica has."""
        return self.monarch.hosts_per_replica * self.monarch.procs_per_host

    def log_path(self, name: str, member: Member | None, rank: int = 0) -> Path:
        """Return a rank's log, relative to the run folder. It has the mesh's `name` until there is a slot."""
        stem = name if member is None else f"replica-{member.slot}-attempt-{member.attempt}"
        return Path("logs", self.id, f"{stem}.log" if rank == 0 else f"{stem}.rank-{rank}.log")

    def enter(self) -> None:
        """Give this process the controller's folder and import path."""
        with contextlib.suppress(FileNotFoundError):
            os.chdir(self.cwd)
        sys.path += [path for path in self.python_path if path not in sys.path]
