"""A rank's groups between replicas, and how their collectives are cancelled, timed out and blamed."""

import hmac
import logging
import re
import struct
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import torch

from torchtitan_monarch.access.handshake import SIGNATURE_BYTES, sign
from torchtitan_monarch.background import in_background
from torchtitan_monarch.ft.protocol.hashing import hash_of
from torchtitan_monarch.ft.protocol.messages import Workers
from torchtitan_monarch.ft.protocol.replica import effects as fx
from torchtitan_monarch.ft.ranks import Ranks
from torchtitan_monarch.ft.replica.group import ReplicaGroup
from torchtitan_monarch.ft.replica.interfaces import RankContext
from torchtitan_monarch.ft.replica.workers_group import WorkersGroup
from torchtitan_monarch.ft.state.tensors import SideStream
from torchtitan_monarch.ft.threads import AbandonedError, result_unless

logger = logging.getLogger(__name__)

T = TypeVar("T")

# How Gloo, NCCL and the rendezvous store word an error that another process or the network caused.
_POINTS_ELSEWHERE = re.compile(
    r"peer|remote|timed out|timeout|socket|connect|pipe|recv|read error", re.IGNORECASE
)
_CLOSED = re.compile(r"(closed|reset) by (remote )?peer|broken pipe|was likely closed|exited", re.IGNORECASE)
_TIMED_OUT = re.compile(r"timed out|timeout", re.IGNORECASE)
_PLACE_IN_SOURCE = re.compile(r"^\[[^]]*:\d+\] ")
# A signature, and the length of what follows.
_ROW_HEADER = struct.Struct(f"!{SIGNATURE_BYTES}sQ")


class CollectiveFailure(NamedTuple):
    """A failure tells the protocol why a collective has failed on one rank, and whom to blame."""

    detail: str
    is_own: bool
    """Nothing in the error points to another process or to the network."""


