"""Opens an epoch: claims it, chooses and loads the state that it starts from, and sets aside what it leaves.

Start at `_restore_from_disk` to follow a restore. Every rank calls each function. The first rank alone looks
at the folders, so that all ranks act on the same view of them.
"""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from torchtitan_monarch import background
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.checkpoint import compatibility, loading
from torchtitan_monarch.ft.checkpoint.context import CheckpointContext
from torchtitan_monarch.ft.checkpoint.interfaces import CopyLoad, LoadCopy, TakeFromReaders
from torchtitan_monarch.ft.checkpoint.record import load_ranges
from torchtitan_monarch.ft.profiling import profiler_span
from torchtitan_monarch.ft.protocol import data_plan
from torchtitan_monarch.ft.protocol.ledger import CommitIndex
from torchtitan_monarch.ft.protocol.memory import MemorySource
from torchtitan_monarch.ft.protocol.messages import Start
from torchtitan_monarch.ft.protocol.replica import effects as fx
from torchtitan_monarch.ft.protocol.replica import events as ev
from torchtitan_monarch.ft.ranks import Ranks
from torchtitan_monarch.store import descriptions, events, folders, lineage, run_folder
from torchtitan_monarch.store.files import STALL_SECONDS
from torchtitan_monarch.store.folders import Checkpoint, folders_of
from torchtitan_monarch.store.lineage import Lineage
from torchtitan_monarch.store.schemas import Fork

T = TypeVar("T")


def open_epoch(
    ctx: CheckpointContext,
    ranks: Ranks,
    order: fx.OpenEpoch,
    take_from_readers: TakeFromReaders,
    load_copy: LoadCopy,
) -> ev.EpochOpened:
    """Make this replica's state the first commit of a new epoch, unless that epoch is taken."""
    start = order.start
    if start.copy is not None:
        last_claimed = _claim_unless_stalled(ctx, ranks, order)
        if not last_claimed:
            _fork_unless_stalled(ctx, ranks, start.epoch)
    elif start.memory is not None:
        last_claimed = _claim_unless_stalled(ctx, ranks, order)
        if not last_claimed:
            load = _restore_from_memory(ctx, ranks, start.epoch, start.memory, load_copy)
            if load.problem:
                return ev.EpochOpened(order.task, None, problem=load.problem, has_written=load.has_written)
    else:
        last_claimed = _restore_from_disk(ctx, ranks, order, take_from_readers)
    if last_claimed:
        return ev.EpochOpened(order.task, None, last_claimed)
    ledger = ctx.ledger
    if ledger.commit.id == start.id:  # The state has come from a replica that has done the rest.
        return ev.EpochOpened(order.task, ledger.commit)
    commit = replace(
        ledger.commit,
        commit_index=CommitIndex(start.epoch, ledger.commit.commit_index.index),
        id=start.id,
        members=start.members,
        stops=False,
        lighthouse=None,
    )
    commit = data_plan.open_epoch(commit, ctx.rules)
    ctx.state.adopt_ledger(replace(ledger, commit=commit))
    return ev.EpochOpened(order.task, commit)


def _restore_from_disk(
    ctx: CheckpointContext, ranks: Ranks, order: fx.OpenEpoch, take_from_readers: TakeFromReaders
) -> int | None:
    """Load the newest sound checkpoint, or else what a new run starts from. This is the story of a restore.

    If the epoch is taken, nothing is loaded, and the last claimed epoch is returned.
    """
    start = order.start

    # 1. Claim the epoch. From now on, no older epoch's writer can publish or prune.
    with profiler_span("ft::restore::claim"):
        last_claimed = _from_first(ranks, lambda: _claim(ctx, order))
    if last_claimed:
        return last_claimed

    # 2. List the checkpoints of the run's present history, newest first.
    with profiler_span("ft::restore::list"):
        found = _from_first(ranks, lambda: Lineage(folders_of(ctx.config), ctx.config, start.epoch))
        candidates = [each for each in _from_first(ranks, found.candidates) if each.epoch < start.epoch]

    # 3. In a large job only a few replicas go on to read. The others take the result from those.
    with profiler_span("ft::restore::fetch"):
        if _fetch_instead(ctx, ranks, start, candidates, take_from_readers):
            return None

    # 4. Choose the first candidate that passes its checksums, or else the recipe's initial checkpoint.
    with profiler_span("ft::restore::verify"):
        parent, damage = _first_sound(ctx, ranks, candidates, _way_out(ctx, found))
        source = parent or _initial_checkpoint(ctx, ranks)

    # 5. Load it. The framework loads what we did not write: its own checkpoint, or pretrained weights.
    with profiler_span("ft::restore::load"):
        if source is not None and source.manifest is not None:
            notes = loading.load_ours(ctx, ranks, source.path, source.manifest, is_initial=parent is None)
            path: str | None = str(source.path)
        else:
            notes = []
            path = loading.load_with_framework(ctx, ranks, source.path if source else None)
        if parent is not None and found.skipped_at(parent.step):
            loading.skip_data(ctx, load_ranges(found.skipped_at(parent.step)))
    commit = ctx.ledger.commit

    # 6. Record where the epoch began, and set aside the checkpoints that it does not descend from.
    with profiler_span("ft::restore::fork"):
        parent_epoch = parent.epoch if parent and parent.manifest else None
        fork = found.fork_at(start.epoch, commit.step, parent_epoch, parent)
        _from_first(ranks, lambda: _follow(ctx, found, fork, damage))
    ctx.emit(events.RestoredEvent(step=commit.step, path=path, digest=commit.digest))

    # 7. Describe the model for `export`, and tell the user what differs from the checkpoint.
    if any(member.slot == ctx.progress.slot for member in start.members[:2]):  # Either may die first.
        _describe_model(ctx, ranks, start.epoch)
    if ctx.progress.slot == start.members[0].slot:  # One replica speaks for all.
        _report_changes(ctx, source)
        for note in notes + _notes_on_folder(ctx, found, fork):
            ctx.emit(events.NoteEvent(detail=note))
    return None


