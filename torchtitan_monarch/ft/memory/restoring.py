"""Loads a memory copy into a replica. `CopyLoader.load` tells the story."""

import functools
import mmap
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import msgspec
import torch
from msgspec.structs import replace

from torchtitan_monarch.ft.checkpoint.interfaces import CopyLoad, JobAccess, ReplicaProgress
from torchtitan_monarch.ft.checkpoint.record import RankRecord
from torchtitan_monarch.ft.memory.client import CopyStoreClient
from torchtitan_monarch.ft.memory.contents import CopyPlan, list_tensors
from torchtitan_monarch.ft.memory.layout import (
    CopyDescription,
    Extent,
    by_section,
    decode_description,
    part_digest,
)
from torchtitan_monarch.ft.memory.parts import CopyStoreError, HeldPart
from torchtitan_monarch.ft.methods.shared_state import SharedState, with_digests
from torchtitan_monarch.ft.protocol.memory import CopyPlace, MemorySource
from torchtitan_monarch.ft.ranks import Ranks
from torchtitan_monarch.ft.state.digest import digest
from torchtitan_monarch.ft.state.trainable import merge
from torchtitan_monarch.store import events, schemas
from torchtitan_monarch.transport.blocks import CHUNK_BYTES, staging_pool

T = TypeVar("T")

_WINDOW_BYTES = 1 << 28
_MAX_THREADS = 8
_DAMAGED = "it does not match its digest"


_Target = tuple[torch.Tensor, Extent]
"""A live tensor's bytes, and their place in the buffer."""


class _UnusableError(Exception):
    """One place's part cannot be used. Another place may have a sound one."""


class _Part(NamedTuple):
    """This is a part whose description has the right digest."""

    place: CopyPlace
    description: CopyDescription
    record: RankRecord
    local: HeldPart | None
    """None if the part is on another host."""


