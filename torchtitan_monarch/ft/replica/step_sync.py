"""One rank's part in a sync of gradients, which every step has. `StepSync` has its phases, in order."""

import contextlib
import functools
import math
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec
import torch
from msgspec.structs import replace

from torchtitan_monarch.ft.memory.taking import CopyTaker
from torchtitan_monarch.ft.methods.base import Reduction
from torchtitan_monarch.ft.methods.part import MemberShare
from torchtitan_monarch.ft.methods.shared_state import SharedState
from torchtitan_monarch.ft.profiling import profiler_span
from torchtitan_monarch.ft.protocol.ledger import Commit
from torchtitan_monarch.ft.protocol.messages import Ballot
from torchtitan_monarch.ft.protocol.replica import effects as fx
from torchtitan_monarch.ft.protocol.replica import events as ev
from torchtitan_monarch.ft.protocol.replica.state import NO_SYNC
from torchtitan_monarch.ft.replica.collectives import CollectiveFailure, Collectives, worst_failure
from torchtitan_monarch.ft.replica.donor import DonorState
from torchtitan_monarch.ft.replica.driver import Driver
from torchtitan_monarch.ft.replica.healing import Healer
from torchtitan_monarch.ft.replica.interfaces import RankContext, TrainerAdapter
from torchtitan_monarch.ft.replica.passes import Passes
from torchtitan_monarch.ft.replica.progress import Progress
from torchtitan_monarch.ft.replica.step_try import StepTensors, StepTry
from torchtitan_monarch.ft.replica.sync import Exchange, ReduceResult, SyncRunner
from torchtitan_monarch.ft.state.digest import PendingDigest
from torchtitan_monarch.ft.state.ledger import changes_in
from torchtitan_monarch.ft.state.tallies import ReduceOp, reduce_tallies
from torchtitan_monarch.ft.threads import Stopwatch
from torchtitan_monarch.store import events

_TOO_EARLY = "a gradient changed after it had been sent"
_NO_OVERLAP = (
    "The recipe changes gradients, or takes their .data or to_local(), after the backward pass has completed "
    "them. So from now on their all-reduce begins only after the pass."
)
_COUNTS = msgspec.msgpack.Decoder(tuple[int, list[int]])
_BALLOT_AND_POSITION = msgspec.msgpack.Decoder(tuple[Ballot | None, bytes])
_NORM = msgspec.msgpack.Decoder(float)
# Up to this many members, the lists of a `commit` event are under half of its line.
_MAX_MEMBERS_THAT_ALL_LIST = 64


class _RankResult(NamedTuple):
    """What one rank knows once its device has completed the sum."""

    failure: CollectiveFailure | None
    is_intact: bool
    squared_norm: float


