"""From the user's settings to the rules that the machines obey."""

import dataclasses
from collections.abc import Iterator

from torchtitan_monarch.config.schema import FaultToleranceConfig, MonarchConfig
from torchtitan_monarch.ft.methods.base import method_of
from torchtitan_monarch.ft.protocol import data_plan
from torchtitan_monarch.ft.protocol.assignments import DataSpec
from torchtitan_monarch.ft.protocol.rules import Rules
from torchtitan_monarch.ft.protocol.watchdog import pulse_seconds
from torchtitan_monarch.store.settings import CheckpointSettings

# Settings that say how one replica uses its hosts, and change no result.
_OWN_TO_A_REPLICA = (
    "enable", "replica_id", "interface", "transport", "num_streams", "enable_host_offload",
    "enable_sharded_overlap", "enable_memory_copies",
    "collective_timeout_seconds", "hang_timeout_seconds", "outage_timeout_seconds",
    "fallback_checkpoint_folder", "sync_note",
)  # fmt: skip


def rules_of(
    job: str,
    settings: FaultToleranceConfig,
    checkpointing: CheckpointSettings,
    *,
    total_steps: int,
    monarch: MonarchConfig | None,
) -> Rules:
    """Return the rules of a job, without importing torch. `monarch` is None under torchrun."""
    method = method_of(settings)
    restarts = monarch or MonarchConfig()
    rules = Rules(
        job=job,
        num_replicas=settings.num_replicas,
        min_replicas=settings.min_replica_size,
        total_steps=total_steps,
        schedule=method.schedule(settings),
        outlier_factor=settings.outlier_factor,
        save_steps=checkpointing.interval if checkpointing.saves else 0,
        saves_first_commit=checkpointing.saves_first_commit,
        takes_memory_copies=settings.enable_memory_copies is not False,
        outage_seconds=settings.outage_timeout_seconds,
        pulse_seconds=pulse_seconds(
            settings.num_replicas + restarts.num_standbys, settings.hang_timeout_seconds
        ),
        hang_seconds=settings.hang_timeout_seconds,
        can_restart=monarch is not None,
        max_restarts=restarts.max_restarts,
        backoff_seconds=restarts.restart_backoff_seconds,
        max_skipped=settings.max_skipped_batches,
    )
    rules = method.adjust_rules(rules, settings)
    return data_plan.with_data(rules, DataSpec(), settings.enable_constant_global_batch)


def shared_keys(settings: FaultToleranceConfig) -> dict[str, str]:
    """Return the settings that all replicas must agree on, and that a checkpoint records."""
    values = dataclasses.asdict(settings) | settings.rounds._asdict() | {"semi_sync_method": settings.method}
    if not settings.keeps_global_batch:
        values["enable_constant_global_batch"] = False
    shared = {key: value for key, value in values.items() if key not in _OWN_TO_A_REPLICA}
    return dict(flatten("fault_tolerance", shared))


def flatten(key: str, value: object) -> Iterator[tuple[str, str]]:
    """Yield each setting under `key`, as text that is the same in every process."""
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
