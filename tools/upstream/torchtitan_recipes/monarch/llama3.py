"""Llama 3 as supervised replicas."""

from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.experiments.monarch import (
    FaultToleranceConfig,
    MonarchConfig,
    with_fault_tolerance,
)
from torchtitan.trainer import Trainer

from torchtitan_recipes.models import llama3
from torchtitan_recipes.tests.models import llama3 as debug_llama3


def llama3_debugmodel(seq_len: int = 128) -> Trainer.Config:
    """Two replicas on this host, which sync at every step."""
    return with_fault_tolerance(
        debug_llama3.llama3_debugmodel(seq_len),
        monarch=MonarchConfig(enable=True),
        fault_tolerance=FaultToleranceConfig(num_replicas=2),
    )


def llama3_8b() -> Trainer.Config:
    """One replica of eight ranks on each of 16 SLURM nodes, with DiLoCo."""
    config = llama3.llama3_8b()
    config.checkpointer = CheckpointManager.Config(interval=500)
    return with_fault_tolerance(
        config,
        monarch=MonarchConfig(enable=True, scheduler="slurm", procs_per_host=8),
        fault_tolerance=FaultToleranceConfig(
            num_replicas=16, semi_sync_method="diloco", sync_steps=20
        ),
    )
