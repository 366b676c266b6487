"""The checkpoint folder on disk: each checkpoint is complete or absent, and their number is bounded."""

import json
import os
import re
import secrets
import shutil
from pathlib import Path
from typing import Any

import xxhash

from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.errors import ConfigError

CHECKPOINT_FORMAT = 2
MANIFEST = "manifest.json"
# TorchTitan takes any name that contains "step-N" for a checkpoint, so this one must not.
_PARTIAL = ".partial-"
_READ_BYTES = 8 << 20


class DamagedCheckpointError(Exception):
    pass


def file_checksum(path: Path) -> str:
    hasher = xxhash.xxh3_64()
    with path.open("rb") as file:
        while data := file.read(_READ_BYTES):
            hasher.update(data)
    return hasher.hexdigest()


def read_manifest(path: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
        version, _ = int(manifest["format"]), manifest["files"]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise DamagedCheckpointError(f"{MANIFEST} cannot be read: {error}") from error
    if version > CHECKPOINT_FORMAT:
        raise ConfigError(
            f"{path} has format {version}, and this version reads up to {CHECKPOINT_FORMAT}; "
            "upgrade torchtitan-monarch."
        )
    return manifest


def verify(path: Path, rank: int = 0, num_ranks: int = 1) -> dict[str, Any]:
    """Check this rank's share of the files, and return the manifest."""
    manifest = read_manifest(path)
    for name, checksum in sorted(manifest["files"].items())[rank::num_ranks]:
        try:
            if file_checksum(path / name) != checksum:
                raise DamagedCheckpointError(f"{name} fails its checksum")
        except OSError as error:
            raise DamagedCheckpointError(f"{name} cannot be read: {error.strerror}") from error
    return manifest


def is_from_stock_trainer(path: Path) -> bool:
    """A complete DCP checkpoint with none of our state, as opposed to a torn one of ours."""
    metadata = path / ".metadata"
    if (path / MANIFEST).exists():
        return False
    if metadata.is_file():
        return b"outer.rank0." not in metadata.read_bytes()
    return (path / "model.safetensors.index.json").is_file()


def layout_of(settings: FaultToleranceConfig, num_ranks: int) -> dict[str, Any]:
    return {
        "num_ranks": num_ranks,
        "num_replicas": settings.num_replicas,
        "semi_sync_method": settings.semi_sync_method,
        "sync_steps": settings.sync_steps,
        "num_fragments": settings.num_fragments,
    }


def check_layout(path: Path, stored: dict[str, Any], wanted: dict[str, Any], *, keeps_data: bool) -> None:
    """Refuse a resume that would silently change which samples are read, or misplace shards."""
    if stored["num_ranks"] != wanted["num_ranks"]:
        raise ConfigError(
            f"{path} was written by replicas of {stored['num_ranks']} ranks, not {wanted['num_ranks']}. "
            "Use as many, or start another dump_folder with it as checkpoint.initial_load_path."
        )
    if keeps_data and stored["num_replicas"] != wanted["num_replicas"]:
        raise ConfigError(
            f"{path} holds data cursors for {stored['num_replicas']} replicas, not {wanted['num_replicas']}. "
            'Use as many, or set checkpoint.exclude_from_loading = ["dataloader"] to read from the start.'
        )


class CheckpointFolder:
    def __init__(self, dump_folder: str, name: str) -> None:
        self.root = Path(dump_folder) / name

    def path(self, step: int) -> Path:
        return self.root / f"step-{step}"

    def steps(self) -> list[int]:
        """Newest first."""
        names = os.listdir(self.root) if self.root.is_dir() else []
        matches = [re.fullmatch(r"step-(\d+)", name) for name in names]
        return sorted((int(match[1]) for match in matches if match), reverse=True)

    def new_partial(self, step: int) -> Path:
        return self.root / f"{_PARTIAL}{step}-{secrets.token_hex(4)}"

    def publish(self, partial: Path, step: int, manifest: dict[str, Any]) -> None:
        """Make a written checkpoint visible, in one rename."""
        with (partial / MANIFEST).open("w") as file:
            json.dump({"format": CHECKPOINT_FORMAT, "step": step, **manifest}, file, indent=1)
            file.flush()
            os.fsync(file.fileno())
        _sync_folder(partial)
        if self.path(step).exists():  # A damaged one, or one from before a roll-back.
            self.path(step).rename(self.new_partial(step))
        partial.rename(self.path(step))
        _sync_folder(self.root)

    def tidy(self, step: int, keep: int) -> None:
        """After publishing `step`: keep `keep` checkpoints (0 keeps all), and delete dead writers' files."""
        for old in [old for old in self.steps() if old <= step][keep:] if keep else []:
            self.path(old).rename(self.new_partial(old))
        for partial in self.root.glob(f"{_PARTIAL}*"):
            if int(partial.name.split("-")[1]) <= step:
                shutil.rmtree(partial, ignore_errors=True)


def _sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
