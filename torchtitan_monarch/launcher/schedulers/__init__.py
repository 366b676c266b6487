"""Where hosts come from."""

from torchtitan_monarch.launcher.job import Job
from torchtitan_monarch.launcher.schedulers.base import Scheduler


def open_scheduler(job: Job) -> Scheduler:
    """Starts nothing until `Scheduler.start`."""
    from torchtitan_monarch.launcher.schedulers.local import LocalScheduler

    return LocalScheduler(job)
