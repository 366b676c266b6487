"""Defines what the parts of the controller share."""

from dataclasses import dataclass

from torchtitan_monarch.ft.roster.event_loop import EventLoop
from torchtitan_monarch.ft.roster.host import RosterHost
from torchtitan_monarch.launcher.controller.spawners import SpawnerPool
from torchtitan_monarch.launcher.job import Job
from torchtitan_monarch.launcher.schedulers.base import Scheduler
from torchtitan_monarch.store import events


@dataclass
class ControllerContext:
    """Gives each part of the controller the job and its services.

    The controller decides everything on the thread of `loop`, which alone may use `roster` and `emit`.
    Whatever can block goes through `loop.offload`, and its result comes back on that thread.
    """

    job: Job
    loop: EventLoop
    scheduler: Scheduler
    spawners: SpawnerPool
    roster: RosterHost
    address: str
    """Where the links of the job's processes connect."""

    emit: events.EventSink

    @property
    def now(self) -> float:
        """The roster's clock, which stands still while the controller is paused."""
        return self.roster.state.now
