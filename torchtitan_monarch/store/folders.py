"""A checkpoint folder: what is in it, whose that is, and how a new checkpoint gets there.

    step-N/                     A checkpoint. If that name is taken by a stranger's, ours is step-N-ft.
    .partial-STEP-EPOCH-SLOT-*  A writer's draft.
    set-aside/epoch-E/          Checkpoints that the run's history has left behind.
    .lineage/                   See lineage.py.

A replica that the job has gone on without may wake at any time, and must then neither publish nor prune. So a
writer publishes, replaces and prunes only by renames into or out of its draft, and looks at the claimed
epochs after making the draft. A new epoch is claimed first, and then removes older epochs' drafts. An old
writer therefore either sees the claim or loses its draft, however long it is paused.
"""

import contextlib
import functools
import itertools
import os
import re
import secrets
import shutil
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

import xxhash

from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.store import files, run_folder, schemas
from torchtitan_monarch.store.files import StorageRunner, note_progress
from torchtitan_monarch.store.schemas import MANIFEST, Manifest, SchemaError
from torchtitan_monarch.store.settings import CheckpointSettings

SET_ASIDE = "set-aside"

_CHECKPOINT_NAME = re.compile(r"step-(\d+)(-ft\d*)?")
# TorchTitan takes any name that contains "step-N" for a checkpoint, so a draft's name must not.
# A draft that names no epoch and slot counts as epoch 0's, so that the next epoch removes it.
_DRAFT_NAME = re.compile(r"\.partial-(\d+)(?:-(\d+)-(\d+))?-[0-9a-f]{8}")
# More than a file system keeps inside an inode, or than is left of a full file system's last block.
_TRIAL_CONTENTS = bytes(range(256)) * 256


@dataclass(frozen=True)
class Checkpoint:
    """A folder that has a checkpoint's name. It may be ours or the framework's, and it may be damaged."""

    path: Path
    step: int
    owner: Literal["us", "framework", "unknown"]
    """The owner is unknown if the checkpoint is too incomplete to tell, or to load."""

    id: str
    """The step and a hash of the small files, which stay the same when the run is copied or moved."""

    manifest: Manifest | None = None
    manifest_problem: str = ""
    """The key or the format that is wrong, if that is why `manifest` is None."""

    is_foreign: bool = False
    """Another run wrote the checkpoint. It can be loaded, but is never moved, replaced or pruned."""

    @property
    def is_own(self) -> bool:
        return self.owner == "us" and not self.is_foreign

    @property
    def epoch(self) -> int:
        return self.manifest.epoch if self.manifest else 0

    def find_damage(self, rank: int = 0, num_ranks: int = 1) -> str:
        """Read this rank's share of the files, and return what is wrong with them, or an empty string."""
        if self.manifest is None:
            if self.owner == "framework":
                return ""
            return self.manifest_problem or f"{MANIFEST} is missing or cannot be read"
        for name, checksum in sorted(self.manifest.files.items())[rank::num_ranks]:
            try:
                if files.checksum(self.path / name) != checksum:
                    return f"{name} fails its checksum"
            except OSError as error:
                return f"{name} cannot be read: {error.strerror}"
        return ""


def inspect(path: Path, step: int = 0) -> Checkpoint:
    """Find out whose a checkpoint is, from its small files. `step` is the step in the folder's name."""

    def read(name: str) -> bytes:
        try:
            return (path / name).read_bytes()
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return b""

    def id_of(data: bytes) -> str:
        return f"{step}-{xxhash.xxh3_64_hexdigest(data)}"

    text = read(MANIFEST)
    problem = ""
    try:
        manifest = schemas.decode_manifest(path, text)
        if manifest is not None:
            return Checkpoint(path, manifest.step, "us", id_of(text), manifest)
    except SchemaError as error:  # One flipped bit can cause this, so it is damage like any other.
        problem = f"{MANIFEST} cannot be read: {error.problem}"
    metadata = read(".metadata")
    if schemas.rank_key(0, "").encode() in metadata or (path / schemas.blocks_file(0)).exists():
        return Checkpoint(path, step, "us", id_of(text + metadata), manifest_problem=problem)
    # Torch's metadata is a pickle, which ends with a full stop.
    index = metadata if metadata.endswith(b".") else read("model.safetensors.index.json")
    return Checkpoint(path, step, "framework" if index else "unknown", id_of(index), manifest_problem=problem)


