"""A copy store's memory: two buffers for each of its host's ranks, and two for each rank of one partner."""

import functools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from dataclasses import dataclass, field

from torchtitan_monarch.background import in_background
from torchtitan_monarch.ft.memory.budget import MemoryBudget, Room, describe_shortage
from torchtitan_monarch.ft.memory.parts import (
    CopyStoreError,
    HeldPart,
    MemoryFile,
    NoRoomError,
    buffer_to_overwrite,
)
from torchtitan_monarch.ft.memory.wire import Footprint, HoldPart, RankPlace
from torchtitan_monarch.ft.protocol.memory import RankCopy

OWN_COPIES = "its memory copies"
PARTNERS_COPIES = "another host's memory copies"

_PIECE_BYTES = 256 << 20


@dataclass(eq=False)
class StoreBuffer:
    """A buffer holds one part while it is sealed. It has a file from its first allocation on."""

    file: MemoryFile | None = None
    allocated_bytes: int = 0
    promised_bytes: int = 0
    """What it will have once its allocation is done."""

    sealed: HeldPart | None = None
    allocating: threading.Lock = field(default_factory=threading.Lock)
    """The request of a rank that has died may still be under way when its successor's comes."""

    is_being_received: bool = False
    mapping: memoryview | None = None
    """A partner's parts arrive here. It is kept, since a new mapping costs a fault for each page."""

    @property
    def part(self) -> RankCopy | None:
        return self.sealed.part if self.sealed else None


@dataclass(eq=False)
class _Pair:
    buffers: list[StoreBuffer] = field(default_factory=lambda: [StoreBuffer(), StoreBuffer()])
    part_bytes: int = 0
    """For a rank's own pair, the size that the rank has reserved."""

    @property
    def parts(self) -> list[RankCopy | None]:
        return [buffer.part for buffer in self.buffers]

    def free(self, is_unwanted: Callable[[StoreBuffer], bool]) -> int:
        """Drop those buffers, and return their size. The memory goes when the last reader has let go."""
        unwanted = [each for each in self.buffers if is_unwanted(each) and not each.is_being_received]
        self.buffers = [StoreBuffer() if each in unwanted else each for each in self.buffers]
        return sum(each.allocated_bytes for each in unwanted)


