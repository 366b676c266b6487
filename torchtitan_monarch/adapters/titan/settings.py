"""What the runtime needs to know of a TorchTitan config."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.ft.runtime.settings import Checkpointing

# Settings that say how one replica uses its hosts, and change no result.
_OWN_TO_A_REPLICA = (
    "enable", "replica_id", "interface", "transport", "num_streams", "enable_host_offload",
    "collective_timeout_seconds", "hang_timeout_seconds", "outage_timeout_seconds",
    "fallback_checkpoint_folder",
)  # fmt: skip
_SHARED_KEYS = {
    "training": ("steps", "max_norm", "dtype"),
    "debug": ("seed",),
    "model_spec": ("name", "flavor"),
    "checkpoint": ("enable", "folder", "interval", "load_step", "initial_load_path"),
}


def checkpointing_of(config: Any) -> Checkpointing:
    checkpoint = config.checkpoint
    return Checkpointing(
        run_dir=config.dump_folder,
        folder=checkpoint.folder,
        is_enabled=checkpoint.enable,
        is_load_only=checkpoint.load_only,
        interval=checkpoint.interval,
        saves_first_commit=checkpoint.enable_first_step_checkpoint,
        num_kept=checkpoint.keep_latest_k,
        load_step=None if checkpoint.load_step == -1 else checkpoint.load_step,
        excluded=tuple(checkpoint.exclude_from_loading),
    )


def shared_settings(config: Any, settings: FaultToleranceConfig) -> dict[str, str]:
    """Those under which averaging replicas makes sense only if they are equal, by their dotted keys."""
    pairs = [
        pair
        for name in ("optimizer", "lr_scheduler", "parallelism")
        for pair in flatten(name, getattr(config, name))
    ]
    for table, keys in _SHARED_KEYS.items():
        pairs += [(f"{table}.{key}", repr(getattr(getattr(config, table), key))) for key in keys]
    ours = flatten("fault_tolerance", settings)
    return dict(pairs) | {key: value for key, value in ours if key.partition(".")[2] not in _OWN_TO_A_REPLICA}


def flatten(key: str, value: object) -> Iterator[tuple[str, str]]:
    """Each setting under `key` as text that is the same in every process."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif isinstance(value, list | tuple) and any(map(dataclasses.is_dataclass, value)):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for name, item in value.items():
            yield from flatten(f"{key}.{name}", item)
    elif isinstance(value, bool | int | float | str | list | tuple | None):
        yield key, repr(list(value) if isinstance(value, tuple) else value)
    else:
        yield key, getattr(value, "__qualname__", type(value).__qualname__)
