"""Moves one memory copy's bytes from the live tensors into a buffer, and takes their digests."""

import io
import math
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import torch

from torchtitan_monarch.ft.memory.buffers import CopyBuffer
from torchtitan_monarch.ft.memory.contents import CopyPlan, Role
from torchtitan_monarch.ft.memory.lanes import PIECE_BYTES, CopyLanes
from torchtitan_monarch.ft.memory.layout import (
    ROW_BYTES,
    by_section,
    digest_of,
    digests_in,
    hashes_of_rows,
)
from torchtitan_monarch.ft.state import tensors
from torchtitan_monarch.ft.state.digest import hash_rows_on_host

NOT_FINITE = "the state is not finite"
TORN = "the recipe changed its weights or its optimizer while they were being copied"

# While the bus is full, a step's kernels are slower by about this share.
_SLOWDOWN = 0.1


class CopyResult(NamedTuple):
    """This is what is known of a copy once all its bytes are in the buffer."""

    digests: dict[str, str]
    problem: str = ""
    """Why the copy must not be sealed."""


class CopyCost(NamedTuple):
    """This is the time that a copy from a GPU has taken from training."""

    seconds: float
    stash_bytes: int
    next_seconds: float
    """What the next copy is likely to take, with the stash that it will have."""


def copy_on_host(flats: Sequence[torch.Tensor], plan: CopyPlan, buffer: CopyBuffer) -> CopyResult:
    """Copy a state whose weights are in host memory. Training waits, as the CPU's cores are all it has."""
    flats = [flat if flat.is_cpu else flat.cpu() for flat in flats]
    for flat, must_be_finite in zip(flats, plan.must_be_finite, strict=True):
        # A sum is by far the quickest test, but it can overflow.
        if must_be_finite and not math.isfinite(flat.sum()) and not flat.isfinite().all():
            return CopyResult({}, NOT_FINITE)
    raws = [flat.view(torch.uint8) for flat in flats]
    digests = {}
    for section, own in by_section(plan.layout.extents, raws).items():
        row_hashes = hash_rows_on_host(_whole_rows(own))
        digests[section] = digest_of([raw.numpy().data for raw in own], [row_hashes])
    for raw, (offset, num_bytes, _) in zip(raws, plan.layout.extents, strict=True):
        buffer.bytes[offset : offset + num_bytes].copy_(raw)
    return CopyResult(digests)


class _Piece(NamedTuple):
    """A piece is some elements of one tensor, which lie in one chunk of the buffer."""

    tensor: int
    elements: slice | None
    """None for all."""

    home: torch.Tensor
    is_tail: bool
    """The elements are in none of their tensor's whole rows."""


class DeviceRoute:
    """A route cuts a plan's tensors into the pieces in which a GPU copies them to one buffer."""

    def __init__(self, flats: Sequence[torch.Tensor], plan: CopyPlan, buffer: CopyBuffer) -> None:
        self.plan = plan
        self.buffer = buffer
        self.from_device: list[_Piece] = []
        self.host_moments: list[_Piece] = []
        """Such as an optimizer's counts of its steps, or an offloaded EMA."""

        self.host_anchors: list[_Piece] = []
        for number, (flat, extent) in enumerate(zip(flats, plan.layout.extents, strict=True)):
            end = extent.offset + extent.num_bytes
            tail = end - extent.num_bytes % ROW_BYTES
            pieces = self.from_device
            if flat.is_cpu:
                pieces = self.host_anchors if plan.roles[number] == "anchor" else self.host_moments
            for start, stop in _cut(extent.offset, end, tail):
                first = (start - extent.offset) // flat.element_size()
                home = buffer.bytes[start:stop].view(flat.dtype)
                elements = None if stop - start == extent.num_bytes else slice(first, first + len(home))
                pieces.append(_Piece(number, elements, home, start >= tail))
        rows = [
            (extent.offset, extent.offset + extent.num_bytes)
            for flat, extent in zip(flats, plan.layout.extents, strict=True)
            if flat.is_cpu and extent.num_bytes >= ROW_BYTES
        ]
        first = min((start for start, _ in rows), default=0)
        self.host_offsets = range(first - first % PIECE_BYTES, max((end for _, end in rows), default=0))
        """The stretch of the buffer that has all the rows of tensors in host memory."""


