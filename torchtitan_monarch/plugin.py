"""This is the public API for TorchTitan: it makes any `Trainer.Config` fault tolerant, and runs it.

Importing the module does not import torch, so most imports are inside the functions.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchtitan_monarch.adapters.titan import host, patches
from torchtitan_monarch.adapters.titan.config import entry_point
from torchtitan_monarch.config.schema import ChaosConfig, FaultToleranceConfig, MonarchConfig
from torchtitan_monarch.errors import EXIT_BAD_INPUT, EXIT_COMPLETED, ConfigError

if TYPE_CHECKING:
    from torchtitan_monarch.adapters.titan.config import JobConfig
    from torchtitan_monarch.adapters.titan.upstream import Trainer
    from torchtitan_monarch.launcher.job import Job

__all__ = ["ChaosConfig", "FaultToleranceConfig", "MonarchConfig", "run", "with_fault_tolerance"]

logger = logging.getLogger(__name__)

_TABLES = {"monarch": MonarchConfig, "fault_tolerance": FaultToleranceConfig, "chaos": ChaosConfig}


def with_fault_tolerance(
    config: Trainer.Config,
    *,
    monarch: MonarchConfig | None = None,
    fault_tolerance: FaultToleranceConfig | None = None,
    chaos: ChaosConfig | None = None,
    recipes: Sequence[tuple[str, str]] = (),
) -> JobConfig:
    """Add the `monarch`, `fault_tolerance` and `chaos` tables to any `Trainer.Config`.

    The result's `build().train()` runs the controller if `monarch.enable` is set, one replica if
    only `fault_tolerance.enable` is, and otherwise the recipe's own trainer, unchanged.

    `recipes` names (module, function) pairs that each replica calls first, for side effects such
    as registering a dataset. The recipe given by `--module` and `--config` needs no mention.
    """
    patches.install()
    from torchtitan_monarch.adapters.titan.upstream import derive

    given = {"monarch": monarch, "fault_tolerance": fault_tolerance, "chaos": chaos}
    changes: dict[str, object] = {name: table for name, table in given.items() if table is not None}
    changes["recipes"] = (*getattr(config, "recipes", ()), *recipes)
    recipe_type: type = getattr(config, "recipe_type", type(config))
    return derive(config, _extend(recipe_type), **changes)


def run(config: JobConfig) -> int:
    """Train with a config from `with_fault_tolerance`, and return the exit status."""
    config = _prepare(config)
    if config.monarch.enable:
        return _run_controller(config)
    from torchtitan_monarch.adapters.titan.process import run_in_process

    return run_in_process(functools.partial(_build_trainer, config))


def validate(config: JobConfig, *, sees_cluster_data: bool = False) -> None:
    """Raise `ConfigError` if the job cannot work. A cluster's data need not be on this host."""
    from torchtitan_monarch.adapters.titan.config.checks import check_replica_config
    from torchtitan_monarch.recipes import startup

    monarch = config.monarch
    num_replicas = config.fault_tolerance.num_replicas
    world_size = int(os.environ.get("WORLD_SIZE", "1"))
    if monarch.enable and world_size > 1:
        raise ConfigError(
            f"monarch.enable makes this process the controller, but torchrun started {world_size} of them. "
            "Start one (--nproc-per-node 1) and set monarch.procs_per_host, or pass --monarch.no-enable "
            "--fault_tolerance.enable to make this torchrun one replica."
        )
    if config.fault_tolerance.replica_id >= num_replicas:
        _check_scaled_slot(config)
    if monarch.prometheus_bind is not None:
        from torchtitan_monarch.observe.exporters import parse_bind

        parse_bind(monarch.prometheus_bind)
    is_replica = config.fault_tolerance.enable and not monarch.enable
    if is_replica and (monarch.alerts.webhook_file or monarch.alerts.command):
        logger.warning("Only a controller reads [monarch.alerts]; give the lighthouse its --alert-* flags.")
    if config.chaos.enable and not monarch.enable:
        raise ConfigError("chaos.enable needs the controller; set monarch.enable = true.")
    config.chaos.check_targets(num_replicas, monarch)
    num_shards = 1
    if monarch.enable or config.fault_tolerance.enable:
        ranks = monarch.hosts_per_replica * monarch.procs_per_host if monarch.enable else world_size
        num_shards = check_replica_config(config, config.fault_tolerance, ranks)
    sees_data = sees_cluster_data or not monarch.enable or monarch.scheduler == "local"
    if sees_data:
        startup.check_training_data(config, num_shards)


def with_sync_chosen(config: JobConfig) -> JobConfig:
    """Return a copy of the config that names its sync method, which a stored run may have decided."""
    from torchtitan_monarch.adapters.titan.settings import checkpointing_of
    from torchtitan_monarch.launcher.sync_choice import choose_sync

    if not (config.monarch.enable or config.fault_tolerance.enable):
        return config
    config = copy.copy(config)
    settings = config.fault_tolerance
    config.fault_tolerance = choose_sync(settings, checkpointing_of(config, settings))
    return config


def _prepare(config: JobConfig) -> JobConfig:
    """Check the job, do what is done once before it starts, and return the config that trains."""
    from torchtitan_monarch.adapters.titan.pretrained import job as pretrained
    from torchtitan_monarch.launcher.schedulers import is_outside
    from torchtitan_monarch.recipes import startup

    config = startup.with_job_defaults(with_sync_chosen(config))
    only_submits = config.monarch.enable and is_outside(config.monarch.scheduler)
    validate(config, sees_cluster_data=not only_submits)
    if not only_submits:
        config = pretrained.prepare(config)
        startup.prepare_data(config)
    return config


