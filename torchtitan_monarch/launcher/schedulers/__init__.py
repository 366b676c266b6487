"""A scheduler gets hosts for the controller, and gives them back.

`base.py` has the interface, and says how to add a scheduler. `local.py` divides this machine. The others
build on `cluster.py`, which holds each host by a `lease.py` on the host's daemon.
"""

from torchtitan_monarch.launcher.job import Job
from torchtitan_monarch.launcher.schedulers.base import Scheduler, ignore_event
from torchtitan_monarch.store import events


def scheduler_class(name: str) -> type[Scheduler]:
    """Return the class for a value of `monarch.scheduler`. A job imports only its own scheduler."""
    match name:
        case "local":
            from torchtitan_monarch.launcher.schedulers.local import LocalScheduler

            return LocalScheduler
        case "hosts":
            from torchtitan_monarch.launcher.schedulers.hosts import HostsScheduler

            return HostsScheduler
        case "slurm":
            from torchtitan_monarch.launcher.schedulers.slurm import SlurmScheduler

            return SlurmScheduler
        case "kubernetes":
            from torchtitan_monarch.launcher.schedulers.kubernetes import KubernetesScheduler

            return KubernetesScheduler
        case "skypilot":
            from torchtitan_monarch.launcher.schedulers.skypilot import SkyPilotScheduler

            return SkyPilotScheduler
    raise ValueError(f"no scheduler is named {name!r}")


def open_scheduler(job: Job, report: events.EventSink = ignore_event) -> Scheduler:
    """Make the job's scheduler, which starts nothing until `Scheduler.start`."""
    return scheduler_class(job.monarch.scheduler)(job, report)


def is_outside(name: str) -> bool:
    """Return whether that scheduler's controller belongs inside a cluster, and this process is not there."""
    return scheduler_class(name).is_outside()


def submit_if_outside(job: Job) -> int | None:
    """If this process `is_outside`, run its command in the cluster, to its end.

    Returns the exit status, or None if this process is to be the controller.
    """
    scheduler = scheduler_class(job.monarch.scheduler)
    return scheduler.submit(job) if scheduler.is_outside() else None