def _cut(start: int, end: int, tail: int) -> Iterator[tuple[int, int]]:
    while start < end:
        stop = min(tail if start < tail else end, start - start % PIECE_BYTES + PIECE_BYTES)
        yield start, stop
        start = stop


class DeviceCopy:
    """A copy from a GPU, which runs beside the next step's passes.

    1. The trainer's stream copies what a pass may change, and all tails. Then the lanes copy the rest.
    2. The trainer's stream hashes the rows, and checks that all is finite. That takes a few milliseconds.
    3. The lanes hash the rows that they have read a second time. The next change of the state waits for that,
       on the device. If the hashes differ, the recipe has changed the state under the copy.
    4. On a thread of its own, `finish` copies the tensors that are in host memory, and hashes those.

    A change that is undone in time escapes 3. So some copies are read back from the buffer instead, which is
    sure, and keeps the bus full for twice as long.

    The training thread makes the object, which queues 1 to 3. Whichever thread changes the state calls
    `before_change`.
    """

    def __init__(
        self,
        flats: Sequence[torch.Tensor],
        route: DeviceRoute,
        lanes: CopyLanes,
        queued: tensors.QueuedWork,
        at_once: Collection[Role],
        *,
        reads_back: bool,
    ) -> None:
        """`queued` has begun, and times the trainer's part. The passes wait for the roles `at_once` too."""
        from torchtitan_monarch.ft.state.digest_kernel import hash_rows

        self._flats = flats
        self._route = route
        self._lanes = lanes
        self._queued = queued
        self._reads_back = reads_back
        self._host_seconds = 0.0
        self._first_wait: torch.cuda.Event | None = None
        self._waited_seconds = 0.0
        self._has_host_moments = threading.Event()
        self._has_host_anchors = threading.Event()
        plan = route.plan
        device = lanes.device
        movable = [
            each for each in route.from_device if not each.is_tail and plan.roles[each.tensor] != "buffer"
        ]
        movable.sort(key=lambda piece: plan.roles[piece.tensor] != "weight")
        sources = [self._source(piece) for piece in movable]
        self._stash = lanes.begin(sources)
        self._stash_bytes = sum(room.nbytes for room in self._stash)
        num_stashed = len(self._stash)
        for piece in route.from_device:
            if piece.is_tail or plan.roles[piece.tensor] == "buffer":
                piece.home.copy_(self._source(piece), non_blocking=True)
        direct = []
        exposed = set()
        for piece, values in zip(movable[num_stashed:], sources[num_stashed:], strict=True):
            if plan.roles[piece.tensor] in at_once:
                piece.home.copy_(values, non_blocking=True)
            else:
                direct.append((piece.home, values))
                exposed.add(piece.tensor)
        self._direct_bytes = sum(home.nbytes for home, _ in direct)
        self._began = _record_event(device)

        # These kernels keep the device busy while the host queues the moves.
        large = [n for n, flat in enumerate(flats) if not flat.is_cpu and flat.nbytes >= ROW_BYTES]
        self._hashed = sorted(large, key=lambda number: number not in exposed)
        tables = _whole_rows([flats[number].view(torch.uint8) for number in self._hashed])
        self._row_hashes = hash_rows(tables, device)
        checked = [flat for flat, must in zip(flats, plan.must_be_finite, strict=True) if must]
        on_device = [flat for flat in checked if not flat.is_cpu]
        self._norms = [torch.nn.utils.get_total_norm(on_device, math.inf)]
        for room, values in zip(self._stash, sources, strict=False):
            room.copy_(values)
        stashed = _record_event(device)

        lanes.send(direct, self._began)
        with lanes.behind_moves():
            self._later_row_hashes = hash_rows([] if reads_back else tables[: len(exposed)], device)
            self._read = _record_event(device)
        lanes.send([(piece.home, room) for piece, room in zip(movable, self._stash, strict=False)], stashed)
        with lanes.behind_moves():
            self._copied = _record_event(device)
        queued.end()

    def before_change(self, changes_anchors: bool) -> None:
        """Have this thread's stream wait for the device's part, and this thread for the host's."""
        began_at = time.monotonic()
        if self._route.host_moments:
            self._has_host_moments.wait()
        if self._route.host_anchors and changes_anchors:
            self._has_host_anchors.wait()
        self._waited_seconds += time.monotonic() - began_at
        if self._read.query():
            return
        current = torch.cuda.current_stream(self._lanes.device)
        if self._first_wait is None:
            self._first_wait = current.record_event(torch.cuda.Event(enable_timing=True))
        current.wait_event(self._read)

    def finish(self, await_anchors: Callable[[], object], stream: tensors.SideStream) -> CopyResult:
        """`await_anchors` returns once the commit is written to the anchors that are in host memory."""
        route = self._route
        layout = route.plan.layout
        device = self._lanes.device
        try:
            self._began.synchronize()  # The device may still have been writing to an offloaded EMA.
            self._copy_from_host(route.host_moments, stream)
            self._has_host_moments.set()
            self._copied.synchronize()  # The optimizer waits for these bytes, so they get the bus first.
            self._stash = []
            self._queued.wait()
            await_anchors()
            began_at = time.monotonic()
            self._copy_from_host(route.host_anchors, stream)
            self._host_seconds = time.monotonic() - began_at
        finally:
            self._has_host_moments.set()
            self._has_host_anchors.set()
            self._copied.synchronize()
            self._flats = ()
            self._stash = []
        with stream.use():
            if not all(math.isfinite(norm) for norm in self._norms):
                return CopyResult({}, NOT_FINITE)
            of_live = _bytes_of(self._row_hashes)
            if not of_live.startswith(_bytes_of(self._later_row_hashes)):
                return CopyResult({}, TORN)
            offsets = range(layout.num_bytes) if self._reads_back else route.host_offsets
            hashes = bytearray(hashes_of_rows(0, layout.num_bytes).stop)
            hashes[hashes_of_rows(offsets.start, len(offsets))] = route.buffer.hash_rows(offsets, device)
        live_hashes = io.BytesIO(of_live)
        for number in self._hashed:
            place = hashes_of_rows(*layout.extents[number][:2])
            of_tensor = live_hashes.read(place.stop - place.start)
            if self._reads_back and hashes[place] != of_tensor:
                return CopyResult({}, TORN)
            hashes[place] = of_tensor
        return CopyResult(digests_in(route.buffer.memory, layout, bytes(hashes)))

    def learn_cost(self) -> CopyCost:
        """Call this after `finish`. It sizes the next copy's stash."""
        stall_seconds = 0.0
        if self._first_wait is not None and self._first_wait.query():
            stall_seconds = max(0.0, self._first_wait.elapsed_time(self._read) / 1000)
        reading_seconds = self._began.elapsed_time(self._read) / 1000
        next_stall_seconds = self._lanes.learn(stall_seconds, self._direct_bytes / max(reading_seconds, 1e-6))
        seconds = self._queued.wait() + self._waited_seconds
        # Anchors in host memory have crossed the bus twice in that time, and a third time to be hashed.
        seconds += _SLOWDOWN * (self._began.elapsed_time(self._copied) / 1000 + 1.5 * self._host_seconds)
        return CopyCost(seconds + stall_seconds, self._stash_bytes, seconds + next_stall_seconds)

    def _copy_from_host(self, pieces: Sequence[_Piece], stream: tensors.SideStream) -> None:
        """Large pieces go by way of the GPU, which checks them, and is quicker than a core."""
        plan = self._route.plan
        norms = []
        with stream.use():
            for piece in pieces:
                values = self._source(piece)
                if not piece.is_tail:
                    values = values.to(self._lanes.device, non_blocking=True)
                piece.home.copy_(values, non_blocking=True)
                if plan.must_be_finite[piece.tensor]:
                    norms.append(torch.linalg.vector_norm(values, math.inf))
            if norms:
                self._norms.append(torch.nn.utils.get_total_norm(norms, math.inf))

    def _source(self, piece: _Piece) -> torch.Tensor:
        flat = self._flats[piece.tensor]
        return flat if piece.elements is None else flat[piece.elements]


def _record_event(device: torch.device) -> torch.cuda.Event:
    return torch.cuda.current_stream(device).record_event(torch.cuda.Event(enable_timing=True, blocking=True))


def _bytes_of(hashes: torch.Tensor) -> bytes:
    return hashes.view(torch.uint8).cpu().numpy().tobytes() if len(hashes) else b""


def _whole_rows(raws: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    sized = ((raw, raw.nbytes) for raw in raws)
    return [raw[: size - size % ROW_BYTES] for raw, size in sized if size >= ROW_BYTES]
