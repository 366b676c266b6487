"""What is in a checkpoint folder, and whose it is."""

import itertools
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import xxhash

from torchtitan_monarch import run_folder
from torchtitan_monarch.ft.checkpoint import files, manifest
from torchtitan_monarch.ft.checkpoint.epochs import Epochs
from torchtitan_monarch.ft.checkpoint.manifest import MANIFEST, Manifest
from torchtitan_monarch.ft.checkpoint.stalls import note_progress
from torchtitan_monarch.ft.settings import Checkpointing

SET_ASIDE = "set-aside"
_NAME = re.compile(r"step-(\d+)(-ft\d*)?")


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    owner: Literal["us", "framework", "unknown"]
    """An unknown one is too incomplete to tell, or to load."""

    id: str
    """Stays the same when the run is copied or moved."""

    manifest: Manifest | None = None
    is_foreign: bool = False
    """Another run wrote it. It can be loaded, but is never moved, replaced or pruned."""

    @property
    def is_own(self) -> bool:
        return self.owner == "us" and not self.is_foreign

    @property
    def epoch(self) -> int:
        return self.manifest.epoch if self.manifest else 0

    def find_damage(self, rank: int = 0, num_ranks: int = 1) -> str:
        if self.manifest is not None:
            return self.manifest.find_damage(self.path, rank, num_ranks)
        return "" if self.owner == "framework" else f"{MANIFEST} is missing or cannot be read"


def inspect(path: Path, step: int = 0) -> Checkpoint:
    def read(name: str) -> bytes:
        try:
            return (path / name).read_bytes()
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return b""

    def id_of(data: bytes) -> str:
        return f"{step}-{xxhash.xxh3_64_hexdigest(data)}"

    text = read(MANIFEST)
    if found := manifest.decode(path, text):
        return Checkpoint(path, found.step, "us", id_of(text), found)
    metadata = read(".metadata")
    if b"outer.rank0." in metadata or (path / "rank-0.blocks").exists():
        return Checkpoint(path, step, "us", id_of(text + metadata))
    # Torch's metadata is a pickle, which ends with a full stop.
    index = metadata if metadata.endswith(b".") else read("model.safetensors.index.json")
    return Checkpoint(path, step, "framework" if index else "unknown", id_of(index))


@dataclass(frozen=True)
class Folder:
    root: Path
    epochs: Epochs
    """The claims that a writer to this folder obeys."""

    own_runs: frozenset[str] | None = None
    """The ids in the manifests of this run's checkpoints. None if the run has no identity yet."""

    is_fallback: bool = False

    def checkpoints(self) -> list[Checkpoint]:
        found = []
        for match in filter(None, map(_NAME.fullmatch, files.names_in(self.root))):
            note_progress()
            checkpoint = inspect(self.root / match[0], int(match[1]))
            if checkpoint.manifest and self.own_runs and checkpoint.manifest.run not in self.own_runs:
                checkpoint = replace(checkpoint, is_foreign=True)
            if checkpoint.path.is_dir():  # Another replica may have just moved it.
                found.append(checkpoint)
        return found

    def place_aside(self, name: str, epoch: int) -> Path:
        """A free path for something of ours that this epoch has no use for."""
        (parent := self.root / SET_ASIDE / f"epoch-{epoch}").mkdir(parents=True, exist_ok=True)
        return free_path(parent / name)


def free_path(wanted: Path) -> Path:
    suffixes = itertools.chain(["", "-ft"], (f"-ft{number}" for number in itertools.count(2)))
    paths = (wanted.with_name(wanted.name + suffix) for suffix in suffixes)
    return next(path for path in paths if not os.path.lexists(path))


def folders_of(config: Checkpointing) -> list[Folder]:
    """The checkpoint folder, wherever the run folder is now, and then the fallback."""
    held = run_folder.holder_of(Path(config.run_dir))
    run_dir = run_folder.locate(Path(config.run_dir))
    identity = held.identity if held else run_folder.identify(run_dir)
    root = run_folder.locate(Path(config.run_dir, config.folder))
    own_runs = None
    if identity is not None:
        # A copy has its own copies of its original's checkpoints, unless they lie outside the run folder.
        is_shared = identity.ancestors and is_outside(root, run_dir)
        own_runs = frozenset([identity.id] if is_shared else [identity.id, *identity.ancestors, ""])
    return [Folder(root, Epochs(run_dir), own_runs), *fallback_of(config, identity)]


def fallback_of(config: Checkpointing, identity: run_folder.Identity | None) -> list[Folder]:
    """Runs may share a fallback, so each has a part of it. This makes no storage call."""
    if config.fallback_folder is None:
        return []
    name = identity.fallback_part if identity else None
    if name is None:
        root = os.path.abspath(Path(config.run_dir, config.folder))
        path_hash = xxhash.xxh3_64_hexdigest(os.fsencode(root))[:8]
        name = f"{os.path.basename(os.path.abspath(config.run_dir))}-{path_hash}"
    part = Path(config.fallback_folder, name).absolute()
    return [Folder(part, Epochs(part), is_fallback=True)]


def is_outside(root: Path, run_dir: Path) -> bool:
    """Whether a checkpoint folder is elsewhere, by its name or by a link, so that other runs can name it."""
    return not root.resolve().is_relative_to(run_dir.resolve())
