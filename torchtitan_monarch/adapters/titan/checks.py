"""Combinations that a replica cannot run, refused before any process starts."""

from typing import Any

from torchtitan.distributed import ParallelDims

from torchtitan_monarch.adapters.titan.optimization import check_optimization
from torchtitan_monarch.adapters.titan.settings import checkpointing_of
from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.runtime.checkpoints.folder import folders_of
from torchtitan_monarch.ft.runtime.checkpoints.lineage import Lineage


def check_replica_config(config: Any, settings: FaultToleranceConfig, num_ranks: int) -> int:
    """Returns the number of shards that the job cuts its data into."""
    check_optimization(config)
    training, checkpoint = config.training, config.checkpoint
    try:
        dims = ParallelDims.from_config(config.parallelism, num_ranks)
    except (AssertionError, ValueError) as error:
        raise ConfigError(
            f"The parallelism degrees do not fit a replica of {num_ranks} rank(s): {error} They describe one "
            "replica, which has monarch.hosts_per_replica x monarch.procs_per_host ranks."
        ) from error

    num_shards = dims.dp_replicate * dims.dp_shard * settings.num_replicas
    unit = training.local_batch_size * num_shards
    if training.global_batch_size > 0 and training.global_batch_size % unit:
        raise ConfigError(
            f"training.global_batch_size ({training.global_batch_size}) is shared by all "
            f"{settings.num_replicas} replicas; make it a multiple of {unit}."
        )
    for is_set, name, fix in (
        (
            training.enable_cpu_offload,
            "training.enable_cpu_offload",
            "see fault_tolerance.enable_host_offload",
        ),
        (
            checkpoint.create_seed_checkpoint,
            "checkpoint.create_seed_checkpoint",
            "make it with both flags off",
        ),
        (config.comm.mode != "default", f"comm.mode = {config.comm.mode!r}", 'use "default"'),
        ("://" in checkpoint.folder + config.dump_folder, "A remote dump or checkpoint folder", "mount it"),
    ):
        if is_set:
            raise ConfigError(f"{name} does not work with fault tolerance; {fix}.")

    if (checkpointing := checkpointing_of(config, settings)).load_step is not None:
        Lineage(folders_of(checkpointing), checkpointing).candidates()
    return num_shards