class BufferTable:
    """The table has a pair of buffers for each position, which is a rank's index on its host.

    A buffer is unsealed before anything writes to it, and sealed last. So a sealed part is never torn. Any
    thread may call any method. Only `reserve` and `begin_receiving` take long, and outside the lock.
    """

    def __init__(self, job: str, host: str, budget: MemoryBudget, on_change: Callable[[], None]) -> None:
        self._job = job
        self._host = host
        self._budget = budget
        self._on_change = on_change
        self._lock = threading.RLock()
        self._own: dict[int, _Pair] = {}
        self._for_partner: dict[int, _Pair] = {}
        self._footprints: dict[int, Footprint] = {}

    # What the store holds.

    def sealed(self, *, is_own: bool) -> list[HeldPart]:
        with self._lock:
            pairs = self._own if is_own else self._for_partner
            return [buffer.sealed for buffer in _buffers_of(pairs) if buffer.sealed]

    def find(self, part: RankCopy) -> HeldPart:
        for held in (*self.sealed(is_own=True), *self.sealed(is_own=False)):
            if held.part == part:
                return held
        raise CopyStoreError(f"{self._host} no longer holds rank {part.rank}'s part of step {part.name.step}")

    @property
    def part_bytes(self) -> int:
        """The size of one copy of this host's ranks."""
        with self._lock:
            return sum(pair.part_bytes for pair in self._own.values())

    @property
    def allocated_bytes(self) -> int:
        with self._lock:
            buffers = [*_buffers_of(self._own), *_buffers_of(self._for_partner)]
            return sum(buffer.allocated_bytes for buffer in buffers)

    def room(self) -> Room:
        return self._budget.room(self.allocated_bytes)

    def room_for_partner(self, room: Room) -> int:
        with self._lock:
            return max(0, room.num_bytes - _promised(self._own) - self._training_bytes)

    @property
    def _training_bytes(self) -> int:
        """How much more memory this host's ranks will need, now or as they start again."""
        return sum(each.peak_bytes - each.resident_bytes for each in self._footprints.values())

    def note_rank_gone(self, position: int) -> None:
        """The memory that a dead rank has freed is its successor's."""
        with self._lock:
            if footprint := self._footprints.get(position):
                self._footprints[position] = Footprint(resident_bytes=0, peak_bytes=footprint.peak_bytes)

    # The parts of this host's ranks.

    def reserve(
        self, place: RankPlace, num_bytes: int, footprint: Footprint, *, may_drop_partners: bool
    ) -> list[StoreBuffer]:
        """Grow a rank's buffers to that size, with their contents, and return them. Raises `NoRoomError`."""
        training_bytes = (footprint.peak_bytes - footprint.resident_bytes) * place.num_on_machine

        def require_room() -> None:
            room = self.room()
            with self._lock:
                wanted = _expected(self._own, place.num_positions, num_bytes)
                left_bytes = room.num_bytes - wanted - training_bytes
                if may_drop_partners and 0 <= left_bytes < _promised(self._for_partner):
                    self.free_for_partner()
                wanted += _promised(self._for_partner)
            if wanted + training_bytes > room.num_bytes:
                raise NoRoomError(describe_shortage(self._host, OWN_COPIES, wanted, training_bytes, room))

        with self._lock:
            self._footprints[place.position] = footprint
            self._adopt_partners_pair(place)
            pair = self._own.setdefault(place.position, _Pair())
            buffers = list(pair.buffers)
            for buffer in buffers:
                buffer.promised_bytes = max(buffer.promised_bytes, num_bytes)
        allocations = [
            in_background("allocate", functools.partial(self._allocate, buffer, num_bytes, require_room))
            for buffer in buffers
        ]
        wait(allocations)
        try:
            for allocation in allocations:
                allocation.result()
        except OSError:
            self.free_empty(place.position)
            raise
        pair.part_bytes = num_bytes
        self._on_change()
        return buffers

    def _adopt_partners_pair(self, place: RankPlace) -> None:
        """A spare that takes its partner's place has that rank's parts already, and needs no new memory."""
        own = self._own.get(place.position)
        theirs = self._for_partner.get(place.position)
        if theirs is None or (own is not None and any(buffer.file for buffer in own.buffers)):
            return
        is_busy = any(buffer.is_being_received for buffer in theirs.buffers)
        if not is_busy and {part.rank for part in theirs.parts if part} <= {place.rank}:
            self._own[place.position] = self._for_partner.pop(place.position)
            for buffer in theirs.buffers:
                buffer.mapping = None

    def unseal(self, position: int, index: int) -> None:
        with self._lock:
            self._own_buffer(position, index).sealed = None
        self._on_change()

    def seal(self, position: int, index: int, part: RankCopy, description: bytes) -> None:
        with self._lock:
            buffer = self._own_buffer(position, index)
            assert buffer.file is not None
            buffer.sealed = HeldPart(part, description, buffer.file, self._own[position].part_bytes)
        self._on_change()

    def _own_buffer(self, position: int, index: int) -> StoreBuffer:
        pair = self._own.get(position)
        if pair is None or not 0 < pair.part_bytes <= pair.buffers[index].allocated_bytes:
            raise CopyStoreError("This rank has no buffers for memory copies.")
        return pair.buffers[index]

    def free_empty(self, position: int) -> None:
        """A rank will take no copies. What its buffers hold may still be what the job goes on from."""
        with self._lock:
            if pair := self._own.get(position):
                pair.free(lambda buffer: buffer.sealed is None)
                pair.part_bytes = 0
        self._on_change()

    def free_own(self, trained_positions: set[int]) -> int:
        """Free all own buffers, unless one has a part that no live rank has gone past. Return their size."""
        with self._lock:
            if any(any(pair.parts) for at, pair in self._own.items() if at not in trained_positions):
                return 0
            freed_bytes = sum(buffer.allocated_bytes for buffer in _buffers_of(self._own))
            self._own.clear()
        self._on_change()
        return freed_bytes

    # The parts of a partner.

    def begin_receiving(
        self, request: HoldPart, num_bytes: int, on_progress: Callable[[int], None]
    ) -> StoreBuffer:
        """Unseal a buffer for a partner's part, and map it. One thread at a time receives for a position."""
        part = request.part

        def require_room() -> None:
            room = self.room()
            with self._lock:
                wanted = _promised(self._own) + _expected(self._for_partner, request.num_positions, num_bytes)
                training_bytes = self._training_bytes
            if wanted + training_bytes > room.num_bytes:
                purpose = f"{PARTNERS_COPIES} beside its own"
                raise NoRoomError(describe_shortage(self._host, purpose, wanted, training_bytes, room))

        with self._lock:
            pair = self._for_partner.setdefault(request.position, _Pair())
            buffer = pair.buffers[buffer_to_overwrite(pair.parts, part.rank, request.keep)]
            if buffer.part is not None and buffer.part.name.commit_index >= part.name.commit_index:
                # It may be all that is left of a lost host, which this store was the partner of.
                raise CopyStoreError(f"{self._host} holds a part that is as new, of rank {buffer.part.rank}")
            buffer.sealed = None
            buffer.is_being_received = True
        self._on_change()
        try:
            self._allocate(buffer, num_bytes, require_room, on_progress)
            assert buffer.file is not None
            if buffer.mapping is None or len(buffer.mapping) != num_bytes:
                buffer.mapping = buffer.file.map(num_bytes)
        except OSError:
            with self._lock:
                buffer.is_being_received = False
                pair.free(lambda each: each is buffer)
            raise
        return buffer

    def end_receiving(self, buffer: StoreBuffer, whole: HeldPart | None) -> None:
        with self._lock:
            buffer.sealed = whole
            buffer.is_being_received = False
        self._on_change()

    def free_for_partner(self) -> int:
        with self._lock:
            freed_bytes = sum(pair.free(lambda buffer: True) for pair in self._for_partner.values())
        self._on_change()
        return freed_bytes

    # Both.

    def drop(self, is_useless: Callable[[RankCopy], bool]) -> None:
        """Forget those parts. Their buffers stay: to free many gigabytes would hold up the next restore."""
        with self._lock:
            for buffer in (*_buffers_of(self._own), *_buffers_of(self._for_partner)):
                if buffer.part is not None and is_useless(buffer.part):
                    buffer.sealed = None
        self._on_change()

    def _allocate(
        self,
        buffer: StoreBuffer,
        num_bytes: int,
        require_room: Callable[[], None],
        on_progress: Callable[[int], None] = lambda num_bytes: None,
    ) -> None:
        """Grow a buffer to that size. Its pages are taken now, so they count against every limit at once.

        Other ranks, stores and jobs allocate at the same time. So the room is checked before each piece.
        """
        with buffer.allocating:
            buffer.promised_bytes = max(buffer.promised_bytes, num_bytes)
            try:
                while buffer.allocated_bytes < num_bytes:
                    require_room()
                    size = min(_PIECE_BYTES, num_bytes - buffer.allocated_bytes)
                    buffer.file = buffer.file or MemoryFile.create(self._job)
                    buffer.file.allocate(buffer.allocated_bytes, size)
                    buffer.allocated_bytes += size
                    on_progress(size)
            except CopyStoreError:
                raise
            except OSError as error:
                raise CopyStoreError(f"{self._host} cannot allocate memory for copies: {error}.") from error
            finally:
                buffer.promised_bytes = buffer.allocated_bytes


def _buffers_of(pairs: dict[int, _Pair]) -> Iterator[StoreBuffer]:
    return (buffer for pair in pairs.values() for buffer in pair.buffers)


def _promised(pairs: dict[int, _Pair]) -> int:
    return sum(buffer.promised_bytes for buffer in _buffers_of(pairs))


def _expected(pairs: dict[int, _Pair], num_positions: int, part_bytes: int) -> int:
    """Return the size of a host's pairs. A buffer that is not asked for yet counts as `part_bytes`."""
    sizes = [buffer.promised_bytes for buffer in _buffers_of(pairs) if buffer.promised_bytes]
    return sum(sizes) + max(0, 2 * num_positions - len(sizes)) * part_bytes