class EpochClaims:
    """The record of a run's epochs, which keeps an abandoned history from publishing checkpoints.

    Each claim is an empty file in `epochs/`, named after the epoch and the roster that opened it.
    """

    def __init__(self, parent: Path) -> None:
        self._folder = parent / "epochs"

    def claim(self, epoch: int, roster: str) -> int | None:
        """Claim an epoch. If another roster has claimed it or a later epoch, return the last that is claimed.

        Each claimant writes before it looks, so of two that race at least one sees the other.
        """
        with contextlib.suppress(OSError):  # A folder that takes no claim takes no checkpoint either.
            self._folder.mkdir(parents=True, exist_ok=True)
            (self._folder / f"{epoch}-{roster}").touch()
        claims = self._claims()
        rivals = [number for number, name in claims if number >= epoch and (number, name) != (epoch, roster)]
        if rivals:
            return max(rivals)
        for number, name in claims:
            if number < epoch:
                with contextlib.suppress(OSError):
                    (self._folder / f"{number}-{name}").unlink()
        return None

    @property
    def last(self) -> int:
        return max((number for number, _ in self._claims()), default=0)

    def is_over(self, epoch: int) -> bool:
        return self.last > epoch

    def _claims(self) -> list[tuple[int, str]]:
        matches = (re.fullmatch(r"(\d+)-(\w+)", path.name) for path in self._folder.glob("*"))
        return [(int(match[1]), match[2]) for match in matches if match]


@dataclass(frozen=True)
class CheckpointFolder:
    """The run's checkpoint folder, or its part of the fallback folder."""

    root: Path
    epochs: EpochClaims
    """The claims that a writer to this folder obeys."""

    own_runs: frozenset[str] | None = None
    """The ids in the manifests of this run's checkpoints. None if the run has no identity yet."""

    is_fallback: bool = False

    def checkpoints(self) -> list[Checkpoint]:
        found = []
        for match in filter(None, map(_CHECKPOINT_NAME.fullmatch, files.names_in(self.root))):
            note_progress()
            checkpoint = inspect(self.root / match[0], int(match[1]))
            if checkpoint.manifest and self.own_runs and checkpoint.manifest.run not in self.own_runs:
                checkpoint = replace(checkpoint, is_foreign=True)
            if checkpoint.path.is_dir():  # Another replica may have just moved it.
                found.append(checkpoint)
        return found

    def drafts(self) -> list["Draft"]:
        found = []
        for match in filter(None, map(_DRAFT_NAME.fullmatch, files.names_in(self.root))):
            step, epoch, slot = (int(number or 0) for number in match.groups())
            found.append(Draft(self, self.root / match[0], step, epoch, slot))
        return found

    def discard_drafts(self, is_obsolete: Callable[["Draft"], bool]) -> None:
        for draft in filter(is_obsolete, self.drafts()):
            note_progress()
            draft.discard()

    def place_aside(self, name: str, epoch: int) -> Path:
        """Return a free path for a checkpoint of ours that this epoch has no use for."""
        parent = self.root / SET_ASIDE / f"epoch-{epoch}"
        parent.mkdir(parents=True, exist_ok=True)
        return free_path(parent / name)


def free_path(wanted: Path) -> Path:
    """Return the wanted path, with a suffix if that is taken."""
    suffixes = itertools.chain(["", "-ft"], (f"-ft{number}" for number in itertools.count(2)))
    paths = (wanted.with_name(wanted.name + suffix) for suffix in suffixes)
    return next(path for path in paths if not os.path.lexists(path))


def folders_of(config: CheckpointSettings) -> list[CheckpointFolder]:
    """Return the checkpoint folder, wherever the run folder is now, and then the fallback, if any."""
    held = run_folder.holder_of(Path(config.run_dir))
    run_dir = run_folder.locate(Path(config.run_dir))
    identity = held.identity if held else run_folder.identify(run_dir)
    root = run_folder.locate(Path(config.run_dir, config.folder))
    own_runs = None
    if identity is not None:
        # A copy has its own copies of its original's checkpoints, unless they lie outside the run folder.
        is_shared = identity.ancestors and is_outside(root, run_dir)
        own_runs = frozenset([identity.id] if is_shared else [identity.id, *identity.ancestors, ""])
    return [CheckpointFolder(root, EpochClaims(run_dir), own_runs), *fallback_of(config, identity)]


