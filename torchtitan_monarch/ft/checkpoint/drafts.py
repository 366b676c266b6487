"""A writer's hidden folder, from which a checkpoint gets its name in one rename.

A writer publishes, replaces and prunes only by renames into or out of its draft, and looks at the
claimed epochs after making the draft. A new epoch is claimed first and then removes older epochs'
drafts. So an old writer either sees the claim or loses its draft, however long it is paused.
"""

import contextlib
import os
import re
import secrets
import shutil
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from torchtitan_monarch import run_folder
from torchtitan_monarch.ft.checkpoint import files
from torchtitan_monarch.ft.checkpoint.folder import Checkpoint, Folder, free_path
from torchtitan_monarch.ft.checkpoint.stalls import note_progress

# TorchTitan takes any name that contains "step-N" for a checkpoint, so this one must not.
# Format 1's writers named no epoch or slot.
_NAME = re.compile(r"\.partial-(\d+)(?:-(\d+)-(\d+))?-[0-9a-f]{8}")


class SupersededError(OSError):
    pass


@dataclass(frozen=True)
class Draft:
    folder: Folder
    path: Path
    step: int
    epoch: int
    slot: int

    @classmethod
    def name(cls, folder: Folder, step: int, epoch: int, slot: int) -> "Draft":
        """Makes no storage call."""
        path = folder.root / f".partial-{step}-{epoch}-{slot}-{secrets.token_hex(4)}"
        return cls(folder, path, step, epoch, slot)

    @property
    def contents(self) -> Path:
        return self.path / f"step-{self.step}"

    @property
    def order(self) -> tuple[int, int]:
        return self.epoch, self.step

    def create(self) -> Path:
        self._check_place()
        self.contents.mkdir(parents=True, exist_ok=True)
        return self.contents

    def publish(self, wanted: Path, *, replaces: bool) -> tuple[Path, Path | None]:
        """Returns where it went, and where what it replaced went. Only one of ours may be replaced."""
        files.sync_folder(self.contents)
        self._check_place()
        if self.folder.epochs.is_over(self.epoch):
            raise SupersededError("the job has started again without this replica")
        note_progress()
        # The new one is published first, so that a death at any point leaves one of the two.
        path, aside = self.contents.rename(free_path(wanted)), None
        if replaces and path != wanted:
            with contextlib.suppress(OSError):
                place = self.folder.place_aside(wanted.name, self.epoch)
                aside = wanted.rename(self.path / "replaced").rename(place)
                path = path.rename(wanted)
        files.sync_folder(path.parent)
        return path, aside

    def set_aside(self) -> Path:
        """Move it to where no resume takes it, even if its epoch is over. Returns that place."""
        files.sync_folder(self.contents)
        self._check_place()
        note_progress()
        path = self.contents.rename(self.folder.place_aside(self.contents.name, self.epoch))
        files.sync_folder(path.parent)
        return path

    def prune(self, history: list[Checkpoint], num_kept: int, spared_steps: Collection[int] = ()) -> None:
        """`history` is newest first. What is not this run's neither counts nor goes."""
        ours = [c for c in history if c.manifest and c.is_own and c.path.parent == self.folder.root]
        for old in [c for c in ours if c.step <= self.step][num_kept:] if num_kept else []:
            if old.step in spared_steps:
                continue
            note_progress()
            with contextlib.suppress(FileNotFoundError):
                old.path.rename(self.path / f"pruned-{old.path.name}")

    def discard(self) -> None:
        """It is renamed first, because a folder that is being emptied still takes renames."""
        doomed = Draft.name(self.folder, self.step, self.epoch, self.slot).path
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            shutil.rmtree(self.path.rename(doomed), ignore_errors=True)

    def size(self) -> int:
        with contextlib.suppress(OSError):
            return sum(entry.stat().st_size for entry in os.scandir(self.contents))
        return 0

    def _check_place(self) -> None:
        if run_folder.locate(self.path) != self.path:
            raise OSError("the run folder has been moved or deleted")


def drafts_in(folder: Folder) -> list[Draft]:
    matches = filter(None, map(_NAME.fullmatch, files.names_in(folder.root)))
    return [Draft(folder, folder.root / m[0], int(m[1]), int(m[2] or 0), int(m[3] or 0)) for m in matches]


def discard_drafts(folder: Folder, is_obsolete: Callable[[Draft], bool]) -> None:
    for draft in filter(is_obsolete, drafts_in(folder)):
        note_progress()
        draft.discard()