def _restore_from_memory(
    ctx: CheckpointContext, ranks: Ranks, epoch: int, source: MemorySource, load_copy: LoadCopy
) -> CopyLoad:
    """Load a memory copy, unless the disk has a rollback or a newer step. It opens no checkpoint's data."""
    began_at = time.monotonic()

    def why_disk_comes_first() -> str:
        found = Lineage(folders_of(ctx.config), ctx.config, epoch)
        if found.ordered_step is not None:
            return f"the run is to be rolled back to step {found.ordered_step}"
        # A writer may die before the roster hears of its checkpoint, as in the final export.
        for each in found.history:
            if each.is_own and each.step > source.step and each.epoch >= source.commit_index.epoch:
                return f"{each.path} is newer"
        return ""

    if problem := _from_first(ranks, lambda: _unless_stalled("lineage", why_disk_comes_first)):
        load = CopyLoad(problem)
    else:
        with profiler_span("ft::restore::load"):
            load = load_copy(source)
    if load.problem:
        detail = f"The memory copy of step {source.step} is not used, because {load.problem}."
        ctx.emit(events.WarningEvent(detail=detail))
        return load
    _fork_unless_stalled(ctx, ranks, epoch)
    commit = ctx.ledger.commit
    ctx.emit(
        events.RestoredEvent(
            step=commit.step,
            path=None,
            digest=commit.digest,
            is_from_memory=True,
            remote_bytes=load.remote_bytes,
            seconds=time.monotonic() - began_at,
        )
    )
    return load


def _claim_unless_stalled(ctx: CheckpointContext, ranks: Ranks, order: fx.OpenEpoch) -> int | None:
    """Claim an epoch that needs nothing from disk. If it is taken, return the last claimed epoch."""

    def claim() -> int | None:
        return folders.open_epoch(folders_of(ctx.config), order.start.epoch, order.roster)

    # Only under torchrun can another roster have claimed the epoch, so only there is the answer needed.
    seconds = STALL_SECONDS if ctx.rules.can_restart else None
    with profiler_span("ft::restore::claim"):
        return _from_first(ranks, lambda: _unless_stalled("claim", claim, seconds))


def _fork_unless_stalled(ctx: CheckpointContext, ranks: Ranks, epoch: int) -> None:
    """Record that the epoch begins at the commit that this replica holds."""
    held = ctx.ledger.commit

    def fork() -> None:
        found = Lineage(folders_of(ctx.config), ctx.config)
        _follow(ctx, found, found.fork_at(epoch, held.step, held.commit_index.epoch), {})

    with profiler_span("ft::restore::fork"):
        _from_first(ranks, lambda: _unless_stalled("fork", fork))


def _unless_stalled(name: str, work: Callable[[], T], seconds: float | None = STALL_SECONDS) -> T | None:
    """Storage that is down must not hold up a job whose state is in memory, so go on without its answer."""
    working = background.in_background(name, work)
    with contextlib.suppress(OSError):  # A `TimeoutError` is one too.
        return working.result(seconds)
    return None


def _claim(ctx: CheckpointContext, order: fx.OpenEpoch) -> int | None:
    found = folders_of(ctx.config)
    lineage.restore_claims(found)
    return folders.open_epoch(found, order.start.epoch, order.roster)


def _fetch_instead(
    ctx: CheckpointContext,
    ranks: Ranks,
    start: Start,
    candidates: list[Checkpoint],
    take_from_readers: TakeFromReaders,
) -> bool:
    """Return whether this replica has taken its state from a replica that read it. A seed needs no fetch."""
    config = ctx.config
    if candidates:
        path: str | None = str(candidates[0].path)
        with_optimizer = True
    else:
        path = config.initial_path or ctx.model.pretrained_path()
        with_optimizer = config.initial_path is not None and not config.is_initial_model_only
    if path is None or not take_from_readers(ranks, start, with_optimizer=with_optimizer):
        return False
    commit = ctx.ledger.commit
    # The reader may have passed over a damaged checkpoint.
    path = next((str(each.path) for each in candidates if each.step == commit.step), path)
    ctx.emit(events.RestoredEvent(step=commit.step, path=path, digest=commit.digest, is_from_peers=True))
    return True


