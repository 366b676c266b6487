"""Llama 3 as supervised replicas. `with_fault_tolerance` does the same to any other recipe."""

from torchtitan.models.llama3 import config_registry as llama3
from torchtitan.trainer import Trainer

from torchtitan_monarch.plugin import FaultToleranceConfig, MonarchConfig, with_fault_tolerance


def llama3_debugmodel() -> Trainer.Config:
    return with_fault_tolerance(
        llama3.llama3_debugmodel(),
        monarch=MonarchConfig(enable=True),
        fault_tolerance=FaultToleranceConfig(num_replicas=2, sync_steps=5),
    )


def llama3_8b() -> Trainer.Config:
    """One replica of eight ranks on each of 16 SLURM nodes."""
    return with_fault_tolerance(
        llama3.llama3_8b(),
        monarch=MonarchConfig(enable=True, scheduler="slurm", procs_per_host=8),
        fault_tolerance=FaultToleranceConfig(num_replicas=16, sync_steps=20),
    )
