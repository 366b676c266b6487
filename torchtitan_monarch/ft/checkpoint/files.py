"""Writing a file durably, with its checksum, and with signs of progress on the way."""

import contextlib
import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import xxhash

from torchtitan_monarch.ft.checkpoint.stalls import note_progress

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

_PIECE_BYTES = 4 << 20
# One flush of a whole file could outlast the time after which storage counts as stalled.
_FLUSH_BYTES = 32 << 20


class Sink(io.RawIOBase):
    """Keeps its first error for `create` to raise, because `torch.save` would hide it behind its own."""

    def __init__(self, descriptor: int) -> None:
        self.problem = ""
        self._descriptor = descriptor
        self._hasher = xxhash.xxh3_64()
        self._size = self._flushed = 0

    @property
    def checksum(self) -> str:
        return self._hasher.hexdigest()

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._size

    def write(self, data: "ReadableBuffer") -> int:
        rest = whole = memoryview(data).cast("B")
        try:
            while rest and not self.problem:
                note_progress()
                count = os.write(self._descriptor, rest[:_PIECE_BYTES])
                self._hasher.update(rest[:count])
                rest, self._size = rest[count:], self._size + count
                if self._size - self._flushed >= _FLUSH_BYTES:
                    os.fsync(self._descriptor)
                    self._flushed = self._size
        except OSError as error:
            self.problem = str(error)
        return len(whole)


@contextlib.contextmanager
def create(path: Path) -> Iterator[Sink]:
    with path.open("wb", buffering=0) as file:
        yield (sink := Sink(file.fileno()))
        if sink.problem:
            raise OSError(sink.problem)
        os.fsync(file.fileno())


def write(path: Path, data: bytes) -> str:
    """Returns the checksum."""
    with create(path) as sink:
        sink.write(data)
    return sink.checksum


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return checksum_of(file)


def checksum_of(file: BinaryIO) -> str:
    hasher = xxhash.xxh3_64()
    while data := file.read(_PIECE_BYTES):
        note_progress()
        hasher.update(data)
    return hasher.hexdigest()


def sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def names_in(folder: Path) -> list[str]:
    """Any error but the folder's absence is raised: a folder that cannot be read is not an empty one."""
    try:
        return sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []
