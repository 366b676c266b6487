"""The all-reduces between replicas. They change no state, so they can run beside training, and be retried."""

import hmac
import re
import struct
import threading
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch

from torchtitan_monarch.access.handshake import SIGNATURE_BYTES, sign
from torchtitan_monarch.background import in_background
from torchtitan_monarch.ft.methods.gradients import Gradients
from torchtitan_monarch.ft.protocol.hashing import hash_of
from torchtitan_monarch.ft.protocol.replica import effects as fx
from torchtitan_monarch.ft.ranks import Ranks
from torchtitan_monarch.ft.replica.group import PendingAllReduce, ReplicaGroup
from torchtitan_monarch.ft.replica.interfaces import RankContext
from torchtitan_monarch.ft.state.tensors import SideStream
from torchtitan_monarch.ft.threads import AbandonedError, result_unless

T = TypeVar("T")

# How Gloo, NCCL and the rendezvous store word an error that another process or the network caused.
_POINTS_ELSEWHERE = re.compile(
    r"peer|remote|timed out|timeout|socket|connect|pipe|recv|read error", re.IGNORECASE
)
# A signature, and the length of what follows.
_ROW_HEADER = struct.Struct(f"!{SIGNATURE_BYTES}sQ")


class CollectiveFailure(NamedTuple):
    """A failure tells the protocol why a collective has failed on one rank, and whom to blame."""

    detail: str
    is_own: bool
    """Nothing in the error points to another process or to the network."""


class Collectives:
    """A rank's collectives between replicas run here, on a group that can be aborted at any time.

    A collective cannot be interrupted, and a dead peer may leave it waiting for good. So each runs on a
    thread of its own, which is left behind if the collective is cancelled or makes no progress.

    One thread, `collectives` or the training thread, calls `attempt` and `failure_of_replica`. The `signals`
    thread calls `cancel`, the training thread begins an overlap, and any thread may abort the group.
    """

    def __init__(self, context: RankContext, device: torch.device, timeout_seconds: float) -> None:
        self._context = context
        self._device = device
        self._timeout_seconds = timeout_seconds
        self._ranks = Ranks()
        self._stream = SideStream(device)
        self._progress_at = 0.0
        self._last_cancelled_task = 0
        self._group_lock = threading.Lock()
        self._group: ReplicaGroup | None = None
        self._overlap: OverlappedReduce | None = None

    # The group

    @property
    def group(self) -> ReplicaGroup | None:
        """The group of the latest reduce, unless it has been aborted."""
        return self._group

    def group_named(self, name: str) -> ReplicaGroup:
        """Return the present group if it has this name. Otherwise abort it, and return a new group."""
        group = self._group
        if group is None or group.name != name:
            self.abort_group()
            group = ReplicaGroup(name, self._context.backend, self._timeout_seconds)
            self._group = group
        return group

    def connect(self, group: ReplicaGroup, effect: fx.Reduce) -> None:
        """Meet the same rank of each other member, at the first member's store."""
        members = [ballot.member for ballot in effect.verdict.group_ballots]
        store = effect.verdict.members[0].addresses.store
        place = members.index(effect.member)
        self.run_unless_abandoned(
            effect.task, "connect", lambda: group.connect(store, self._ranks.rank, place, len(members))
        )

    def abort_group(self) -> None:
        """Abort the present group, if there is one, and any overlapped reduce. This never blocks."""
        with self._group_lock:
            detached = self._detach_group()
        _abort(*detached)

    def abort_group_named(self, name: str, before_abort: Callable[[], None]) -> None:
        """Do as `abort_group` does, unless a later reduce has replaced that group already."""
        with self._group_lock:
            if self._group is None or self._group.name != name:
                return
            before_abort()
            detached = self._detach_group()
        _abort(*detached)

    def _detach_group(self) -> tuple[ReplicaGroup | None, "OverlappedReduce | None"]:
        detached = (self._group, self._overlap)
        self._group = None
        self._overlap = None
        return detached

    # Running a collective

    def cancel(self, task: int) -> None:
        """Give up this task of the protocol's, and all earlier tasks."""
        self._last_cancelled_task = task

    def is_cancelled(self, task: int) -> bool:
        return self._last_cancelled_task >= task

    def attempt(self, collectives: Callable[[], None]) -> CollectiveFailure | None:
        """Call the function. If one of its collectives fails, abort the group and return why."""
        self._progress_at = time.monotonic()
        try:
            collectives()
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, AssertionError) as error:  # TorchFT asserts that a group is not aborted.
            self.abort_group()
            detail = str(error).partition("\n")[0] or type(error).__name__
            is_own = not isinstance(error, AbandonedError) and not _POINTS_ELSEWHERE.search(detail)
            return CollectiveFailure(detail, is_own)
        return None

    def failure_of_replica(self, own: CollectiveFailure | None) -> CollectiveFailure | None:
        """Gather the ranks' failures and return one, preferring a failure that is this replica's fault."""
        failures = [failure for failure in self._ranks.gather(own) if failure is not None]
        return max(failures, key=lambda failure: failure.is_own, default=None)

    def run_unless_abandoned(self, task: int, name: str, call: Callable[[], T]) -> T:
        """Run `call` on a new thread. Raise `AbandonedError` if the task is cancelled, or if it stalls."""

        def on_stream() -> T:
            with self._stream.use():
                return call()

        def reason_to_abandon() -> str | None:
            if self.is_cancelled(task):
                return "it was cancelled"
            if time.monotonic() - self._progress_at > self._timeout_seconds:
                key = "fault_tolerance.collective_timeout_seconds"
                return f"no progress for {self._timeout_seconds:g} s ({key})"
            return None

        return result_unless(in_background(name, on_stream), reason_to_abandon)

    def all_reduce(self, group: ReplicaGroup, num_members: int, tensor: torch.Tensor) -> None:
        """Sum the tensor in place, which counts as progress."""
        if num_members > 1:
            group.all_reduce(tensor)
        self._progress_at = time.monotonic()

    def exchange_data_positions(
        self, effect: fx.Reduce, own: bytes, layout_id: str | None, all_reduce: Callable[[torch.Tensor], None]
    ) -> dict[int, bytes]:
        """Return each sender's place in the data, by slot. Each fills its row of a table, which is summed.

        A sender signs its row for the verdict and for its update's layout, in case an open group has mixed
        two syncs. The signature also keeps a stranger's bytes out of loader states, which may hold pickles.
        """
        updates = effect.verdict.updates
        senders = list(updates)
        sync_id = hash_of((effect.verdict.id, layout_id)).encode()
        width = max(update.data_position_bytes for update in updates.values())
        table = torch.zeros(len(senders), _ROW_HEADER.size + width, dtype=torch.uint8)

        def signature_of(position: bytes) -> bytes:
            return sign(self._context.token, "data position", sync_id, position)[:SIGNATURE_BYTES]

        if effect.member in updates:
            row = bytearray(_ROW_HEADER.pack(signature_of(own), len(own)) + own)
            table[senders.index(effect.member), : len(row)] = torch.frombuffer(row, dtype=torch.uint8)
        table = table.to(self._device)
        all_reduce(table)
        positions = {}
        for sender, received in zip(senders, table.cpu().numpy(), strict=True):
            signature, size = _ROW_HEADER.unpack_from(received)
            position = received[_ROW_HEADER.size :][:size].tobytes()
            if not hmac.compare_digest(signature, signature_of(position)):
                raise AbandonedError(f"replica {sender.slot} is in another sync, or computes another model")
            positions[sender.slot] = position
        return positions

    # The overlapped reduce

    @property
    def overlap(self) -> "OverlappedReduce | None":
        """The overlapped reduce of the step under way, unless its group has been aborted."""
        return self._overlap

    def forget_overlap(self) -> None:
        self._overlap = None

    def begin_overlap(self, group: ReplicaGroup, gradients: Gradients, scale: float) -> "OverlappedReduce":
        overlap = OverlappedReduce(group, gradients, scale)
        self._overlap = overlap
        return overlap

    def await_overlapped_sum(self, group: ReplicaGroup) -> torch.Tensor:
        """Wait for the all-reduces that began during the backward pass, and return their sum."""
        overlap = self._overlap
        self._overlap = None
        if overlap is None or overlap.group is not group:
            raise AbandonedError("its group was aborted during the step")
        try:
            while overlap.wait_for_next():
                self._progress_at = time.monotonic()
        finally:
            overlap.drop()
        return overlap.total


