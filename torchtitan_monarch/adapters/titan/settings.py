"""What the runtime needs to know of a TorchTitan config."""

import dataclasses
import re
from typing import Any

from torchtitan_monarch.adapters.titan import layout
from torchtitan_monarch.adapters.versions import is_0_4
from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.ft.settings import flatten, shared_keys
from torchtitan_monarch.store.settings import CheckpointSettings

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


def checkpointing_of(config: Any, settings: FaultToleranceConfig) -> CheckpointSettings:
    checkpoint = layout.checkpoint_of(config)
    initial_path = checkpoint.initial_load_path if checkpoint.enable else None
    return CheckpointSettings(
        run_dir=config.dump_folder,
        folder=checkpoint.folder,
        is_enabled=checkpoint.enable,
        is_load_only=checkpoint.load_only,
        interval=checkpoint.interval,
        saves_first_commit=checkpoint.enable_first_step_checkpoint,
        num_kept=checkpoint.keep_latest_k,
        load_step=None if checkpoint.load_step == -1 else checkpoint.load_step,
        excluded=tuple(checkpoint.exclude_from_loading),
        fallback_folder=settings.fallback_checkpoint_folder,
        initial_path=None if "://" in (initial_path or "") else initial_path,
        is_initial_model_only=checkpoint.initial_load_model_only,
        export_form=_export_form(checkpoint),
        settings=_recorded_settings(config, settings),
        fixed_keys=_model_keys(),
    )


def _export_form(checkpoint: Any) -> str | None:
    if not checkpoint.enable or checkpoint.load_only:
        return None
    if checkpoint.last_save_in_hf:
        return f"huggingface {checkpoint.export_dtype}"
    wants_dtype = checkpoint.last_save_model_only and checkpoint.export_dtype != "float32"
    return f"dcp {checkpoint.export_dtype}" if wants_dtype else None


def _model_keys() -> tuple[str, str]:
    return ("model.name", "model.size") if is_0_4() else ("model_spec.name", "model_spec.flavor")


def _recorded_settings(config: Any, settings: FaultToleranceConfig) -> dict[str, str]:
    recorded = _recipe_settings(config) | shared_settings(config, settings)
    del recorded["checkpoint.load_step"]
    return recorded


def _recipe_settings(config: Any) -> dict[str, str]:
    """Under release 1's names, so that a checkpoint's can be compared on either release of TorchTitan."""
    tables = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    if is_0_4():
        tables["checkpointer"] = vars(layout.checkpoint_of(config))
    pairs = (
        pair for name, table in tables.items() if name not in _UNRECORDED for pair in flatten(name, table)
    )
    # The text of a list of functions has their addresses. A loader's `_run_dir` is `dump_folder`.
    return {
        _release_1_name(key): re.sub(r" at 0x\w+>", ">", text)
        for key, text in pairs
        if not key.endswith("dataloader._run_dir")
    }


def _release_1_name(key: str) -> str:
    if group := re.fullmatch(r"optim\.optimizer\.optimizers\.(\d+)\.(.+)", key):
        name = group[2] if group[2] == "pattern" else f"optimizer_kwargs.{group[2]}"
        return f"optimizer.param_groups.{group[1]}.{name}"
    for old, new in (layout.RENAMED_IN_0_4 | {"training.seq_len": "training.max_context_length"}).items():
        if f"{key}.".startswith(f"{new}."):
            return old + key.removeprefix(new)
    return key


def shared_settings(config: Any, settings: FaultToleranceConfig) -> dict[str, str]:
    """Those under which averaging replicas makes sense only if they are equal, by their dotted keys."""
    pairs = [
        (key, text)
        for key, text in _recipe_settings(config).items()
        if key in _SHARED_KEYS or key.partition(".")[0] in _SHARED_TABLES
    ]
    pairs += zip(_model_keys(), map(repr, layout.model_name(config)), strict=True)
    return dict(pairs) | shared_keys(settings)
