"""Reads one sound checkpoint into a replica: its tensors, its ledger and its place in the data.

Every rank calls each function. `restore.py` has chosen the checkpoint and checked its files.
"""

import functools
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.checkpoint import block_form, compatibility, dcp_form
from torchtitan_monarch.ft.checkpoint.context import CheckpointContext
from torchtitan_monarch.ft.checkpoint.fusing import FusingReader
from torchtitan_monarch.ft.checkpoint.interfaces import Contents
from torchtitan_monarch.ft.checkpoint.record import RankRecord
from torchtitan_monarch.ft.methods.shared_state import with_digests
from torchtitan_monarch.ft.protocol import assignments, data_plan
from torchtitan_monarch.ft.protocol.ledger import Commit, CommitIndex, DataProgress
from torchtitan_monarch.ft.protocol.spans import Spans
from torchtitan_monarch.ft.ranks import Ranks
from torchtitan_monarch.ft.state.cursor import bookmark_of
from torchtitan_monarch.ft.state.ledger import Ledger, Uncommitted
from torchtitan_monarch.ft.state.trainable import TrainingChanges, merge
from torchtitan_monarch.store import lineage, upgrade
from torchtitan_monarch.store.schemas import Manifest, rank_key, record_file


def load_ours(
    ctx: CheckpointContext, ranks: Ranks, path: Path, manifest: Manifest, *, is_initial: bool
) -> list[str]:
    """Load a checkpoint that this package wrote, and return notes for the user."""
    notes = []

    # Refuse a checkpoint that does not fit, before anything is changed.
    excluded = compatibility.exclusions(manifest, ctx.config, is_initial=is_initial)
    fusing = _plan_fusing(ctx, ranks, path, manifest, with_data="dataloader" not in ctx.config.excluded)
    if fusing is not None:
        manifest = _as_if_fused(ctx, manifest)
        notes.append(f"{path} is from an older version of the framework; its weights are fused as they load.")
    compatibility.check(path, manifest, ctx.layout, ctx.config, is_initial=is_initial)
    old = manifest.layout

    # The record says which weights are trained by now, and so which tensors there are to fill.
    record = _load_record(ctx, ranks, path, manifest)
    ledger = replace(record.ledger, digests={})
    step = ledger.commit.step
    ctx.state.adopt_changes(_training_changes(ctx, ranks, path, manifest, record))
    if manifest.form == "dcp":  # Every replica gets all of the writer's changes, so they count as synced.
        ledger = replace(ledger, additions=ctx.state.all_additions())
    ctx.state.arrange(ledger.additions)

    # If the data goes on, the writer's slot carries on exactly where it was. The others start at the anchors.
    was_data_excluded = "dataloader" in ctx.config.excluded and "dataloader" not in excluded
    if was_data_excluded and not _is_same_data(ctx, ranks, ledger):
        excluded.add("dataloader")
    why_data_starts_again = compatibility.why_data_starts_again(old, ctx.layout, excluded)
    keeps_own_work = (
        manifest.writer == ctx.progress.slot
        and not why_data_starts_again
        and compatibility.can_continue_own_work(old, ctx.layout)
    )

    # The tensors.
    with_optimizer = "optimizer" not in excluded
    if manifest.form == "blocks":
        _load_blocks(ctx, ranks, path, manifest, with_optimizer=with_optimizer)
        old_lr = manifest.lr
    else:
        old_lr = _load_dcp(
            ctx, ranks, path, manifest, fusing, with_optimizer=with_optimizer, with_own_work=keeps_own_work
        )
    notes.append(_load_averages(ctx, ranks, path, manifest, excluded))

    # The ledger and the place in the data.
    if why_data_starts_again:
        ledger = _with_data_from_the_start(ctx, ledger)
        notes.append(
            f"The data starts again from its beginning at step {step}, so samples will be trained on a "
            f"second time: {why_data_starts_again}."
        )
    else:
        notes.append(compatibility.note_on_inexact_data(ledger, old, ctx.layout))
    notes.append(compatibility.note_on_global_batch(old, ctx.layout, ctx.rules.data_spec))
    if not compatibility.is_same_job(old, ctx.layout):  # Sound updates could be taken for outliers.
        ledger = replace(ledger, commit=replace(ledger.commit, reference_norms={}))
    _go_on_from(ctx, ranks, ledger, record.progress if keeps_own_work else None)

    for name in ("dataloader", "optimizer", ctx.state.inner.averages.name):
        if name in ctx.config.excluded and name not in excluded:
            notes.append(
                f"checkpoint.exclude_from_loading has been applied already, so the {name} is loaded."
            )
    if compatibility.loses_outer_state(manifest, ctx.layout):
        notes.append(f"The outer momentum starts from zero: {path} has it only for {old.num_ranks} rank(s).")
    may_differ = not manifest.settings or compatibility.changed_settings(manifest, ctx.config.settings)
    if may_differ and old_lr is not None and step < ctx.rules.total_steps:
        notes.append(compatibility.note_on_rate(step, old_lr, ctx.state.inner.lr))
    return [note for note in notes if note]


