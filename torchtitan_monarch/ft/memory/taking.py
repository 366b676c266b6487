"""Takes a rank's memory copies. Start at `CopyTaker.take`."""

import contextlib
import functools
import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from typing import Literal, NamedTuple, get_args

import torch
from msgspec.structs import replace

from torchtitan_monarch import background
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.checkpoint.interfaces import HeldCopy, JobAccess, ReplicaProgress
from torchtitan_monarch.ft.checkpoint.record import RankRecord
from torchtitan_monarch.ft.memory import copying
from torchtitan_monarch.ft.memory.buffers import CHUNK_BYTES, BufferPair, CopyBuffer
from torchtitan_monarch.ft.memory.client import CopyStoreClient
from torchtitan_monarch.ft.memory.contents import AddressBook, CopyPlan, LiveTensors, Role, list_tensors
from torchtitan_monarch.ft.memory.copying import CopyResult, DeviceCopy, DeviceRoute
from torchtitan_monarch.ft.memory.lanes import CopyLanes
from torchtitan_monarch.ft.memory.layout import CopyDescription, digest_of, part_digest
from torchtitan_monarch.ft.memory.pacing import CPU_STEPS, CopyPacer
from torchtitan_monarch.ft.memory.parts import CopyStoreError
from torchtitan_monarch.ft.memory.taken import Destination, TakenCopy
from torchtitan_monarch.ft.methods.shared_state import SharedState
from torchtitan_monarch.ft.profiling import profiler_span
from torchtitan_monarch.ft.protocol.hashing import hash_of
from torchtitan_monarch.ft.protocol.ledger import Commit
from torchtitan_monarch.ft.protocol.memory import CopyName, CopyReadiness, MemorySource, RankCopy
from torchtitan_monarch.ft.ranks import Ranks
from torchtitan_monarch.ft.state import tensors
from torchtitan_monarch.store import events

logger = logging.getLogger(__name__)

PlanSpill = Callable[[Callable[[torch.Tensor], int]], bytes]

_CORRUPT = "the state does not match its digests"
_FAILURES_BEFORE_WARNING = 3
_COPIES_PER_READING_BACK = 16
# An urgent copy waits this long for buffers that are not ready yet.
_BUFFER_SECONDS = 20.0
# A copy that has not settled after this long no longer holds the next one back.
_SETTLE_SECONDS = 120.0
# On CPUs a due copy is worth this long a wait for the last one to settle.
_CPU_SETTLE_SECONDS = 2.0
_POLL_SECONDS = 0.001


class CopyStatus(NamedTuple):
    """With each update, the ranks tell each other this of their memory copies."""

    readiness: CopyReadiness = "unable"
    last: Literal["pending", "settled", "failed"] = "failed"
    """What has become of this rank's part of the last copy."""

    is_held: bool = False
    problem: str = ""
    """Why this rank will never take a copy again."""