class Collectives:
    """A rank's collectives between replicas run here, on a group that can be aborted at any time.

    A collective cannot be interrupted, and a dead peer may leave it waiting for good. So the caller either
    polls it, with `raise_if_abandoned`, or runs it on a thread that is left behind.

    One thread, `collectives` or the training thread, calls `attempt` and `failure_of_replica`. The `signals`
    thread calls `cancel`, and any thread may abort the groups.
    """

    def __init__(
        self, context: RankContext, device: torch.device, timeout_seconds: float, *, has_host_tensors: bool
    ) -> None:
        self._has_host_tensors = has_host_tensors
        self._context = context
        self._device = device
        self._timeout_seconds = timeout_seconds
        self._ranks = Ranks()
        self._stream = SideStream(device)
        self._progress_at = 0.0
        self._last_cancelled_task = 0
        self._group_lock = threading.Lock()
        self._group: ReplicaGroup | None = None
        self._workers: WorkersGroup | None = None

    # The groups

    @property
    def group(self) -> ReplicaGroup | None:
        """The group of the latest reduce, until the protocol gives it up."""
        return self._group

    def open_group(self, effect: fx.Reduce) -> ReplicaGroup:
        """Return the verdict's group. A new one replaces the present group, and is not connected yet."""
        with self._group_lock:
            group = self._group
            if group is not None and group.name == effect.verdict.group:
                return group
            if group is not None:
                group.abort()
            self._group = ReplicaGroup(
                effect.verdict.group,
                self._context.backend,
                self._timeout_seconds,
                has_host_tensors=self._has_host_tensors,
            )
            return self._group

    def connect(self, group: ReplicaGroup, effect: fx.Reduce) -> None:
        """Meet the same rank of each other member, at the first member's store."""
        members = [ballot.member for ballot in effect.verdict.group_ballots]
        store = effect.verdict.members[0].addresses.store
        place = members.index(effect.member)

        def connect() -> None:
            group.connect(store, self._ranks.rank, place, len(members))
            # NCCL does most of its connecting inside the first collective, where it cannot be cancelled.
            group.all_reduce(torch.zeros(1, device=self._device))

        self.run_unless_abandoned(effect.task, "connect", connect)

    def open_workers(self, workers: Workers, task: int) -> WorkersGroup:
        """Return the group of these workers, and first connect it if it is new."""
        member = self._context.link.member
        assert member is not None
        with self._group_lock:
            present = self._workers
            if present is not None and present.group.name == workers.group:
                return present
            if present is not None:
                present.group.abort()
            new = WorkersGroup(workers, member, self._context.token, self._timeout_seconds)
            self._workers = new
        self.run_unless_abandoned(task, "connect", lambda: new.connect(self._ranks.rank))
        return new

    def abort_groups(self) -> None:
        """Abort both groups, which stay in place and fail every call. This never blocks."""
        with self._group_lock:
            if self._group is not None:
                self._group.abort()
            if self._workers is not None:
                self._workers.group.abort()

    def abort_group_named(self, name: str, before_abort: Callable[[], None]) -> None:
        """Abort and forget the group of this name, unless another has replaced it already."""
        with self._group_lock:
            if self._group is not None and self._group.name == name:
                before_abort()
                self._group.abort()
                self._group = None
            if self._workers is not None and self._workers.group.name == name:
                self._workers.group.abort()
                self._workers = None

    # Running a collective

    def cancel(self, task: int) -> None:
        """Give up this task of the protocol's, and all earlier tasks."""
        self._last_cancelled_task = task

    def is_cancelled(self, task: int) -> bool:
        return self._last_cancelled_task >= task

    def note_progress(self) -> None:
        self._progress_at = time.monotonic()

    def raise_if_abandoned(self, task: int) -> None:
        if reason := self._reason_to_abandon(task):
            raise AbandonedError(reason)

    def _reason_to_abandon(self, task: int) -> str | None:
        if self.is_cancelled(task):
            return "it was cancelled"
        if time.monotonic() - self._progress_at > self._timeout_seconds:
            return f"no progress for {self._timeout_seconds:g} s (fault_tolerance.collective_timeout_seconds)"
        return None

    def attempt(self, collectives: Callable[[], None]) -> CollectiveFailure | None:
        """Call the function. If one of its collectives fails, abort the groups and return why."""
        self.note_progress()
        try:
            collectives()
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, AssertionError) as error:  # TorchFT asserts that a group is not aborted.
            self.abort_groups()
            logger.info("A collective between replicas has failed: %s", str(error))
            return describe_failure(error)
        return None

    def failure_of_replica(self, own: CollectiveFailure | None) -> CollectiveFailure | None:
        """Gather the ranks' failures, and return the worst."""
        return worst_failure(self._ranks.gather(own))

    def run_unless_abandoned(self, task: int, name: str, call: Callable[[], T]) -> T:
        """Run `call` on a new thread. Raise `AbandonedError` if the task is cancelled, or if it stalls."""

        def on_stream() -> T:
            with self._stream.use():
                return call()

        return result_unless(in_background(name, on_stream), lambda: self._reason_to_abandon(task))

    def all_reduce(self, group: ReplicaGroup, num_members: int, tensor: torch.Tensor) -> None:
        """Sum the tensor in place, which counts as progress."""
        if num_members > 1:
            group.all_reduce(tensor)
        self.note_progress()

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


def describe_failure(error: Exception) -> CollectiveFailure:
    """Put the usual errors of Gloo, NCCL and the store into plain words, and keep the text of any other."""
    detail = _PLACE_IN_SOURCE.sub("", str(error).partition("\n")[0]) or type(error).__name__
    if isinstance(error, AbandonedError):
        return CollectiveFailure(detail, is_own=False)
    if not _POINTS_ELSEWHERE.search(detail):
        return CollectiveFailure(detail, is_own=True)
    if _CLOSED.search(detail):
        detail = "another replica has closed its connection"
    elif _TIMED_OUT.search(detail):
        detail = "another replica has not answered in time (fault_tolerance.collective_timeout_seconds)"
    return CollectiveFailure(detail, is_own=False)


def worst_failure(failures: Sequence[CollectiveFailure | None]) -> CollectiveFailure | None:
    """Return one of the ranks' failures, preferring a failure that is this replica's fault."""
    return max(filter(None, failures), key=lambda failure: failure.is_own, default=None)
