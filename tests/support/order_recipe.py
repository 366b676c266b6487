"""Writes down each collective that a rank issues on the device, within its replica and between replicas."""

import itertools
import os
from dataclasses import dataclass
from pathlib import Path

import paced_recipe
import torch.distributed as dist

from torchtitan_monarch.adapters.titan.upstream import derive
from torchtitan_monarch.ft.checkpoint import shares
from torchtitan_monarch.ft.protocol.roster import lifecycle
from torchtitan_monarch.ft.replica.group import ReplicaGroup

# As in a large job: both replicas write the last checkpoint, and one takes it from the other on a resume.
lifecycle._MIN_READERS, shares.MIN_BYTES = 1, 0
_NAMES = ("all_gather_into_tensor", "all_gather_single", "reduce_scatter_tensor", "reduce_scatter_single")


class RecordingTrainer(paced_recipe.PacedTrainer):
    @dataclass(kw_only=True, slots=True)
    class Config(paced_recipe.PacedTrainer.Config):
        pass

    def train(self):
        path = Path(self.run_dir, f"order-{os.getpid()}")

        def record(owner, name):
            def recorded(*args, **kwargs):
                with path.open("a") as file:
                    print(name, file=file)
                return call(*args, **kwargs)

            call = getattr(owner, name)
            setattr(owner, name, recorded)

        record(ReplicaGroup, "begin_all_reduce")
        for name in ("all_reduce", *(name for name in _NAMES if hasattr(dist, name))):
            record(dist, name)
        super().train()


def recorded():
    return derive(paced_recipe.tiny(), RecordingTrainer.Config)


def check_order(job):
    """Returns how often a rank turned from one communicator to the other, at most."""
    turns = []
    for started in job.events("replica_started"):
        first, second = ((job.run_dir / f"order-{pid}").read_text().split() for pid in started["pids"])
        failures = job.events("replica_failed", replica=started["replica"], attempt=started["attempt"])
        if any(failure["time"] > started["time"] for failure in failures):  # One rank outlives the other.
            first, second = first[: len(second)], second[: len(first)]
        assert first == second, f"the ranks of {started} differ"
        is_between = [name == "begin_all_reduce" for name in first]
        turns.append(sum(one != other for one, other in itertools.pairwise(is_between)))
    return max(turns)
