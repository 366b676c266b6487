"""The all-reduces between replicas. They change no state, so they can run beside training, and be retried."""

import hmac
import re
import struct
import threading
import time
from collections.abc import Callable
from typing import TypeVar

import torch

from torchtitan_monarch.access.handshake import SIGNATURE_BYTES, sign
from torchtitan_monarch.background import in_background
from torchtitan_monarch.ft.methods.gradients import Gradients
from torchtitan_monarch.ft.methods.part import MemberShare
from torchtitan_monarch.ft.methods.shared_state import SharedState
from torchtitan_monarch.ft.protocol.hashing import hash_of
from torchtitan_monarch.ft.protocol.replica import effects as fx
from torchtitan_monarch.ft.protocol.replica import events as ev
from torchtitan_monarch.ft.ranks import Ranks
from torchtitan_monarch.ft.replica.donor import DonorState
from torchtitan_monarch.ft.replica.exchange import Average, Exchange
from torchtitan_monarch.ft.replica.group import ReplicaGroup
from torchtitan_monarch.ft.replica.head_start import OverlappedReduce
from torchtitan_monarch.ft.replica.interfaces import RankContext
from torchtitan_monarch.ft.state.tensors import SideStream
from torchtitan_monarch.ft.threads import AbandonedError, result_unless

T = TypeVar("T")

# How Gloo, NCCL and the rendezvous store word an error that another process or the network caused.
_POINTS_ELSEWHERE = re.compile(
    r"peer|remote|timed out|timeout|socket|connect|pipe|recv|read error", re.IGNORECASE
)
_ROW_HEADER = struct.Struct(f"!{SIGNATURE_BYTES}sQ")


