"""Carries out a replica's checkpoint effects. Start at `Checkpointer.snapshot` to follow a save."""

import contextlib
import dataclasses
import logging
import re
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait

import torch

from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.ft.checkpoint import compatibility, restore, shares, staging
from torchtitan_monarch.ft.checkpoint.context import CheckpointContext, SaveError, UnfitError
from torchtitan_monarch.ft.checkpoint.interfaces import (
    CheckpointTrainer,
    HeldCopy,
    JobAccess,
    KnownModel,
    LoadCopy,
    ReplicaProgress,
    TakeFromReaders,
)
from torchtitan_monarch.ft.checkpoint.staging import StagedCommit
from torchtitan_monarch.ft.checkpoint.writer import CheckpointWriter
from torchtitan_monarch.ft.methods.shared_state import SharedState
from torchtitan_monarch.ft.profiling import profiler_span
from torchtitan_monarch.ft.protocol.hashing import hash_of
from torchtitan_monarch.ft.protocol.ledger import Commit
from torchtitan_monarch.ft.protocol.messages import Unsaved
from torchtitan_monarch.ft.protocol.replica import effects as fx
from torchtitan_monarch.ft.protocol.replica import events as ev
from torchtitan_monarch.ft.ranks import Ranks
from torchtitan_monarch.ft.state import tensors
from torchtitan_monarch.ft.threads import vital_in_background
from torchtitan_monarch.store import events
from torchtitan_monarch.store.folders import Draft

logger = logging.getLogger(__name__)

# Training waits for a write that is younger than this, so that a fast job saves at every interval.
_SHORT_WRITE_SECONDS = 2.0
# A rank with more weights than this could not write its checkpoint in that time, and so does not wait.
_SHORT_WRITE_WEIGHT_BYTES = 256 << 20
_TRAINER_IDLE_SECONDS = 2.0


