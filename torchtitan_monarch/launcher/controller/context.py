"""What the parts of the controller share."""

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
    job: Job
    loop: EventLoop
    scheduler: Scheduler
    spawners: SpawnerPool
    roster: RosterHost
    address: str
    """Where the links of the job's processes connect."""

    emit: events.EventSink
    host_record: HostFailures
    numbers: "itertools.count[int]" = field(default_factory=itertools.count)

    @property
    def num_allocations(self) -> int:
        """At the job's present size."""
        return self.roster.state.size + self.job.monarch.num_standbys

    @property
    def now(self) -> float:
        """The roster's clock, which stands still while the controller is paused."""
        return self.roster.state.now
