"""Durable files with checksums, on storage that may freeze.

A call to a frozen mount cannot be interrupted, and a slow write must not be mistaken for a frozen one. So
`StorageRunner` does the work on a thread that can be left behind, and the work calls `note_progress` between
its storage calls. The functions here that read or write whole files do so already.
"""

import contextlib
import io
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, TypeVar

import xxhash

from torchtitan_monarch.background import in_background

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

T = TypeVar("T")

STALL_SECONDS = 10.0
"""Storage that makes no progress for this long counts as stalled."""

_POLL_SECONDS = 0.1
_PIECE_BYTES = 4 << 20
# One flush of a whole file could outlast the time after which storage counts as stalled.
_FLUSH_BYTES = 32 << 20

_this_thread = threading.local()


class _Call:
    """One piece of work. Its own thread notes progress, and the caller's thread watches and may give up."""

    def __init__(self, is_unwanted: Callable[[], bool]) -> None:
        self._is_unwanted = is_unwanted
        self._is_given_up = False
        self._progressed_at = time.monotonic()

    def note_progress(self) -> None:
        if self._is_given_up or self._is_unwanted():
            raise OSError("the save was given up")
        self._progressed_at = time.monotonic()

    def ends_in_time(self, future: Future[T], stall_seconds: Callable[[], float]) -> bool:
        """Wait for as long as the work progresses. If it stalls, its next `note_progress` raises."""
        # Polls are counted, not the clock, so that a pause of this whole process is not taken for a stall.
        quiet_seconds = 0.0
        seen = self._progressed_at
        while quiet_seconds < stall_seconds():
            if wait([future], _POLL_SECONDS).done:
                return True
            quiet_seconds = quiet_seconds + _POLL_SECONDS if self._progressed_at == seen else 0.0
            seen = self._progressed_at
        self._is_given_up = True
        return False


def note_progress() -> None:
    """Show the `StorageRunner` of this thread, if any, that its work is alive.

    Raises `OSError` once nobody waits for the work any more.
    """
    call: _Call | None = getattr(_this_thread, "call", None)
    if call is not None:
        call.note_progress()


class StorageRunner:
    """Runs the calls to one file system, one at a time, so that an outage strands only one thread.

    Any thread may call any method.
    """

    def __init__(self, stall_seconds: float = STALL_SECONDS) -> None:
        self._stall_seconds = stall_seconds
        self._lock = threading.Lock()
        self._stalled: Future | None = None

    def set_stall_seconds(self, seconds: float) -> None:
        """Change how long work may go without progress. It applies to a call that is under way too."""
        self._stall_seconds = seconds

    def call(self, work: Callable[[], T], is_unwanted: Callable[[], bool] = lambda: False) -> T:
        """Return the work's result. The work is cut short at its next progress once `is_unwanted` is true.

        Raises `TimeoutError` if the work stops making progress, or if earlier work is still stalled.
        """
        call = _Call(is_unwanted)

        def run() -> T:
            _this_thread.call = call
            return work()

        with self._lock:
            if self._stalled is None or self._stalled.done():
                self._stalled = None
                future = in_background("storage", run)
                if call.ends_in_time(future, lambda: self._stall_seconds):
                    return future.result()
                self._stalled = future
        raise TimeoutError(f"storage has made no progress for {self._stall_seconds:g} s")


class ChecksumWriter(io.RawIOBase):
    """A file that hashes and flushes what is written to it, in pieces that each count as progress.

    It keeps its first error for `create` to raise, because `torch.save` would hide that behind its own.
    """

    def __init__(self, descriptor: int) -> None:
        self.problem = ""
        self._descriptor = descriptor
        self._hasher = xxhash.xxh3_64()
        self._size = 0
        self._flushed = 0

    @property
    def checksum(self) -> str:
        return self._hasher.hexdigest()

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._size

    def write(self, data: "ReadableBuffer") -> int:
        whole = memoryview(data).cast("B")
        rest = whole
        try:
            while rest and not self.problem:
                note_progress()
                count = os.write(self._descriptor, rest[:_PIECE_BYTES])
                self._hasher.update(rest[:count])
                rest = rest[count:]
                self._size += count
                if self._size - self._flushed >= _FLUSH_BYTES:
                    os.fsync(self._descriptor)
                    self._flushed = self._size
        except OSError as error:
            self.problem = str(error)
        return len(whole)


@contextlib.contextmanager
def create(path: Path) -> Iterator[ChecksumWriter]:
    """Open a new file, whose contents are on disk once the block has ended without an error."""
    with path.open("wb", buffering=0) as file:
        writer = ChecksumWriter(file.fileno())
        yield writer
        if writer.problem:
            raise OSError(writer.problem)
        os.fsync(file.fileno())


def write(path: Path, data: bytes) -> str:
    """Write a whole file durably, and return its checksum."""
    with create(path) as writer:
        writer.write(data)
    return writer.checksum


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
    """Make the folder's own list of names durable, as after a rename."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def names_in(folder: Path) -> list[str]:
    """List a folder, which may be absent. Any other error is raised: an unreadable folder is not empty."""
    try:
        return sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []
