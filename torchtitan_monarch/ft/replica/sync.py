"""One rank's part in a sync. `SyncRunner.advance` has all of its phases, in order."""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar, assert_never

import torch
from msgspec import UNSET
from msgspec.structs import replace

from torchtitan_monarch.ft.memory.taking import CopyStatus, CopyTaker
from torchtitan_monarch.ft.methods.base import Average, Reduction, TakenUpdate
from torchtitan_monarch.ft.methods.part import MemberShare
from torchtitan_monarch.ft.methods.shared_state import SharedState, with_digests
from torchtitan_monarch.ft.profiling import profiler_span
from torchtitan_monarch.ft.protocol.ledger import Commit
from torchtitan_monarch.ft.protocol.messages import Update
from torchtitan_monarch.ft.protocol.replica import effects as fx
from torchtitan_monarch.ft.protocol.replica import events as ev
from torchtitan_monarch.ft.protocol.schedule import Sync
from torchtitan_monarch.ft.ranks import Ranks
from torchtitan_monarch.ft.replica.collectives import CollectiveFailure, Collectives
from torchtitan_monarch.ft.replica.donor import DonorState
from torchtitan_monarch.ft.replica.driver import Driver
from torchtitan_monarch.ft.replica.group import ReplicaGroup
from torchtitan_monarch.ft.replica.healing import Healer
from torchtitan_monarch.ft.replica.interfaces import RankContext, TrainerAdapter
from torchtitan_monarch.ft.replica.progress import OfferedWork, Progress
from torchtitan_monarch.ft.state import tensors
from torchtitan_monarch.ft.state.ledger import DataPosition, Ledger, changes_in
from torchtitan_monarch.ft.threads import AbandonedError, Stopwatch, vital_in_background
from torchtitan_monarch.store import events

T = TypeVar("T")


class OfferUpdate(NamedTuple):
    """In this phase the replica takes its update. A joiner has none, and takes part with a weight of zero."""

    train: fx.Train
    wants_end: bool = False


class FinishCommit(NamedTuple):
    """In this phase the replica reports a commit that is complete."""


SyncPhase = OfferUpdate | fx.Reduce | fx.Confirm | fx.AbortGroup | fx.Apply | FinishCommit
"""The sync method begins two of the phases, from the trainer's step. The protocol orders the others."""


@dataclass(frozen=True)
class ReduceResult:
    """A successful reduce leaves its result here, until the protocol orders the commit."""

    commit_id: str
    average: Average
    data_positions: dict[int, bytes]
    """Each sender's encoded `DataPosition`, by slot."""


@dataclass
class Exchange:
    """An exchange holds the sync in progress: the update that goes out, and the average that comes back."""

    task: int
    """The task of the `Train` that led to this sync."""

    sync: Sync
    work: OfferedWork
    taken: frozenset[str] = frozenset()
    """The names of the parts that have taken an update. A joiner has none."""

    has_gradient: bytes = b""
    """As in `DataPosition`."""

    data_position: bytes = b""
    new_tokens: int = 0
    lr: float | None = None
    """The rate after the sync's last step, if the replica trains on from there."""

    result: ReduceResult | None = None
    was_overlapped: bool = False
    parent: Commit = field(default_factory=Commit)
    blocked: Stopwatch = field(default_factory=Stopwatch)
    outer: Stopwatch = field(default_factory=Stopwatch)
    regroup: Stopwatch = field(default_factory=Stopwatch)
    reduce: Stopwatch = field(default_factory=Stopwatch)


class _RankTotals(NamedTuple, Generic[T]):
    """The ranks gather each other's totals, so that all describe the replica's update alike."""

    new_tokens: int
    tokens_by_fragment: list[int]
    data_position_bytes: int
    has_notice: bool
    relative_size: float
    memory_copy: CopyStatus
    note: T


