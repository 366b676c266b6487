"""Defines what the parts of the controller share."""

import itertools
from dataclasses import dataclass, field

from torchtitan_monarch.ft.protocol.restart_policy import HostFailures
from torchtitan_monarch.ft.roster.event_loop import EventLoop
from torchtitan_monarch.ft.roster.host import RosterHost
from torchtitan_monarch.launcher.controller.spawners import SpawnerPool
from torchtitan_monarch.launcher.job import Job
from torchtitan_monarch.launcher.schedulers.base import Scheduler
from torchtitan_monarch.store import events


@dataclass
class ControllerContext:
    """Gives each part of the controller the job and its services.

    The controller decides everything on the thread of `loop`, which alone may use `roster`, `emit`,
    `host_failures` and `numbers`. Whatever can block goes through `loop.offload`, and its result comes back
    on that thread.
    """

    job: Job
    loop: EventLoop
    scheduler: Scheduler
    spawners: SpawnerPool
    roster: RosterHost
    address: str
    """Where the links of the job's processes connect."""

    emit: events.EventSink
    host_failures: HostFailures
    numbers: "itertools.count[int]" = field(default_factory=itertools.count)
    """Makes the name of each mesh unique in the job."""

    @property
    def num_allocations(self) -> int:
        """How many sets of hosts the job needs at its present size: one for each replica and standby."""
        return self.roster.state.size + self.job.monarch.num_standbys

    @property
    def now(self) -> float:
        """The roster's clock, which stands still while the controller is paused."""
        return self.roster.state.now