def load_with_framework(ctx: CheckpointContext, ranks: Ranks, path: Path | None) -> str | None:
    """Load the framework's own checkpoint at `path`, else the initial checkpoint, else pretrained weights.

    Returns what was loaded, or None if the run starts from the seed.
    """
    ctx.trainer.return_to(None)
    source = None if path else _load_initial_model_fused(ctx, ranks)
    source = source or ctx.trainer.load_own_checkpoint(path) or ctx.model.load_pretrained()
    if ctx.trainer.step == 0:
        ctx.state.inner.averages.restart()
    ctx.state.reset_anchors()
    _go_on_from(ctx, ranks, _ledger_of_framework(ctx, source), None)
    return source


def skip_data(ctx: CheckpointContext, skipped: Spans) -> None:
    """Leave these ranges out of the data for good. Call this once a checkpoint is loaded."""
    ledger = ctx.ledger
    data = ledger.commit.assignment
    known = tuple(span for span in skipped if span.shard < len(data.free))
    data = assignments.retire(data, dict.fromkeys(data.by_slot, ()), known)
    ctx.state.adopt_ledger(replace(ledger, commit=replace(ledger.commit, assignment=data)))
    ctx.state.restore_committed_weights()  # The writer's own steps were on data that is now left out.
    ctx.progress.return_to(ctx.ledger)


def _go_on_from(ctx: CheckpointContext, ranks: Ranks, ledger: Ledger, own_work: Uncommitted | None) -> None:
    """Declare the loaded tensors to be a whole copy of the ledger's commit."""
    ledger = with_digests(ledger, ctx.state.parts, ranks)
    ctx.progress.return_to(ledger, own_work)
    ctx.state.adopt_ledger(ledger)


# Records


def _load_record(ctx: CheckpointContext, ranks: Ranks, path: Path, manifest: Manifest) -> RankRecord:
    """Load the record of a rank that read the same part of each shard as this rank, or else rank 0's."""
    old = manifest.layout
    if old.shards_like(ctx.layout):
        source = ctx.rank
    elif old.data_ranks is not None and ctx.trainer.dp_rank in old.data_ranks:
        source = old.data_ranks.index(ctx.trainer.dp_rank)
    else:
        source = 0
    if manifest.form == "blocks":
        return RankRecord.decode(path, manifest, (path / record_file(source)).read_text())
    (record,) = _load_dcp_records(ranks, path, manifest, [source])
    return record


def _load_dcp_records(ranks: Ranks, path: Path, manifest: Manifest, sources: list[int]) -> list[RankRecord]:
    texts = {rank_key(source, "record"): "" for source in sources}
    dcp_form.load(path, texts, ranks)
    return [RankRecord.decode(path, manifest, text) for text in texts.values()]


