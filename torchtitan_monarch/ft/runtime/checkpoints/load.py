"""Reading one sound checkpoint into a replica."""

from pathlib import Path

from msgspec.structs import replace

from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.protocol.ledger import Commit, Mark
from torchtitan_monarch.ft.runtime.checkpoints import block_form, changes, dcp_form, outer, record
from torchtitan_monarch.ft.runtime.checkpoints.context import Context
from torchtitan_monarch.ft.runtime.checkpoints.manifest import Manifest
from torchtitan_monarch.ft.runtime.digests import with_digests
from torchtitan_monarch.ft.runtime.progress import Uncommitted
from torchtitan_monarch.ft.runtime.ranks import Ranks
from torchtitan_monarch.ft.runtime.trainer import Contents
from torchtitan_monarch.ft.state.ledger import Ledger


def load_ours(c: Context, ranks: Ranks, path: Path, manifest: Manifest, *, is_initial: bool) -> list[str]:
    """Returns what the user should know of it."""
    old, notes = manifest.layout, []
    changes.check(path, manifest, c.layout, c.config, is_initial=is_initial)
    why_data_starts_again = changes.why_data_starts_again(old, c.layout, c.config)
    old_lr = manifest.lr
    if manifest.form == "blocks":
        stored = record.decode(_load_blocks(c, ranks, path, manifest), manifest.format)
    else:
        stored, old_lr = _load_dcp(c, ranks, path, manifest, keeps_data=not why_data_starts_again)
    ledger, step = replace(stored.ledger, digests={}), stored.ledger.commit.step
    if why_data_starts_again:
        ledger = replace(ledger, cursors={}, commit=replace(ledger.commit, data_end_step=None))
        notes.append(
            f"The data starts again from its beginning at step {step}, so samples will be trained on a "
            f"second time: {why_data_starts_again}."
        )
    if manifest.format == 1 and not old.shards_like(c.layout):
        notes.append(f"The outer momentum starts from zero: {path} has it only for {old.num_ranks} rank(s).")
    if old != c.layout:
        ledger = replace(ledger, commit=replace(ledger.commit, yardsticks={}))
    _go_on_from(c, ranks, ledger, stored.progress)
    may_differ = not manifest.settings or changes.changes(manifest, c.config.settings)
    if may_differ and old_lr is not None and step < c.site.rules.total_steps:
        notes += filter(None, [changes.rate_jump(step, old_lr, c.state.inner.lr)])
    return notes


def load_with_framework(c: Context, ranks: Ranks, path: Path | None) -> str | None:
    """One that the framework wrote, else the recipe's initial one, else the seed. Returns which."""
    c.progress.return_to(Ledger(Commit()))
    source = c.trainer.load_own_checkpoint(path)
    for fragment in c.state.anchored:
        fragment.anchor_to_weights()
    cursors = {c.progress.slot: c.trainer.cursor().encode()} if c.trainer.step else {}
    _go_on_from(c, ranks, Ledger(Commit(mark=Mark(0, 0), step=c.trainer.step), cursors=cursors), None)
    return source


def _go_on_from(c: Context, ranks: Ranks, ledger: Ledger, own_work: Uncommitted | None) -> None:
    ledger = with_digests(ledger, c.state.parts, ranks)
    c.progress.return_to(ledger, own_work)
    c.state.ledger = ledger


def _load_blocks(c: Context, ranks: Ranks, path: Path, manifest: Manifest) -> str:
    if not ranks.all(manifest.layout.shards_like(c.layout) and block_form.fits(path, c.state, c.rank)):
        changed = "".join(f" {change}." for change in changes.changes(manifest, c.config.settings))
        raise ConfigError(
            f"{path} was rescued as raw blocks, which fit only the {manifest.layout.num_ranks} rank(s), "
            f"parallelism, optimizer and fragments that it was saved with.{changed} Resume with those and "
            "stop the job; the checkpoint that it writes fits others."
        )
    text = block_form.load(path, c.state, c.rank)
    if "optimizer" in c.config.excluded:
        c.state.inner.clear()
    return text


def _load_dcp(
    c: Context, ranks: Ranks, path: Path, manifest: Manifest, *, keeps_data: bool
) -> tuple[record.Record, float | None]:
    """Returns this rank's record, and the learning rate at which it was saved."""
    state, old, keys = c.state, manifest.layout, dict.fromkeys(dcp_form.stored_keys(path))
    is_same = old.shards_like(c.layout)

    def fill(contents: Contents) -> None:
        dcp_form.load(path, contents, ranks)

    # A rank takes the cursors of one that read the same shard.
    source = c.rank if is_same else 0
    if keeps_data and old.data_ranks and not is_same:
        source = old.data_ranks.index(c.trainer.dp_rank)
    rates = [key for key in keys if key.startswith("optimizer.") and key.endswith(".lr")][:1]
    fill(values := dict.fromkeys([record_key := outer.rank_key(source, "record"), *rates], ""))
    stored = record.decode(values[record_key], manifest.format)
    lr = float(values[rates[0]]) if manifest.lr is None and rates else manifest.lr

    c.trainer.load_contents(fill, with_optimizer="optimizer" not in c.config.excluded)
    for fragment in state.anchored:
        fragment.anchor_to_weights()
    by_slice = outer.by_slice(state, c.rank) if manifest.format == 1 and is_same else {}
    outer.load(state, keys, fill)

    # The writer's slot carries on exactly where it was. The others start from the anchors.
    is_exact = is_same and keeps_data and old.semi_sync_method == c.layout.semi_sync_method
    if is_exact and manifest.writer == c.progress.slot:
        pieces = (piece for fragment in state.anchored for piece, _, _ in fragment.views())
        by_slice |= {outer.rank_key(c.rank, f"local.{piece.name}"): piece.weights for piece in pieces}
    else:
        stored = replace(stored, progress=None)
    fill({key: tensor for key, tensor in by_slice.items() if key in keys})
    return stored, lr