class Checkpointer:
    """Saves and restores one rank's state, when the replica's machine asks for that.

    A failure to save must not end a replica that can still train, so none is raised: it becomes an event,
    or the answer to the machine's effect. Every rank of the replica makes the same calls in the same order.

    | Thread | Calls |
    |---|---|
    | Training | `open_epoch`, `snapshot`, `plan_spill`, `save_last`, `help_save`, `close` |
    | `signals` | `decide` |
    | A thread for one signal, and never two at once | `rescue`, `examine` |
    | `checkpoint`, which `snapshot` starts | The writer. Every other save first waits for this thread |
    """

    def __init__(
        self,
        job: JobAccess,
        trainer: CheckpointTrainer,
        state: SharedState,
        progress: ReplicaProgress,
        settings: FaultToleranceConfig,
        post: Callable[[ev.ReplicaEvent], None],
        trainer_lock: threading.Lock,
        take_from_readers: TakeFromReaders,
    ) -> None:
        self._post = post
        self._trainer_lock = trainer_lock
        self._take_from_readers = take_from_readers
        # A group serves one thread: the training thread, a snapshot's write, or a rescue.
        self._ranks = Ranks(needs_group=True)
        self._write_ranks = Ranks()
        self._rescue_ranks = Ranks()
        model: KnownModel = getattr(trainer, "known_model", None) or KnownModel()
        self._ctx = CheckpointContext(
            job=job,
            trainer=trainer,
            state=state,
            progress=progress,
            config=dataclasses.replace(
                trainer.checkpointing,
                settings=trainer.checkpointing.settings | model.settings(),
                fixed_keys=trainer.checkpointing.fixed_keys + model.fixed_keys(),
            ),
            layout=compatibility.layout_of(
                state, settings, job.rules.data_spec, trainer.dp_rank, self._ranks
            ),
            rank=self._ranks.rank,
            model=model,
            is_exempt=getattr(trainer, "is_purge_exempt", None),
        )
        self._writer = CheckpointWriter(self._ctx)
        self._decisions = DecisionQueue()
        self._writing: list[Future[None]] = []
        """The last snapshot's write, if there has been a snapshot."""

        self._write_began_at = 0.0
        self._last_failure: tuple[int, str] | None = None
        self._distrusts_copy = False
        """The last snapshot's memory copy was unsound. Its cause may last, so the next snapshot uses none."""

    def open_epoch(self, order: fx.OpenEpoch, load_copy: LoadCopy) -> ev.EpochOpened:
        """Claim an epoch, and load the state that it starts from unless this replica holds that."""
        self._await_short_write()
        return restore.open_epoch(self._ctx, self._ranks, order, self._take_from_readers, load_copy)

    def snapshot(self, commit: Commit, hold_copy: Callable[[], HeldCopy | None]) -> None:
        """Save a commit while training goes on. This is the whole story of a save.

        The writer's state may be corrupt, which only the next quorum can tell. So the checkpoint is written
        at once, but into a hidden draft, and gets its name only after `decide` has confirmed it.

        `hold_copy` returns this rank's memory copy of the commit, if it has one.
        """
        began_at = time.monotonic()
        decision = self._decisions.expect()
        if not self._ranks.all(self._await_short_write()):
            detail = "it is skipped, because the one before is still being written"
            self._ctx.emit(events.CheckpointFailedEvent(step=commit.step, detail=detail, is_skipped=True))
            return

        # 1. Training stands still while the values are found in the memory copy, or else checked and copied.
        held = self._hold_on_every_rank(hold_copy)
        try:
            if held is None:
                staged = staging.stage_snapshot(self._ctx, self._ranks, commit)
            else:
                staged = staging.stage_in_copy(self._ctx, self._ranks, commit, held)
        except SaveError as error:
            _release(held)
            self._report_unsaved(commit, error, is_storage=False)
            return
        if held is not None:  # The copy was taken for this save, just before.
            began_at = held.began_at
        staged = dataclasses.replace(staged, blocked_seconds=time.monotonic() - began_at)

        # The rest runs beside training: in a draft of the checkpoint folder, and if that fails, the fallback.
        ranks = self._write_ranks

        def save_in(draft: Draft) -> bool:
            # 2. Each rank writes its files. The memory copy that they came from must still match its digest.
            written = self._writer.write(ranks, draft, staged, is_refused=decision.is_refused)
            if written is not None and held is not None:
                staging.verify_copy(ranks, held)
            # 3. The next quorum agrees on the commit's digest, or does not.
            if written is None or not decision.wait():
                return False
            # 4. The first rank writes the manifest, and gives the checkpoint its name in one rename.
            if self._writer.publish(ranks, draft, staged, written):
                _release(held)
                # 5. Older drafts go, and so do the checkpoints beyond `keep_latest_k`.
                self._writer.tidy(ranks, draft, staged)
            return True

        def save_in_background() -> None:
            try:
                if held is not None:
                    staging.await_copy(ranks, held)
                if self._writer.save_with(ranks, staged, save_in):
                    self._post(ev.Published(commit.commit_index, commit.step))
            except SaveError as error:
                self._distrusts_copy = held is not None and isinstance(error, UnfitError)
                self._report_unsaved(commit, error, is_storage=not isinstance(error, UnfitError))
            finally:
                _release(held)

        self._writing = [vital_in_background("checkpoint", save_in_background)]
        self._write_began_at = time.monotonic()
        self._ctx.job.fault_point("save", commit.step)

    def plan_spill(self, offset_of: Callable[[torch.Tensor], int]) -> bytes:
        """Return the `SpillPlan` for memory copies that have each live tensor at that offset."""
        return self._writer.plan_spill(offset_of).encode()

    def decide(self, is_confirmed: bool) -> None:
        """Publish or discard the oldest snapshot that has had no decision."""
        self._decisions.give(is_confirmed)

    def save_last(self, order: fx.SaveLast) -> ev.Saved:
        """Save the commit at which the job stops or ends, and at the end write the final export."""
        commit = order.commit
        time.sleep(order.delay_seconds)
        wait(self._writing)
        try:
            if self._needs_last(commit, order.is_complete):
                share = self._share(commit, 0, order.num_writers)
                staged = staging.stage_last(self._ctx, self._ranks, commit, share)
                self._ctx.job.fault_point("save", commit.step)
                self._save_at_once(self._ranks, staged)
            if order.is_complete and self._ctx.config.export_form:
                self._writer.export(self._ranks, commit)
        except SaveError as error:
            return self._failed(order.task, commit.step, error)
        return ev.Saved(order.task)

    def help_save(self, order: fx.HelpSave) -> None:
        """Write a share of a large last checkpoint. If that fails, the writer writes this share too."""
        share = self._share(order.commit, order.place, order.num_writers)
        if share is None:
            return
        with contextlib.suppress(SaveError):
            if self._needs_last(order.commit, order.is_complete):
                staged = staging.stage_last(self._ctx, self._ranks, order.commit, share)
                if staged.share is not None:
                    self._writer.write_as_helper(self._ranks, staged)

    def rescue(self, order: fx.Rescue, has_raised: bool) -> ev.Saved:
        """Save the last commit of a replica that can train no more, unless another replica does.

        `has_raised` is whether any thread of this rank has raised an error.
        """
        try:
            return self._rescue(order, has_raised)
        except RuntimeError as error:  # The device is broken, or another rank has died.
            return ev.Saved(order.task, str(error), is_hopeless=True)

    def examine(self, order: fx.Examine) -> ev.Examined:
        """Take the digest of this replica's copy, so that the copies can be compared before a rescue."""
        try:
            return ev.Examined(
                order.task, staging.digest_of_copy(self._ctx, self._rescue_ranks, order.commit_index)
            )
        except (SaveError, RuntimeError):  # If this copy is needed, its rescue gives the cause.
            return ev.Examined(order.task, "")

    def close(self) -> None:
        """Wait for a snapshot's write, which uses a process group. A write that has stalled is given up."""
        self._writer.hurry()
        wait(self._writing)

    def _hold_on_every_rank(self, hold_copy: Callable[[], HeldCopy | None]) -> HeldCopy | None:
        held = None if self._distrusts_copy else hold_copy()
        self._distrusts_copy = False
        if self._ranks.all(held is not None):
            return held
        _release(held)
        return None

    def _save_at_once(self, ranks: Ranks, staged: StagedCommit) -> None:
        """Take steps 2, 4 and 5 of `snapshot` on this thread. No quorum follows that could confirm them."""

        def save_in(draft: Draft) -> None:
            written = self._writer.write(ranks, draft, staged, is_refused=lambda: False)
            if written is not None and self._writer.publish(ranks, draft, staged, written):
                self._writer.tidy(ranks, draft, staged)

        self._writer.save_with(ranks, staged, save_in)

    def _rescue(self, order: fx.Rescue, has_raised: bool) -> ev.Saved:
        state = self._ctx.state
        ranks = self._rescue_ranks
        if state.device.type != "cpu":
            torch.cuda.set_device(state.device)
        wait(self._writing)
        held = ranks.from_first(lambda: state.ledger.commit if state.ledger else None)
        if order.sets_aside:
            time.sleep(order.delay_seconds)
        elif held is not None and self._writer.await_others(ranks, held, order.delay_seconds):
            return ev.Saved(order.task)
        try:
            staged = self._stage_rescue(has_raised)
            if order.sets_aside:
                if not self._writer.is_set_aside(ranks, staged.commit):
                    self._save_at_once(ranks, dataclasses.replace(staged, sets_aside=True))
            elif not self._writer.await_others(ranks, staged.commit, 0.0):
                self._save_at_once(ranks, staged)
        except SaveError as error:
            return self._failed(order.task, held.step if held else 0, error)
        return ev.Saved(order.task)

    def _stage_rescue(self, has_raised: bool) -> StagedCommit:
        ranks = self._rescue_ranks
        is_idle = self._trainer_lock.acquire(timeout=_TRAINER_IDLE_SECONDS)
        try:
            # After an error the trainer's groups may be broken, or its ranks in different collectives.
            can_use_trainer = ranks.all(is_idle and (ranks.size == 1 or not has_raised))
            return staging.stage_rescue(self._ctx, ranks, can_use_trainer=can_use_trainer)
        finally:
            if is_idle:
                self._trainer_lock.release()

    def _needs_last(self, commit: Commit, is_complete: bool) -> bool:
        if is_complete and not self._saves_at_the_end():
            return False
        return not self._writer.is_on_disk(self._ranks, commit, ["dcp"])

    def _saves_at_the_end(self) -> bool:
        """A stop saves even with checkpoints off, and the end must then supersede that checkpoint."""
        config = self._ctx.config
        return not config.is_load_only and (config.is_enabled or self._writer.has_checkpoints(self._ranks))

    def _share(self, commit: Commit, place: int, num_writers: int) -> shares.WriterShare | None:
        """Return None if one replica is to write the whole checkpoint."""
        num_bytes = sum(self._ranks.gather(self._weight_bytes()))
        if num_writers == 1 or num_bytes < shares.MIN_BYTES:
            return None
        return shares.WriterShare(
            place, num_writers, hash_of(commit.id), self._ctx.state.model.trained.keys()
        )

    def _weight_bytes(self) -> int:
        return sum(tensors.local(weight).nbytes for weight in self._ctx.state.model.trained.values())

    def _await_short_write(self) -> bool:
        """Wait for a small write that has only just begun, and return whether no write is under way."""
        seconds = max(0.0, self._write_began_at + _SHORT_WRITE_SECONDS - time.monotonic())
        if seconds and self._weight_bytes() > _SHORT_WRITE_WEIGHT_BYTES:
            seconds = 0.0
        return not wait(self._writing, seconds).not_done

    def _report_unsaved(self, commit: Commit, error: SaveError, *, is_storage: bool) -> None:
        self._warn(commit.step, error)
        unsaved = Unsaved(
            commit_index=commit.commit_index, step=commit.step, detail=str(error), is_storage=is_storage
        )
        self._post(ev.SaveFailed(unsaved))

    def _failed(self, task: int, step: int, error: SaveError) -> ev.Saved:
        self._warn(step, error)
        return ev.Saved(task, str(error), is_hopeless=isinstance(error, UnfitError))

    def _warn(self, step: int, error: SaveError) -> None:
        """Report each problem once, although a last save is tried again for as long as an outage lasts."""
        failure = (step, re.sub(r"\.partial-[\w-]+", "", str(error)))
        if failure != self._last_failure:
            trace = error.trace or None
            self._ctx.emit(events.CheckpointFailedEvent(step=step, detail=str(error), traceback=trace))
            if self._ctx.rank == 0:
                logger.error("Step %d could not be saved: %s\n%s", step, error, error.trace)
        self._last_failure = failure


