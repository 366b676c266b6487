"""A replica's state as a donor offers it."""

import contextlib
import mmap
import resource
import threading
import time
from collections.abc import Callable
from typing import Any

import msgspec
import psutil

from torchtitan_monarch.ft.methods.part import PAIRED
from torchtitan_monarch.ft.methods.shared_state import SharedState
from torchtitan_monarch.transport import Block, TransferError

IDLE_SECONDS = "idle_seconds"
"""The only key in the manifest of a replica that has no state to offer."""

_SAMPLE_SECONDS = 1.0
# A process that only waits still reads its own pipes, at a small fraction of this rate.
_SLOWEST_READ_BYTES_PER_SECOND = 64 << 10


class ReadingWatch:
    """Tells how long ago this process last read from storage, whichever library does the reading."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._sampled_at = time.monotonic()
        self._read_at = self._sampled_at
        self._num_bytes = _bytes_read()

    def idle_seconds(self) -> float:
        with self._lock:
            now = time.monotonic()
            if now - self._sampled_at >= _SAMPLE_SECONDS:
                num_bytes = _bytes_read()
                if num_bytes - self._num_bytes >= _SLOWEST_READ_BYTES_PER_SECOND * (now - self._sampled_at):
                    self._read_at = now
                self._sampled_at = now
                self._num_bytes = num_bytes
            return now - self._read_at


def _bytes_read() -> int:
    """Return a figure that grows with reads, and with faults on a mapped file, such as a safetensors file."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    num_bytes = usage.ru_majflt * mmap.PAGESIZE + usage.ru_inblock * 512
    with contextlib.suppress(OSError, psutil.Error, AttributeError):  # A kernel may keep no such count.
        num_bytes += psutil.Process().io_counters().read_chars
    return num_bytes


class DonorState:
    """A `transport.Source`. It takes no lock: a joiner checks what it got against the digests."""

    def __init__(self, state: SharedState, on_chunk: Callable[[], None]) -> None:
        self._state = state
        self._on_chunk = on_chunk
        self._reading = ReadingWatch()
        self.is_open = False
        self.is_committing = False
        """A sync has its quorum, so what is on offer now will be stale by the next one."""

        self.has_offered = False
        """This replica has offered its update for the next commit."""

    def manifest(self) -> dict[str, Any]:
        is_committing, ledger = self.is_committing, self._state.ledger
        if not self.is_open or ledger is None:
            return {IDLE_SECONDS: self._reading.idle_seconds()}
        return {
            "is_committing": is_committing,
            "ledger": msgspec.to_builtins(ledger, str_keys=True),
            # They are read after the ledger, so they cover its additions.
            "changes": msgspec.to_builtins(self._state.trainable.changes),
        }

    def block(self, name: str) -> Block:
        parts = (*self._state.unsynced, *self._state.parts)
        part = next((part for part in parts if part.name == name.removeprefix(PAIRED)), None)
        if part is None:
            return self._state.inner.block()
        return part.paired_block() if name.startswith(PAIRED) else part.block()

    def before_chunk(self) -> None:
        if not self.is_open:
            raise TransferError("it is no longer offering its state")
        self._on_chunk()

    def is_due(self) -> bool:
        return self.has_offered

    def version(self) -> str:
        ledger = self._state.ledger
        return ledger.commit.id if ledger else ""
