"""How a resumed job may differ from the job that wrote its checkpoint, and what each difference costs."""

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.methods.shared_state import SharedState
from torchtitan_monarch.ft.protocol.assignments import DataSpec
from torchtitan_monarch.ft.protocol.hashing import hash_of
from torchtitan_monarch.ft.ranks import Ranks
from torchtitan_monarch.ft.state import tensors
from torchtitan_monarch.ft.state.ledger import Ledger
from torchtitan_monarch.store import upgrade
from torchtitan_monarch.store.schemas import JobLayout, Manifest
from torchtitan_monarch.store.settings import CheckpointSettings

VERSION_KEY = "framework.version"
"""A manifest's settings have this key where checkpoints differ between the framework's versions."""

_UNSET = "unset"
_RATE_JUMP = 1.5

# TorchTitan has the schedule left out together with the optimizer. Here the schedule follows the step.
_EXCLUDABLE = {"dataloader", "optimizer", "lr_scheduler", "ema"}


def layout_of(
    state: SharedState, settings: FaultToleranceConfig, data_spec: DataSpec, data_rank: int, ranks: Ranks
) -> JobLayout:
    """Return the shape of this job. Every rank calls this.

    Stored checkpoints are compared by these hashes, so what is hashed is part of the format.
    """
    weights = state.model.trained | state.model.averaged | state.model.copied
    shapes = {name: tuple(tensor.shape) for name, tensor in weights.items()}
    shards = [
        (name, tensors.local(tensor).numel(), str(getattr(tensor, "placements", "")))
        for name, tensor in weights.items()
    ]
    data_ranks, all_shapes, all_shards = zip(*ranks.gather((data_rank, shapes, hash_of(shards))), strict=True)
    return JobLayout(
        num_ranks=ranks.size,
        num_replicas=settings.num_replicas,
        semi_sync_method=settings.method,
        sync_steps=settings.rounds.sync_steps,
        num_fragments=settings.rounds.num_fragments,
        data_ranks=data_ranks,
        model=hash_of(sorted({pair for each in all_shapes for pair in each.items()})),
        sharding=hash_of((data_ranks, all_shards)),
        is_indexed=data_spec.is_indexed,
        batch_tokens=data_spec.pass_tokens // data_spec.batches_per_pass,
    )


class ChangedSetting(NamedTuple):
    """A setting that differs from the checkpoint's."""

    key: str
    old: str
    new: str

    def __str__(self) -> str:
        return f"{self.key} was {self.old}, and is now {self.new}"


def changed_settings(stored: Manifest, settings: dict[str, str]) -> list[ChangedSetting]:
    old = upgrade.known_settings(stored.settings, stored.layout, settings)
    # A table that only one side has comes from another version or recipe, and would drown the rest.
    tables = set(map(_table_of, old)) & set(map(_table_of, settings))
    keys = sorted(key for key in old | settings if _table_of(key) in tables)
    if old.get(VERSION_KEY) != settings.get(VERSION_KEY):  # Each version has keys of its own.
        keys = [key for key in keys if key in old and key in settings]
    found = (ChangedSetting(key, old.get(key, _UNSET), settings.get(key, _UNSET)) for key in keys)
    return [change for change in found if change.old != change.new]


def check(
    path: Path, stored: Manifest, layout: JobLayout, config: CheckpointSettings, *, is_initial: bool
) -> None:
    """Refuse what cannot change. A new run that starts from an initial checkpoint may change more."""
    old = stored.layout
    if not is_initial:
        for change in changed_settings(stored, config.settings):
            if change.key in config.fixed_keys:
                raise ConfigError(
                    f"{path} is of another model: {change}. Set it back, or choose another dump_folder."
                )
    if old.model not in (None, layout.model):
        raise ConfigError(
            f"{path} is of another model: its weights have other names or shapes. "
            "Use the model that it was saved with, or choose another dump_folder."
        )
    if others := sorted(exclusions(stored, config, is_initial=is_initial) - _EXCLUDABLE):
        raise ConfigError(
            f'checkpoint.exclude_from_loading has "{others[0]}", which cannot be left out of {path}; remove '
            "it. To start at step 0 from these weights, name them in checkpoint.initial_load_path of a new "
            "dump_folder, with checkpoint.initial_load_model_only."
        )
    if is_initial:
        return
    if loses_outer_state(stored, layout):
        raise ConfigError(
            f"{path} has format {stored.format}, which holds outer state only for replicas of "
            f"{old.num_ranks} rank(s). Resume with as many and stop the job; the checkpoint that it writes "
            "fits any number."
        )
    if old.is_indexed != layout.is_indexed and "dataloader" not in config.excluded:
        raise ConfigError(
            f"{path} was saved with {_kind_of_data(old)}, and now it is {_kind_of_data(layout)}. "
            'Use the same dataloader, or set checkpoint.exclude_from_loading = ["dataloader"] to read from '
            "the start."
        )


