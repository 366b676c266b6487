"""Mistakes in TorchTitan's own settings that it would meet only in a running replica."""

import inspect
import os
import re
from pathlib import Path
from typing import Any

from torchtitan_monarch.adapters.titan import layout, patches
from torchtitan_monarch.adapters.titan.optimization import check_optimization
from torchtitan_monarch.adapters.titan.settings import checkpointing_of
from torchtitan_monarch.adapters.versions import is_0_4
from torchtitan_monarch.config.problems import gathering, raise_any, suggest
from torchtitan_monarch.config.schema import require_at_least
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.store.folders import folders_of

_DEGREES = (
    "data_parallel_replicate",
    "tensor_parallel",
    "pipeline_parallel",
    "context_parallel",
    "expert_parallel",
)
_LEAST = {
    "training": {"steps": 1, "seq_len": 1, "local_batch_size": 1, "gc_freq": 1},
    "metrics": {"log_freq": 1},
    "validator": {"freq": 1},
    "lr_scheduler": {"warmup_steps": 0, "decay_ratio": 0, "min_lr_factor": 0, "total_steps": 1},
    "parallelism": {f"{name}_degree": 1 for name in _DEGREES},
}
# TorchTitan 0.4 checks the others itself.
_LEAST_IN_0_4 = {
    "training": {"steps": 1},
    "garbage_collector": {"gc_freq": 1},
    "parallelism": _LEAST["parallelism"],
}


def check_values(config: Any) -> None:
    """Refuse values that are wrong on any host."""
    problems: list[str] = []
    for table, bounds in (_LEAST_IN_0_4 if is_0_4() else _LEAST).items():
        for key, bound in bounds.items():
            with gathering(problems):
                require_at_least(table, getattr(config, table), **{key: bound})
    if not config.dump_folder.strip():
        problems.append("dump_folder is empty; name a folder for the run's output.")
    if layout.model_of(config) is None:
        problems.append("the recipe sets no model_spec; set one there, or set base.flavor.")
    with gathering(problems):
        check_optimization(config)
        for index, group in enumerate(layout.optimizer_groups(config)):
            with gathering(problems):
                _check_pattern(group.key, group.pattern)
                if not is_0_4():  # There each optimizer's settings have names and types.
                    _check_param_group(group.key, config.optimizer.param_groups[index])
    raise_any(problems)


def _check_pattern(key: str, pattern: str) -> None:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ConfigError(f'{key}.pattern is not a regular expression ({error}); ".*" matches all.') from None


def _check_param_group(key: str, group: Any) -> None:
    import torch

    if group.optimizer_name not in ("Adam", "AdamW"):
        return
    optimizer = getattr(torch.optim, group.optimizer_name)
    accepted = inspect.signature(optimizer).parameters.keys() - {"params"}
    for name in group.optimizer_kwargs.keys() - accepted:
        raise ConfigError(f"{key}.optimizer_kwargs.{name} is not a setting; {suggest(name, accepted)}")
    try:
        optimizer([torch.zeros(1)], **group.optimizer_kwargs)
    except (ValueError, TypeError, IndexError, RuntimeError) as error:
        raise ConfigError(f"{key}.optimizer_kwargs do not suit {group.optimizer_name}: {error}.") from None


def check_initial_checkpoint(config: Any) -> None:
    """Refuse a missing `initial_load_path`, unless the run has a checkpoint of its own to resume from."""
    checkpoint = layout.checkpoint_of(config)
    path = checkpoint.initial_load_path
    if not checkpoint.enable or not path or "://" in path or os.path.isdir(path):
        return
    folders = [os.path.join(config.dump_folder, checkpoint.folder)]
    folders += [str(each.root) for each in folders_of(checkpointing_of(config, config.fault_tolerance))[1:]]
    if any("://" in folder or any(Path(folder).glob("step-*")) for folder in folders):
        return
    raise ConfigError(
        f"checkpoint.initial_load_path {path} is not a folder; name one checkpoint, "
        "such as RUN_DIR/checkpoint/step-1000."
    )


def check_local_files(config: Any) -> None:
    """Refuse a tokenizer or a dataset that TorchTitan would not find on this host."""
    from torchtitan.components.tokenizer import HuggingFaceTokenizer

    from torchtitan_monarch.recipes.startup import with_job_defaults

    if type(config.tokenizer) is HuggingFaceTokenizer.Config:
        try:
            vocab_size = config.tokenizer.build(tokenizer_path=config.hf_assets_path).get_vocab_size()
        except Exception as error:  # The tokenizers library raises plain Exception.
            raise ConfigError(
                f"hf_assets_path {config.hf_assets_path} has no usable tokenizer ({error}); "
                'point it at a folder with tokenizer.json, or set tokenizer.type = "bytes".'
            ) from None
        # A model of the transformers backend learns its size only as it is built.
        if vocab_size > (getattr(layout.model_of(config), "vocab_size", None) or vocab_size):
            raise ConfigError(
                f"The tokenizer in {config.hf_assets_path} has {vocab_size} tokens and the model only "
                f"{layout.model_of(config).vocab_size}; change hf_assets_path or base.flavor."
            )

    loaders = layout.loaders_of(with_job_defaults(config))
    if check := getattr(loaders.get("validator.dataloader"), "check", None):
        check()
    for key, loader in loaders.items():
        patches.of_this_release("recipes").check_dataset(key, loader)