class Collectives:
    def __init__(
        self,
        context: RankContext,
        state: SharedState,
        donor: DonorState,
        post: Callable[[ev.ReplicaEvent], None],
        timeout_seconds: float,
    ) -> None:
        self._context, self._state, self.donor, self._ranks, self._post = context, state, donor, Ranks(), post
        self._timeout_seconds = timeout_seconds
        self._stream = SideStream(state.device)
        self._progress_at = 0.0
        self._group_lock = threading.Lock()
        self.group: ReplicaGroup | None = None
        self.cancelled = 0
        """The last task that was cancelled. So were all before it."""

        self.head_start: OverlappedReduce | None = None
        self.was_overlapped = False
        self.exchange: Exchange | None = None
        self.lock = threading.Lock()
        """Held while the exchange's buffers are being read."""

    def carry_out(self, effect: fx.CollectiveEffect) -> None:
        match effect:
            case fx.Reduce():
                self.donor.begin_commit()
                with self.lock:
                    broke = self._try(effect.task, lambda: self._reduce(effect))
                self._answer(broke, ev.Reduced(effect.task))
            case fx.Confirm(task):
                self._answer(self._try(task, lambda: self._confirm(task)), ev.Confirmed(task))
            case fx.AbortGroup(name):
                self.disband(name)

    def _answer(self, broke: ev.CollectiveFailed | None, success: ev.ReplicaEvent) -> None:
        problems = [problem for problem in self._ranks.gather(broke) if problem]
        if problems:
            self.donor.end_commit()
        self._post(max(problems, key=lambda each: each.is_own) if problems else success)

    def disband(self, name: str | None = None) -> None:
        with self._group_lock:
            if name is not None:
                if self.group is None or self.group.name != name:
                    return
                self.donor.end_commit()
            group, self.group = self.group, None
            head_start, self.head_start = self.head_start, None
        if head_start is not None:
            head_start.drop()
        if group is not None:
            group.abort()

    def _try(self, task: int, call: Callable[[], None]) -> ev.CollectiveFailed | None:
        self._progress_at = time.monotonic()
        try:
            call()
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, AssertionError) as error:  # TorchFT asserts that a group is not aborted.
            self.disband()
            detail = str(error).partition("\n")[0] or type(error).__name__
            is_own = not isinstance(error, AbandonedError) and not _POINTS_ELSEWHERE.search(detail)
            return ev.CollectiveFailed(task, detail, is_own)
        return None

    def _await(self, task: int, name: str, call: Callable[[], T]) -> T:
        """On another thread, because a collective cannot be interrupted."""

        def on_stream() -> T:
            with self._stream.use():
                return call()

        def reason_to_abandon() -> str | None:
            if self.cancelled >= task:
                return "it was cancelled"
            if time.monotonic() - self._progress_at > self._timeout_seconds:
                key = "fault_tolerance.collective_timeout_seconds"
                return f"no progress for {self._timeout_seconds:g} s ({key})"
            return None

        return result_unless(in_background(name, on_stream), reason_to_abandon)

    def _reduce(self, effect: fx.Reduce) -> None:
        exchange, verdict = self.exchange, effect.verdict
        if exchange is None or exchange.task > effect.task or self.cancelled >= effect.task:
            raise AbandonedError("it was cancelled")
        exchange.average, self.was_overlapped = None, verdict.keeps_overlapped_reduce
        if (group := self.group) is None or group.name != verdict.group:
            self.disband()
            group = self.group = ReplicaGroup(verdict.group, self._context.backend, self._timeout_seconds)
        members = [ballot.member for ballot in verdict.group_ballots]

        def all_reduce(tensor: torch.Tensor) -> None:
            if len(members) > 1:
                group.all_reduce(tensor)
            self._progress_at = time.monotonic()

        def average() -> Average:
            self._context.fault_point("reduce", effect.sync.step)
            reduced, shares = {}, {}
            for fragment, weight in zip(effect.sync.fragments, verdict.weights(effect.member), strict=True):
                share = MemberShare(
                    weight, len(members), all_reduce, *verdict.scale_and_correction(effect.member)
                )
                shares[fragment] = share
                for part in self._state.fragments[fragment]:
                    if isinstance(part, Gradients) and verdict.keeps_overlapped_reduce:
                        reduced[part.name] = part.finish_sum(self._await_head_start(group), True, share)
                    else:
                        reduced[part.name] = part.reduce(exchange.updates.get(part.name), share)
            parcels = self._exchange_parcels(effect, exchange.parcel, all_reduce)
            agreement = self._state.reduce_unfrozen(
                effect.sync, parcels, effect.member.slot, exchange.updates, shares
            )
            return Average(verdict.id, reduced, parcels, agreement)

        self._context.fault_point("configure", effect.sync.step)
        if len(members) > 1 and not group.is_connected:
            store, place = verdict.members[0].addresses.store, members.index(effect.member)
            with exchange.regroup:
                self._await(
                    effect.task,
                    "connect",
                    lambda: group.connect(store, self._ranks.rank, place, len(members)),
                )
        with exchange.reduce:
            exchange.average = self._await(effect.task, "reduce", average)

    def _await_head_start(self, group: ReplicaGroup) -> torch.Tensor:
        head_start, self.head_start = self.head_start, None
        if head_start is None or head_start.group is not group:
            raise AbandonedError("its group was aborted during the step")
        try:
            while head_start.wait_for_next():
                self._progress_at = time.monotonic()
        finally:
            head_start.drop()
        return head_start.total

    def _exchange_parcels(
        self, effect: fx.Reduce, parcel: bytes, all_reduce: Callable[[torch.Tensor], None]
    ) -> dict[int, bytes]:
        """Each sender signs its row for the verdict, in case an open group has mixed two syncs.

        The signature also keeps a stranger's bytes out of the loader states, which may hold pickles.
        """
        layout = self._state.gradients and self._state.gradients.layout
        updates, verdict_id = effect.verdict.updates, hash_of((effect.verdict.id, layout)).encode()
        senders, width = list(updates), max(update.data_position_bytes for update in updates.values())
        table = torch.zeros(len(senders), _ROW_HEADER.size + width, dtype=torch.uint8)

        def signature_of(parcel: bytes) -> bytes:
            return sign(self._context.token, "parcel", verdict_id, parcel)[:SIGNATURE_BYTES]

        if effect.member in updates:
            row = bytearray(_ROW_HEADER.pack(signature_of(parcel), len(parcel)) + parcel)
            table[senders.index(effect.member), : len(row)] = torch.frombuffer(row, dtype=torch.uint8)
        table = table.to(self._state.device)
        all_reduce(table)
        parcels = {}
        for sender, received in zip(senders, table.cpu().numpy(), strict=True):
            signature, size = _ROW_HEADER.unpack_from(received)
            parcels[sender.slot] = received[_ROW_HEADER.size :][:size].tobytes()
            if not hmac.compare_digest(signature, signature_of(parcels[sender.slot])):
                raise AbandonedError(f"replica {sender.slot} is in another sync, or computes another model")
        return parcels

    def _confirm(self, task: int) -> None:
        group, exchange = self.group, self.exchange
        if group is None or exchange is None:
            raise AbandonedError("it was cancelled")

        def barrier() -> None:
            self._context.fault_point("confirm", exchange.sync.step)
            group.all_reduce(torch.zeros(1, device=self._state.device))

        with exchange.reduce:
            self._await(task, "confirm", barrier)
