"""TorchTitan would meet these mistakes only in a running replica, so they are refused before any starts.

- `check_values` refuses what is wrong on any host, as the config is made.
- `check_replica_config` refuses what is wrong with fault tolerance.
- The others look at the job's files, which only some hosts may see.

`host.py` has what depends on the device and on torch. Importing this module does not import torch.
"""

from __future__ import annotations

import copy
import math
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from torchtitan_monarch.adapters.titan import installed
from torchtitan_monarch.adapters.titan.compat import as_0_4, installed_key, replaced_on_0_3
from torchtitan_monarch.adapters.titan.config import queries
from torchtitan_monarch.adapters.titan.patches import private
from torchtitan_monarch.adapters.titan.settings import checkpointing_of
from torchtitan_monarch.config.fitness import Problem
from torchtitan_monarch.config.problems import gathering, raise_any
from torchtitan_monarch.config.schema import FaultToleranceConfig, require_at_least
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.store.folders import folders_of

if TYPE_CHECKING:
    from torchtitan.trainer import Trainer

    from torchtitan_monarch.adapters.titan.config import JobConfig

LEAST_DEGREES = {
    "data_parallel_replicate_degree": 1,
    "tensor_parallel_degree": 1,
    "pipeline_parallel_degree": 1,
    "context_parallel_degree": 1,
    "expert_parallel_degree": 1,
}
# Every optimizer needs these to be 0 or more, and below the limit. Torch's own checks let infinity through.
_OPTIMIZER_LIMITS = {"lr": math.inf, "eps": math.inf, "weight_decay": math.inf, "betas": 1, "momentum": 1}


def check_values(config: Trainer.Config) -> None:
    """Refuse values that are wrong on any host, all in one error."""
    problems: list[str] = []
    for table, bounds in lower_bounds().items():
        for key, bound in bounds.items():
            with gathering(problems):
                require_at_least(table, getattr(config, table), **{key: bound})
    if not config.dump_folder.strip():
        problems.append("dump_folder is empty; name a folder for the run's output.")
    if as_0_4(config).model is None:
        problems.append("the recipe sets no model_spec; set one there, or set base.flavor.")
    with gathering(problems):
        _check_optimization(config)
        for index, group in enumerate(queries.optimizer_groups(config)):
            with gathering(problems):
                _check_pattern(group)
                check_optimizer_arguments(config, index)
    raise_any(problems)


@replaced_on_0_3("checks")
def lower_bounds() -> dict[str, dict[str, int]]:
    """Return the least value of each setting that TorchTitan does not check itself, by its table."""
    return {"training": {"steps": 1}, "garbage_collector": {"gc_freq": 1}, "parallelism": LEAST_DEGREES}


@replaced_on_0_3("checks")
def check_optimizer_arguments(config: Trainer.Config, index: int) -> None:
    """An optimizer's arguments are typed fields, which were checked as they were set."""


def _check_pattern(group: queries.OptimizerGroup) -> None:
    try:
        re.compile(group.pattern)
    except re.error as error:
        raise ConfigError(
            f'{group.key}.pattern is not a regular expression ({error}); ".*" matches all.'
        ) from None


def _check_optimization(config: Trainer.Config) -> None:
    """Refuse settings under which training runs, and learns nothing or diverges."""
    max_norm = as_0_4(config).optim.max_norm
    if not max_norm > 0:
        raise ConfigError(
            f"{installed_key('optim.max_norm')} is {max_norm}, which would zero or reverse every "
            "gradient; set it above 0, or to inf for no clipping."
        )
    for group in queries.optimizer_groups(config):
        for name, limit in _OPTIMIZER_LIMITS.items():
            _check_range(f"{group.settings_key}.{name}", group.settings.get(name), limit)


def _check_range(key: str, value: object, limit: float) -> None:
    numbers = value if isinstance(value, list | tuple) else [value]
    if any(isinstance(number, int | float) and not 0 <= number < limit for number in numbers):
        wanted = "a finite number, 0 or more" if limit == math.inf else f"0 or more, and below {limit}"
        raise ConfigError(f"{key} is {value}; use {wanted}.")


def check_replica_config(config: Trainer.Config, settings: FaultToleranceConfig, num_ranks: int) -> int:
    """Refuse what a replica of `num_ranks` cannot run. Return how many shards the job cuts its data into."""
    from torchtitan_monarch.adapters.titan.data import check_batch_and_bounds
    from torchtitan_monarch.store.lineage import Lineage

    _check_optimization(config)
    try:
        dp_degree = data_parallel_degree(config, num_ranks)
    except (AssertionError, ValueError) as error:
        raise ConfigError(
            f"The parallelism degrees do not fit a replica of {num_ranks} rank(s): {error} They describe one "
            "replica, which has monarch.hosts_per_replica x monarch.procs_per_host ranks."
        ) from error
    check_batch_and_bounds(config, settings, dp_degree)
    _refuse_unsupported(as_0_4(config))
    _refuse_other_checkpointing(config)
    checkpointing = checkpointing_of(config, settings)
    if checkpointing.load_step is not None:
        Lineage(folders_of(checkpointing), checkpointing).candidates()  # This refuses a step that is missing.
    return dp_degree * settings.num_replicas


@replaced_on_0_3("checks")
def data_parallel_degree(config: Trainer.Config, num_ranks: int) -> int:
    """Return how many of a replica's ranks read different data.

    TorchTitan raises if the degrees do not fit.
    """
    from torchtitan.distributed import ParallelismContext
    from torchtitan.distributed.parallelism_context import DistributedTopology

    parallelism = copy.copy(config.parallelism)
    parallelism.save_parallelism_folder = None  # Saving it needs the ranks.
    context = ParallelismContext.from_config(parallelism, DistributedTopology(num_ranks), dump_folder="")
    return context.dp_replicate * context.dp_shard


