"""Combinations that a replica cannot run, refused before any process starts."""

from typing import Any

from torchtitan_monarch.adapters.titan import layout, patches
from torchtitan_monarch.adapters.titan.feeding import check_feeding
from torchtitan_monarch.adapters.titan.optimization import check_optimization
from torchtitan_monarch.adapters.titan.settings import checkpointing_of
from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.store.folders import folders_of
from torchtitan_monarch.store.lineage import Lineage


def check_replica_config(config: Any, settings: FaultToleranceConfig, num_ranks: int) -> int:
    """Returns the number of shards that the job cuts its data into."""
    check_optimization(config)
    own = patches.of_this_release("trainer")
    mode = layout.value_of(config, "comm.mode")
    try:
        dims = own.degrees_of(config.parallelism, num_ranks)
    except (AssertionError, ValueError) as error:
        raise ConfigError(
            f"The parallelism degrees do not fit a replica of {num_ranks} rank(s): {error} They describe one "
            "replica, which has monarch.hosts_per_replica x monarch.procs_per_host ranks."
        ) from error

    dp_degree = dims.dp_replicate * dims.dp_shard
    check_feeding(config, settings, dp_degree)
    for is_set, name, fix in (
        (
            config.training.enable_cpu_offload,
            "training.enable_cpu_offload",
            "see fault_tolerance.enable_host_offload",
        ),
        (
            layout.value_of(config, "checkpoint.create_seed_checkpoint"),
            layout.key_of("checkpoint.create_seed_checkpoint"),
            "make it with both flags off",
        ),
        (mode != "default", f"{layout.key_of('comm.mode')} = {mode!r}", 'use "default"'),
        (
            "://" in layout.checkpoint_of(config).folder + config.dump_folder,
            "A remote dump or checkpoint folder",
            "mount it",
        ),
        *own.unsupported(config),
    ):
        if is_set:
            raise ConfigError(f"{name} does not work with fault tolerance; {fix}.")

    if (checkpointing := checkpointing_of(config, settings)).load_step is not None:
        Lineage(folders_of(checkpointing), checkpointing).candidates()
    return dp_degree * settings.num_replicas
