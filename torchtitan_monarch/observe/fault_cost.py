"""Says what each kind of fault would cost a job, and what to change if that is much.

`ft/roster/safeguards.py` finds the facts in a live job, and decides when to say it.
"""

from typing import Literal, NamedTuple

from torchtitan_monarch.observe.wording import count
from torchtitan_monarch.store.events import Fallback, FaultCostEvent

CopyState = Literal["taken", "off", "no_room", "unable"]
"""Whether the job takes memory copies, and if not, why."""

PartnerState = Literal["found", "no_room", "awaited", "no_host"]
"""Whether another host holds each host's memory copies, and if not, why."""

Launcher = Literal["local", "cluster", "torchrun"]
"""The hosts of a local job are shares of one machine, and are lost together."""


class Safeguards(NamedTuple):
    """These are the facts that decide what a job goes on from after a fault."""

    num_replicas: int
    are_replicas_apart: bool
    """Whichever host is lost, some replica has no rank on that host."""

    copies: CopyState
    partner: PartnerState
    save_steps: int
    launcher: Launcher


def fault_cost(job: Safeguards) -> FaultCostEvent:
    """Return the job's statement, in words and as what it would go on from."""
    disk: Fallback = "checkpoint" if job.save_steps else "nothing"
    all_replicas = "memory" if job.copies == "taken" else disk
    killed_rank = "replica" if job.num_replicas > 1 else all_replicas
    lost_host = disk
    if job.launcher != "local":
        if job.are_replicas_apart:
            lost_host = "replica"
        elif job.partner == "found":
            lost_host = all_replicas

    faults: list[tuple[str, Fallback]] = [("a killed rank", killed_rank)]
    if job.launcher != "local":
        faults.append(("a lost host", lost_host))
    if job.num_replicas > 1:
        faults.append(("a kill in every replica at once", all_replicas))
    if job.launcher == "local":
        faults.append(("the loss of this machine", disk))
    elif lost_host != disk and all_replicas != disk:
        faults.append(("the loss of all hosts", disk))

    sentences = []
    for fallback, cost in _costs(job).items():
        names = " or ".join(name for name, its_fallback in faults if its_fallback == fallback)
        if names:
            sentences.append(f"{names.capitalize()} costs {cost}.")
    is_host_dear = job.launcher != "local" and lost_host == disk and job.copies == "taken"
    if is_host_dear and job.partner == "awaited":
        sentences.append("A lost host will cost less once a spare host or a standby is ready.")
    if remedies := _remedies(job, is_host_dear=is_host_dear):
        sentences.append(f"To lose less, {' and '.join(remedies)}.")
    detail = " ".join(sentences)
    return FaultCostEvent(
        killed_rank=killed_rank, lost_host=lost_host, all_replicas=all_replicas, detail=detail
    )


def _costs(job: Safeguards) -> dict[Fallback, str]:
    return {
        "replica": "only that replica's uncommitted work",
        "memory": "the steps since the last memory copy",
        "checkpoint": f"the steps since the last checkpoint (one every {count(job.save_steps, 'step')})",
        "nothing": "all unsaved work",
    }


def _remedies(job: Safeguards, *, is_host_dear: bool) -> list[str]:
    remedies = []
    if job.copies == "off":
        remedies.append("unset fault_tolerance.enable_memory_copies")
    elif job.copies == "no_room":
        remedies.append("give each host the memory for its copies")
    elif is_host_dear and job.partner == "no_room":
        remedies.append("give each host the memory for its partner's copies too")
    elif is_host_dear and job.partner == "no_host" and job.launcher == "cluster":
        remedies.append("set monarch.num_spare_hosts")
    if not job.save_steps:
        remedies.append("set checkpoint.enable")
    return remedies