def _first_sound(
    ctx: CheckpointContext, ranks: Ranks, candidates: list[Checkpoint], way_out: str
) -> tuple[Checkpoint | None, dict[str, str]]:
    """Return the first undamaged candidate, and by id what is wrong with those before it.

    Raises `ConfigError` if there are candidates and none is sound.
    """
    damage: dict[str, str] = {}
    for candidate in candidates:
        problems = ranks.gather(candidate.find_damage(ranks.rank, ranks.size))
        problem = next(filter(None, problems), "")
        if not problem:
            return candidate, damage
        damage[candidate.id] = problem
        ctx.emit(events.CheckpointSkippedEvent(path=str(candidate.path), detail=problem))
    if candidates:
        causes = "; ".join(f"{each.path}: {damage[each.id]}" for each in candidates[:3])
        raise ConfigError(f"No checkpoint that the job could resume from is sound ({causes}). {way_out}")
    return None, damage


def _way_out(ctx: CheckpointContext, found: Lineage) -> str:
    if found.rollback is not None:
        return "Run `torchtitan-monarch rollback` again, with another step."
    if ctx.config.load_step is not None and not found.has_rolled_back:
        return "Name another step in checkpoint.load_step, or unset it."
    return "Restore one from a backup. To start again, move them away or choose another dump_folder."


def _initial_checkpoint(ctx: CheckpointContext, ranks: Ranks) -> Checkpoint | None:
    """Check the recipe's initial checkpoint if it is ours, and return it if more than its model is wanted."""
    is_model_only = ctx.config.is_initial_model_only
    initial = _from_first(ranks, lambda: lineage.initial_checkpoint(ctx.config))
    if initial is None or (initial.manifest is None and is_model_only):
        return None
    _first_sound(ctx, ranks, [initial], "Name another in checkpoint.initial_load_path.")
    if not is_model_only:
        return initial
    if initial.manifest and initial.manifest.form == "blocks":
        raise ConfigError(
            f"{initial.path} was rescued as raw blocks, so its model cannot be loaded alone. Resume its "
            "run and stop it, and name the checkpoint that it writes in checkpoint.initial_load_path."
        )
    return None


def _follow(ctx: CheckpointContext, found: Lineage, fork: Fork, damage: dict[str, str]) -> None:
    for checkpoint, path in found.follow(fork):
        why = damage.get(checkpoint.id, f"the job went on from step {fork.step} without it")
        ctx.emit(events.CheckpointSetAsideEvent(path=str(path), detail=why))


def _describe_model(ctx: CheckpointContext, ranks: Ranks, epoch: int) -> None:
    """Only `export` needs the description, so training goes on if it cannot be written."""

    def describe() -> None:
        descriptions.keep(run_folder.locate(Path(ctx.config.run_dir)), epoch, ctx.model.describe)

    try:
        _from_first(ranks, describe)
    except OSError as error:
        detail = f"The model's config is not saved for `export` until the next start: {error}"
        ctx.emit(events.WarningEvent(detail=detail))


def _report_changes(ctx: CheckpointContext, source: Checkpoint | None) -> None:
    if source is None or source.manifest is None:
        return
    detail = "every replica uses the new value"
    for key, old, new in compatibility.changed_settings(source.manifest, ctx.config.settings):
        ctx.emit(events.ConfigChangedEvent(key=key, old=old, new=new, detail=detail))


def _notes_on_folder(ctx: CheckpointContext, found: Lineage, fork: Fork) -> list[str]:
    """Explain each checkpoint in the folder that the user may have expected the job to treat otherwise."""
    notes = []
    if found.has_rolled_back and fork.step != ctx.config.load_step:
        notes.append(
            f"The rollback to checkpoint.load_step = {ctx.config.load_step} has been made already, so the "
            f"job goes on from step {fork.step}."
        )
    plain = [each for each in found.all if each.owner == "framework"]
    if plain and not ctx.config.is_enabled:
        notes.append(f"{plain[0].path} is neither loaded nor touched, because checkpoint.enable is off.")
    elif left := [each.path.name for each in plain if each.id in fork.abandoned]:
        notes.append(f"The job does not descend from TorchTitan's {', '.join(left)}, which stay in place.")
    if found.strays:
        notes.append(
            f"{found.strays[0].path} was written by another run, so it is neither loaded nor touched. To go "
            "on from it, name its step in `rollback` or checkpoint.load_step."
        )
    elif given := [each for each in found.history if each.is_foreign and each.step == fork.step]:
        notes.append(
            f"The job starts from {given[0].path}, which another run wrote. It never removes that run's "
            "checkpoints."
        )
    return notes


def _from_first(ranks: Ranks, work: Callable[[], T]) -> T:
    """Do the work on the first rank. Every rank raises its error, so that they all report the same cause."""

    def attempt() -> T | ConfigError | OSError:
        try:
            return work()
        except (ConfigError, OSError) as error:
            return error

    result = ranks.from_first(attempt)
    if isinstance(result, ConfigError | OSError):
        raise result
    return result