def _check_scaled_slot(config: JobConfig) -> None:
    """A `replica_id` beyond `num_replicas` is valid only if `scale` has made the job that large."""
    from torchtitan_monarch.store.control_folder import ControlFolder

    settings = config.fault_tolerance
    size = max(ControlFolder(config.dump_folder).size(settings), settings.num_replicas)
    if settings.replica_id >= size:
        raise ConfigError(
            f"fault_tolerance.replica_id is {settings.replica_id}; set it to {size - 1} (num_replicas - 1) "
            "or less. To add a replica to a live job, run `torchtitan-monarch scale` first."
        )


def describe_launch(config: JobConfig) -> str:
    """Say what would be started, for `--dry-run`."""
    if not config.monarch.enable:
        return "This process trains " + ("one replica." if config.fault_tolerance.enable else "alone.")
    from torchtitan_monarch.launcher.schedulers import open_scheduler

    return open_scheduler(_job(config)).describe()


def examine_cluster(config: JobConfig, *, as_json: bool) -> int:
    """Run `doctor --cluster`, and return the exit status."""
    from torchtitan_monarch.adapters.titan.config import checks
    from torchtitan_monarch.launcher.controller import cluster_doctor
    from torchtitan_monarch.launcher.schedulers import is_outside

    validate(config)
    problems = [] if is_outside(config.monarch.scheduler) else checks.problems_here(config)
    paths = checks.paths_to_read(config)
    return cluster_doctor.examine_cluster(_job(config), paths, problems, as_json=as_json)


@functools.cache
def _extend(recipe_type: type) -> type:
    """Return the subclass of a recipe's config class that has the plugin's tables."""
    if taken := _TABLES.keys() & {field.name for field in dataclasses.fields(recipe_type)}:
        raise ConfigError(
            f"{recipe_type.__qualname__} already has a {taken.pop()} table; "
            "start from a recipe without TorchFT, such as llama3's."
        )
    fields: list[Any] = [(name, cls, dataclasses.field(default_factory=cls)) for name, cls in _TABLES.items()]
    fields.append(("recipes", entry_point.type_of_recipes_field(), dataclasses.field(default=())))
    namespace = {"recipe_type": recipe_type, "build": _build}
    return dataclasses.make_dataclass(
        "Config", fields, bases=(recipe_type,), namespace=namespace, kw_only=True, slots=True
    )


def _recipe_config(config: JobConfig) -> Trainer.Config:
    """Return the config without the plugin's tables, as the recipe's own trainer expects it."""
    from torchtitan_monarch.adapters.titan.upstream import derive

    return derive(config, config.recipe_type)


def _job(config: JobConfig) -> Job:
    from torchtitan_monarch.adapters.titan.workload import TitanWorkload
    from torchtitan_monarch.launcher.job import Job

    tables = {name: getattr(config, name) for name in _TABLES}
    workload = TitanWorkload.of(_recipe_config(config), config.recipes, tables)
    return Job(run_dir=Path(config.dump_folder).absolute(), workload=workload, **tables)


def _run_controller(config: JobConfig) -> int:
    from torchtitan_monarch.adapters.titan.exporters import open_exporters
    from torchtitan_monarch.adapters.titan.settings import checkpointing_of
    from torchtitan_monarch.launcher.controller.main import run_controller

    job = _job(config)
    checkpointing = checkpointing_of(config, config.fault_tolerance)
    return run_controller(
        job, checkpointing, config.training.steps, lambda: open_exporters(config, job.run_dir)
    )


def _build_trainer(config: JobConfig) -> Trainer:
    """Build the trainer of this process: a replica under torchrun, or the recipe's own."""
    recipe = _recipe_config(config)
    host.adapt(recipe)
    if not config.fault_tolerance.enable:
        from torchtitan_monarch.adapters.titan.patches.background_writes import open_structured_log
        from torchtitan_monarch.adapters.titan.pretrained import job as pretrained

        open_structured_log(recipe.dump_folder, is_enabled=recipe.debug.enable_structured_logging)
        return pretrained.start_alone(recipe.build())
    os.environ.setdefault("RUST_LOG", "WARN")  # TorchFT reads it as it is imported.
    from torchtitan_monarch.adapters.titan.settings import checkpointing_of, shared_settings
    from torchtitan_monarch.adapters.titan.trainer import build_trainer
    from torchtitan_monarch.launcher.torchrun.context import TorchrunRankContext

    settings = config.fault_tolerance
    context = TorchrunRankContext(
        settings, checkpointing_of(recipe, settings), recipe.training.steps, shared_settings(recipe, settings)
    )
    return build_trainer(recipe, settings, context)


class _Controller:
    """Runs the controller where `torchtitan.train` expects a trainer."""

    def __init__(self, config: JobConfig) -> None:
        self._config = config

    def train(self) -> None:
        try:
            status = run(self._config)
        except ConfigError as error:
            print(f"error: {error}", file=sys.stderr)
            status = EXIT_BAD_INPUT
        if status != EXIT_COMPLETED:
            sys.exit(status)

    def close(self) -> None:
        """The controller has released everything by the time that `train` returns."""


def _build(config: JobConfig) -> Trainer | _Controller:
    """Build what `torchtitan.train` runs. A job's config has this function as its `build` method."""
    if config.monarch.enable:
        return _Controller(config)
    from torchtitan_monarch.adapters.titan.process import default_to_one_rank

    try:
        config = _prepare(config)
        default_to_one_rank()
        return _build_trainer(config)
    except ConfigError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(EXIT_BAD_INPUT)