def _release(held: HeldCopy | None) -> None:
    if held is not None:
        held.release()


class PendingDecision:
    """Says whether one snapshot is to be published. The `signals` thread gives it, and the writer waits."""

    def __init__(self) -> None:
        self._is_confirmed = False
        self._is_given = threading.Event()

    def give(self, is_confirmed: bool) -> None:
        self._is_confirmed = is_confirmed
        self._is_given.set()

    def is_refused(self) -> bool:
        return self._is_given.is_set() and not self._is_confirmed

    def wait(self) -> bool:
        """Return whether the snapshot is confirmed, once that is known."""
        with profiler_span("ft::save::await_quorum"):
            self._is_given.wait()
        return self._is_confirmed


class DecisionQueue:
    """Pairs each snapshot with the decision to publish or discard it, first in, first out.

    The training thread calls `expect`, even for a snapshot that it skips, and the `signals` thread calls
    `give`. Either call may come first.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._awaited: deque[PendingDecision] = deque()
        self._early: deque[bool] = deque()

    def expect(self) -> PendingDecision:
        decision = PendingDecision()
        with self._lock:
            if self._early:
                decision.give(self._early.popleft())
            else:
                self._awaited.append(decision)
        return decision

    def give(self, is_confirmed: bool) -> None:
        with self._lock:
            if self._awaited:
                self._awaited.popleft().give(is_confirmed)
            else:
                self._early.append(is_confirmed)
