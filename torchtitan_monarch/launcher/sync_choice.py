"""Settles a job's sync method as the job starts, from its config and from what its run has stored.

A default may change between releases, and a flag may be forgotten at a resume. Neither must change how a run
trains. So each sync setting that the config leaves unset takes the value that the run last had.
"""

import ast
import contextlib
import dataclasses

from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.config.sync_methods import EXACT_MODE, TITLES
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.observe.events import read_events
from torchtitan_monarch.store import upgrade
from torchtitan_monarch.store.folders import folders_of
from torchtitan_monarch.store.lineage import Lineage
from torchtitan_monarch.store.settings import CheckpointSettings

_KEPT_BY_ROUNDS = (
    "sync_steps", "num_fragments", "sync_delay_steps", "enable_uneven_rounds", "delta_dtype",
    "outer_lr", "outer_momentum", "outer_nesterov",
)  # fmt: skip


def choose_sync(settings: FaultToleranceConfig, checkpointing: CheckpointSettings) -> FaultToleranceConfig:
    """Return the settings with the method named, the stored run's values filled in, and the reason."""
    stored = _settings_of_checkpoint(checkpointing) or _settings_of_last_launch(checkpointing)
    stored_method = stored.get("semi_sync_method")
    method = settings.semi_sync_method or str(stored_method or settings.method)
    try:
        chosen = dataclasses.replace(settings, semi_sync_method=method)
    except ConfigError as error:
        if method == settings.method:
            raise
        raise ConfigError(
            f'The run in {checkpointing.run_dir} keeps its semi_sync_method, "{method}". {error}'
        ) from None

    defaults = chosen.with_defaults()
    kept = []
    if method == stored_method:
        for key in ("sync_steps",) if method == EXACT_MODE else _KEPT_BY_ROUNDS:
            if getattr(settings, key) is not None or stored.get(key) is None:
                continue
            # A stored value may not go with one that the config has changed, as a delay with shorter rounds.
            with contextlib.suppress(ConfigError):
                chosen = dataclasses.replace(chosen, **{key: stored[key]})  # type: ignore[arg-type]
                if stored[key] != getattr(defaults, key):
                    kept.append(f"{key} = {str(stored[key]).lower()}")

    note = f"{TITLES.get(method, method)}, {_reason(settings, is_stored=stored_method is not None)}."
    if kept:
        note += f" The run keeps its {', '.join(kept)}."
    chosen = chosen.with_defaults()
    chosen.sync_note = note
    return chosen


def _reason(settings: FaultToleranceConfig, *, is_stored: bool) -> str:
    if settings.semi_sync_method is not None:
        return f'because the config sets semi_sync_method = "{settings.semi_sync_method}"'
    if is_stored:
        return "because this run has trained that way and semi_sync_method is unset"
    if keys := settings.round_keys_set:
        return f"because the config sets {keys[0]} and no semi_sync_method"
    return "which is the default"


def _settings_of_checkpoint(checkpointing: CheckpointSettings) -> dict[str, object]:
    """Return the `[fault_tolerance]` values of the run's newest checkpoint, or none if there is none.

    Whatever keeps the checkpoints from being read is left for the replicas to report.
    """
    with contextlib.suppress(OSError, ConfigError):
        for checkpoint in Lineage(folders_of(checkpointing), checkpointing).history:
            manifest = checkpoint.manifest
            if manifest is not None:
                return _values_of(upgrade.known_settings(manifest.settings, manifest.layout, {}))
    return {}


def _values_of(recorded: dict[str, str]) -> dict[str, object]:
    values = {}
    for name in ("semi_sync_method", *_KEPT_BY_ROUNDS):
        with contextlib.suppress(KeyError, ValueError, SyntaxError):
            values[name] = ast.literal_eval(recorded[f"fault_tolerance.{name}"])
    return values


def _settings_of_last_launch(checkpointing: CheckpointSettings) -> dict[str, object]:
    """Return the sync settings of a run that has no checkpoint, from its events. A new run has none."""
    with contextlib.suppress(ConfigError):
        return upgrade.sync_settings(read_events(checkpointing.run_dir))
    return {}


def recorded_sync_settings(settings: FaultToleranceConfig) -> dict[str, str | float | bool]:
    """Return what `job_started` records, so that a run with no checkpoint keeps it too."""
    values = {key: getattr(settings.with_defaults(), key) for key in ("semi_sync_method", *_KEPT_BY_ROUNDS)}
    return {key: value for key, value in values.items() if value is not None}
