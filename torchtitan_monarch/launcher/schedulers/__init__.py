"""Where hosts come from."""

import os

from torchtitan_monarch.errors import EXIT_STOPPED
from torchtitan_monarch.launcher.job import Job
from torchtitan_monarch.launcher.schedulers.base import Scheduler
from torchtitan_monarch.store import events


def open_scheduler(job: Job, report: events.EventSink = lambda event: None) -> Scheduler:
    """Starts nothing until `Scheduler.start`. Any thread may tell `report` of waits and of hosts."""
    match job.monarch.scheduler:
        case "slurm":
            from torchtitan_monarch.launcher.schedulers.slurm import SlurmScheduler

            return SlurmScheduler(job, report)
        case "kubernetes":
            from torchtitan_monarch.launcher.schedulers.kubernetes import KubernetesScheduler

            return KubernetesScheduler(job, report)
        case "skypilot":
            from torchtitan_monarch.launcher.schedulers.skypilot import SkyPilotScheduler

            return SkyPilotScheduler(job, report)
        case "hosts":
            from torchtitan_monarch.launcher.schedulers.hosts import HostsScheduler

            return HostsScheduler(job, report, job.monarch.hosts.addresses)
    from torchtitan_monarch.launcher.schedulers.local import LocalScheduler

    return LocalScheduler(job)


def status_after_stop_command(job: Job) -> int:
    """The controller's exit status, such that the cluster does not start it again."""
    if job.monarch.scheduler == "kubernetes":
        from torchtitan_monarch.launcher.schedulers import kubernetes_manifests

        return kubernetes_manifests.EXIT_STOPPED_BY_COMMAND
    return EXIT_STOPPED


def is_outside(scheduler: str) -> bool:
    """Whether the controller belongs inside a cluster, and this process is not there."""
    if scheduler == "kubernetes":
        from torchtitan_monarch.launcher.schedulers import kubernetes_manifests

        return kubernetes_manifests.POD_UID not in os.environ
    if scheduler == "skypilot":
        from torchtitan_monarch.launcher.schedulers import skypilot

        return skypilot.NODE_IPS not in os.environ
    return False


def hand_over(job: Job) -> int | None:
    """If this process `is_outside`, run its command in the cluster, to its end.

    Returns the exit status, or None if this process is to be the controller.
    """
    if not is_outside(job.monarch.scheduler):
        return None
    from torchtitan_monarch.launcher.schedulers import kubernetes_submit, skypilot

    if job.monarch.scheduler == "kubernetes":
        return kubernetes_submit.KubernetesSubmission(job).run()
    return skypilot.submit(job)
