"""The file that makes a checkpoint ours, and says what it holds."""

from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.checkpoint import files

CHECKPOINT_FORMAT = 3
MANIFEST = "manifest.json"

Form = Literal["dcp", "blocks"]


class Layout(Struct, frozen=True, kw_only=True):
    """The shape of a job. Older formats lack the fields that may be None."""

    num_ranks: int
    num_replicas: int
    semi_sync_method: str
    sync_steps: int
    num_fragments: int
    data_ranks: tuple[int, ...] | None = None
    """Which of its replica's data shards each rank reads."""

    model: str | None = None
    """A hash of the weights' names and shapes."""

    sharding: str | None = None
    """A hash of which rank holds what."""

    is_indexed: bool = False
    batch_tokens: int | None = None
    """In one batch of a replica."""

    def shards_like(self, other: "Layout") -> bool:
        return self.num_ranks == other.num_ranks and self.sharding in (None, other.sharding)


class Manifest(Struct, frozen=True, kw_only=True):
    format: int
    step: int
    epoch: int = 0
    form: Form = "dcp"
    job: str
    run: str = ""
    """The id of the run that wrote it. Releases 1 and 2 gave none."""

    load_step: int
    digest: str | None
    digest_version: int = 1
    writer: int
    layout: Layout
    lr: float | None = None
    files: dict[str, str]
    """Each one's checksum."""

    settings: dict[str, str] = {}

    def encode(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self), indent=1)

    def find_damage(self, path: Path, rank: int = 0, num_ranks: int = 1) -> str:
        """Reads this rank's share of the files."""
        for name, checksum in sorted(self.files.items())[rank::num_ranks]:
            try:
                if files.checksum(path / name) != checksum:
                    return f"{name} fails its checksum"
            except OSError as error:
                return f"{name} cannot be read: {error.strerror}"
        return ""


class _AnyFormat(Struct):
    format: int
    files: object


def decode(path: Path, data: bytes) -> Manifest | None:
    """None if it is damaged, or some other program's file."""
    try:
        if (found := msgspec.json.decode(data, type=_AnyFormat).format) > CHECKPOINT_FORMAT:
            raise ConfigError(
                f"{path} has format {found}, and this version reads up to {CHECKPOINT_FORMAT}; "
                "upgrade torchtitan-monarch."
            )
        return msgspec.json.decode(data, type=Manifest)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None
