"""A rank, or a launcher, talks to its host's copy store through this module."""

import contextlib
import itertools
import socket
import struct
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import NamedTuple

from torchtitan_monarch import background
from torchtitan_monarch.ft.memory import transfer, wire
from torchtitan_monarch.ft.memory.pacing import network_rest_seconds
from torchtitan_monarch.ft.memory.parts import (
    CopyStoreError,
    HeldPart,
    MemoryFile,
    PartInfo,
    buffer_to_overwrite,
)
from torchtitan_monarch.ft.memory.wire import RankPlace, StoreChannel, StoreMessage, StoreTerms, TransferTerms
from torchtitan_monarch.ft.protocol.memory import CopyName, CopyPlace, RankCopy

ANSWER_SECONDS = 5.0
"""The longest that a store can hold up training, once."""

_START_SECONDS = 30.0
_PROBE_SECONDS = 1.0


class _Answer(NamedTuple):
    message: StoreMessage
    files: list[MemoryFile]


class _Request(NamedTuple):
    answer: Future[_Answer]
    sent_at: float


def _connect(path: str) -> StoreChannel:
    channel = StoreChannel(socket.socket(socket.AF_UNIX))
    try:
        limit = struct.pack("ll", int(ANSWER_SECONDS), 0)
        channel.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, limit)
        channel.socket.connect(path)
        if not wire.is_trusted(channel.socket):
            raise PermissionError("another user listens at its socket")
    except OSError:
        channel.close()
        raise
    return channel


def introduce(path: str, terms: StoreTerms) -> None:
    """Tell the store at `path` which job it serves. If it is gone, its ranks will say so."""
    with contextlib.suppress(OSError), contextlib.closing(_connect(path)) as channel:
        channel.send(wire.Introduce(terms))


class CopyStoreClient:
    """A rank reserves two buffers, and then takes each copy with `begin`, its own writes, and `seal`.

    Any thread may call any method. Each failure is a `CopyStoreError`, after which training can go on. The
    client's own thread receives the answers, and sets `problem`.
    """

    def __init__(self, path: str, place: RankPlace, terms: TransferTerms) -> None:
        """Attach to the store that listens at `path`. That neither waits nor raises."""
        self.problem: str | None = None
        """Why this rank can take no more copies. It should drop its buffers, which frees their memory."""

        self.network_rests_until = 0.0
        """Before this monotonic time, another copy's transfer would take too much of the training network."""

        self._place = place
        self._num_ranks = 0
        self._terms = terms
        self._lock = threading.Lock()
        self._numbers = itertools.count(1)
        self._requests: dict[int, _Request] = {}
        self._channel: StoreChannel | None = None
        self._held: list[RankCopy | None] = [None, None]
        self._settling: dict[int, tuple[CopyName, Future[_Answer]]] = {}
        """The part that this rank has sealed in each buffer, and the answer that says that it has settled."""

        self._probe: _Request | None = None
        """The last request that a sound store answers at once."""

        self._has_left = False
        self._footprint: wire.Footprint | None = None
        try:
            self._channel = channel = _connect(path)
            background.start("copy store", lambda: self._keep_receiving(channel))
        except (OSError, RuntimeError) as error:
            self._lose_store(error)
        self._attached = self._send(wire.Attach(place)).answer

    # Taking copies.

    def reserve(self, num_bytes: int) -> tuple[memoryview, memoryview]:
        """Return the rank's two buffers, with all that they hold. That takes seconds for a large state.

        Call it after the warm-up, when training has taken the memory that it needs. Raises `NoRoomError`.
        """
        self._footprint = self._footprint or _measure_footprint()
        request = self._send(wire.Reserve(num_bytes, self._footprint))
        while not wait([request.answer], _PROBE_SECONDS).done:
            if self._silent_seconds() > _START_SECONDS:
                raise CopyStoreError("This host's copy store does not answer.")
        reserved, files = _result(request.answer, 0)
        assert isinstance(reserved, wire.Reserved)
        if len(files) != len(reserved.held):
            raise CopyStoreError("This rank has too many open files to take the buffers for memory copies.")
        self._held = list(reserved.held)
        return files[0].map(num_bytes), files[1].map(num_bytes)

    def release(self) -> None:
        """Give back the buffers that hold nothing, because the replica will take no copies."""
        self._send(wire.ReleaseEmpty())

    def next_buffer(self, keep: CopyName | None) -> int:
        """Return the index that `begin` would return."""
        return buffer_to_overwrite(self._held, self._place.rank, keep)

    def begin(self, keep: CopyName | None) -> int:
        """Unseal a buffer that does not hold the commit of `keep`, and return its index."""
        probe = self._probe
        if probe and not probe.answer.done() and time.monotonic() - probe.sent_at > ANSWER_SECONDS:
            raise CopyStoreError("This host's copy store does not answer.")
        index = self.next_buffer(keep)
        self._held[index] = None
        self._settling.pop(index, None)
        self._probe = probe = self._send(wire.Unseal(index, keep))
        _result(probe.answer, ANSWER_SECONDS)
        return index

    def seal(self, index: int, part: RankCopy, description: bytes) -> None:
        """Say that the buffer holds the whole part. From now on the part outlives this process."""
        self._held[index] = part
        self._num_ranks = part.num_ranks
        self._settling[index] = (part.name, self._send(wire.Seal(index, part, description)).answer)

    def is_settled(self, name: CopyName) -> bool:
        """Say whether this rank has sealed that copy, and no partner is worth a further wait. It is quick."""
        answers = [answer for sealed, answer in list(self._settling.values()) if sealed == name]
        if not answers:
            return False
        return any(answer.done() for answer in answers) or self._silent_seconds() > ANSWER_SECONDS

    def leave(self, *, is_saved: bool) -> None:
        """Say that the rank is about to end. Under torchrun, wait while a store that has no more use ends."""
        self._has_left = True
        wait([self._send(wire.Leave(is_saved)).answer], ANSWER_SECONDS)

    # Restoring.

    def is_local(self, place: CopyPlace) -> bool:
        with contextlib.suppress(CopyStoreError):
            attached = _result(self._attached, ANSWER_SECONDS).message
            return isinstance(attached, wire.AddressOfStore) and attached.address == place.address
        return False

    def open(self, place: CopyPlace) -> HeldPart:
        """Open a part that this host's store holds, for its own ranks or for its partner's."""
        described, files = _result(self._send(wire.Describe(place.part)).answer, _START_SECONDS)
        assert isinstance(described, wire.Described)
        if not files:
            raise CopyStoreError("This rank has too many open files to open a memory copy.")
        return HeldPart(place.part, described.description, files[0], described.num_bytes)

    def describe(self, place: CopyPlace) -> PartInfo:
        """Ask another host's store about a part."""
        return transfer.describe(place.address, place.part, self._terms)

    def fetch(
        self,
        place: CopyPlace,
        into: memoryview,
        offset: int = 0,
        cancelled: Callable[[], bool] = lambda: False,
    ) -> None:
        """Fill `into` with a part's bytes from `offset` on. The caller checks the digest."""
        transfer.fetch(place.address, place.part, into, offset, self._terms, cancelled)

    def discard(self, place: CopyPlace) -> None:
        """Have a store drop a part that does not match its digest. That never raises."""
        with contextlib.suppress(CopyStoreError):
            if self.is_local(place):
                self._held = [None if part == place.part else part for part in self._held]
                _result(self._send(wire.DiscardPart(place.part)).answer, ANSWER_SECONDS)
            else:
                transfer.discard(place.address, place.part, self._terms)

    # The connection.

    def _silent_seconds(self) -> float:
        """Return for how long the store has not answered, and now and then ask it something."""
        probe = self._probe
        now = time.monotonic()
        if probe is None or (probe.answer.done() and now - probe.sent_at > _PROBE_SECONDS):
            self._probe = probe = self._send(wire.Attach(self._place))
        return 0.0 if probe.answer.done() else now - probe.sent_at

    def _send(self, message: StoreMessage) -> _Request:
        request = _Request(Future(), time.monotonic())
        with self._lock:
            channel = self._channel
            number = next(self._numbers)
            if channel is None:
                request.answer.set_exception(CopyStoreError(self.problem))
                return request
            self._requests[number] = request
        try:
            channel.send(wire.numbered(message, number))
        except OSError:  # Half a message may have gone. The receiving thread fails every request.
            channel.interrupt()
        return request

    def _keep_receiving(self, channel: StoreChannel) -> None:
        try:
            while True:
                self._on_answer(_Answer(channel.receive(), channel.take_files()))
        except OSError as error:
            self._lose_store(error)
            channel.close()

    def _on_answer(self, answer: _Answer) -> None:
        if isinstance(answer.message, wire.Settled):
            seconds = answer.message.network_seconds
            rest_seconds = network_rest_seconds(seconds, self._num_ranks, self._place.num_positions)
            self.network_rests_until = time.monotonic() + rest_seconds
        with self._lock:
            request = self._requests.pop(answer.message.number, None)
        if request is not None:
            request.answer.set_result(answer)
        elif isinstance(answer.message, wire.Declined):
            self.problem = answer.message.detail

    def _lose_store(self, error: Exception) -> None:
        problem = f"This host's copy store is gone ({error}), so its replica takes no more memory copies."
        with self._lock:
            if not self._has_left:
                self.problem = self.problem or problem
            self._channel = None
            requests = list(self._requests.values())
            self._requests.clear()
        for request in requests:
            request.answer.set_exception(CopyStoreError(problem))


def _result(future: Future[_Answer], seconds: float) -> _Answer:
    if not wait([future], seconds).done:
        raise CopyStoreError("This host's copy store does not answer.")
    answer = future.result()
    if isinstance(answer.message, wire.Declined):
        raise answer.message.error()
    return answer


def _measure_footprint() -> wire.Footprint:
    with open("/proc/self/status", errors="replace") as lines:
        sizes = [int(line.split()[1]) << 10 for line in lines if line.startswith(("VmHWM:", "VmRSS:"))]
    return wire.Footprint(resident_bytes=min(sizes, default=0), peak_bytes=max(sizes, default=0))
