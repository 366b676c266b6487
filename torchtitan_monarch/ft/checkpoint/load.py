"""Reading one sound checkpoint into a replica."""

import functools
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.checkpoint import block_form, changes, data, dcp_form, outer, record
from torchtitan_monarch.ft.checkpoint.context import Context
from torchtitan_monarch.ft.checkpoint.fusing import Fusing
from torchtitan_monarch.ft.methods.shared_state import with_digests
from torchtitan_monarch.ft.ranks import Ranks
from torchtitan_monarch.ft.replica.interfaces import Contents
from torchtitan_monarch.ft.replica.progress import Uncommitted
from torchtitan_monarch.ft.state.ledger import Ledger
from torchtitan_monarch.ft.state.trainable import TrainingChanges, merge
from torchtitan_monarch.store import lineage, upgrade
from torchtitan_monarch.store.schemas import Manifest


def load_ours(c: Context, ranks: Ranks, path: Path, manifest: Manifest, *, is_initial: bool) -> list[str]:
    """Returns what the user should know of it."""
    excluded, notes = changes.exclusions(manifest, c.config, is_initial=is_initial), []
    if fusing := _migration(c, ranks, path, manifest, with_data="dataloader" not in c.config.excluded):
        # Its hashes are of the old names. Whole tensors are read, so only the cut of the data must be alike.
        sharding = None if manifest.layout.data_ranks in (None, c.layout.data_ranks) else "other"
        manifest = replace(manifest, layout=replace(manifest.layout, model=None, sharding=sharding))
        notes.append(f"{path} is from an older version of the framework; its weights are fused as they load.")
    old = manifest.layout
    changes.check(path, manifest, c.layout, c.config, is_initial=is_initial)
    stored, old_lr = _load_record(c, ranks, path, manifest), manifest.lr
    ledger, step = replace(stored.ledger, digests={}), stored.ledger.commit.step
    c.state.adopt_changes(_training_changes(c, ranks, path, manifest, stored))
    if manifest.form == "dcp":  # Every replica gets all of the writer's changes, so they count as synced.
        ledger = replace(ledger, additions=c.state.all_additions())
    c.state.arrange(ledger.additions)
    if "dataloader" in set(c.config.excluded) - excluded and not _is_same_data(c, ranks, ledger):
        excluded.add("dataloader")
    why_data_starts_again = changes.why_data_starts_again(old, c.layout, excluded)
    # The writer's slot carries on exactly where it was. The others start from the anchors.
    keeps_own_work = (
        manifest.writer == c.progress.slot
        and not why_data_starts_again
        and old.shards_like(c.layout)
        and old.semi_sync_method == c.layout.semi_sync_method
        and old.batch_tokens in (None, c.layout.batch_tokens)
    )
    if manifest.form == "blocks":
        _load_blocks(c, ranks, path, manifest, with_optimizer="optimizer" not in excluded)
    else:
        old_lr = _load_dcp(
            c,
            ranks,
            path,
            manifest,
            fusing,
            with_optimizer="optimizer" not in excluded,
            with_own_work=keeps_own_work,
        )
    if why_data_starts_again:
        ledger = data.from_the_start(c, ledger)
        notes.append(
            f"The data starts again from its beginning at step {step}, so samples will be trained on a "
            f"second time: {why_data_starts_again}."
        )
    else:
        notes += filter(None, [data.inexact_resume(ledger, old, c.layout)])
    for name in sorted(set(c.config.excluded) & {"dataloader", "optimizer"} - excluded):
        notes.append(f"checkpoint.exclude_from_loading has been applied already, so the {name} is loaded.")
    if upgrade.has_outer_state_by_rank(manifest.format) and not old.shards_like(c.layout):
        notes.append(f"The outer momentum starts from zero: {path} has it only for {old.num_ranks} rank(s).")
    if replace(old, batch_tokens=old.batch_tokens or c.layout.batch_tokens) != c.layout:
        ledger = replace(ledger, commit=replace(ledger.commit, reference_norms={}))
    _go_on_from(c, ranks, ledger, stored.progress if keeps_own_work else None)
    may_differ = not manifest.settings or changes.changes(manifest, c.config.settings)
    if may_differ and old_lr is not None and step < c.context.rules.total_steps:
        notes += filter(None, [changes.rate_jump(step, old_lr, c.state.inner.lr)])
    return notes


def load_with_framework(c: Context, ranks: Ranks, path: Path | None) -> str | None:
    """The framework's own, else the recipe's initial one, else pretrained weights, else the seed.

    Returns which.
    """
    c.trainer.return_to(None)
    source = None if path else _migrate_initial_model(c, ranks)
    source = source or c.trainer.load_own_checkpoint(path) or c.model.load_pretrained()
    for fragment in c.state.anchored:
        fragment.anchor_to_weights()
    _go_on_from(c, ranks, data.of_framework(c, source), None)
    return source


def _migration(c: Context, ranks: Ranks, path: Path, manifest: Manifest, *, with_data: bool) -> Fusing | None:
    keys = dcp_form.stored_keys(path) if manifest.form == "dcp" else []
    if (fusions := c.model.migration(path, manifest, keys, with_data=with_data)) is None:
        return None
    own = {name: each.shape for part in c.state.model_parts for name, each in part.state_dict().items()}
    (fusing := Fusing(path, fusions)).check({k: v for each in ranks.gather(own) for k, v in each.items()})
    return fusing


