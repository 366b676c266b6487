"""The start of an epoch: its claim, the state that it starts from, and what it leaves behind."""

import contextlib
from collections.abc import Callable
from concurrent.futures import wait
from pathlib import Path
from typing import TypeVar

from torchtitan_monarch import background
from torchtitan_monarch.background import in_background
from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.checkpoint import changes, data
from torchtitan_monarch.ft.checkpoint.context import Context
from torchtitan_monarch.ft.checkpoint.load import load_ours, load_with_framework
from torchtitan_monarch.ft.checkpoint.readers import take_from_readers
from torchtitan_monarch.ft.checkpoint.record import load_ranges
from torchtitan_monarch.ft.protocol.ledger import Commit
from torchtitan_monarch.ft.protocol.messages import Start
from torchtitan_monarch.ft.protocol.replica import effects as fx
from torchtitan_monarch.ft.ranks import Ranks
from torchtitan_monarch.store import descriptions, lineage, run_folder
from torchtitan_monarch.store.files import STALL_SECONDS
from torchtitan_monarch.store.folders import Checkpoint, folders_of, open_epoch
from torchtitan_monarch.store.lineage import Lineage
from torchtitan_monarch.store.schemas import Fork

T = TypeVar("T")


def from_copy(c: Context, ranks: Ranks, begin: fx.OpenEpoch, copy: Commit) -> int | None:
    """Returns the last claimed epoch if this one is taken. The state is here, so storage may be down."""
    epoch = begin.start.epoch

    def fork() -> None:
        with contextlib.suppress(OSError):
            found = Lineage(folders_of(c.config), c.config)
            _follow(c, found, found.fork_at(epoch, copy.step, copy.commit_index.epoch), {})

    def claim() -> int | None:
        last = None
        with contextlib.suppress(OSError):
            last = open_epoch(folders_of(c.config), epoch, begin.roster)
        if last is None:
            background.start("fork", fork).join(STALL_SECONDS)
        return last

    def claim_in_time() -> int | None:
        # Only under torchrun can another roster have claimed it, so only there is the answer needed.
        claiming = in_background("claim", claim)
        is_done = wait([claiming], STALL_SECONDS if c.context.rules.can_restart else None).done
        return claiming.result() if is_done else None

    return _from_first(ranks, claim_in_time)


def from_disk(c: Context, ranks: Ranks, begin: fx.OpenEpoch, settings: FaultToleranceConfig) -> int | None:
    """Returns the last claimed epoch if this one is taken, and then loads nothing."""
    epoch = begin.start.epoch

    def claim() -> int | None:
        folders = folders_of(c.config)
        lineage.restore_claims(folders)
        return open_epoch(folders, epoch, begin.roster)

    if last := _from_first(ranks, claim):
        return last
    found = _from_first(ranks, lambda: Lineage(folders_of(c.config), c.config, epoch))
    candidates = [each for each in _from_first(ranks, found.candidates) if each.epoch < epoch]
    if candidates and take_from_readers(c, ranks, begin.start, settings):
        assert c.state.ledger is not None
        step, digest = c.state.ledger.commit.step, c.state.ledger.commit.digest
        origin = next((each for each in candidates if each.step == step), candidates[0])
        c.emit("restored", step=step, path=str(origin.path), digest=digest, is_from_peers=True)
        return None
    if not candidates and _take_first_state(c, ranks, begin.start, settings):
        return None
    parent, damage = _first_sound(c, ranks, candidates, _way_out(c, found))
    source = parent or _initial(c, ranks)
    if source is not None and source.manifest is not None:
        notes = load_ours(c, ranks, source.path, source.manifest, is_initial=parent is None)
        path: str | None = str(source.path)
    else:
        notes, path = [], load_with_framework(c, ranks, source.path if source else None)
    if parent is not None and (skipped := found.skipped_at(parent.step)):
        data.skip(c, load_ranges(skipped))
    assert c.state.ledger is not None
    commit = c.state.ledger.commit
    fork = found.fork_at(epoch, commit.step, parent.epoch if parent and parent.manifest else None, parent)
    _from_first(ranks, lambda: _follow(c, found, fork, damage))
    c.emit("restored", step=commit.step, path=path, digest=commit.digest)
    if any(member.slot == c.progress.slot for member in begin.start.members[:2]):  # Either may die first.
        _describe(c, ranks, epoch)
    if c.progress.slot == begin.start.members[0].slot:  # One replica speaks for all.
        stored = source.manifest if source else None
        for key, old, new in changes.changes(stored, c.config.settings) if stored else ():
            c.emit("config_changed", key=key, old=old, new=new, detail="every replica uses the new value")
        for note in notes + _notes_on_folder(c, found, fork):
            c.emit("note", detail=note)
    return None


