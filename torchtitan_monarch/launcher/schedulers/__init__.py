"""Where hosts come from."""

from collections.abc import Callable

from torchtitan_monarch.launcher.job import Job
from torchtitan_monarch.launcher.schedulers.base import Scheduler


def open_scheduler(job: Job, report_wait: Callable[[str], None] = lambda why: None) -> Scheduler:
    """Starts nothing until `Scheduler.start`. Any thread may tell `report_wait` why it has no hosts yet."""
    match job.monarch.scheduler:
        case "slurm":
            from torchtitan_monarch.launcher.schedulers.slurm import SlurmScheduler

            return SlurmScheduler(job, report_wait)
        case "hosts":
            from torchtitan_monarch.launcher.schedulers.hosts import HostsScheduler

            return HostsScheduler(job, report_wait, job.monarch.hosts.addresses)
    from torchtitan_monarch.launcher.schedulers.local import LocalScheduler

    return LocalScheduler(job)