class StepSync(SyncRunner):
    """Sums a step's gradients over the replicas, without ever letting the GPU's queue run empty.

    All phases run on the training thread, and all but the fifth only queue work on the device:

    1. `count`: the workers exchange their token counts on their hosts.
    2. `begin_overlap`: in a fast step, each bucket is summed in place as the backward pass completes it.
    3. `offer`, and in a fast step `gather_ballots`, while the GPU is still in that pass.
    4. `queue_sum`: the verdict is to reduce. The framework goes on to queue its clipping norm.
    5. `settle`: the host's one wait, for the sum and its norm, and then the barrier.
    6. The commit, as `SyncRunner` has it. The framework's optimizer applies it.

    A careful step differs in 3, where it reads its own norm and asks the Lighthouse, and so sends nothing
    before 4. After a failure in any phase the gradients are spent, and `rewind` prepares the next try.
    """

    def __init__(
        self,
        context: RankContext,
        trainer: TrainerAdapter,
        state: SharedState,
        progress: Progress,
        driver: Driver,
        collectives: Collectives,
        donor: DonorState,
        healer: Healer,
        copies: CopyTaker,
    ) -> None:
        super().__init__(context, trainer, state, progress, driver, collectives, donor, healer, copies)
        self._tensors = StepTensors(trainer, state.method)
        self._may_overlap = self._ranks.all(
            trainer.backward is not None and trainer.backward.are_gradients_final
        )
        self._try = self._new_try(fx.Train(0, NO_SYNC, is_joining=True))
        self._pending_digests: tuple[str, dict[str, PendingDigest]] | None = None
        self._reported = Commit()
        """The commit of this process's last `commit` event."""

        self._is_sync_open = False
        """A try at the next commit has got as far as its peers. The two stopwatches cover all its tries."""

        self._regroup = Stopwatch()
        self._blocked = Stopwatch()

    def begin_step(self, train: fx.Train) -> None:
        self._try = self._new_try(train)

    def _new_try(self, train: fx.Train) -> StepTry:
        passes = Passes(self._context.link, self._state.device, self._trainer.step, self._acquit_data)
        return StepTry(train, passes, self._tensors, self._collectives)

    def _acquit_data(self) -> None:
        """The step's passes are over, so a crash is no longer its data's fault."""
        self._trainer.feed.at_stake = ()

    @property
    def has_peers(self) -> bool:
        """Whether other workers share the step under way."""
        workers = self._try.train.workers
        return workers is not None and len(workers.members) > 1

    @property
    def is_sum_shared(self) -> bool:
        """Whether another replica applies the step's sum, be it a worker or a joiner."""
        return self.has_peers or self._try.gradient_sum is not None

    # 1. The token counts

    def count(self, counts: Sequence[int], num_passes: int) -> list[int] | None:
        """Return the workers' totals of the replica's counts. The first count is that of the loss's tokens.

        Return None if the exchange has failed. The passes may then be left out, and the offer says so.
        """
        step = self._try
        train = step.train
        step.has_counted = True
        if not self.has_peers:
            return list(counts)
        by_worker: list[tuple[int, list[int]]] = []

        def exchange() -> None:
            assert train.workers is not None
            self._collectives.raise_if_abandoned(train.task)
            with contextlib.nullcontext() if train.is_fast else self._regroup:
                step.workers = self._collectives.open_workers(train.workers, train.task)
            own = msgspec.msgpack.encode((num_passes, counts))
            by_worker.extend(map(_COUNTS.decode, step.exchange("counts", own, train.task)))

        with profiler_span("ft::sync::count"), step.passes.paused(), self._blocked:
            step.attempt(exchange)
            step.failure = worst_failure(self._ranks.gather(step.failure))
        if step.failure is not None:
            step.is_void = True
            return None
        self._driver.post(ev.CountsExchanged(train.task))
        step.has_equal_passes = all(passes == num_passes for passes, _ in by_worker)
        totals = [sum(column) for column in zip(*(each for _, each in by_worker), strict=True)]
        if counts[0]:
            step.to_own_mean = totals[0] / counts[0]
        return totals

    def count_for_own_mean(self, num_passes: int) -> None:
        """Count for a framework whose loss is the mean over its own tokens, unless the step has counted."""
        step = self._try
        if step.has_counted or step.train.is_joining:
            return
        own = self._replica_tokens(self._ranks.gather(self._progress.unsynced_tokens(0)))
        totals = self.count([own], num_passes)
        step.to_own_mean = 1.0
        step.scale = own / totals[0] if own and totals else 0.0

    def sum_over_workers(self, tensor: torch.Tensor) -> bool:
        """Sum a small tensor during a pass, if every worker takes as many. Return whether it did."""
        step = self._try
        if not (self.has_peers and step.has_equal_passes):
            return False
        own = tensor.detach().view(-1)

        def on_device() -> None:
            total = own.clone()
            step.queue_all_reduce(step.train.task, total)
            own.copy_(total)

        def on_host() -> None:
            raw = own.cpu().view(torch.uint8).numpy().tobytes()
            rows = b"".join(step.exchange("sum", raw, step.train.task))
            own.copy_(torch.frombuffer(bytearray(rows), dtype=own.dtype).view(-1, len(own)).sum(dim=0))

        with step.passes.paused():
            step.attempt(on_device if step.train.is_fast else on_host)
        return True

    # 2. The overlap

    def begin_overlap(self, num_passes: int) -> None:
        step = self._try
        self.count_for_own_mean(num_passes)
        backward = self._trainer.backward
        if step.train.is_fast and self.has_peers and self._may_overlap and step.scale and backward:
            with profiler_span("ft::sync::begin_overlap"):
                step.attempt(lambda: backward.watch(step.open_sum().on_gradient_complete))

    # 3. The offer, and the ballots

    def _offer(self, train: fx.Train, wants_end: bool) -> None:
        state = self._state
        step = self._try
        was_too_early = step.end_overlap()
        step.passes.mark_end()
        self._is_sync_open = True
        self._donor.note_update_offered()
        if step.is_void:
            step.passes.hand_over()
            self._post_failure(train.task, step.failure)
            return
        if not step.scale:  # A mean over no tokens is not a number.
            self._tensors.discard_gradients()
        state.notice_changes()
        exchange = Exchange(train.task, train.sync, self._progress.no_work())
        exchange.regroup = self._regroup
        exchange.blocked = self._blocked
        self._exchange = exchange
        update = None
        if not train.is_joining:
            taken = self._method.take_update(0)
            exchange.taken = frozenset(taken.part_names)
            step.buffers_norm = taken.squared_norm if self._method.buffers else None
            exchange.has_gradient = self._tensors.has_gradient()
            if train.is_fast and self.has_peers:
                step.attempt(lambda: step.open_sum().send(self._method.buckets))
            update, were_too_early = self._describe_update(exchange, wants_end, was_too_early)
            if any(were_too_early):
                self._stop_overlapping()
            self._trainer.feed.read_ahead()  # After the wait, only the optimizer's kernels would hide it.

        step.is_intact = state.begin_check(state.parts)
        step.passes.hand_over()
        digest = self._finish_digests()
        is_intact = True
        if not train.is_fast:
            with profiler_span("ft::sync::check"):
                norm = step.copy_norm(self._tensors.gradient_norm())
                step.passes.wait()
                own = (norm.value() ** 2, step.is_intact())
            squares, are_intact = zip(*self._ranks.gather(own), strict=True)
            is_intact = all(are_intact)
            if update is not None:
                update = replace(update, norms=(math.sqrt(sum(squares)) * step.to_own_mean,))
        self._context.fault_point("quorum", train.sync.step)
        self._driver.post(ev.Offered(train.task, update, is_intact, digest))

    def _stop_overlapping(self) -> None:
        self._may_overlap = False
        self._try.failure = self._try.failure or CollectiveFailure(_TOO_EARLY, is_own=False)
        if self._ranks.rank == 0:
            self._context.link.emit(events.WarningEvent(detail=_NO_OVERLAP))

    def gather_ballots(self, effect: fx.GatherBallots) -> None:
        """Exchange the ballots, and with them each rank's place in the data. Rank 0 answers for all."""
        step = self._try
        assert self._exchange is not None and step.train.workers is not None
        own = (effect.ballot if self._ranks.rank == 0 else None, self._exchange.data_position)
        received: list[tuple[Ballot | None, bytes]] = []

        def exchange() -> None:
            messages = step.exchange("ballots", msgspec.msgpack.encode(own), effect.task)
            received.extend(map(_BALLOT_AND_POSITION.decode, messages))

        with profiler_span("ft::sync::ballots"):
            step.attempt(exchange)
        if step.failure is not None:
            self._post_failure(effect.task, step.failure)
            return
        step.data_positions = dict(zip(step.train.workers.slots, (each for _, each in received), strict=True))
        ballots = tuple(ballot for ballot, _ in received if ballot is not None)
        self._driver.post(ev.QuorumAnswered(effect.task, ballots))

    # 4. The rest of the sum

    def queue_sum(self, order: fx.Reduce | fx.ReduceAndConfirm) -> None:
        """Queue all that is left of the sum. `settle` must follow, even if this has failed."""
        step = self._try
        step.order = order
        if isinstance(order, fx.Reduce):  # A fast step has no joiners, and may end with no commit.
            self._donor.begin_commit()
        if step.train.is_joining:  # It takes part in each try, and an earlier try has left part of a sum.
            step.drop_gradients()
            step.failure = None
        with profiler_span("ft::sync::reduce"):
            step.attempt(lambda: self._queue_sum(order))
            gradient_sum = step.gradient_sum
            if gradient_sum is not None:
                # A collective of the replica's own must not queue behind a dead peer, or its watchdog fires.
                if gradient_sum.needs_host or self._ranks.size > 1:
                    self._await_sum(order.task)
                gradient_sum.join_stream()
        if gradient_sum is not None and step.failure is None:
            self._tensors.forget_unused_gradients(step.data_positions)
        # A rank that has failed may lack gradients, and would then take other collectives as it clips.
        step.failure = worst_failure(self._ranks.gather(step.failure))

    def _queue_sum(self, order: fx.Reduce | fx.ReduceAndConfirm) -> None:
        step = self._try
        exchange = self._exchange
        verdict = order.verdict
        assert exchange is not None
        self._collectives.raise_if_abandoned(order.task)
        exchange.result = None
        exchange.was_overlapped = step.train.is_fast and self._may_overlap and self.has_peers
        num_members = len(verdict.group_ballots)
        if isinstance(order, fx.Reduce):
            self._open_group(order, exchange)
        self._context.fault_point("reduce", order.sync.step)

        def all_reduce(tensor: torch.Tensor, op: ReduceOp = "sum") -> None:
            if num_members > 1:
                step.queue_all_reduce(order.task, tensor, op)

        if num_members == 1:
            step.data_positions = {order.member.slot: exchange.data_position}
        elif isinstance(order, fx.Reduce):
            step.data_positions = self._collectives.exchange_data_positions(
                order,
                exchange.data_position,
                self._method.layout_id,
                functools.partial(step.all_reduce, order.task),
            )

        (weight,) = verdict.weights(order.member)
        send = step.open_sum().send if num_members > 1 else lambda buckets: None
        share = MemberShare(weight, num_members, all_reduce, send)
        reduction = Reduction(order.sync, {0: share}, exchange.taken, order.member.slot)
        average = self._method.reduce(reduction)
        changes = changes_in(step.data_positions)
        if any(changes.values()):
            self._method.reduce_unfrozen(reduction, changes, average)
        if num_members > 1:
            reduce_tallies(self._tensors.split_tallies()[1], all_reduce)
        exchange.result = ReduceResult(verdict.id, average, step.data_positions)

    # 5. The wait, and the barrier

    @property
    def has_queued_sum(self) -> bool:
        return self._try.order is not None

    @property
    def has_failed(self) -> bool:
        return self._try.failure is not None

    @property
    def is_ahead_of_device(self) -> bool:
        """Whether the norm is queued, and the host has time to spare before the device gets to it."""
        step = self._try
        return step.order is not None and step.norm is not None and step.passes.are_running

    def note_norm(self, norm: torch.Tensor) -> bool:
        """Take the framework's norm of the sum. Return whether replicas must agree on it before they clip."""
        step = self._try
        if step.order is None:
            return False
        step.norm = step.copy_norm(norm)
        return len(step.order.verdict.group_ballots) > 1

    @property
    def agreed_norm(self) -> float | None:
        return self._try.agreed_norm

    def settle(self) -> None:
        """Wait for the sum, agree on its norm, and answer the order."""
        step = self._try
        order = step.order
        assert order is not None
        step.order = None
        with profiler_span("ft::sync::settle"):
            if isinstance(order, fx.Reduce):
                self._settle_careful_step(order)
            else:
                self._settle_fast_step(order)
        step.norm = None

    def _settle_careful_step(self, order: fx.Reduce) -> None:
        """The members have judged each other's norms already, and the barrier is an order of its own."""
        step = self._try
        self._await_sum(order.task)

        def agree_on_norm() -> None:
            norm = torch.tensor([step.norm.value() if step.norm else 0.0], device=self._state.device)
            if len(order.verdict.group_ballots) > 1:
                step.all_reduce(order.task, norm, "max")
            step.agreed_norm = float(norm)

        step.attempt(agree_on_norm)
        self._answer(order.task, step.failure, ev.Reduced(order.task))

    def _settle_fast_step(self, order: fx.ReduceAndConfirm) -> None:
        step = self._try
        own_norm = step.norm or step.copy_norm(self._tensors.gradient_norm())
        is_intact = step.is_intact()
        self._await_sum(order.task)
        own_square = 0.0
        if step.failure is None:
            step.passes.wait()
            own_square = own_norm.value() ** 2
        with self._blocked:
            results = self._ranks.gather(_RankResult(step.failure, is_intact, own_square))
            failure = worst_failure([each.failure for each in results])
            squares = [each.squared_norm for each in results]
            norm = math.sqrt(sum(squares) if step.norm is None else max(squares))
            if math.isnan(sum(squares)) or not all(each.is_intact for each in results):
                norm = math.inf
            if failure is None and self.has_peers:
                failure = self._pass_barrier(order, norm)
            elif failure is None:
                step.agreed_norm = norm

        if failure is None:
            assert step.agreed_norm is not None
            step.is_confirmed = True
            self._driver.post(ev.Confirmed(order.task, step.agreed_norm))
        else:
            self._post_failure(order.task, failure, held_norm=step.agreed_norm)

    def _pass_barrier(self, order: fx.ReduceAndConfirm, own_norm: float) -> CollectiveFailure | None:
        """Agree on the norm, and then make sure that all have. Every rank holds its part of the sum.

        A member that is left in doubt may have to apply the sum later, and must clip it as the others did.
        So the barrier is a second exchange, which no rank enters without the norm.
        """
        step = self._try

        def exchange() -> None:
            own = msgspec.msgpack.encode(own_norm)
            step.agreed_norm = max(map(_NORM.decode, step.exchange("norm", own, order.task)))
            self._context.fault_point("confirm", order.sync.step)
            step.exchange("barrier", b"", order.task)

        with profiler_span("ft::sync::confirm"):
            step.attempt(exchange)
        failures, norms = zip(*self._ranks.gather((step.failure, step.agreed_norm)), strict=True)
        step.agreed_norm = next((norm for norm in norms if norm is not None), None)
        return worst_failure(failures)

    def _await_sum(self, task: int) -> None:
        """Wait until the all-reduces are complete, or have failed."""
        step = self._try
        assert self._exchange is not None
        if step.gradient_sum is None:
            return
        began = time.monotonic()
        step.finish_sum(task)
        step.passes.poll()
        if not step.passes.are_queued:
            waited = time.monotonic() - max(began, step.passes.ended_at)
            self._exchange.reduce.add(waited)
            self._blocked.add(waited)

    # 6. The commit, or the next try

    def _await_ranks(self) -> None:
        if not self._try.is_confirmed:  # Otherwise they have met a moment ago.
            super()._await_ranks()

    def _take_digests(self, apply: fx.Apply, exchange: Exchange) -> None:
        """A digest that nothing waits for is queued on the GPU, and read when the next step is under way."""
        self._pending_digests = None
        if apply.needs_digest or self._state.device.type == "cpu":
            super()._take_digests(apply, exchange)
        elif apply.wants_digest:
            self._pending_digests = (apply.commit.id, self._method.begin_digests())

    def _finish_digests(self) -> str | None:
        pending = self._pending_digests
        self._pending_digests = None
        return None if pending is None else self._state.finish_digests(*pending, self._ranks)

    def _lists_members(self, commit: Commit) -> bool:
        reported = self._reported
        self._reported = commit
        return must_list_members(commit, reported, self._progress.slot)

    def _finish_commit(self) -> None:
        super()._finish_commit()
        self._try.note_committed()
        self._is_sync_open = False
        self._regroup = Stopwatch()
        self._blocked = Stopwatch()

    def rewind(self) -> None:
        """Undo all that the passes of a step that is not committed have left behind."""
        self._try.rewind()

    @contextlib.contextmanager
    def blocking_trainer(self) -> Iterator[None]:
        """While the GPU computes, a wait on the host holds nothing up."""
        if self._try.passes.are_queued:
            yield
            return
        self._context.link.report_activity("wait", self._trainer.step)
        with self._blocked if self._is_sync_open else contextlib.nullcontext():
            yield

    def _post_failure(
        self, task: int, failure: CollectiveFailure | None, held_norm: float | None = None
    ) -> None:
        assert failure is not None
        self._collectives.abort_groups()  # Peers that wait for this rank then fail at once.
        self._driver.post(ev.CollectiveFailed(task, failure.detail, failure.is_own, held_norm))


def must_list_members(commit: Commit, reported: Commit, slot: int) -> bool:
    """Return whether this slot's `commit` event lists the members. If all did, the log would grow as N².

    The lists are left out only if they are those of the commit that the slot has `reported` last, in the
    same epoch. So a reader always has them, whichever replica's events come first.
    """
    is_as_before = (
        commit.commit_index.epoch == reported.commit_index.epoch
        and commit.members == reported.members
        and commit.member_steps == reported.member_steps
    )
    is_large = len(commit.members) > _MAX_MEMBERS_THAT_ALL_LIST
    return not (is_large and is_as_before) or slot == commit.members[0].slot
