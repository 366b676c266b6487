"""How a resumed job differs from the one that wrote its checkpoint."""

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.store import upgrade
from torchtitan_monarch.store.schemas import JobLayout, Manifest
from torchtitan_monarch.store.settings import CheckpointSettings

VERSION_KEY = "framework.version"
"""In the settings, where checkpoints differ between the framework's versions."""

_UNSET = "unset"
_RATE_JUMP = 1.5


class Change(NamedTuple):
    key: str
    old: str
    new: str

    def __str__(self) -> str:
        return f"{self.key} was {self.old}, and is now {self.new}"


def changes(stored: Manifest, settings: dict[str, str]) -> list[Change]:
    old = upgrade.known_settings(stored.settings, stored.layout, settings)
    # A table that only one side has comes from another version or recipe, and would drown the rest.
    tables = {key.partition(".")[0] for key in old} & {key.partition(".")[0] for key in settings}
    keys = sorted(key for key in old | settings if key.partition(".")[0] in tables)
    if old.get(VERSION_KEY) != settings.get(VERSION_KEY):  # Each version has keys of its own.
        keys = [key for key in keys if key in old and key in settings]
    found = (Change(key, old.get(key, _UNSET), settings.get(key, _UNSET)) for key in keys)
    return [change for change in found if change.old != change.new]


def check(
    path: Path, stored: Manifest, layout: JobLayout, config: CheckpointSettings, *, is_initial: bool
) -> None:
    """Refuse what cannot change. A new run that starts from an initial checkpoint may change more."""
    old = stored.layout
    for change in () if is_initial else changes(stored, config.settings):
        if change.key in config.fixed_keys:
            raise ConfigError(
                f"{path} is of another model: {change}. Set it back, or choose another dump_folder."
            )
    if old.model not in (None, layout.model):
        raise ConfigError(
            f"{path} is of another model: its weights have other names or shapes. "
            "Use the model that it was saved with, or choose another dump_folder."
        )
    if upgrade.has_outer_state_by_rank(stored.format) and not old.shards_like(layout) and not is_initial:
        raise ConfigError(
            f"{path} has format {stored.format}, which holds outer state only for replicas of "
            f"{old.num_ranks} rank(s). "
            "Resume with as many and stop the job; the checkpoint that it writes fits any number."
        )
    if old.is_indexed != layout.is_indexed and not is_initial and "dataloader" not in config.excluded:
        kinds = ("a stream", "indexed data")
        raise ConfigError(
            f"{path} was saved with {kinds[old.is_indexed]}, and now it is {kinds[layout.is_indexed]}. "
            'Use the same dataloader, or set checkpoint.exclude_from_loading = ["dataloader"] to read from '
            "the start."
        )


def exclusions(stored: Manifest, config: CheckpointSettings, *, is_initial: bool) -> set[str]:
    """Each applies once. That is past for a checkpoint written under it, unless its subject has changed."""
    before = "" if is_initial else stored.settings.get("checkpoint.exclude_from_loading", "")
    # An optimizer's numbers can change without its state being of no use.
    changed = {c.key.partition(".")[0] for c in changes(stored, config.settings) if "_kwargs." not in c.key}
    return {name for name in config.excluded if repr(name) not in before or name in changed}


def why_data_starts_again(old: JobLayout, new: JobLayout, excluded: Collection[str]) -> str:
    """A place in a stream means nothing once a shard is cut among another number of ranks."""
    if "dataloader" in excluded:
        return "checkpoint.exclude_from_loading names the dataloader"
    if old.is_indexed or new.is_indexed:
        return "" if old.is_indexed == new.is_indexed else "the dataloader is of another kind"
    if old.data_ranks is None:
        return "" if old.num_ranks == new.num_ranks else "the number of ranks has changed"
    before, after = (len(set(each.data_ranks or ())) for each in (old, new))
    return "" if before == after else f"each shard was cut among {before} rank(s), and now {after}"


def rate_jump(step: int, old: float, new: float) -> str:
    if max(old, new) <= _RATE_JUMP * min(old, new):
        return ""
    return (
        f"The learning rate jumps from {old:.3g} to {new:.3g} at step {step}, because its schedule is "
        "worked out from the present config, including the total number of steps."
    )