def fallback_of(config: CheckpointSettings, identity: run_folder.Identity | None) -> list[CheckpointFolder]:
    """Return the run's own part of the fallback, which runs may share. This makes no storage call."""
    if config.fallback_folder is None:
        return []
    name = identity.fallback_part if identity else None
    if name is None:
        root = os.path.abspath(Path(config.run_dir, config.folder))
        path_hash = xxhash.xxh3_64_hexdigest(os.fsencode(root))[:8]
        name = f"{os.path.basename(os.path.abspath(config.run_dir))}-{path_hash}"
    part = Path(config.fallback_folder, name).absolute()
    return [CheckpointFolder(part, EpochClaims(part), is_fallback=True)]


def is_outside(root: Path, run_dir: Path) -> bool:
    """Return whether a checkpoint folder is elsewhere, by name or by a link, where other runs can name it."""
    return not root.resolve().is_relative_to(run_dir.resolve())


def open_epoch(folders: Sequence[CheckpointFolder], epoch: int, roster: str) -> int | None:
    """Claim an epoch, and stop older epochs' writers. If it is taken, return the last that is claimed."""
    rivals = [folder.epochs.claim(epoch, roster) for folder in reversed(folders)]
    last = max(rival or 0 for rival in rivals)
    if last:
        return last
    for folder in reversed(folders):
        with contextlib.suppress(OSError):
            folder.discard_drafts(lambda draft: draft.epoch < epoch)
    return None


class SupersededError(OSError):
    """A writer cannot publish, because a later epoch has been claimed."""


class Publication(NamedTuple):
    """Where a draft's contents went, and where the checkpoint that they replaced went, if any."""

    path: Path
    replaced: Path | None = None


@dataclass(frozen=True)
class Draft:
    """A writer's hidden folder, from which a complete checkpoint gets its name in one rename."""

    folder: CheckpointFolder
    path: Path
    step: int
    epoch: int
    slot: int

    @classmethod
    def name(cls, folder: CheckpointFolder, step: int, epoch: int, slot: int, token: str = "") -> "Draft":
        """Choose a draft's name, with no storage call. Writers that give one `token` share the draft.

        A token is 8 hexadecimal digits.
        """
        path = folder.root / f".partial-{step}-{epoch}-{slot}-{token or secrets.token_hex(4)}"
        return cls(folder, path, step, epoch, slot)

    @property
    def contents(self) -> Path:
        """The subfolder that becomes the checkpoint."""
        return self.path / f"step-{self.step}"

    @property
    def order(self) -> tuple[int, int]:
        """A draft of a later commit compares greater."""
        return self.epoch, self.step

    def create(self) -> Path:
        """Make the draft if it is absent, and return the folder for its contents."""
        self._check_place()
        self.contents.mkdir(parents=True, exist_ok=True)
        return self.contents

    def publish_checkpoint(self, manifest: Manifest) -> Publication | None:
        """Complete the contents with their manifest, and publish them, unless their step has one as good."""
        wanted = self.folder.root / f"step-{self.step}"
        rivals = [each for each in self.folder.checkpoints() if each.path == wanted and each.is_own]
        for rival in (each.manifest for each in rivals):
            if rival is not None and rival.epoch >= manifest.epoch and rival.form in ("dcp", manifest.form):
                return None
        files.write(self.contents / MANIFEST, manifest.encode())
        return self.publish(wanted, replaces=bool(rivals))

    def publish(self, wanted: Path, *, replaces: bool) -> Publication:
        """Give the contents their name. Set `replaces` only if what has that name now is ours."""
        files.sync_folder(self.contents)
        self._check_place()
        if self.folder.epochs.is_over(self.epoch):
            raise SupersededError("the job has started again without this replica")
        note_progress()
        # The new checkpoint is published first, so that a death at any point leaves one of the two.
        path = self.contents.rename(free_path(wanted))
        replaced = None
        if replaces and path != wanted:
            with contextlib.suppress(OSError):
                place = self.folder.place_aside(wanted.name, self.epoch)
                replaced = wanted.rename(self.path / "replaced").rename(place)
                path = path.rename(wanted)
        files.sync_folder(path.parent)
        return Publication(path, replaced)

    def set_aside(self) -> Path:
        """Move the contents to where no resume takes them, even if the epoch is over. Return that place."""
        files.sync_folder(self.contents)
        self._check_place()
        note_progress()
        path = self.contents.rename(self.folder.place_aside(self.contents.name, self.epoch))
        files.sync_folder(path.parent)
        return path

    def prune(self, history: list[Checkpoint], num_kept: int, spared_steps: Collection[int] = ()) -> None:
        """Move this run's older checkpoints into the draft, which `discard` then removes.

        `history` is newest first. A checkpoint that is another run's, or whose manifest cannot be read, is
        neither counted nor removed.
        """
        if num_kept == 0:
            return
        ours = [each for each in history if each.manifest and each.is_own]
        older = [each for each in ours if each.path.parent == self.folder.root and each.step <= self.step]
        for old in older[num_kept:]:
            if old.step in spared_steps:
                continue
            note_progress()
            with contextlib.suppress(FileNotFoundError):
                old.path.rename(self.path / f"pruned-{old.path.name}")

    def discard(self) -> None:
        """Remove the draft. It is renamed first, since a folder that is being emptied still takes renames."""
        doomed = Draft.name(self.folder, self.step, self.epoch, self.slot).path
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            shutil.rmtree(self.path.rename(doomed), ignore_errors=True)

    def size(self) -> int:
        """Return the bytes written so far, from which another replica sees that the writer is alive."""
        with contextlib.suppress(OSError):
            return sum(entry.stat().st_size for entry in os.scandir(self.contents))
        return 0

    def _check_place(self) -> None:
        if run_folder.locate(self.path) != self.path:
            raise OSError("the run folder has been moved or deleted")


