"""Which checkpoints belong to the run's present history, and which one a resume starts from."""

import contextlib
import re
import secrets
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import msgspec
from msgspec import Struct

from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.checkpoint import files
from torchtitan_monarch.ft.checkpoint.drafts import discard_drafts
from torchtitan_monarch.ft.checkpoint.folder import (
    SET_ASIDE,
    Checkpoint,
    Folder,
    folders_of,
    inspect,
)
from torchtitan_monarch.ft.checkpoint.manifest import Form
from torchtitan_monarch.ft.protocol.spans import Spans
from torchtitan_monarch.ft.settings import Checkpointing

_FORKS = ".lineage"
_ROLLBACK = "rollback.json"
# A launcher reads no more than this to foresee a resume. The replicas check every byte.
_FORESIGHT_BYTES = 1 << 30


class Rollback(Struct, frozen=True, kw_only=True):
    """An operator's order to the next start from disk. It is carried out once a fork names it."""

    id: str
    step: int
    skipped: Spans = ()
    """Data that the run leaves out whenever it starts from that step."""

    after_epoch: int = 0
    """The last that had been claimed. Some of its founders may have loaded already, so none of them obeys."""


class Fork(Struct, frozen=True, kw_only=True):
    """Where an epoch began. It is written before anything is moved, and only the latest counts."""

    epoch: int = 0
    step: int = 0
    load_step: int | None = None
    """The last `checkpoint.load_step` that was obeyed."""

    rollback: Rollback | None = None
    """The last that was carried out."""

    abandoned: frozenset[str] = frozenset()
    """The ids of the checkpoints that this epoch does not descend from."""

    adopted: frozenset[str] = frozenset()
    """The ids of those that it does descend from, although another run wrote them."""


class Lineage:
    """The folders as they were when this was made."""

    def __init__(self, folders: Sequence[Folder], config: Checkpointing, epoch: int | None = None) -> None:
        """A founder names its `epoch`, and then finds only a rollback that was ordered before that began."""
        self._folders, self._config = folders, config
        forks = (fork for folder in folders for fork in _read_forks(folder))
        self.fork = max(forks, key=lambda fork: fork.epoch, default=Fork())
        ordered = _read_rollback(folders[0])
        if ordered is not None and epoch is not None and epoch <= ordered.after_epoch:
            ordered = None
        self.rollback = ordered if ordered != self.fork.rollback else None
        found = (checkpoint for folder in folders for checkpoint in folder.checkpoints())
        self.all = sorted(found, key=lambda c: (c.step, c.manifest is not None, c.epoch), reverse=True)
        # A run with no checkpoint of its own starts from those that it is given.
        has_own = any(c.is_own for c in self.all)
        self.strays = [c for c in self.all if c.is_foreign and has_own and c.id not in self.fork.adopted]
        """Other runs' checkpoints, which are no part of this run's history unless they are named."""

        kept = [c for c in self.all if c.id not in self.fork.abandoned and c not in self.strays]
        # A fork may be missing: format 1 had none, and storage may have been down as the epoch began.
        unrecorded = [c for c in kept if c.manifest and (c.epoch > self.fork.epoch or not self.fork.epoch)]
        firsts = {(c.epoch, self._follows_rollback(c)): c for c in unrecorded}.values()  # Of each branch.
        self.history = [c for c in kept if not any(self._supersedes(first, c) for first in firsts)]
        """Newest first."""

        self.has_rolled_back = config.load_step is not None and (
            self.fork.load_step == config.load_step or any(map(self._follows_rollback, unrecorded))
        )

    def holds(self, epoch: int, step: int, digest: str | None, forms: Collection[Form]) -> bool:
        """Whether that commit, or a newer one, is saved in one of these forms."""
        manifests = (c.manifest for c in self.history if c.manifest and c.manifest.form in forms)
        return any(
            (m.epoch, m.step) >= (epoch, step) or (m.step == step and (m.digest == digest or m.format == 1))
            for m in manifests
        )

    @property
    def steps(self) -> list[int]:
        """Those that a resume could start from, newest first."""
        return sorted({c.step for c in self.history if self._is_usable(c)}, reverse=True)

    def at_step(self, step: int) -> list[Checkpoint]:
        """Of the present history, or else of a branch that has been moved back into the folder."""
        named = [c for c in self.all if c.step == step and self._is_usable(c)]
        return [c for c in named if c in self.history] or named

    @property
    def ordered_step(self) -> int | None:
        """The step that a rollback goes back to, until a start from disk has carried it out."""
        return self.rollback.step if self.rollback else None

    def skipped_at(self, step: int) -> Spans:
        """The data to leave out in a start from that step. A later checkpoint has left it out already."""
        rollback = self.rollback or self.fork.rollback
        return rollback.skipped if rollback and rollback.step == step else ()

    def candidates(self) -> list[Checkpoint]:
        """What a resume tries, in order. If there are some and none is sound, it must refuse."""
        load_step, root = self._config.load_step, self._folders[0].root
        usable = [c for c in self.history if self._is_usable(c)]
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

    def fork_at(
        self, epoch: int, step: int, parent_epoch: int | None, parent: Checkpoint | None = None
    ) -> Fork:
        """For an epoch that begins at this step: of a checkpoint, of a live copy, or of neither."""
        history = {c.path for c in self.history}

        def is_kept(c: Checkpoint) -> bool:
            if c == parent or c.epoch >= epoch or c in self.strays:
                return True
            if c.path not in history or not self._is_usable(c):
                return c.path in history
            if parent is not None and c.step == step and c.owner == "us":
                return False
            return c.step <= step and (parent_epoch is None or c.epoch <= parent_epoch)

        load_step = self.fork.load_step if self._config.load_step is None else self._config.load_step
        return Fork(
            epoch=epoch,
            step=step,
            load_step=load_step if step or parent else None,
            rollback=self.rollback if self.rollback and parent else self.fork.rollback,
            abandoned=frozenset(c.id for c in self.all if not is_kept(c))
            - {c.id for c in self.all if is_kept(c)},
            adopted=frozenset(c.id for c in self.all if c.is_foreign and (c == parent or c.path in history)),
        )

    def follow(self, fork: Fork) -> list[tuple[Checkpoint, Path]]:
        """Record the fork, and set aside what it abandons. Returns what this caller moved, and where."""
        moved = []
        for folder in self._folders if self.all or self.fork.epoch else ():
            # A folder that is read-only now must not keep the job from training.
            with contextlib.suppress(OSError):
                _write_fork(folder, fork)
                for c in self.all:
                    if c.id in fork.abandoned and c.is_own and c.path.parent == folder.root:
                        with contextlib.suppress(FileNotFoundError):
                            if inspect(c.path, c.step).id == c.id:  # This caller may have been paused.
                                moved.append((c, c.path.rename(folder.place_aside(c.path.name, fork.epoch))))
        return moved

    def _is_usable(self, checkpoint: Checkpoint) -> bool:
        """With checkpoints off, the framework would not look at its own."""
        return checkpoint.owner == "us" or self._config.is_enabled

    def _follows_rollback(self, c: Checkpoint) -> bool:
        return c.manifest is not None and c.step > c.manifest.load_step == self._config.load_step

    def _supersedes(self, later: Checkpoint, c: Checkpoint) -> bool:
        if c.manifest is None:
            return False
        if later.epoch != c.epoch:
            return later.epoch > c.epoch and later.step < c.step
        is_old_branch = c.step > (self._config.load_step or 0) and not self._follows_rollback(c)
        return is_old_branch and self._follows_rollback(later)


