"""The training thread's two ends of a sync: offering an update, and applying the commit."""

import math
from collections.abc import Callable
from concurrent.futures import Future

import torch
from msgspec.structs import replace

from torchtitan_monarch.ft.methods.shared_state import SharedState, with_digests
from torchtitan_monarch.ft.protocol.messages import Update
from torchtitan_monarch.ft.protocol.replica import effects as fx
from torchtitan_monarch.ft.protocol.replica import events as ev
from torchtitan_monarch.ft.ranks import Ranks
from torchtitan_monarch.ft.replica.collectives import Collectives
from torchtitan_monarch.ft.replica.exchange import Exchange
from torchtitan_monarch.ft.replica.head_start import OverlappedReduce
from torchtitan_monarch.ft.replica.interfaces import RankContext, TrainerAdapter
from torchtitan_monarch.ft.replica.progress import Progress
from torchtitan_monarch.ft.state import tensors
from torchtitan_monarch.ft.state.ledger import Ledger, Parcel
from torchtitan_monarch.store import events

_NO_OVERLAP = (
    "The recipe changes gradients after the backward pass has completed them, so from now on their "
    "all-reduce begins only after the pass."
)


class SyncRunner:
    def __init__(
        self,
        context: RankContext,
        trainer: TrainerAdapter,
        state: SharedState,
        progress: Progress,
        collectives: Collectives,
        ranks: Ranks,
        post: Callable[[ev.ReplicaEvent], None],
        spawn: Callable[[str, Callable[[], None]], Future[None]],
    ) -> None:
        self._context, self._trainer, self._state, self._progress = context, trainer, state, progress
        self._collectives, self._ranks, self._post, self._spawn = collectives, ranks, post, spawn
        self._check_ranks = Ranks()
        self._stream = tensors.SideStream(state.device)
        self._checking: Future[None] | None = None
        sizes = ranks.gather([state.num_weights(fragment) for fragment in range(len(state.fragments))])
        self._num_weights = [sum(column) for column in zip(*sizes, strict=True)]
        self._before: Ledger | None = None
        self._may_overlap = True
        self.exchange: Exchange | None = None

    def begin_head_start(self, train: fx.Train) -> None:
        """Before a step's last backward pass, once all its batches are read."""
        group, gradients, backward = self._collectives.group, self._state.gradients, self._trainer.backward
        self._collectives.head_start = None
        if train.head_start is None or gradients is None:
            return
        copies = self._ranks.size // self._trainer.dp_degree
        tokens = sum(self._ranks.gather(self._progress.unsynced_tokens(0))) // copies
        if group is not None:
            head_start = self._collectives.head_start = OverlappedReduce(
                group, gradients, tokens / train.head_start
            )
            if backward is not None and self._may_overlap:
                backward.watch(head_start.on_complete)

    def offer(self, train: fx.Train, *, wants_end: bool = False) -> None:
        """A joiner offers no update, and takes part with a weight of zero."""
        self._state.notice_changes()
        position = self._progress.committed
        exchange = self.exchange = Exchange(train.task, train.sync, position, position)
        if self._trainer.backward is not None:
            self._trainer.backward.stop()
        if (head_start := self._collectives.head_start) is not None:
            head_start.send_the_rest()
        parts = self._state.parts if train.is_joining else self._state.parts_of(train.sync.fragments)
        is_intact = self._state.begin_check(parts)
        # The trainer runs ahead of its GPU, and the queue of work between them takes long to fill again.
        trains_on = not train.is_joining and train.sync.start <= self._trainer.step < train.sync.step
        if not trains_on:
            tensors.synchronize(self._state.device)  # So that the step's own time is not counted as blocked.
        queued = tensors.QueuedWork(self._state.device)
        self._collectives.donor.note_update_offered()
        with exchange.blocked:
            if self._checking is not None:
                self._checking.result()
            with self._collectives.lock:
                self._collectives.exchange = exchange
                with exchange.outer, queued:
                    taken = (
                        [] if train.is_joining else list(map(self._state.take_update, train.sync.fragments))
                    )
                exchange.updates = {name: update for updates, _ in taken for name, update in updates.items()}
                update = None if train.is_joining else self._describe_update(exchange, wants_end)
            if update is not None and train.head_start is not None:
                update = replace(update, head_start=train.head_start * self._is_sound(head_start))

            def check() -> None:
                with self._stream.use():
                    seconds = queued.wait()
                    own = [float(square) for _, square in taken], is_intact()
                exchange.outer.seconds += seconds
                exchange.blocked.seconds += seconds * trains_on
                squares, are_intact = zip(*self._check_ranks.gather(own), strict=True)
                norms = tuple(math.sqrt(sum(column)) for column in zip(*squares, strict=True))
                self._context.fault_point("quorum", train.sync.step)
                self._post(ev.Offered(train.task, update and replace(update, norms=norms), all(are_intact)))

            self._checking = self._spawn("check", check)

    def apply(self, apply: fx.Apply) -> None:
        """With a sync at every step this sets the gradients, and the optimizer's step makes the commit."""
        exchange, state = self.exchange, self._state
        assert exchange is not None and exchange.average is not None and state.ledger is not None
        average, sync = exchange.average, exchange.sync
        assert average.commit_id == apply.commit.id
        is_exact = self._trainer.step == sync.start and state.sends_float32
        before = self._before = state.ledger
        digests = {} if state.is_per_step else before.digests
        additions = state.prepare_commit(average.agreement)
        after = replace(before.after(apply.commit, digests, average.parcels), additions=additions)
        self._ranks.gather(None)  # No rank changes its shard unless all are here to change theirs.
        with exchange.outer, state.changing_to(after):
            keep_progress = not (is_exact or sync.is_last)
            state.apply(
                sync, average.reduced, average.agreement, apply.commit.outer, keep_progress=keep_progress
            )
            tensors.synchronize(state.device)

    def apply_to_part(self, apply: fx.Apply) -> None:
        """As a follower, whose tensors no ledger claims."""
        exchange = self.exchange
        assert exchange is not None and exchange.average is not None
        state, average = self._state, exchange.average
        additions = state.prepare_commit(average.agreement)
        state.apply(
            exchange.sync, average.reduced, average.agreement, apply.commit.outer, keep_progress=False
        )
        state.arrange(additions)

    def finish(self, apply: fx.Apply) -> events.CommitEvent:
        """Returns the `commit` event. The caller fills in the rate and the time blocked and in the quorum."""
        exchange, state, link = self.exchange, self._state, self._context.link
        assert exchange is not None and state.ledger is not None and self._before is not None
        self._context.fault_point("commit", exchange.sync.step)
        if apply.needs_digest:
            with exchange.outer:
                state.ledger = with_digests(
                    state.ledger, state.parts_of(exchange.sync.fragments), self._ranks
                )
        state.seal()
        if exchange.updates:
            self._progress.commit(exchange, state.ledger)
        for shard, *batches in exchange.reading.skipped if self._ranks.rank == 0 else ():
            link.emit(events.BatchSkippedEvent(shard=shard, batches=batches))
        commit, device = state.ledger.commit, state.device
        return events.CommitEvent(
            step=commit.step,
            epoch=commit.commit_index.epoch,
            index=commit.commit_index.index,
            id=commit.id,
            participants=[member.slot for member in commit.members],
            participant_steps=list(commit.member_steps),
            digest=commit.digest,
            parent=self._before.commit.digest,
            fragments=list(exchange.sync.fragments),
            steps=exchange.num_steps,
            spare_steps=max(0, self._trainer.step - commit.step) if exchange.updates else 0,
            tokens=exchange.new_tokens,
            total_tokens=commit.total_tokens,
            batches=[exchange.start.batches, exchange.end.batches],
            data=[list(span) for span in exchange.reading.data],
            end_step=commit.end_step(self._context.rules.total_steps),
            data_digest=f"{exchange.end.digest:016x}",
            regroup_seconds=exchange.regroup.seconds,
            reduce_seconds=exchange.reduce.seconds,
            outer_seconds=exchange.outer.seconds,
            overlapped=self._collectives.was_overlapped,
            retries=apply.num_retries,
            peak_memory_bytes=None if device.type == "cpu" else torch.cuda.max_memory_reserved(device),
            lr=None,
            blocked_seconds=0.0,
            quorum_seconds=0.0,
        )

    def check(self, task: int) -> None:
        state = self._state
        if state.ledger is None:
            return
        is_intact = self._ranks.all(state.is_intact(state.parts))
        if is_intact and state.ledger.commit.digest is None:  # A joiner would trust a corrupt state's digest.
            state.ledger = with_digests(replace(state.ledger, digests={}), state.parts, self._ranks)
        self._post(ev.Checked(task, state.ledger.commit.digest or "", is_intact))

    def _is_sound(self, head_start: OverlappedReduce | None) -> bool:
        own = (False, False) if head_start is None else (head_start.is_sound(), head_start.was_too_early)
        are_sound, were_too_early = zip(*self._ranks.gather(own), strict=True)
        if any(were_too_early) and self._may_overlap:
            self._may_overlap = False
            if self._ranks.rank == 0:
                self._context.link.emit(events.WarningEvent(detail=_NO_OVERLAP))
        return all(are_sound)

    def _describe_update(self, exchange: Exchange, wants_end: bool) -> Update:
        """All but its norms, which the device has yet to compute."""
        state, progress, fragments = self._state, self._progress, exchange.sync.fragments
        reading = exchange.reading = self._trainer.feed.report()
        cursor = self._trainer.cursor()
        exchange.end = cursor.position
        exchange.parcel = Parcel(cursor.encode(), reading.bookmarks, state.trainable.changes or None).encode()
        exchange.effort, exchange.num_steps = state.inner.effort, progress.num_steps
        counts = [exchange.end.tokens - exchange.start.tokens, *map(progress.unsynced_tokens, fragments)]
        own = counts, len(exchange.parcel), self._context.link.has_notice, state.trainable.relative_size()
        all_counts, sizes, notices, relative_sizes = zip(*self._ranks.gather(own), strict=True)
        if any(notices):
            self._post(ev.PreemptionNoticed())
        # Ranks that split a model between them read the same tokens.
        copies = self._ranks.size // self._trainer.dp_degree
        exchange.new_tokens, *tokens = (sum(column) // copies for column in zip(*all_counts, strict=True))
        lr_sums = [1.0 if state.is_per_step else progress.unsynced_effort(fragment) for fragment in fragments]
        # Otherwise the update that follows an unfreezing would look like an outlier.
        lr_sums = [effort * max(relative_sizes) for effort in lr_sums]
        # With no history to go by: an optimizer such as Adam moves each weight by about its rate.
        guesses = (
            effort * math.sqrt(self._num_weights[n]) for effort, n in zip(lr_sums, fragments, strict=True)
        )
        return Update(
            tokens=tuple(tokens),
            norms=(),
            lr_sums=tuple(lr_sums),
            usual_norms=(0.0,) if state.is_per_step else tuple(guesses),
            new_tokens=exchange.new_tokens,
            num_steps=exchange.num_steps,
            full_tokens=self._trainer.full_tokens,
            num_skipped=len(reading.skipped),
            data_position_bytes=max(sizes),
            data=reading.data,
            missing=reading.missing,
            wants_end=wants_end,
        )