def _training_changes(
    ctx: CheckpointContext, ranks: Ranks, path: Path, manifest: Manifest, own: RankRecord
) -> TrainingChanges:
    """Merge the changes of every rank that may have held this rank's weights, as in another pipeline."""
    records = [own]
    is_resharded = manifest.form == "dcp" and not manifest.layout.shards_like(ctx.layout)
    if is_resharded and upgrade.records_training_changes(manifest.format):
        records = _load_dcp_records(ranks, path, manifest, list(range(manifest.layout.num_ranks)))
    return merge(record.changes for record in records if record.changes)


# Tensors


def _load_blocks(
    ctx: CheckpointContext, ranks: Ranks, path: Path, manifest: Manifest, *, with_optimizer: bool
) -> None:
    if not ranks.all(manifest.layout.shards_like(ctx.layout) and block_form.fits(path, ctx.state, ctx.rank)):
        changes = compatibility.changed_settings(manifest, ctx.config.settings)
        changed = "".join(f" {change}." for change in changes)
        raise ConfigError(
            f"{path} was rescued as raw blocks, which fit only the {manifest.layout.num_ranks} rank(s), "
            f"parallelism, optimizer and fragments that it was saved with.{changed} Resume with those and "
            "stop the job; the checkpoint that it writes fits others."
        )
    block_form.load(path, ctx.state, ctx.rank)
    if not with_optimizer:
        ctx.state.inner.clear()


def _load_dcp(
    ctx: CheckpointContext,
    ranks: Ranks,
    path: Path,
    manifest: Manifest,
    fusing: FusingReader | None,
    *,
    with_optimizer: bool,
    with_own_work: bool,
) -> float | None:
    """Load the model, the optimizer and the method's own state. Return the rate at which they were saved."""
    state = ctx.state
    keys = dict.fromkeys(dcp_form.stored_keys(path))
    if fusing is not None:
        keys |= dict.fromkeys(fusing.made)
    fill = _filler(ranks, path, fusing)
    lr = _optimizers_rate(list(keys), fill) if manifest.lr is None else manifest.lr

    ctx.trainer.load_contents(fill, with_optimizer=with_optimizer)
    state.reset_anchors()
    state.method.load_checkpoint_tensors(keys, fill)

    # Each rank stored these kinds flat, by the slices of its own shards.
    kinds = []
    if upgrade.has_outer_state_by_rank(manifest.format) and manifest.layout.shards_like(ctx.layout):
        kinds += ["momentum", "anchor"]
    if with_own_work:
        kinds.append("local")
    if fusing is not None:
        for kind in kinds:
            fusing.load_slices(state, kind)
    else:
        slices = {
            rank_key(ctx.rank, f"{kind}.{piece.name}"): live
            for kind in kinds
            for piece, live in state.method.slices_of_kind(kind)
        }
        fill({key: live for key, live in slices.items() if key in keys})
    return lr


def _load_averages(
    ctx: CheckpointContext, ranks: Ranks, path: Path, manifest: Manifest, excluded: set[str]
) -> str:
    """Load the averages of the weights. Return a note for the user if any has to start from its weight."""
    averages = ctx.state.inner.averages
    is_excluded = averages.name in excluded
    is_in_blocks = manifest.form == "blocks"
    if not averages.contents() or (is_in_blocks and not is_excluded):
        return ""
    averages.restart()
    if is_excluded:
        return "The EMA starts again from the weights, because checkpoint.exclude_from_loading names it."
    if ranks.all(averages.load(set(dcp_form.stored_keys(path)), _filler(ranks, path, None))):
        return ""
    return f"Each EMA that {path} does not have starts from the weights."


def _optimizers_rate(keys: list[str], fill: Callable[[Contents], None]) -> float | None:
    """Read the learning rate from the stored optimizer, for a manifest that does not have it."""
    rates = [key for key in keys if key.startswith("optimizer.") and key.endswith(".lr")]
    if not rates:
        return None
    values = {rates[0]: ""}
    fill(values)
    return float(values[rates[0]])