def loses_outer_state(stored: Manifest, layout: JobLayout) -> bool:
    """Return whether the checkpoint has its outer state only in slices that this job's ranks do not have."""
    return upgrade.has_outer_state_by_rank(stored.format) and not stored.layout.shards_like(layout)


def can_continue_own_work(old: JobLayout, new: JobLayout) -> bool:
    """Return whether the steps that the writer had taken beyond the commit mean the same in this job."""
    return old.shards_like(new) and old.semi_sync_method == new.semi_sync_method and _is_same_batch(old, new)


def is_same_job(old: JobLayout, new: JobLayout) -> bool:
    """Return whether the updates of the two jobs should have about the same size."""
    return replace(old, batch_tokens=old.batch_tokens or new.batch_tokens) == new


def exclusions(stored: Manifest, config: CheckpointSettings, *, is_initial: bool) -> set[str]:
    """Return the entries of `checkpoint.exclude_from_loading` that apply to this checkpoint.

    An exclusion applies once: not to a checkpoint that was written under it, unless its subject has changed.
    """
    applied = "" if is_initial else stored.settings.get("checkpoint.exclude_from_loading", "")
    # An optimizer's numbers can change without its state being of no use.
    changes = [each for each in changed_settings(stored, config.settings) if "_kwargs." not in each.key]
    changed_tables = {_table_of(each.key) for each in changes}
    return {name for name in config.excluded if repr(name) not in applied or name in changed_tables}


def why_data_starts_again(old: JobLayout, new: JobLayout, excluded: Collection[str]) -> str:
    """Return the reason why the stored place in the data is of no use, or an empty string.

    A place in a stream means nothing once a shard is cut among another number of ranks.
    """
    if "dataloader" in excluded:
        return "checkpoint.exclude_from_loading names the dataloader"
    if old.is_indexed or new.is_indexed:
        return "" if old.is_indexed == new.is_indexed else "the dataloader is of another kind"
    if old.data_ranks is None:
        return "" if old.num_ranks == new.num_ranks else "the number of ranks has changed"
    before = len(set(old.data_ranks))
    after = len(set(new.data_ranks or ()))
    return "" if before == after else f"each shard was cut among {before} rank(s), and now {after}"


def note_on_inexact_data(ledger: Ledger, old: JobLayout, new: JobLayout) -> str:
    """Return a note for the user if the data cannot go on exactly where it was, or an empty string.

    A stream is counted in batches, so only a place with a bookmark survives a change of their size.
    """
    if new.is_indexed or _is_same_batch(old, new):
        return ""
    undone = ledger.commit.assignment.undone
    has_holes = len({span.shard for span in undone}) < len(undone)
    has_bookmarks = all(ledger.bookmark_before(span.shard, span.start)[0] == span.start for span in undone)
    if has_bookmarks and not has_holes:
        return ""
    return (
        "The batch has another size than in the checkpoint, in which replicas shared a shard of a stream. "
        "Up to a round of each replica's data may be left out or trained on again."
    )


def note_on_global_batch(old: JobLayout, new: JobLayout, data_spec: DataSpec) -> str:
    """Return a note for the user if a constant global batch changes with the size, or an empty string."""
    if not data_spec.shares_steps or data_spec.is_global_batch_set or old.num_replicas == new.num_replicas:
        return ""
    return (
        f"The global batch was that of {old.num_replicas} replica(s), and is now that of {new.num_replicas}, "
        "because the config does not set it. To change only the speed, keep num_replicas and run `scale`."
    )


def note_on_rate(step: int, old: float, new: float) -> str:
    """Return a note for the user if the learning rate jumps at a resume, or an empty string."""
    if max(old, new) <= _RATE_JUMP * min(old, new):
        return ""
    return (
        f"The learning rate jumps from {old:.3g} to {new:.3g} at step {step}, because its schedule is "
        "worked out from the present config, including the total number of steps."
    )


def _is_same_batch(old: JobLayout, new: JobLayout) -> bool:
    return old.batch_tokens in (None, new.batch_tokens)


def _kind_of_data(layout: JobLayout) -> str:
    return "indexed data" if layout.is_indexed else "a stream"


def _table_of(key: str) -> str:
    return key.partition(".")[0]