def write_blocks(
    folder: Path, rank: int, data: Iterable[bytes | memoryview], index: bytes, record: str
) -> dict[str, str]:
    """Write one rank's files of a checkpoint of raw blocks, and return their checksums by name."""
    blocks_file = schemas.blocks_file(rank)
    with files.create(folder / blocks_file) as stream:
        for stretch in data:
            stream.write(stretch)
    small_files = {schemas.block_index_file(rank): index, schemas.record_file(rank): record.encode()}
    checksums = {name: files.write(folder / name, contents) for name, contents in small_files.items()}
    return {blocks_file: stream.checksum} | checksums


def try_storage(config: CheckpointSettings) -> list[str]:
    """Try each folder before a job starts, so that the job does not learn of a fault at its first save.

    Returns warnings. Raises `ConfigError` if the job is to write checkpoints, and no folder takes one.
    """
    folders = folders_of(config)
    problems = []
    for folder in folders:
        try:
            StorageRunner().call(functools.partial(_try_folder, folder))
        except TimeoutError as error:  # An outage passes, and the job waits for it as it does later.
            return [f"A trial of a save in {folder.root} did not end: {error}."]
        except OSError as error:
            problems.append(f"A trial of a save in {folder.root} failed: {error}.")
    if config.saves and len(problems) == len(folders):
        raise ConfigError(
            f"{' '.join(problems)} Mend that storage, or choose another checkpoint.folder or dump_folder."
        )
    return problems


def _try_folder(folder: CheckpointFolder) -> None:
    """Make, write, flush, rename, list, read and remove, as a save does. Nothing is left behind."""
    made = [path for path in (folder.root, *folder.root.parents) if not path.exists()]
    # No epoch ends this draft, because replicas that start together must not remove each other's.
    draft = Draft.name(folder, step=0, epoch=2**31, slot=0)
    try:
        checksum = files.write(draft.create() / "trial", _TRIAL_CONTENTS)
        files.sync_folder(draft.contents)
        renamed = draft.contents.rename(draft.path / "renamed")
        files.sync_folder(folder.root)
        if files.names_in(renamed) != ["trial"] or files.checksum(renamed / "trial") != checksum:
            raise OSError("a folder that was renamed does not hold what was written to it")
    finally:
        with contextlib.suppress(OSError):
            shutil.rmtree(draft.path)
            for path in made:
                path.rmdir()