class SyncRunner:
    """The runner carries one rank through each sync, and owns the `Exchange` of the sync in progress.

    The training thread begins and ends a sync. The phases between run on the `collectives` thread, beside
    training, unless the driver sends them to the training thread too. A `check` thread finishes each offer.
    The protocol orders a phase only after the previous phase has answered, so the threads take turns.

    This class syncs in rounds. `StepSync` builds on it for the gradients of every step.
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
        self._context = context
        self._trainer = trainer
        self._state = state
        self._method = state.method
        self._progress = progress
        self._driver = driver
        self._collectives = collectives
        self._donor = donor
        self._healer = healer
        self._copies = copies
        self._ranks = driver.trainer_queue.ranks
        self._check_ranks = Ranks()
        self._check_stream = tensors.SideStream(state.device)
        self._check_thread: Future[None] | None = None
        own_sizes = [self._method.num_moved_weights(n) for n in range(len(self._method.fragments))]
        self._num_moved_weights = _sum_columns(self._ranks.gather(own_sizes))
        self._exchange: Exchange | None = None
        self._update_lock = threading.Lock()
        """Held while the update's buffers are in use, since a cancelled reduce may outlast its sync."""

        self._unfinished: fx.Apply | None = None

    def advance(self, phase: SyncPhase) -> None:
        """Carry out one phase of a sync. From top to bottom, this is a whole sync."""
        match phase:
            # 1. Take the update, and answer `Offered`. The trainer may go on at once.
            case OfferUpdate(train, wants_end):
                with profiler_span("ft::sync::offer"):
                    self._offer(train, wants_end)

            # 2. On rank 0, the driver takes a ballot to the Lighthouse. The quorum's verdict orders a reduce.
            # 3. Average copies of the updates. Each member then holds the result, and has changed nothing.
            case fx.Reduce(task):
                self._donor.begin_commit()
                with self._update_lock, profiler_span("ft::sync::reduce"):
                    failure = self._collectives.attempt(lambda: self._reduce(phase))
                self._answer(task, failure, ev.Reduced(task))

            # 4. Pass a barrier, so that a member goes on only if all hold the result.
            case fx.Confirm(task):
                with profiler_span("ft::sync::confirm"):
                    failure = self._collectives.attempt(lambda: self._confirm(task))
                self._answer(task, failure, ev.Confirmed(task))

            # After an error in 3 or 4 the group is aborted, and the sync returns to 2 with the same update.
            case fx.AbortGroup(name):
                self._collectives.abort_group_named(name, before_abort=self._donor.end_commit)

            # 5. At the sync's last step, the method applies the average. It may leave the rest of the commit
            # to the optimizer's step, and then it begins the last phase itself.
            case fx.Apply():
                if not self._method.may_apply(lambda: self._is_cancelled(phase)):
                    return
                self._context.on_taking(phase.commit, self._trainer.checkpointing)
                self._donor.begin_commit()
                with profiler_span("ft::sync::apply"):
                    is_complete = self._apply(phase)
                self._unfinished = phase
                if is_complete:
                    self.advance(FinishCommit())

            # 6. Take the digests, retire the data, record the `commit` event, and answer `Applied`.
            case FinishCommit():
                with profiler_span("ft::sync::commit"):
                    self._finish_commit()

            case _:
                assert_never(phase)

    @property
    def unfinished(self) -> fx.Apply | None:
        """The order of a commit that is applied, and waits for the optimizer's step."""
        return self._unfinished

    def has_offered(self, train: fx.Train) -> bool:
        return self._exchange is not None and self._exchange.task == train.task

    @contextlib.contextmanager
    def blocking_trainer(self) -> Iterator[None]:
        """Wrap a wait for the protocol, which counts as time that the latest sync has cost the trainer."""
        tensors.synchronize(self._state.device)
        self._context.link.report_activity("wait", self._trainer.step)
        with self._exchange.blocked if self._exchange else contextlib.nullcontext():
            yield

    def note_training_on(self) -> None:
        """Keep the rate for the `commit` event, before the trainer steps past the end of the sync."""
        assert self._exchange is not None
        self._exchange.lr = self._state.inner.lr

    # 1. The offer

    def _offer(self, train: fx.Train, wants_end: bool) -> None:
        state = self._state
        sync = train.sync
        state.notice_changes()
        exchange = Exchange(train.task, sync, self._progress.no_work())
        is_intact = state.begin_check(state.parts if train.is_joining else state.parts_of(sync.fragments))
        # The trainer runs ahead of its GPU, and the queue of work between them takes long to fill again.
        trains_on = not train.is_joining and sync.start <= self._trainer.step < sync.step
        if not trains_on:
            tensors.synchronize(state.device)  # So that the step's own time is not counted as blocked.
        queued = tensors.QueuedWork(state.device)
        self._donor.note_update_offered()
        taken: list[TakenUpdate] = []
        update: Update | None = None
        with exchange.blocked:
            if self._check_thread is not None:
                self._check_thread.result()
            with self._update_lock:
                self._exchange = exchange
                with exchange.outer, queued:
                    if not train.is_joining:
                        taken = [self._method.take_update(fragment) for fragment in sync.fragments]
                exchange.taken = frozenset(name for each in taken for name in each.part_names)
                if not train.is_joining:
                    update, _ = self._describe_update(exchange, wants_end, None)
            finish = functools.partial(
                self._finish_offer, exchange, update, taken, is_intact, queued, trains_on=trains_on
            )
            self._check_thread = vital_in_background("check", finish)

    def _describe_update(self, exchange: Exchange, wants_end: bool, note: T) -> tuple[Update, list[T]]:
        """Describe the update for the ballot. The norms are left out, as the device is computing them.

        Also return each rank's `note`, which spares the ranks another agreement.
        """
        trainable = self._state.trainable
        fragments = exchange.sync.fragments
        reading = self._trainer.feed.report()
        cursor = self._trainer.cursor()
        work = self._progress.work_until(cursor.position, reading)
        exchange.work = work
        exchange.data_position = DataPosition(
            cursor.encode(), reading.bookmarks, trainable.changes or None, exchange.has_gradient
        ).encode()
        own = _RankTotals(
            new_tokens=work.end.tokens - work.start.tokens,
            tokens_by_fragment=[self._progress.unsynced_tokens(fragment) for fragment in fragments],
            data_position_bytes=len(exchange.data_position),
            has_notice=self._context.link.has_notice,
            relative_size=trainable.relative_size(),
            memory_copy=self._copies.status(exchange.sync.step),
            note=note,
        )
        totals = self._ranks.gather(own)
        if any(each.has_notice for each in totals):
            self._driver.post(ev.PreemptionNoticed())
        exchange.new_tokens = self._replica_tokens([each.new_tokens for each in totals])
        tokens_by_rank = zip(*(each.tokens_by_fragment for each in totals), strict=True)
        # Without this factor, the update that follows an unfreezing would look like an outlier.
        relative_size = max(each.relative_size for each in totals)
        lr_sums = []
        usual_norms = []
        for fragment in fragments:
            lr_sum = self._method.update_scale(self._progress.unsynced_lr_sum(fragment)) * relative_size
            lr_sums.append(lr_sum)
            # With no history to go by: an optimizer such as Adam moves each weight by about its rate.
            usual_norms.append(lr_sum * math.sqrt(self._num_moved_weights[fragment]))
        update = Update(
            tokens=tuple(map(self._replica_tokens, tokens_by_rank)),
            norms=(),
            lr_sums=tuple(lr_sums),
            usual_norms=tuple(usual_norms),
            new_tokens=exchange.new_tokens,
            num_steps=work.num_steps,
            num_skipped=len(reading.skipped),
            data_position_bytes=max(each.data_position_bytes for each in totals),
            data=reading.data,
            missing=reading.missing,
            work_report=self._progress.work_report,
            wants_end=wants_end,
            memory_copy=self._copies.agree([each.memory_copy for each in totals]),
        )
        return update, [each.note for each in totals]

    def _finish_offer(
        self,
        exchange: Exchange,
        update: Update | None,
        taken: Sequence[TakenUpdate],
        is_intact: Callable[[], bool],
        queued: tensors.QueuedWork,
        *,
        trains_on: bool,
    ) -> None:
        """On the `check` thread: wait for the device's norms, and for the check of the state."""
        with profiler_span("ft::sync::check"):
            with self._check_stream.use():
                seconds = queued.wait()
                own = ([float(each.squared_norm) for each in taken], is_intact())
            exchange.outer.add(seconds)
            if trains_on:  # The update's kernels ran in the trainer's stream, after it had gone on.
                exchange.blocked.add(seconds)
            squares, are_intact = zip(*self._check_ranks.gather(own), strict=True)
        if update is not None:
            update = replace(update, norms=tuple(map(math.sqrt, _sum_columns(squares))))
        self._context.fault_point("quorum", exchange.sync.step)
        self._driver.post(ev.Offered(exchange.task, update, all(are_intact)))

    def _replica_tokens(self, by_rank: Sequence[int]) -> int:
        """Add up the ranks' tokens. Ranks that split a model between them have read the same ones."""
        return sum(by_rank) // (self._ranks.size // self._trainer.dp_degree)

    # 3 and 4. The collectives

    def _reduce(self, effect: fx.Reduce) -> None:
        exchange = self._exchange
        if exchange is None or exchange.task > effect.task or self._collectives.is_cancelled(effect.task):
            raise AbandonedError("it was cancelled")
        exchange.result = None
        group = self._open_group(effect, exchange)
        is_over = threading.Event()
        with exchange.reduce, contextlib.ExitStack() as stack:
            stack.callback(is_over.set)
            average = functools.partial(self._average, exchange, effect, group, is_over.is_set)
            exchange.result = self._collectives.run_unless_abandoned(effect.task, "reduce", average)

    def _open_group(self, effect: fx.Reduce, exchange: Exchange) -> ReplicaGroup:
        group = self._collectives.open_group(effect)
        self._context.fault_point("configure", effect.sync.step)
        if len(effect.verdict.group_ballots) > 1 and not group.is_connected:
            with exchange.regroup, profiler_span("ft::sync::connect"):
                self._collectives.connect(group, effect)
        return group

    def _average(
        self, exchange: Exchange, effect: fx.Reduce, group: ReplicaGroup, is_abandoned: Callable[[], bool]
    ) -> ReduceResult:
        """On a thread that may be left behind: all-reduce the updates, and then the places in the data."""
        verdict = effect.verdict
        self._context.fault_point("reduce", effect.sync.step)
        num_members = len(verdict.group_ballots)
        all_reduce = functools.partial(self._collectives.all_reduce, group, num_members)
        shares = {
            fragment: MemberShare(
                weight, num_members, all_reduce, sgd=effect.outer, is_abandoned=is_abandoned
            )
            for fragment, weight in zip(effect.sync.fragments, verdict.weights(effect.member), strict=True)
        }
        reduction = Reduction(effect.sync, shares, exchange.taken, effect.member.slot)
        average = self._method.reduce(reduction)
        positions = self._collectives.exchange_data_positions(
            effect, exchange.data_position, self._method.layout_id, all_reduce
        )
        changes = changes_in(positions)
        if any(changes.values()):
            self._method.reduce_unfrozen(reduction, changes, average)
        return ReduceResult(verdict.id, average, positions)

    def _confirm(self, task: int) -> None:
        group = self._collectives.group
        exchange = self._exchange
        if group is None or exchange is None:
            raise AbandonedError("it was cancelled")

        def barrier() -> None:
            self._context.fault_point("confirm", exchange.sync.step)
            group.all_reduce(torch.zeros(1, device=self._state.device))

        with exchange.reduce:
            self._collectives.run_unless_abandoned(task, "confirm", barrier)

    def _answer(self, task: int, own_failure: CollectiveFailure | None, success: ev.ReplicaEvent) -> None:
        """Tell the protocol of success only if every rank has succeeded."""
        failure = self._collectives.failure_of_replica(own_failure)
        if failure is None:
            self._driver.post(success)
        else:
            self._donor.end_commit()
            self._driver.post(ev.CollectiveFailed(task, failure.detail, failure.is_own))

    # 5 and 6. The commit

    def _is_cancelled(self, apply: fx.Apply) -> bool:
        return not self._ranks.all(not self._collectives.is_cancelled(apply.task))

    def _apply(self, apply: fx.Apply) -> bool:
        """Return whether the commit is complete without a step of the optimizer."""
        state = self._state
        exchange = self._exchange
        assert exchange is not None and exchange.result is not None
        result = exchange.result
        if self._healer.followed is not None:
            return state.commit_to_partial_copy(result.average, apply.commit.outer)
        parent = state.ledger
        assert parent is not None and result.commit_id == apply.commit.id
        exchange.parent = parent.commit
        keep_progress = self._method.keeps_progress(exchange.sync, self._trainer.step)
        additions = state.prepare_commit(result.average)
        ledger = parent.after(
            apply.commit, self._method.digests_to_keep(parent.digests), result.data_positions
        )
        ledger = replace(ledger, additions=additions)
        self._await_ranks()
        with exchange.outer:
            return state.commit(ledger, result.average, keep_progress=keep_progress)

    def _await_ranks(self) -> None:
        """No rank changes its shard unless all are here to change theirs."""
        self._ranks.gather(None)

    def _finish_commit(self) -> None:
        apply = self._unfinished
        assert apply is not None
        if self._healer.followed is not None:
            self._healer.follow_commit(apply.commit)
            self._unfinished = None
            self._donor.end_commit()
            self._driver.post(ev.Applied(apply.task, None))
            return

        exchange = self._exchange
        assert exchange is not None
        exchange.blocked.start()
        self._context.fault_point("commit", exchange.sync.step)
        self._take_digests(apply, exchange)
        self._state.record_checksums()
        ledger = self._state.ledger
        assert ledger is not None
        if exchange.taken:
            self._progress.commit(exchange.work, exchange.sync.fragments, ledger)
        if self._ranks.rank == 0:
            for shard, start, end in exchange.work.reading.skipped:
                self._context.link.emit(events.BatchSkippedEvent(shard=shard, batches=[start, end]))
        self._unfinished = None
        self._healer.reset()
        self._donor.clear_update_offered()
        self._donor.end_commit()
        if not exchange.taken:  # A joiner trains on from this commit.
            self._trainer.go_to_step(apply.commit.step)
        if self._context.rules.data_spec.is_bounded:  # The commit has moved the schedule.
            self._progress.follow_bound(apply.commit, apply.commit.step)
            exchange.lr = None
        if self._ranks.rank == 0:
            exchange.blocked.stop()
            self._context.link.emit(self._commit_event(exchange, ledger, apply.num_retries))
        self._driver.post(ev.Applied(apply.task, ledger.commit.digest))

    def _take_digests(self, apply: fx.Apply, exchange: Exchange) -> None:
        state = self._state
        assert state.ledger is not None
        if apply.needs_digest or apply.wants_digest:
            with exchange.outer:
                parts = state.parts_of(exchange.sync.fragments)
                state.adopt_ledger(
                    with_digests(state.ledger, parts, self._ranks, self._method.merged_digests())
                )

    def _lists_members(self, commit: Commit) -> bool:
        """Return whether the `commit` event that is about to be sent names the members and their steps."""
        return True

    def _commit_event(self, exchange: Exchange, ledger: Ledger, num_retries: int) -> events.CommitEvent:
        commit = ledger.commit
        work = exchange.work
        device = self._state.device
        writes_lists = self._lists_members(commit)
        return events.CommitEvent(
            step=commit.step,
            epoch=commit.commit_index.epoch,
            index=commit.commit_index.index,
            id=commit.id,
            participants=[member.slot for member in commit.members] if writes_lists else UNSET,
            participant_steps=list(commit.member_steps) if writes_lists else UNSET,
            digest=commit.digest,
            parent=exchange.parent.digest,
            fragments=list(exchange.sync.fragments),
            steps=work.num_steps,
            spare_steps=max(0, self._trainer.step - commit.step) if exchange.taken else 0,
            tokens=exchange.new_tokens,
            total_tokens=commit.total_tokens,
            batches=[work.start.batches, work.end.batches],
            data=[list(span) for span in work.reading.data],
            cut_data=[list(span) for span in work.reading.cut],
            end_step=commit.end_step(self._context.rules.total_steps),
            data_digest=f"{work.end.digest:016x}",
            regroup_seconds=exchange.regroup.seconds,
            reduce_seconds=exchange.reduce.seconds,
            outer_seconds=exchange.outer.seconds,
            overlapped=exchange.was_overlapped,
            retries=num_retries,
            peak_memory_bytes=_peak_memory_bytes(device),
            lr=self._state.inner.lr if exchange.lr is None else exchange.lr,
            blocked_seconds=exchange.blocked.seconds,
            quorum_seconds=self._driver.quorum_seconds,
        )


def _peak_memory_bytes(device: torch.device) -> int | None:
    """`max_memory_reserved` would first flatten and sort all of the allocator's figures."""
    if device.type == "cpu":
        return None
    return int(torch.cuda.memory_stats_as_nested_dict(device)["reserved_bytes"]["all"]["peak"])


def _sum_columns(rows: Sequence[Sequence[float]]) -> list[float]:
    return [sum(column) for column in zip(*rows, strict=True)]
