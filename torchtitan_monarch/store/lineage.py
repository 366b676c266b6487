"""Which checkpoints belong to the run's present history, and which of them a resume starts from.

The highest step is not always the right checkpoint: after a rollback, or after the job has gone on from an
older copy, the folder also has checkpoints of a branch that the run has left. So each epoch records a `Fork`
in `checkpoint/.lineage/E.json`, which lists what the epoch has abandoned, and then sets those aside. An
operator's order to roll back waits in `.lineage/rollback.json` for the next start from disk.
"""

import contextlib
import re
import secrets
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

import msgspec

from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.store import files, schemas, upgrade
from torchtitan_monarch.store.folders import SET_ASIDE, Checkpoint, CheckpointFolder, folders_of, inspect
from torchtitan_monarch.store.schemas import Fork, Form, Manifest, RollbackOrder, StoredRanges
from torchtitan_monarch.store.settings import CheckpointSettings

_LINEAGE = ".lineage"
_ROLLBACK = "rollback.json"
_NO_FORK = Fork(epoch=0, step=0, load_step=None, rollback=None, abandoned=frozenset(), adopted=frozenset())
# A launcher reads no more than this to foresee a resume. The replicas check every byte.
_FORESIGHT_BYTES = 1 << 30


class Lineage:
    """A run's checkpoints and their history, as the folders were when this object was made."""

    def __init__(
        self, folders: Sequence[CheckpointFolder], config: CheckpointSettings, epoch: int | None = None
    ) -> None:
        """A replica that opens an epoch names it, and then finds only a rollback that was ordered before."""
        self._folders = folders
        self._config = config
        forks = (fork for folder in folders for fork in _read_forks(folder))
        self.fork = max(forks, key=lambda fork: fork.epoch, default=_NO_FORK)

        ordered = _read_rollback(folders[0])
        if ordered is not None and epoch is not None and epoch <= ordered.after_epoch:
            ordered = None
        self.rollback = ordered if ordered != self.fork.rollback else None
        """An order that has not been carried out yet."""

        found = (checkpoint for folder in folders for checkpoint in folder.checkpoints())
        self.all = sorted(found, key=_age, reverse=True)
        """Every checkpoint in the folders, newest first."""

        # A run with no checkpoint of its own starts from those that it is given.
        has_own = any(each.is_own for each in self.all)
        foreign = [each for each in self.all if each.is_foreign and each.id not in self.fork.adopted]
        self.strays = foreign if has_own else []
        """Other runs' checkpoints, which are no part of this run's history unless they are named."""

        kept = [each for each in self.all if each.id not in self.fork.abandoned and each not in self.strays]
        # An epoch may have no fork, as when storage was down as it began. Its checkpoints then show the fork.
        unrecorded = [each for each in kept if self._has_no_fork(each)]
        oldest_by_branch = {(each.epoch, self._follows_rollback(each)): each for each in unrecorded}
        firsts = oldest_by_branch.values()
        self.history = [each for each in kept if not any(self._supersedes(first, each) for first in firsts)]
        """The checkpoints that the run descends from, newest first."""

        self.has_rolled_back = config.load_step is not None and (
            self.fork.load_step == config.load_step or any(map(self._follows_rollback, unrecorded))
        )
        """The config's `load_step` has been obeyed already."""

    @property
    def steps(self) -> list[int]:
        """The steps that a resume could start from, newest first."""
        return sorted({each.step for each in self.history if self._is_usable(each)}, reverse=True)

    @property
    def ordered_step(self) -> int | None:
        """The step that a rollback goes back to, until a start from disk has carried it out."""
        return self.rollback.step if self.rollback else None

    def holds(self, epoch: int, step: int, digest: str | None, forms: Collection[Form]) -> bool:
        """Return whether that commit, or a newer commit, is saved in one of these forms."""

        def covers(manifest: Manifest) -> bool:
            if (manifest.epoch, manifest.step) >= (epoch, step):
                return True
            # An earlier epoch's checkpoint will do if it has the same state.
            is_same_state = manifest.digest == digest or not upgrade.has_comparable_digest(manifest.format)
            return manifest.step == step and is_same_state

        manifests = (each.manifest for each in self.history if each.manifest)
        return any(manifest.form in forms and covers(manifest) for manifest in manifests)

    def at_step(self, step: int) -> list[Checkpoint]:
        """Return that step's checkpoints: of the present history, or else of a branch that was moved back."""
        named = [each for each in self.all if each.step == step and self._is_usable(each)]
        return [each for each in named if each in self.history] or named

    def skipped_at(self, step: int) -> StoredRanges:
        """Return the data to leave out in a start from that step. Later checkpoints have left it out."""
        rollback = self.rollback or self.fork.rollback
        return rollback.skipped if rollback and rollback.step == step else ()

    def candidates(self) -> list[Checkpoint]:
        """Return what a resume tries, in order. If there are some and none is sound, it must refuse."""
        load_step = self._config.load_step
        root = self._folders[0].root
        usable = [each for each in self.history if self._is_usable(each)]
        if self.rollback is not None:
            if named := self.at_step(self.rollback.step):
                return named
            raise ConfigError(
                f"The run is to be rolled back to step {self.rollback.step}, but {root} has steps "
                f"{self.steps}. Run `torchtitan-monarch rollback` again, with one of those."
            )
        if load_step is not None and not (self.has_rolled_back and usable):
            if named := self.at_step(load_step):
                return named
            hint = "" if self._config.is_enabled else " TorchTitan's own need checkpoint.enable."
            raise ConfigError(
                f"checkpoint.load_step is {load_step}, but {root} has steps {self.steps}.{hint}"
            )
        if not usable and self.fork.step and self.fork.abandoned and files.names_in(root / SET_ASIDE):
            raise ConfigError(
                f"The only checkpoints left are in {root / SET_ASIDE}. Move one back and name it in "
                "checkpoint.load_step, or choose another dump_folder to start again."
            )
        return usable

    def spared_steps(self, round_steps: int, is_exempt: Callable[[int], bool] | None) -> set[int]:
        """Return the steps that pruning must leave: a pending rollback's target, and those that are exempt.

        A checkpoint is written at the first commit at or after a multiple of the interval, so a rule such as
        `step % 1000 == 0` may match none. A checkpoint is also kept if it stands for an exempt multiple.
        """
        spared = set() if self.ordered_step is None else {self.ordered_step}
        if is_exempt is None:
            return spared
        interval = self._config.interval
        longest_gap = max(interval, 2 * round_steps)  # An uneven round can be longer than planned.
        previous = 0
        for step in sorted({each.step for each in self.history}):
            first_due = (max(previous, step - longest_gap) // interval + 1) * interval
            if any(map(is_exempt, [step, *range(first_due, step, interval)])):
                spared.add(step)
            previous = step
        return spared

    def fork_at(
        self, epoch: int, step: int, parent_epoch: int | None, parent: Checkpoint | None = None
    ) -> Fork:
        """Work out the fork of an epoch that begins at this step. Nothing is written.

        The epoch begins from the checkpoint `parent`, from a live copy of `parent_epoch`, or from neither.
        """
        history = {each.path for each in self.history}

        def is_kept(checkpoint: Checkpoint) -> bool:
            if checkpoint == parent or checkpoint.epoch >= epoch or checkpoint in self.strays:
                return True
            if checkpoint.path not in history:
                return False
            if not self._is_usable(checkpoint):
                return True
            if parent is not None and checkpoint.step == step and checkpoint.owner == "us":
                return False
            return checkpoint.step <= step and (parent_epoch is None or checkpoint.epoch <= parent_epoch)

        # Two copies of a checkpoint have one id, and the id is abandoned only if neither copy is kept.
        kept = {each.id for each in self.all if is_kept(each)}
        ancestors = [each for each in self.all if each == parent or each.path in history]
        load_step = self.fork.load_step if self._config.load_step is None else self._config.load_step
        return Fork(
            epoch=epoch,
            step=step,
            load_step=load_step if step or parent else None,
            rollback=self.rollback if self.rollback and parent else self.fork.rollback,
            abandoned=frozenset(each.id for each in self.all) - kept,
            adopted=frozenset(each.id for each in ancestors if each.is_foreign),
        )

    def follow(self, fork: Fork) -> list[tuple[Checkpoint, Path]]:
        """Record the fork, and set aside what it abandons. Return what this caller has moved, and where."""
        moved: list[tuple[Checkpoint, Path]] = []
        if not self.all and not self.fork.epoch:
            return moved
        abandoned = [each for each in self.all if each.id in fork.abandoned and each.is_own]
        for folder in self._folders:
            # A folder that is read-only now must not keep the job from training.
            with contextlib.suppress(OSError):
                _write_fork(folder, fork)
                for checkpoint in abandoned:
                    if checkpoint.path.parent != folder.root:
                        continue
                    place = _set_aside(folder, checkpoint, fork.epoch)
                    if place is not None:
                        moved.append((checkpoint, place))
        return moved

    def _is_usable(self, checkpoint: Checkpoint) -> bool:
        """With checkpoints off, the framework would not look at its own, so neither do we."""
        return checkpoint.owner == "us" or self._config.is_enabled

    def _has_no_fork(self, checkpoint: Checkpoint) -> bool:
        return checkpoint.manifest is not None and (checkpoint.epoch > self.fork.epoch or not self.fork.epoch)

    def _follows_rollback(self, checkpoint: Checkpoint) -> bool:
        """Return whether the checkpoint was written after the config's `load_step` had been obeyed."""
        manifest = checkpoint.manifest
        if manifest is None:
            return False
        return manifest.load_step == self._config.load_step and checkpoint.step > manifest.load_step

    def _supersedes(self, later: Checkpoint, checkpoint: Checkpoint) -> bool:
        """Return whether `later`, the first of its branch, shows that `checkpoint` was left behind."""
        if checkpoint.manifest is None:
            return False
        if later.epoch != checkpoint.epoch:
            return later.epoch > checkpoint.epoch and later.step < checkpoint.step
        is_past_load_step = checkpoint.step > (self._config.load_step or 0)
        return is_past_load_step and not self._follows_rollback(checkpoint) and self._follows_rollback(later)


def restore_claims(folders: Sequence[CheckpointFolder]) -> None:
    """Claim the newest checkpoint's epoch, in case the checkpoints were copied here without their claims."""
    epochs = [each.epoch for folder in folders for each in folder.checkpoints()]
    epochs += [fork.epoch for folder in folders for fork in _read_forks(folder)]
    last = max(epochs, default=0)
    if last > max(folder.epochs.last for folder in folders):
        folders[0].epochs.claim(last, "copied")


def initial_checkpoint(config: CheckpointSettings) -> Checkpoint | None:
    """Return the checkpoint that the recipe starts from, if we wrote it."""
    found = inspect(Path(config.initial_path)) if config.initial_path else None
    return found if found and found.owner == "us" else None


def step_to_restore(config: CheckpointSettings) -> int | None:
    """Foresee a resume, for a launcher. Whatever keeps the job from resuming is left for the replicas."""
    with contextlib.suppress(OSError, ConfigError):
        candidates = Lineage(folders_of(config), config).candidates()
        if not candidates and not config.is_initial_model_only:
            initial = initial_checkpoint(config)
            candidates = [initial] if initial else []
        return next((each.step for each in candidates if _looks_sound(each)), None)
    return None


def write_rollback(folder: CheckpointFolder, order: RollbackOrder | None) -> None:
    """Replace the pending order, or withdraw it with None."""
    _write_record(folder, _ROLLBACK, order)


def _age(checkpoint: Checkpoint) -> tuple[int, bool, int]:
    """Of two checkpoints of one step, ours counts as the newer."""
    return checkpoint.step, checkpoint.manifest is not None, checkpoint.epoch


def _looks_sound(checkpoint: Checkpoint) -> bool:
    try:
        names = checkpoint.manifest.files if checkpoint.manifest else {}
        size = sum((checkpoint.path / name).stat().st_size for name in names)
    except OSError:
        return False
    return size > _FORESIGHT_BYTES or not checkpoint.find_damage()


def _set_aside(folder: CheckpointFolder, checkpoint: Checkpoint, epoch: int) -> Path | None:
    """Return None if another replica has moved the checkpoint first."""
    with contextlib.suppress(FileNotFoundError):
        # This caller may have been paused, and a newer checkpoint may have the name by now.
        if inspect(checkpoint.path, checkpoint.step).id == checkpoint.id:
            return checkpoint.path.rename(folder.place_aside(checkpoint.path.name, epoch))
    return None


def _read_rollback(folder: CheckpointFolder) -> RollbackOrder | None:
    path = folder.root / _LINEAGE / _ROLLBACK
    with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
        if _ROLLBACK in files.names_in(path.parent):
            data = path.read_bytes()
            if data != b"null":  # A withdrawn order.
                return schemas.decode(data, RollbackOrder, path, upgrade.rollback_order)
    return None


def _read_forks(folder: CheckpointFolder) -> Iterator[Fork]:
    for name in files.names_in(folder.root / _LINEAGE):
        if re.fullmatch(r"\d+\.json", name):
            path = folder.root / _LINEAGE / name
            with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
                yield schemas.decode(path.read_bytes(), Fork, path, upgrade.fork)


def _write_fork(folder: CheckpointFolder, fork: Fork) -> None:
    """Each epoch has a file of its own, so that a late writer cannot undo a newer fork."""
    _write_record(folder, f"{fork.epoch}.json", fork)
    for older in list(_read_forks(folder)):
        if older.epoch < fork.epoch:
            (folder.root / _LINEAGE / f"{older.epoch}.json").unlink(missing_ok=True)


def _write_record(folder: CheckpointFolder, name: str, record: Fork | RollbackOrder | None) -> None:
    parent = folder.root / _LINEAGE
    parent.mkdir(parents=True, exist_ok=True)
    unnamed = parent / f"{secrets.token_hex(4)}.tmp"
    files.write(unnamed, msgspec.json.encode(record))
    unnamed.rename(parent / name)
    files.sync_folder(parent)