class CopyTaker:
    """The taker copies a rank's state at a commit into its host's store, beside training.

    A rank has two buffers, and a copy is of use only if every rank's part is there. So the ranks agree, with
    each update, on the newest copy that is **settled**: sealed on all of them, and at their partners. The
    next copy goes into the other buffer. A copy that fails is only left out, and never fails the replica.

    The training thread makes all calls, in the same order on every rank. On a GPU a `copy` thread finishes
    each copy.
    """

    def __init__(
        self,
        job: JobAccess,
        store: CopyStoreClient | None,
        state: SharedState,
        progress: ReplicaProgress,
        ranks: Ranks,
    ) -> None:
        """With no `store`, copies are off."""
        self._job = job
        self._store = store
        self._state = state
        self._progress = progress
        self._ranks = ranks
        self._is_on_cpu = state.device.type == "cpu"
        self._pacer = CopyPacer(max_steps=CPU_STEPS if self._is_on_cpu else None)
        self._lanes = None if state.model.device.type == "cpu" else CopyLanes(state.device)
        self._check_stream = tensors.SideStream(state.device)
        self._plan_spill: PlanSpill = lambda offset_of: b""
        self._buffers: BufferPair | None = None
        self._may_pin = False
        self._plan: CopyPlan | None = None
        self._spill_plan: bytes | None = None
        self._routes: dict[int, DeviceRoute] = {}
        self._last: TakenCopy | None = None
        """This rank's part of the last copy that was ordered, unless it was left out."""

        self._settled: CopyName | None = None
        self._held: TakenCopy | None = None
        """The last copy that a checkpoint has held."""

        self._is_held_on_any_rank = False
        self._has_been_torn = False
        self._num_failures = 0
        self._num_timed = 0

    def start(self, plan_spill: PlanSpill, *, is_required: bool) -> None:
        """Ask for the buffers, once the state has all its tensors. Every rank calls this."""
        if self._store is None:
            return
        self._plan_spill = plan_spill
        buffers = self._buffers_for(self._store, self._plan_for(list_tensors(self._state)))
        if is_required or self._is_on_cpu:
            wait([buffers.reserved])
        if buffers.num_bytes <= CHUNK_BYTES:
            self._has_buffer(self._store, _BUFFER_SECONDS)
        if is_required:
            for problem in filter(None, self._ranks.gather(self._problem())):
                raise ConfigError(problem)

    def after_step(self) -> None:
        """Pin large buffers. That holds up all calls of the GPU's driver, so it waits for the first step."""
        self._may_pin = True
        if self._store is not None and self._lanes is not None:
            self._has_buffer(self._store, 0.0)

    # Agreeing on the next copy

    def status(self, step: int) -> CopyStatus:
        """Say where this rank stands, as it offers the update for the commit at that step."""
        store = self._store
        if store is None:
            return CopyStatus()
        if problem := self._problem():
            return CopyStatus(problem=problem)
        is_due = self._pacer.is_due(step, time.monotonic(), store.network_rests_until)
        deadline = time.monotonic() + (_CPU_SETTLE_SECONDS if is_due and self._is_on_cpu else 0.0)
        while (last := self._fate_of_last(store)) == "pending" and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        readiness: CopyReadiness = "due" if is_due and last != "pending" else "later"
        if not self._has_buffer(store, 0.0):
            readiness = "unable"
        return CopyStatus(readiness, last, is_held=self._held is not None and self._held.is_held)

    def agree(self, statuses: Sequence[CopyStatus]) -> CopyReadiness:
        """Return whether the replica wants a copy of its next commit, given every rank's `status`."""
        for problem in filter(None, (each.problem for each in statuses)):
            self._stop(problem)
            return "unable"
        self._is_held_on_any_rank = any(each.is_held for each in statuses)
        if self._last is not None and all(each.last == "settled" for each in statuses):
            self._settled = self._last.name
        wishes = {each.readiness for each in statuses}
        return "unable" if "unable" in wishes else "later" if "later" in wishes else "due"

    def start_afresh(self) -> None:
        """Call this before a heal or a new epoch, either of which may overwrite the state."""
        self._state.before_change(True)
        self._forget_last()
        self._pacer.reset()

    def keep(self, source: MemorySource) -> None:
        """Spare the copy that the replica has been restored from, until a later one has settled."""
        self._settled = CopyName(source.commit_index, source.step, self._progress.slot)

    # A copy

    def take(self, commit: Commit, *, is_urgent: bool) -> None:
        """Begin a copy of the commit that was just applied. This is the whole story of a copy."""
        store = self._store
        state = self._state
        if store is None or state.ledger is None:
            return
        began_at = time.monotonic()
        queued = tensors.QueuedWork(state.device)
        queued.begin()
        state.before_change(True)
        self._forget_last()
        with profiler_span("ft::copy::take"):
            # 1. List the state. A restore expects optimizer state for every weight in the record.
            state.notice_changes()
            state.trainable.create_state()
            live = list_tensors(state)
            plan = self._plan_for(live)
            # The user's code gives these, and may use a collective. So no rank has left the copy out yet.
            ledger = replace(state.ledger, commit=commit)
            record = RankRecord(ledger, self._progress.uncommitted(), state.trainable.changes or None)
            extras = state.extras.encode()

            # 2. Have the store unseal the buffer that the job can do without.
            target = self._open_buffer(store, plan, is_urgent=is_urgent)
            if target is None:
                return
            destination = Destination(*target, plan.layout, [flat.data_ptr() for flat in live.flats])
            name = CopyName(commit.commit_index, commit.step, self._progress.slot)
            copy = TakenCopy(name, began_at, destination, state.device, self._check_stream)
            self._last = copy
            self._pacer.note_copy(commit.step, began_at)

            # 3. Copy the bytes, and take their digests. 4. Seal the buffer, if the copy is sound.
            if self._lanes is None:
                tensors.synchronize(state.device)
                result = CopyResult({}, _CORRUPT)
                if state.is_intact([]):
                    result = copying.copy_on_host(live.flats, plan, destination.buffer)
                self._job.fault_point("copy", commit.step)
                self._sealer(store, copy, record, extras)(result)
                self._pacer.note_cost(time.monotonic() - began_at)
                return
            try:
                moving = self._queue(live, plan, destination, self._lanes, queued, is_urgent=is_urgent)
            except torch.OutOfMemoryError as error:
                self._note_failure(copy, repr(error))
                return
            state.before_change = moving.before_change
            seal = self._sealer(store, copy, record, extras)
            self._job.fault_point("copy", commit.step)
            background.start("copy", functools.partial(self._finish, copy, moving, seal, is_urgent))

    def hold(self) -> HeldCopy | None:
        """Keep this rank's copy of the present commit for a checkpoint. Return None if there is none."""
        copy = self._last
        ledger = self._state.ledger
        if copy is None or ledger is None or copy.name.commit_index != ledger.commit.commit_index:
            return None
        if copy.is_over and not copy.is_sealed:
            return None
        copy.is_held = True
        self._held = copy
        self._is_held_on_any_rank = True
        return copy

    def newest_buffer(self) -> CopyBuffer | None:
        """Return the buffer with this rank's newest part, if the rank has buffers, for [chaos] to corrupt."""
        if self._store is None or self._buffers is None:
            return None
        reserved = self._buffers.reserved
        if not reserved.done() or reserved.exception():
            return None
        return reserved.result()[1 - self._store.next_buffer(None)]

    def _queue(
        self,
        live: LiveTensors,
        plan: CopyPlan,
        destination: Destination,
        lanes: CopyLanes,
        queued: tensors.QueuedWork,
        *,
        is_urgent: bool,
    ) -> DeviceCopy:
        route = self._routes.get(destination.index)
        if route is None or route.plan is not plan or route.buffer is not destination.buffer:
            route = DeviceRoute(live.flats, plan, destination.buffer)
            self._routes[destination.index] = route
        at_once: Sequence[Role] = ()
        if self._has_been_torn:
            at_once = get_args(Role)
        elif is_urgent:  # There is no second try, and a script may change its weights as a step begins.
            at_once = ("weight",)
        reads_back = is_urgent or self._num_timed % _COPIES_PER_READING_BACK == 0
        return DeviceCopy(live.flats, route, lanes, queued, at_once, reads_back=reads_back)

    def _finish(
        self, copy: TakenCopy, moving: DeviceCopy, seal: Callable[[CopyResult], None], is_urgent: bool
    ) -> None:
        """On the `copy` thread."""

        def await_anchors() -> None:
            for fragment in self._state.anchored:
                fragment.views()

        try:
            seal(moving.finish(await_anchors, self._check_stream))
            if not is_urgent:
                self._note_cost(copy, moving)
        except Exception as error:
            self._note_failure(copy, repr(error))

    def _sealer(
        self, store: CopyStoreClient, copy: TakenCopy, record: RankRecord, extras: dict[str, bytes]
    ) -> Callable[[CopyResult], None]:
        """Return a function that seals the copy, on any thread."""
        state = self._state
        destination = copy.destination
        ledger = record.ledger
        shared = tuple(part.name for part in state.parts)
        anchored = {fragment.name for fragment in state.anchored} & ledger.digests.keys()
        lr = state.inner.lr
        if self._spill_plan is None:
            self._spill_plan = self._plan_spill(
                AddressBook(destination.addresses, destination.layout).offset_of
            )
        spill_plan = self._spill_plan

        def seal(result: CopyResult) -> None:
            digests = dict.fromkeys(shared, digest_of([])) | result.digests
            if result.problem or any(digests[name] != ledger.digests[name] for name in anchored):
                self._note_failure(copy, result.problem or _CORRUPT)
                return
            description = CopyDescription(
                layout=destination.layout,
                digests=digests,
                shared=shared,
                record=record.encode(),
                lr=lr,
                spill_plan=spill_plan,
                extras=extras,
            ).encode()
            shared_digest = hash_of((ledger.commit.id, [digests[name] for name in shared]))
            part = RankCopy(
                copy.name, self._ranks.rank, self._ranks.size, part_digest(description), shared_digest
            )
            try:
                copy.seal(digests, lambda: store.seal(destination.index, part, description))
                self._num_failures = 0
            except CopyStoreError as error:
                self._note_failure(copy, str(error))

        return seal

    def _note_cost(self, copy: TakenCopy, moving: DeviceCopy) -> None:
        """Pace the copies by this one's cost, and log the first, the second, the fourth and so on."""
        cost = moving.learn_cost()
        self._pacer.note_cost(cost.next_seconds)
        self._num_timed += 1
        if self._num_timed.bit_count() == 1:
            logger.info(
                "The memory copy of step %d took %.2f s, and %.3f s of training's time, with %.1f GB of "
                "spare device memory. The next is due after %.1f s.",
                copy.name.step,
                time.monotonic() - copy.began_at,
                cost.seconds,
                cost.stash_bytes / 1e9,
                self._pacer.interval_seconds,
            )

    def _note_failure(self, copy: TakenCopy, problem: str) -> None:
        if not copy.give_up(problem):
            return
        if problem == copying.TORN and not self._has_been_torn:
            self._has_been_torn = True
            self._pacer.reset()
            detail = f"From now on training waits for each memory copy, because {problem}."
            self._job.link.emit(events.NoteEvent(detail=detail))
            return
        self._num_failures += 1
        if self._num_failures == _FAILURES_BEFORE_WARNING:
            detail = f"The last {self._num_failures} memory copies were left out, because {problem}."
            self._job.link.emit(events.WarningEvent(detail=detail))

    def _forget_last(self) -> None:
        if self._last is not None and not self._last.is_held:
            self._last.give_up("a later state has taken its place")
        self._last = None

    def _fate_of_last(self, store: CopyStoreClient) -> Literal["pending", "settled", "failed"]:
        copy = self._last
        if copy is None or (copy.is_over and not copy.is_sealed):
            return "failed"
        if copy.is_sealed and (copy.name == self._settled or store.is_settled(copy.name)):
            return "settled"
        return "pending" if time.monotonic() - copy.began_at < _SETTLE_SECONDS else "failed"

    # The buffers

    def _plan_for(self, live: LiveTensors) -> CopyPlan:
        if self._plan is None or self._plan.signature != live.signature:
            self._plan = CopyPlan.of(self._state, live)
            self._spill_plan = None
        return self._plan

    def _buffers_for(self, store: CopyStoreClient, plan: CopyPlan) -> BufferPair:
        """A weight that is unfrozen makes the state grow."""
        if self._buffers is None or self._buffers.num_bytes < plan.layout.num_bytes:
            self._routes = {}
            self._buffers = BufferPair(store, plan.layout.num_bytes)
        return self._buffers

    def _has_buffer(self, store: CopyStoreClient, seconds: float) -> bool:
        """Return whether the next copy's buffer is ready, within that time."""
        buffers = self._buffers
        if buffers is None:
            return False
        is_reserved = bool(wait([buffers.reserved], seconds).done) and not buffers.reserved.exception()
        if self._lanes is None:
            return is_reserved
        index = store.next_buffer(self._to_keep())
        if not buffers.pinned and (self._may_pin or seconds):
            buffers.pin(self._state.device, index, self._warn_of_pinning)
        return is_reserved and bool(buffers.pinned and wait([buffers.pinned[index]], seconds).done)

    def _warn_of_pinning(self, error: int) -> None:
        detail = (
            f"The GPU's driver cannot pin the memory for copies (error {error}), so they are slower and "
            "rarer. Raise the limit on locked memory (ulimit -l)."
        )
        self._job.link.emit(events.WarningEvent(detail=detail))

    def _open_buffer(
        self, store: CopyStoreClient, plan: CopyPlan, *, is_urgent: bool
    ) -> tuple[int, CopyBuffer] | None:
        """Return an unsealed buffer with its index, or None if this copy must be left out."""
        if self._held is not None:
            self._held.wait()  # Until it is sealed, its buffer looks empty, and would be the one to go.
        buffers = self._buffers_for(store, plan)
        if not self._has_buffer(store, _BUFFER_SECONDS if is_urgent or self._is_on_cpu else 0.0):
            return None
        keep = self._to_keep()
        try:
            index = store.begin(keep)
        except CopyStoreError:
            return None
        if keep != self._settled:
            self._settled = None
        return index, buffers.reserved.result()[index]

    def _to_keep(self) -> CopyName | None:
        if self._held is not None and (self._held.is_held or self._is_held_on_any_rank):
            return self._held.name
        return self._settled

    def _problem(self) -> str:
        assert self._store is not None and self._buffers is not None
        reserved = self._buffers.reserved
        error = reserved.exception() if reserved.done() else None
        return str(error) if error else self._store.problem or ""

    def _stop(self, problem: str) -> None:
        """Take no more copies, and give the memory back. A rank's parts are of no use by themselves."""
        store = self._store
        assert store is not None
        if self._ranks.rank == 0:
            self._job.link.emit(events.WarningEvent(detail=problem))
        self.start_afresh()
        self._state.before_change = lambda changes_anchors: None
        self._store = None
        self._buffers = None
        self._held = None
        self._routes = {}
        with contextlib.suppress(CopyStoreError):
            store.release()
