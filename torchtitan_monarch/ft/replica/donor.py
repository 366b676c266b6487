"""A heal, on the donor's side: what a replica's state server tells joiners, and which tensors it sends."""

import contextlib
import mmap
import resource
import threading
import time
from collections.abc import Callable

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


class DonorState:
    """Offers a replica's live state to joiners, as the `transport.StateSource` of its state server.

    A heal must not slow the donor, so there is no lock. A joiner checks what it got against the digests, and
    the flags here only tell it when reading is worth while.

    The training thread calls the first six methods, and the `collectives` thread also calls `begin_commit`
    and `end_commit`. The state server's threads call the rest, which only read.
    """

    def __init__(self, state: SharedState, on_chunk: Callable[[], None]) -> None:
        """`on_chunk` is called before each chunk is sent."""
        self._state = state
        self._on_chunk = on_chunk
        self._storage_reads = StorageReadWatch()
        self._is_offering = False
        self._is_committing = False
        self._has_offered_update = False

    def offer_if_whole(self) -> None:
        """Serve joiners from now on, provided that the tensors are a whole copy of some commit."""
        self._is_offering = self._state.ledger is not None

    def withdraw(self) -> None:
        """Refuse joiners from now on, also those in mid-transfer."""
        self._is_offering = False

    def note_update_offered(self) -> None:
        """The replica has offered its update for the next commit, so a follower must stop and take part."""
        self._has_offered_update = True

    def clear_update_offered(self) -> None:
        """The replica is training towards its next update, so a follower may read on."""
        self._has_offered_update = False

    def begin_commit(self) -> None:
        """A sync has its quorum, so the present ledger is about to be stale. Joiners wait for the next."""
        self._is_committing = True

    def end_commit(self) -> None:
        """The commit is applied, or the sync has failed."""
        self._is_committing = False

    def manifest(self) -> dict[str, object]:
        """Describe the state on offer, or say how long this process has not been loading any."""
        # The flag is read first. A commit that ends in between then shows as under way, and is asked again.
        is_committing = self._is_committing
        ledger = self._state.ledger
        if not self._is_offering or ledger is None:
            return {IDLE_SECONDS: self._storage_reads.idle_seconds()}
        return {
            "is_committing": is_committing,
            "ledger": msgspec.to_builtins(ledger, str_keys=True),
            # The changes are read after the ledger, so they cover its additions.
            "changes": msgspec.to_builtins(self._state.trainable.changes),
        }

    def block(self, name: str) -> Block:
        """Return the tensors of the part of that name, or else those of the inner optimizer."""
        for part in (*self._state.unsynced, *self._state.parts):
            if part.name == name.removeprefix(PAIRED):
                return part.paired_block() if name.startswith(PAIRED) else part.block()
        return self._state.inner.block()

    def before_chunk(self) -> None:
        if not self._is_offering:
            raise TransferError("it is no longer offering its state")
        self._on_chunk()

    def is_due(self) -> bool:
        return self._has_offered_update

    def version(self) -> str:
        ledger = self._state.ledger
        self._state.await_applied()  # The ledger moves when the optimizer's step is queued.
        return ledger.commit.id if ledger else ""


class StorageReadWatch:
    """Tells how long ago this process last read from storage, whichever library does the reading.

    Peers that wait for this replica to load a checkpoint learn from it whether the load still advances.
    Any of the state server's threads may call it.
    """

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