def _refuse_unsupported(config: Trainer.Config) -> None:
    if config.create_seed_checkpoint:
        raise _unsupported(installed_key("create_seed_checkpoint"), "make it with both flags off")
    if config.comm.backend != "default":
        raise _unsupported(f"{installed_key('comm.backend')} = {config.comm.backend!r}", 'use "default"')
    checkpointer = queries.checkpointer_of(config)
    for key, folder in (("dump_folder", config.dump_folder), ("checkpoint.folder", checkpointer.folder)):
        if "://" in folder:
            raise _unsupported(f"A remote {key}", "mount it")


def _refuse_other_checkpointing(config: Trainer.Config) -> None:
    """The job writes its checkpoints itself, and takes the learning rate from the step."""
    if not queries.is_checkpointing(config):
        return
    checkpointer = queries.checkpointer_of(config)
    if private.saves_in_own_way(checkpointer):
        raise _unsupported(
            f"The checkpointer {queries.class_name_of(checkpointer)}, which saves in a way of its own,",
            "use TorchTitan's CheckpointManager",
        )
    excluded = set(checkpointer.exclude_from_loading)
    if "lr_scheduler" in excluded and not excluded & {"optimizer", "train_state"}:
        raise _unsupported(
            'checkpoint.exclude_from_loading = ["lr_scheduler"]',
            "remove it, since the rate follows the step and the present config's schedule",
        )


def _unsupported(subject: str, fix: str) -> ConfigError:
    return ConfigError(f"{subject} does not work with fault tolerance; {fix}.")


def check_initial_checkpoint(config: JobConfig) -> None:
    """Refuse a missing `initial_load_path`, unless the run has a checkpoint of its own to resume from."""
    checkpointer = queries.checkpointer_of(config)
    path = checkpointer.initial_load_path
    if not queries.is_checkpointing(config) or not path or "://" in path or os.path.isdir(path):
        return
    fallbacks = folders_of(checkpointing_of(config, config.fault_tolerance))[1:]
    folders = [os.path.join(config.dump_folder, checkpointer.folder), *(str(each.root) for each in fallbacks)]
    if any("://" in folder or any(Path(folder).glob("step-*")) for folder in folders):
        return
    raise ConfigError(
        f"checkpoint.initial_load_path {path} is not a folder; name one checkpoint, "
        "such as RUN_DIR/checkpoint/step-1000."
    )


def check_local_files(config: JobConfig) -> None:
    """Refuse a tokenizer or a dataset that TorchTitan would not find on this host."""
    from torchtitan_monarch.recipes.startup import with_job_defaults

    _check_tokenizer(config)
    loaders = queries.loaders_of(with_job_defaults(config))
    if check := getattr(loaders.get("validator.dataloader"), "check", None):
        check()
    for key, loader in loaders.items():
        installed.catalog.check_dataset(key, loader)


def _check_tokenizer(config: JobConfig) -> None:
    from torchtitan.components.tokenizer import HuggingFaceTokenizer

    if type(config.tokenizer) is not HuggingFaceTokenizer.Config:
        return
    try:
        num_tokens = config.tokenizer.build(tokenizer_path=config.hf_assets_path).get_vocab_size()
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise ConfigError(
            f"hf_assets_path {config.hf_assets_path} has no usable tokenizer ({error}); "
            'point it at a folder with tokenizer.json, or set tokenizer.type = "bytes".'
        ) from None
    vocab_size = queries.vocab_size_of(config)
    if vocab_size and num_tokens > vocab_size:
        raise ConfigError(
            f"The tokenizer in {config.hf_assets_path} has {num_tokens} tokens and the model only "
            f"{vocab_size}; change hf_assets_path or base.flavor."
        )


def paths_to_read(config: JobConfig) -> dict[str, str]:
    """Return the absolute paths that `doctor --cluster` looks for on each host, by their keys."""
    from torchtitan.components.tokenizer import HuggingFaceTokenizer

    paths = {}
    if isinstance(config.tokenizer, HuggingFaceTokenizer.Config):
        paths["hf_assets_path"] = config.hf_assets_path
    if queries.is_checkpointing(config):
        paths["checkpoint.initial_load_path"] = queries.checkpointer_of(config).initial_load_path
    for key, loader in queries.loaders_of(config).items():
        if not installed.catalog.reads_the_hub(loader):
            paths[f"{key}.dataset_path"] = getattr(loader, "dataset_path", None)
        for number, source in enumerate(getattr(loader, "sources", ())):
            paths[f"{key}.sources.{number}.path"] = getattr(source, "path", None)
    return {
        key: os.path.abspath(os.path.expanduser(path))
        for key, path in paths.items()
        if path and "://" not in path
    }


def problems_here(config: JobConfig) -> list[Problem]:
    """Return, for `doctor --cluster`, what is wrong with the tokenizer and the data on this host."""
    from torchtitan_monarch.recipes.startup import check_training_data

    streams = "is streamed from the Hugging Face Hub by every rank, which can pass its rate limit"
    problems = [
        Problem("data", False, f'{key} {streams}; download it, and set {key}.type = "indexed".')
        for key, loader in queries.loaders_of(config).items()
        if installed.catalog.reads_the_hub(loader)
    ]
    for check in (check_training_data, check_local_files):
        try:
            check(config)
        except ConfigError as error:
            problems.append(Problem("data", True, str(error)))
    return problems
