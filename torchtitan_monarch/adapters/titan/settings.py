"""This module tells the runtime, which knows no TorchTitan, what it needs of a `Trainer.Config`.

A checkpoint records settings under TorchTitan 0.3's keys, so that a resume can compare them on either
release.
"""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from torchtitan_monarch.adapters.titan.compat.keys_0_3.names import stored_key
from torchtitan_monarch.adapters.titan.config import queries
from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.settings import flatten, shared_keys
from torchtitan_monarch.store.settings import CheckpointSettings

if TYPE_CHECKING:
    from torchtitan.components.checkpointer import CheckpointManager
    from torchtitan.trainer import Trainer

# Replicas must agree on these tables and keys, which are given by their stored names.
_SHARED_TABLES = ("optimizer", "lr_scheduler", "parallelism")
_SHARED_KEYS = (
    "training.steps", "training.max_norm", "training.dtype", "debug.seed", "checkpoint.enable",
    "checkpoint.folder", "checkpoint.interval", "checkpoint.load_step", "checkpoint.initial_load_path",
)  # fmt: skip
# These say where and how a job is run and watched, and a resume does not compare them.
_UNRECORDED = (
    "dump_folder", "monarch", "chaos", "fault_tolerance", "model", "model_spec", "metrics", "profiler",
    "comm",
)  # fmt: skip


def checkpointing_of(config: Trainer.Config, settings: FaultToleranceConfig) -> CheckpointSettings:
    """Return the job's checkpoint settings in the runtime's terms."""
    checkpointer = queries.checkpointer_of(config)
    is_enabled = queries.is_checkpointing(config)
    initial_path = checkpointer.initial_load_path if is_enabled else None
    return CheckpointSettings(
        run_dir=config.dump_folder,
        folder=checkpointer.folder,
        is_enabled=is_enabled,
        is_load_only=checkpointer.load_only,
        interval=checkpointer.interval,
        saves_first_commit=checkpointer.enable_first_step_checkpoint,
        num_kept=checkpointer.keep_latest_k,
        load_step=None if checkpointer.load_step == -1 else checkpointer.load_step,
        excluded=tuple(checkpointer.exclude_from_loading),
        fallback_folder=settings.fallback_checkpoint_folder,
        initial_path=None if "://" in (initial_path or "") else initial_path,
        is_initial_model_only=checkpointer.initial_load_model_only,
        export_form=_export_form(config),
        settings=_recorded_settings(config, settings),
        fixed_keys=tuple(queries.model_identity(config)),
    )


def refuse_changed_checkpointer(before: CheckpointManager.Config, config: Trainer.Config) -> None:
    """Refuse what a trainer's constructor or an override has changed, since the job has read it already."""
    after = queries.checkpointer_of(config)
    old = queries.fields_of(before)
    changed = [
        f"checkpoint.{key}" for key, value in queries.fields_of(after).items() if value != old.get(key)
    ]
    if changed or type(after) is not type(before):
        raise ConfigError(
            f"The trainer or an override changed {', '.join(changed) or 'the checkpointer'} after the job "
            "had read it; set it in the recipe or the file."
        )


def shared_settings(config: Trainer.Config, settings: FaultToleranceConfig) -> dict[str, str]:
    """Return the settings that must be equal among replicas for an average to make sense, by dotted keys."""
    shared = {
        key: text
        for key, text in _recipe_settings(config).items()
        if key in _SHARED_KEYS or key.partition(".")[0] in _SHARED_TABLES or key.startswith("optim.ema")
    }
    model = {key: repr(value) for key, value in queries.model_identity(config).items()}
    return shared | model | shared_keys(settings)


def _export_form(config: Trainer.Config) -> str | None:
    """Name the form of the final weights, if the recipe asks for another than a checkpoint's."""
    checkpointer = queries.checkpointer_of(config)
    if not queries.is_checkpointing(config) or checkpointer.load_only:
        return None
    if checkpointer.last_save_in_hf:
        return f"huggingface {checkpointer.export_dtype}"
    if checkpointer.last_save_model_only and checkpointer.export_dtype != "float32":
        return f"dcp {checkpointer.export_dtype}"
    return None


def _recorded_settings(config: Trainer.Config, settings: FaultToleranceConfig) -> dict[str, str]:
    recorded = _recipe_settings(config) | shared_settings(config, settings)
    del recorded["checkpoint.load_step"]
    return recorded


def _recipe_settings(config: Trainer.Config) -> dict[str, str]:
    """Return TorchTitan's own settings as text, by their stored keys."""
    texts = {}
    for name, table in queries.fields_of(config).items():
        if name in _UNRECORDED:
            continue
        if name == "checkpointer":  # It is recorded in full, with `enable`, even if it is None.
            table = {"enable": True} | queries.fields_of(queries.checkpointer_of(config))
        for key, text in flatten(name, table):
            # Our loaders keep here what a job tells them as it starts, such as `dump_folder`.
            if "dataloader._run_dir" in key or "dataloader._own_list" in key:
                continue
            # The text of a list of functions has their addresses, which differ between processes.
            texts[stored_key(key)] = re.sub(r" at 0x\w+>", ">", text)
    return texts