def _filler(ranks: Ranks, path: Path, fusing: FusingReader | None) -> Callable[[Contents], None]:
    """Return a function that fills in any contents from the checkpoint."""

    def load(contents: Contents) -> None:
        dcp_form.load(path, contents, ranks)

    return functools.partial(fusing.fill, load=load) if fusing else load


# Checkpoints from another version of the framework


def _plan_fusing(
    ctx: CheckpointContext, ranks: Ranks, path: Path, manifest: Manifest, *, with_data: bool
) -> FusingReader | None:
    """Return None if the checkpoint has its weights as this version of the framework does."""
    keys = dcp_form.stored_keys(path) if manifest.form == "dcp" else []
    fusions = ctx.model.migration(path, manifest, keys, with_data=with_data)
    if fusions is None:
        return None
    own = {name: each.shape for part in ctx.state.model_parts for name, each in part.state_dict().items()}
    fusing = FusingReader(path, fusions)
    fusing.check({name: shape for shapes in ranks.gather(own) for name, shape in shapes.items()})
    return fusing


def _as_if_fused(ctx: CheckpointContext, manifest: Manifest) -> Manifest:
    """Return the manifest without its layout's hashes, which cover the weights' old names.

    Whole tensors are read, so the sharding counts as the same whenever the ranks divide the data alike.
    """
    is_cut_alike = manifest.layout.data_ranks in (None, ctx.layout.data_ranks)
    layout = replace(manifest.layout, model=None, sharding=None if is_cut_alike else "other")
    return replace(manifest, layout=layout)


def _load_initial_model_fused(ctx: CheckpointContext, ranks: Ranks) -> str | None:
    """Load an initial model that we wrote on another version of the framework, and return its path.

    For any other initial model this returns None, and the framework loads the model by itself.
    """
    initial = ranks.from_first(lambda: lineage.initial_checkpoint(ctx.config))
    if initial is None or initial.manifest is None:
        return None
    fusing = _plan_fusing(ctx, ranks, initial.path, initial.manifest, with_data=False)
    if fusing is None:
        return None
    ctx.trainer.load_contents(_filler(ranks, initial.path, fusing), with_optimizer=False)
    return str(initial.path)


# The place in the data


def _is_same_data(ctx: CheckpointContext, ranks: Ranks, ledger: Ledger) -> bool:
    """Return whether the loader accepts the stored place in the data.

    A loader that refuses tells the user to exclude it from loading, so that exclusion must then apply again.
    """
    is_same = True
    try:
        ctx.progress.return_to(ledger)
    except (ConfigError, AssertionError, KeyError):
        is_same = False
    ctx.trainer.feed.close()
    return ranks.all(is_same)


def _with_data_from_the_start(ctx: CheckpointContext, ledger: Ledger) -> Ledger:
    commit = replace(
        ledger.commit, assignment=data_plan.new_assignment(ctx.rules.data_spec), data_end_step=None
    )
    return replace(ledger, commit=commit, cursors={}, bookmarks={})


def _ledger_of_framework(ctx: CheckpointContext, source: str | None) -> Ledger:
    """Make a ledger for what the framework has loaded. Its ranks' places in the data become the shards."""
    step = ctx.trainer.step
    data_spec = ctx.rules.data_spec
    # A plain checkpoint has no count of tokens, and a bound must not start the rate's schedule again.
    tokens = step * data_spec.global_passes * data_spec.pass_tokens if data_spec.max_tokens else 0
    commit = Commit(
        commit_index=CommitIndex(0, 0), step=step, data_progress=DataProgress(step), total_tokens=tokens
    )
    places = ctx.trainer.saved_places(source) if source and step else []
    if not places:
        return _with_data_from_the_start(ctx, Ledger(commit))
    data = assignments.starting_at([start for start, _ in places], data_spec.samples_per_epoch)
    bookmarks = {shard: {start: bookmark_of(state, start)} for shard, (start, state) in enumerate(places)}
    cursors = {ctx.progress.slot: ctx.trainer.cursor().encode()}
    return Ledger(replace(commit, assignment=data), cursors=cursors, bookmarks=bookmarks)
