"""What a job says that a fault would cost it."""

import itertools
from typing import get_args

import pytest

from torchtitan_monarch.observe.fault_cost import CopyState, PartnerState, Safeguards, fault_cost

LONE = Safeguards(1, False, "taken", "found", save_steps=500, launcher="cluster")
SEVERAL = LONE._replace(num_replicas=3, are_replicas_apart=True, partner="no_host")
TO_PEER = "costs only that replica's uncommitted work."
TO_MEMORY = "costs the steps since the last memory copy."
TO_DISK = "costs the steps since the last checkpoint (one every 500 steps)."


@pytest.mark.parametrize(
    ("job", "fallbacks", "detail"),
    [
        (
            LONE,
            "memory memory memory",
            f"A killed rank or a lost host {TO_MEMORY} The loss of all hosts {TO_DISK}",
        ),
        (
            LONE._replace(partner="no_host", save_steps=0),
            "memory nothing memory",
            f"A killed rank {TO_MEMORY} A lost host costs all unsaved work. "
            "To lose less, set monarch.num_spare_hosts and set checkpoint.enable.",
        ),
        (
            LONE._replace(partner="no_host", launcher="torchrun"),
            "memory checkpoint memory",
            f"A killed rank {TO_MEMORY} A lost host {TO_DISK}",
        ),
        (
            LONE._replace(partner="awaited"),
            "memory checkpoint memory",
            f"A killed rank {TO_MEMORY} A lost host {TO_DISK} "
            "A lost host will cost less once a spare host or a standby is ready.",
        ),
        (
            LONE._replace(partner="no_room"),
            "memory checkpoint memory",
            f"A killed rank {TO_MEMORY} A lost host {TO_DISK} "
            "To lose less, give each host the memory for its partner's copies too.",
        ),
        (
            LONE._replace(copies="no_room"),
            "checkpoint checkpoint checkpoint",
            f"A killed rank or a lost host {TO_DISK} To lose less, give each host the memory for its copies.",
        ),
        (
            SEVERAL,
            "replica replica memory",
            f"A killed rank or a lost host {TO_PEER} "
            f"A kill in every replica at once {TO_MEMORY} The loss of all hosts {TO_DISK}",
        ),
        (
            SEVERAL._replace(copies="off"),
            "replica replica checkpoint",
            f"A killed rank or a lost host {TO_PEER} "
            f"A kill in every replica at once {TO_DISK} "
            "To lose less, unset fault_tolerance.enable_memory_copies.",
        ),
        (
            SEVERAL._replace(launcher="local", save_steps=0),
            "replica nothing memory",
            f"A killed rank {TO_PEER} A kill in every replica at once {TO_MEMORY} "
            "The loss of this machine costs all unsaved work. To lose less, set checkpoint.enable.",
        ),
    ],
)
def test_the_statement(job, fallbacks, detail):
    said = fault_cost(job)
    assert [said.killed_rank, said.lost_host, said.all_replicas] == fallbacks.split()
    assert said.detail == detail


def test_no_job_is_promised_what_it_lacks_and_each_that_could_lose_all_is_told_the_setting():
    facts = [(1, 2), get_args(CopyState), get_args(PartnerState), (0, 9), ("local", "cluster", "torchrun")]
    for size, copies, partner, save_steps, launcher in itertools.product(*facts):
        said = fault_cost(Safeguards(size, size > 1, copies, partner, save_steps, launcher))
        fallbacks = {said.killed_rank, said.lost_host, said.all_replicas}
        assert ("memory" in fallbacks) == ("memory copy" in said.detail) == (copies == "taken")
        assert ("replica" in fallbacks) == (size > 1)
        assert ("all unsaved work" in said.detail) == ("checkpoint.enable" in said.detail) == (not save_steps)
        assert launcher == "cluster" or "num_spare_hosts" not in said.detail