class CopyLoader:
    """The loader makes a replica's state that of a memory copy. Every rank's training thread calls it."""

    def __init__(
        self,
        job: JobAccess,
        store: CopyStoreClient | None,
        state: SharedState,
        progress: ReplicaProgress,
        ranks: Ranks,
    ) -> None:
        self._job = job
        self._store = store
        self._state = state
        self._progress = progress
        self._ranks = ranks
        self._has_written = False
        self._remote_bytes = 0

    def load(self, source: MemorySource) -> CopyLoad:
        """Try each way in which the source's parts make a whole, until every rank has a sound part."""
        if self._store is None:
            return CopyLoad("this replica has no copy store")
        if len(source.places) != self._ranks.size:
            return CopyLoad(f"it was taken by {len(source.places)} rank(s)")
        self._has_written = False
        self._remote_bytes = 0
        problem = "no replica's parts are all there"
        for places in self._choices(self._store, source):
            problem = self._load_from(self._store, places)
            if not problem:
                break
        written, remote = zip(*self._ranks.gather((self._has_written, self._remote_bytes)), strict=True)
        return CopyLoad(problem, any(written), sum(remote))

    def _choices(self, store: CopyStoreClient, source: MemorySource) -> list[list[CopyPlace]]:
        """Return lists of this rank's places, best first. Any places of the ranks' nth lists fit together."""
        own_slot = self._progress.slot
        places = sorted(
            source.places[self._ranks.rank],
            key=lambda place: (not store.is_local(place), place.part.name.slot != own_slot),
        )
        if not self._state.method.private_state:
            return [places]
        # Each replica has an optimizer of its own, which its ranks must not take from different replicas.
        whole = set.intersection(*({place.part.name.slot for place in each} for each in source.places))
        slots = sorted(whole, key=lambda slot: (slot != own_slot, slot))
        return [[place for place in places if place.part.name.slot == slot] for slot in slots]

    def _load_from(self, store: CopyStoreClient, places: list[CopyPlace]) -> str:
        """Return what has kept some rank from loading any of its places, or an empty string."""
        state = self._state

        # 1. The record says which weights are trained by now, and so which tensors there are to fill.
        first, problem = self._first_usable(places, lambda place: self._open(store, place))
        if first is None:
            return problem
        changes = self._ranks.gather(first.record.changes)
        if any(changes):
            self._has_written = True
            state.adopt_changes(merge(filter(None, changes)))
        state.arrange(first.record.ledger.additions)

        # 2. Fill the tensors, and check them where they are.
        def fill(place: CopyPlace) -> _Part:
            part = first if place == first.place else self._open(store, place)
            self._fill(store, part)
            return part

        part, problem = self._first_usable(places[places.index(first.place) :], fill)
        if part is None:
            return problem

        # 3. The slot that took the copy carries on exactly where it was. Others start at the anchors.
        is_own = self._ranks.all(part.place.part.name.slot == self._progress.slot)
        if not is_own:
            state.restore_committed_weights()
        ledger = replace(part.record.ledger, digests={})
        ledger = with_digests(ledger, state.parts, self._ranks, part.description.digests)
        self._progress.return_to(ledger, part.record.progress if is_own else None)
        self._load_extras(part)
        state.adopt_ledger(ledger)
        return ""

    def _load_extras(self, part: _Part) -> None:
        for name in self._state.extras.load(part.description.extras, self._state.device)[:1]:
            detail = (
                f"The {name} cannot be restored from a memory copy, and starts afresh. Make it of tensors "
                "and plain values, or name its classes in torch.serialization.add_safe_globals."
            )
            self._job.link.emit(events.WarningEvent(detail=detail))

    def _first_usable(
        self, places: Sequence[CopyPlace], use: Callable[[CopyPlace], T]
    ) -> tuple[T | None, str]:
        """Return the result for the first place that works. If any rank has none, all return its problem."""
        result = None
        problems = []
        for place in places:
            try:
                result = use(place)
                break
            except (_UnusableError, CopyStoreError) as error:
                problems.append(f"rank {self._ranks.rank}'s part in {place.store} cannot be loaded: {error}")
        own_problem = "" if result is not None else "; ".join(problems) or "a rank's part is missing"
        problem = next(filter(None, self._ranks.gather(own_problem)), "")
        if problem:
            return None, problem
        for passed_over in problems:
            detail = f"A memory copy is read from another store, because {passed_over}."
            self._job.link.emit(events.WarningEvent(detail=detail))
        return result, ""

    def _open(self, store: CopyStoreClient, place: CopyPlace) -> _Part:
        local = store.open(place) if store.is_local(place) else None
        encoded = (local or store.describe(place)).description
        if part_digest(encoded) != place.part.digest:
            store.discard(place)
            raise _UnusableError(_DAMAGED)
        description = decode_description(encoded)
        record = RankRecord.of_stored(msgspec.json.decode(description.record, type=schemas.StoredRecord))
        return _Part(place, description, record, local)

    def _fill(self, store: CopyStoreClient, part: _Part) -> None:
        state = self._state
        layout = part.description.layout
        live = list_tensors(state)
        if CopyPlan.of(state, live).layout.id != layout.id:
            raise _UnusableError("it has other tensors than this replica")
        self._has_written = True
        state.prepare_overwrite()
        targets = [
            (flat.view(torch.uint8), each) for flat, each in zip(live.flats, layout.extents, strict=True)
        ]
        if part.local is not None:
            _write(targets, range(layout.num_bytes), functools.partial(_read_file, part.local), state.device)
        else:
            self._fetch(store, part, targets)
        self._job.fault_point("restore", part.place.part.name.step)
        for section, flats in by_section(layout.extents, live.flats).items():
            if digest(flats, state.device) != part.description.digests[section]:
                store.discard(part.place)
                raise _UnusableError(_DAMAGED)

    def _fetch(self, store: CopyStoreClient, part: _Part, targets: Sequence[_Target]) -> None:
        """Read another host's part through a window, so that a new host need not wait for its buffers."""
        num_bytes = part.description.layout.num_bytes
        window = torch.frombuffer(mmap.mmap(-1, min(_WINDOW_BYTES, num_bytes)), dtype=torch.uint8)

        def read(into: memoryview, offset: int) -> None:
            start = offset % len(window)
            torch.frombuffer(into, dtype=torch.uint8).copy_(window[start : start + len(into)])

        for start in range(0, num_bytes, len(window)):
            offsets = range(start, min(start + len(window), num_bytes))
            store.fetch(part.place, window.numpy().data[: len(offsets)], start)
            self._remote_bytes += len(offsets)
            _write(targets, offsets, read, self._state.device)


def _read_file(part: HeldPart, into: memoryview, offset: int) -> None:
    """Reading the file takes no page faults, as a new mapping of it would."""
    if os.preadv(part.file.fd, [into], offset) < len(into):
        raise _UnusableError("it is cut short")


def _write(
    targets: Sequence[_Target], offsets: range, read: Callable[[memoryview, int], None], device: torch.device
) -> None:
    """Write those offsets of the buffer into the live tensors. `read` fills memory from an offset on.

    To pin the buffer would take longer than to pass it through pinned staging buffers on several threads.
    """
    pieces = []
    for raw, (offset, num_bytes, _) in targets:
        end = min(offset + num_bytes, offsets.stop)
        for start in range(max(offset, offsets.start), end, CHUNK_BYTES):
            pieces.append((raw[start - offset : min(start + CHUNK_BYTES, end) - offset], start))

    def write(piece: tuple[torch.Tensor, int]) -> None:
        target, start = piece
        if target.is_cpu:
            read(target.numpy().data, start)
            return
        with staging_pool(device).borrow() as staging:
            read(staging.memory[: target.nbytes], start)
            staging.write([target])

    num_threads = min(_MAX_THREADS, len(os.sched_getaffinity(0)), 1 + len(offsets) // CHUNK_BYTES)
    with ThreadPoolExecutor(num_threads, "restore") as pool:
        list(pool.map(write, pieces))