def _take_first_state(c: Context, ranks: Ranks, start: Start, settings: FaultToleranceConfig) -> bool:
    """Fetch what a run with no checkpoint of its own starts from. A seed needs no fetch."""
    path = c.config.initial_path or c.model.pretrained_path()
    with_optimizer = c.config.initial_path is not None and not c.config.is_initial_model_only
    if path is None or not take_from_readers(c, ranks, start, settings, with_optimizer=with_optimizer):
        return False
    assert c.state.ledger is not None
    commit = c.state.ledger.commit
    c.emit("restored", step=commit.step, path=path, digest=commit.digest, is_from_peers=True)
    return True


def _describe(c: Context, ranks: Ranks, epoch: int) -> None:
    """Only `export` needs it, so training goes on without it."""
    try:
        _from_first(
            ranks,
            lambda: descriptions.keep(run_folder.locate(Path(c.config.run_dir)), epoch, c.model.describe),
        )
    except OSError as error:
        c.emit(
            "warning", detail=f"The model's config is not saved for `export` until the next start: {error}"
        )


def _first_sound(
    c: Context, ranks: Ranks, candidates: list[Checkpoint], way_out: str
) -> tuple[Checkpoint | None, dict[str, str]]:
    """With what is wrong with those before it, by id."""
    damage: dict[str, str] = {}
    for each in candidates:
        if not (problem := next(filter(None, ranks.gather(each.find_damage(ranks.rank, ranks.size))), "")):
            return each, damage
        damage[each.id] = problem
        c.emit("checkpoint_skipped", path=str(each.path), detail=problem)
    if candidates:
        causes = "; ".join(f"{each.path}: {damage[each.id]}" for each in candidates[:3])
        raise ConfigError(f"No checkpoint that the job could resume from is sound ({causes}). {way_out}")
    return None, damage


def _way_out(c: Context, found: Lineage) -> str:
    if found.rollback is not None:
        return "Run `torchtitan-monarch rollback` again, with another step."
    if c.config.load_step is not None and not found.has_rolled_back:
        return "Name another step in checkpoint.load_step, or unset it."
    return "Restore one from a backup. To start again, move them away or choose another dump_folder."


def _initial(c: Context, ranks: Ranks) -> Checkpoint | None:
    """The recipe's initial checkpoint, if it is ours and more than its model is wanted."""
    initial = _from_first(ranks, lambda: lineage.initial_checkpoint(c.config))
    if initial is None or (initial.manifest is None and c.config.is_initial_model_only):
        return None
    _first_sound(c, ranks, [initial], "Name another in checkpoint.initial_load_path.")
    if c.config.is_initial_model_only and initial.manifest and initial.manifest.form == "blocks":
        raise ConfigError(
            f"{initial.path} was rescued as raw blocks, so its model cannot be loaded alone. Resume its "
            "run and stop it, and name the checkpoint that it writes in checkpoint.initial_load_path."
        )
    return None if c.config.is_initial_model_only else initial


def _follow(c: Context, found: Lineage, fork: Fork, damage: dict[str, str]) -> None:
    for checkpoint, path in found.follow(fork):
        why = damage.get(checkpoint.id, f"the job went on from step {fork.step} without it")
        c.emit("checkpoint_set_aside", path=str(path), detail=why)


def _notes_on_folder(c: Context, found: Lineage, fork: Fork) -> list[str]:
    notes, theirs = [], [each for each in found.all if each.owner == "framework"]
    if found.has_rolled_back and fork.step != c.config.load_step:
        notes.append(
            f"The rollback to checkpoint.load_step = {c.config.load_step} has been made already, so the "
            f"job goes on from step {fork.step}."
        )
    if theirs and not c.config.is_enabled:
        notes.append(f"{theirs[0].path} is neither loaded nor touched, because checkpoint.enable is off.")
    elif left := [each.path.name for each in theirs if each.id in fork.abandoned]:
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
    """Every rank raises the first one's error, so that they all report the same cause."""

    def attempt() -> T | ConfigError | OSError:
        try:
            return work()
        except (ConfigError, OSError) as error:
            return error

    if isinstance(result := ranks.from_first(attempt), ConfigError | OSError):
        raise result
    return result
