"""From the user's settings to the rules that the machines obey."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from torchtitan_monarch.config.schema import FaultToleranceConfig, MonarchConfig
from torchtitan_monarch.ft.protocol.outer_rule import AVERAGE, FIXED_DEFAULTS, OuterSGD
from torchtitan_monarch.ft.protocol.rules import Rules
from torchtitan_monarch.ft.protocol.schedule import Schedule
from torchtitan_monarch.ft.protocol.watchdog import pulse_seconds
from torchtitan_monarch.store.settings import CheckpointSettings

# Gradient norms spike in healthy runs, and clipping deals with that.
_GRADIENT_MARGIN = 100
# Settings that say how one replica uses its hosts, and change no result.
_OWN_TO_A_REPLICA = (
    "enable", "replica_id", "interface", "transport", "num_streams", "enable_host_offload",
    "enable_sharded_overlap",
    "collective_timeout_seconds", "hang_timeout_seconds", "outage_timeout_seconds",
    "fallback_checkpoint_folder",
)  # fmt: skip


def schedule_of(settings: FaultToleranceConfig) -> Schedule:
    if settings.semi_sync_method == "none":
        return Schedule(round_steps=1, num_fragments=1, delay_steps=0)
    delay_steps = settings.sync_delay_steps
    if delay_steps is None:
        delay_steps = settings.sync_steps // settings.num_fragments // 10
    return Schedule(settings.sync_steps, settings.num_fragments, delay_steps)


def outer_of(settings: FaultToleranceConfig) -> OuterSGD:
    """The fixed rule."""
    if settings.semi_sync_method != "diloco":
        return AVERAGE
    given: dict[str, Any] = {
        "lr": settings.outer_lr,
        "momentum": settings.outer_momentum,
        "nesterov": settings.outer_nesterov,
    }
    return FIXED_DEFAULTS._replace(**{key: value for key, value in given.items() if value is not None})


def rules_of(
    job: str,
    settings: FaultToleranceConfig,
    checkpointing: CheckpointSettings,
    *,
    total_steps: int,
    monarch: MonarchConfig | None,
) -> Rules:
    """`monarch` is None under torchrun."""
    is_per_step = settings.semi_sync_method == "none"
    restarts = monarch or MonarchConfig()
    return Rules(
        job=job,
        num_replicas=settings.num_replicas,
        min_replicas=settings.min_replica_size,
        total_steps=total_steps,
        schedule=schedule_of(settings),
        outer=outer_of(settings),
        may_adapt=settings.semi_sync_method == "diloco" and not settings.sets_outer_key,
        is_per_step=is_per_step,
        has_uneven_rounds=settings.enable_uneven_rounds and not is_per_step,
        digest_steps=settings.sync_steps if is_per_step else 1,
        outlier_factor=settings.outlier_factor * (_GRADIENT_MARGIN if is_per_step else 1),
        save_steps=checkpointing.interval if checkpointing.saves else 0,
        saves_first_commit=checkpointing.saves_first_commit,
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


def shared_keys(settings: FaultToleranceConfig) -> dict[str, str]:
    """Those of the table that all replicas must agree on, and that a checkpoint records."""
    pairs = flatten("fault_tolerance", settings)
    return {key: value for key, value in pairs if key.partition(".")[2] not in _OWN_TO_A_REPLICA}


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