class OverlappedReduce:
    """An overlapped reduce sends each bucket of gradients as soon as the backward pass has completed it.

    There is no quorum yet, so the reduce runs on the last commit's group, and changes no state. If the
    quorum turns out to have other members, or anything else is not as expected, the group is aborted and the
    gradients are reduced again.

    The backward pass itself issues the collectives, so each rank has them in one order with FSDP's. The
    `reduce` thread waits for them once the pass is over, and any thread may call `drop`.
    """

    def __init__(self, group: ReplicaGroup, gradients: Gradients, scale: float) -> None:
        self.group = group
        self.total = gradients.new_total()
        self._gradients = gradients
        self._scale = scale
        self._complete: set[int] = set()
        self._sent_norms: list[torch.Tensor] = []
        self._pending: list[PendingAllReduce] = []
        self._has_failed = False
        self.was_too_early = False
        """A gradient changed after its bucket had gone, as when a recipe adds to it after the pass."""

    def on_gradient_complete(self, parameter: torch.Tensor) -> None:
        """Send, in order, each bucket that now has all its gradients."""
        self._complete.add(id(parameter))
        for bucket in self._gradients.buckets[len(self._sent_norms) :]:
            if not self._complete.issuperset(map(id, bucket.parameters)):
                break
            self._send_next()

    def send_the_rest(self) -> None:
        while len(self._sent_norms) < len(self._gradients.buckets):
            self._send_next()

    def is_sound(self) -> bool:
        """Return whether the gradients that were sent are the final ones. Call this after `take_update`."""
        sent = torch.stack(self._sent_norms)
        final = torch.stack(self._gradients.norms)
        self.was_too_early = bool(final.isfinite().all()) and not torch.equal(sent, final)
        return not (self._has_failed or self.was_too_early)

    def wait_for_next(self) -> bool:
        """Wait for the oldest all-reduce. Return False if none was left."""
        if not self._pending:
            return False
        self.group.finish([self._pending.pop(0)])
        return True

    def drop(self) -> None:
        """Let go of the all-reduces, because Gloo closes its sockets only when the last handle goes."""
        self._has_failed = True
        self._pending = []

    def _send_next(self) -> None:
        bucket = self._gradients.buckets[len(self._sent_norms)]
        with torch.no_grad():
            self._sent_norms.append(bucket.norm())
            if self._has_failed:
                return
            messages = bucket.messages(self.total, self._scale)
        try:
            self._pending += map(self.group.begin_all_reduce, messages)
        except (RuntimeError, AssertionError):  # The group is aborted, and the ordinary reduce will say why.
            self.drop()


def _abort(group: ReplicaGroup | None, overlap: OverlappedReduce | None) -> None:
    if overlap is not None:
        overlap.drop()
    if group is not None:
        group.abort()