def _migrate_initial_model(c: Context, ranks: Ranks) -> str | None:
    """The framework loads an initial model by itself, unless it is one of ours from another version."""
    initial = ranks.from_first(lambda: lineage.initial_checkpoint(c.config))
    if initial is None or initial.manifest is None:
        return None
    if (fusing := _migration(c, ranks, initial.path, initial.manifest, with_data=False)) is None:
        return None
    c.trainer.load_contents(_filler(ranks, initial.path, fusing), with_optimizer=False)
    return str(initial.path)


def _filler(ranks: Ranks, path: Path, fusing: Fusing | None) -> Callable[[Contents], None]:
    def load(contents: Contents) -> None:
        dcp_form.load(path, contents, ranks)

    return functools.partial(fusing.fill, load=load) if fusing else load


def _go_on_from(c: Context, ranks: Ranks, ledger: Ledger, own_work: Uncommitted | None) -> None:
    ledger = with_digests(ledger, c.state.parts, ranks)
    c.progress.return_to(ledger, own_work)
    c.state.ledger = ledger


def _is_same_data(c: Context, ranks: Ranks, ledger: Ledger) -> bool:
    """A loader that refuses other data advises the exclusion, so it must then apply again."""
    is_same = True
    try:
        c.progress.return_to(ledger)
    except (ConfigError, AssertionError, KeyError):
        is_same = False
    c.trainer.feed.close()
    return ranks.all(is_same)


def _load_record(c: Context, ranks: Ranks, path: Path, manifest: Manifest) -> record.RankRecord:
    """That of a rank that read the same part of each shard, if there was one."""
    old = manifest.layout
    source = c.rank if old.shards_like(c.layout) else 0
    if not old.shards_like(c.layout) and c.trainer.dp_rank in (data_ranks := old.data_ranks or ()):
        source = data_ranks.index(c.trainer.dp_rank)
    if manifest.form == "blocks":
        return record.RankRecord.decode(path, manifest, block_form.read_record(path, source))
    dcp_form.load(path, values := {(key := outer.rank_key(source, "record")): ""}, ranks)
    return record.RankRecord.decode(path, manifest, values[key])


def _training_changes(
    c: Context, ranks: Ranks, path: Path, manifest: Manifest, own: record.RankRecord
) -> TrainingChanges:
    """Return those of every rank that may have held this rank's weights, as with other pipeline stages."""
    records = [own]
    if (
        upgrade.records_training_changes(manifest.format)
        and manifest.form == "dcp"
        and not manifest.layout.shards_like(c.layout)
    ):
        texts = {outer.rank_key(rank, "record"): "" for rank in range(manifest.layout.num_ranks)}
        dcp_form.load(path, texts, ranks)
        records = [record.RankRecord.decode(path, manifest, text) for text in texts.values()]
    return merge(each.changes for each in records if each.changes)


def _load_blocks(c: Context, ranks: Ranks, path: Path, manifest: Manifest, *, with_optimizer: bool) -> None:
    if not ranks.all(manifest.layout.shards_like(c.layout) and block_form.fits(path, c.state, c.rank)):
        changed = "".join(f" {change}." for change in changes.changes(manifest, c.config.settings))
        raise ConfigError(
            f"{path} was rescued as raw blocks, which fit only the {manifest.layout.num_ranks} rank(s), "
            f"parallelism, optimizer and fragments that it was saved with.{changed} Resume with those and "
            "stop the job; the checkpoint that it writes fits others."
        )
    block_form.load(path, c.state, c.rank)
    if not with_optimizer:
        c.state.inner.clear()


def _load_dcp(
    c: Context,
    ranks: Ranks,
    path: Path,
    manifest: Manifest,
    fusing: Fusing | None,
    *,
    with_optimizer: bool,
    with_own_work: bool,
) -> float | None:
    """Returns the learning rate at which it was saved."""
    state, keys = c.state, dict.fromkeys([*dcp_form.stored_keys(path), *(fusing.made if fusing else ())])
    fill = _filler(ranks, path, fusing)
    lr = manifest.lr
    if lr is None and (
        rates := [key for key in keys if key.startswith("optimizer.") and key.endswith(".lr")]
    ):
        fill(values := {rates[0]: ""})
        lr = float(values[rates[0]])

    c.trainer.load_contents(fill, with_optimizer=with_optimizer)
    for fragment in state.anchored:
        fragment.anchor_to_weights()
    is_by_slice = upgrade.has_outer_state_by_rank(manifest.format) and manifest.layout.shards_like(c.layout)
    kinds = ["momentum", "anchor"] * is_by_slice + ["local"] * with_own_work
    outer.load(state, keys, fill)
    if fusing:
        for kind in kinds:
            fusing.load_slices(state, kind)
    else:
        by_slice = {
            outer.rank_key(c.rank, f"{kind}.{piece.name}"): live
            for kind in kinds
            for piece, live in outer.slices(state, kind)
        }
        fill({key: tensor for key, tensor in by_slice.items() if key in keys})
    return lr