def open_epoch(folders: Sequence[Folder], epoch: int, roster: str) -> int | None:
    """Claim it, and stop older epochs' writers. If it is taken, returns the last that is claimed."""
    rivals = [folder.epochs.claim(epoch, roster) for folder in reversed(folders)]
    if last := max(rival or 0 for rival in rivals):
        return last
    for folder in reversed(folders):
        with contextlib.suppress(OSError):
            discard_drafts(folder, lambda draft: draft.epoch < epoch)
    return None


def restore_claims(folders: Sequence[Folder]) -> None:
    """Checkpoints may have been copied here without the claims of their epochs."""
    epochs = [each.epoch for folder in folders for each in folder.checkpoints()]
    epochs += [fork.epoch for folder in folders for fork in _read_forks(folder)]
    last = max(epochs, default=0)
    if last > max(folder.epochs.last for folder in folders):
        folders[0].epochs.claim(last, "copied")


def initial_checkpoint(config: Checkpointing) -> Checkpoint | None:
    """The one that the recipe starts from, if we wrote it."""
    found = inspect(Path(config.initial_path)) if config.initial_path else None
    return found if found and found.owner == "us" else None


def step_to_restore(config: Checkpointing) -> int | None:
    """For a launcher. Whatever keeps the job from resuming is left for the replicas to report."""
    with contextlib.suppress(OSError, ConfigError):
        candidates = Lineage(folders_of(config), config).candidates()
        if not candidates and not config.is_initial_model_only:
            candidates = list(filter(None, [initial_checkpoint(config)]))
        return next((c.step for c in candidates if _looks_sound(c)), None)
    return None


def _looks_sound(checkpoint: Checkpoint) -> bool:
    try:
        names = checkpoint.manifest.files if checkpoint.manifest else {}
        size = sum((checkpoint.path / name).stat().st_size for name in names)
    except OSError:
        return False
    return size > _FORESIGHT_BYTES or not checkpoint.find_damage()


def write_rollback(folder: Folder, rollback: Rollback | None) -> None:
    _write_record(folder, _ROLLBACK, rollback)


def _read_rollback(folder: Folder) -> Rollback | None:
    with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
        if _ROLLBACK in files.names_in(folder.root / _FORKS):
            return msgspec.json.decode((folder.root / _FORKS / _ROLLBACK).read_bytes(), type=Rollback | None)
    return None


def _read_forks(folder: Folder) -> Iterator[Fork]:
    for name in files.names_in(folder.root / _FORKS):
        if re.fullmatch(r"\d+\.json", name):
            with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
                yield msgspec.json.decode((folder.root / _FORKS / name).read_bytes(), type=Fork)


def _write_fork(folder: Folder, fork: Fork) -> None:
    """Each epoch has a file of its own, so that a late writer cannot undo a newer fork."""
    _write_record(folder, f"{fork.epoch}.json", fork)
    for older in list(_read_forks(folder)):
        if older.epoch < fork.epoch:
            (folder.root / _FORKS / f"{older.epoch}.json").unlink(missing_ok=True)


def _write_record(folder: Folder, name: str, record: Struct | None) -> None:
    (parent := folder.root / _FORKS).mkdir(parents=True, exist_ok=True)
    files.write(unnamed := parent / f"{secrets.token_hex(4)}.tmp", msgspec.json.encode(record))
    unnamed.rename(parent / name)
    files.sync_folder(parent)
