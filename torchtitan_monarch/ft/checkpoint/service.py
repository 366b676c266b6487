"""Carries out a replica's checkpoint effects. No failure to save is raised: it is an event or an answer."""

import contextlib
import dataclasses
import logging
import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait

import torch
from msgspec.structs import replace

from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.ft.checkpoint import begin, capture, outer, shares
from torchtitan_monarch.ft.checkpoint.context import Context, SaveError, UnfitError
from torchtitan_monarch.ft.checkpoint.export import export
from torchtitan_monarch.ft.checkpoint.known_model import KnownModel
from torchtitan_monarch.ft.checkpoint.releases import Release, Releases
from torchtitan_monarch.ft.checkpoint.writer import Writer
from torchtitan_monarch.ft.methods.shared_state import SharedState
from torchtitan_monarch.ft.protocol import data_plan
from torchtitan_monarch.ft.protocol.hashing import hash_of
from torchtitan_monarch.ft.protocol.ledger import Commit, CommitIndex
from torchtitan_monarch.ft.protocol.messages import Unsaved
from torchtitan_monarch.ft.protocol.replica import effects as fx
from torchtitan_monarch.ft.protocol.replica import events as ev
from torchtitan_monarch.ft.ranks import Ranks
from torchtitan_monarch.ft.replica.interfaces import RankContext, TrainerAdapter
from torchtitan_monarch.ft.replica.progress import Progress
from torchtitan_monarch.ft.state import tensors
from torchtitan_monarch.ft.threads import vital_in_background

logger = logging.getLogger(__name__)

# Training waits for a write that is younger than this, so that a fast job saves at every interval.
_SHORT_WRITE_SECONDS = 2.0
_TRAINER_IDLE_SECONDS = 2.0


class Checkpoints:
    def __init__(
        self,
        context: RankContext,
        trainer: TrainerAdapter,
        state: SharedState,
        progress: Progress,
        settings: FaultToleranceConfig,
        post: Callable[[ev.ReplicaEvent], None],
        trainer_lock: threading.Lock,
    ) -> None:
        self._settings, self._post, self._trainer_lock = settings, post, trainer_lock
        # A group serves one thread: the training thread, a snapshot's write, or a rescue.
        self._ranks, self._write_ranks, self._rescue_ranks = Ranks(needs_group=True), Ranks(), Ranks()
        model: KnownModel = getattr(trainer, "known_model", None) or KnownModel()
        config = dataclasses.replace(
            trainer.checkpointing,
            settings=trainer.checkpointing.settings | model.settings(),
            fixed_keys=trainer.checkpointing.fixed_keys + model.fixed_keys(),
        )
        layout = outer.layout_of(state, settings, context.rules.data_spec, trainer.dp_rank, self._ranks)
        is_exempt = getattr(trainer, "is_purge_exempt", None)
        self._c = Context(
            context, trainer, state, progress, config, layout, self._ranks.rank, model, is_exempt
        )
        self._writer = Writer(self._c)
        self._releases = Releases()
        self._writing: list[Future[None]] = []
        self._began_at = 0.0
        self._last_failure: tuple[int, str] | None = None

    def begin(self, order: fx.OpenEpoch) -> ev.EpochOpened:
        start, state = order.start, self._c.state
        self._await_short_write()
        if start.copy is None:
            last_epoch = begin.from_disk(self._c, self._ranks, order, self._settings)
        else:
            assert state.ledger is not None
            last_epoch = begin.from_copy(self._c, self._ranks, order, state.ledger.commit)
        if last_epoch:
            return ev.EpochOpened(order.task, None, last_epoch)
        assert state.ledger is not None
        if state.ledger.commit.id == start.id:  # It has come from a replica that has done the rest.
            return ev.EpochOpened(order.task, state.ledger.commit)
        commit = replace(
            state.ledger.commit,
            commit_index=CommitIndex(start.epoch, state.ledger.commit.commit_index.index),
            id=start.id,
            members=start.members,
            stops=False,
            lighthouse=None,
        )
        commit = data_plan.open_epoch(commit, self._c.context.rules)
        state.ledger = replace(state.ledger, commit=commit)
        return ev.EpochOpened(order.task, commit)

    def snapshot(self, commit: Commit) -> None:
        """Copy the state to host memory and write it in the background. It is published after `release`."""
        release = self._releases.expect()
        if not self._ranks.all(self._await_short_write()):
            detail = "it is skipped, because the one before is still being written"
            return self._c.emit("checkpoint_failed", step=commit.step, detail=detail, is_skipped=True)

        def report(error: SaveError, *, is_storage: bool) -> None:
            self._warn(commit.step, error)
            unsaved = Unsaved(
                commit_index=commit.commit_index, step=commit.step, detail=str(error), is_storage=is_storage
            )
            self._post(ev.SaveFailed(unsaved))

        try:
            taken = capture.take_snapshot(self._c, self._ranks, commit)
        except SaveError as error:
            return report(error, is_storage=False)

        def write() -> None:
            try:
                if self._writer.save(self._write_ranks, taken, release):
                    self._post(ev.Published(commit.commit_index, commit.step))
            except SaveError as error:
                report(error, is_storage=not isinstance(error, UnfitError))

        self._writing, self._began_at = [vital_in_background("checkpoint", write)], time.monotonic()
        self._c.context.fault_point("save", commit.step)

    def release(self, is_confirmed: bool) -> None:
        self._releases.give(is_confirmed)

    def save_last(self, save: fx.SaveLast) -> ev.Saved:
        """A stop saves even with checkpointing off, and the end then supersedes that checkpoint."""
        c, ranks, writer, commit = self._c, self._ranks, self._writer, save.commit
        time.sleep(save.delay_seconds)
        wait(self._writing)
        try:
            if self._needs_last(commit, save.is_complete):
                share = self._share(commit, 0, save.num_writers)
                taken = capture.take_last(c, ranks, commit, can_use_trainer=True, share=share)
                c.context.fault_point("save", commit.step)
                writer.save(ranks, taken, Release(True))
            if save.is_complete and c.config.export_form:
                export(c, writer, ranks, commit)
        except SaveError as error:
            return self._failed(save.task, commit.step, error)
        return ev.Saved(save.task)

    def help_save(self, order: fx.HelpSave) -> None:
        """If it fails, the writer writes this share too."""
        if (share := self._share(order.commit, order.place, order.num_writers)) is None:
            return
        with contextlib.suppress(SaveError):
            if self._needs_last(order.commit, order.is_complete):
                taken = capture.take_last(
                    self._c, self._ranks, order.commit, can_use_trainer=True, share=share
                )
                if taken.share is not None:
                    self._writer.help(self._ranks, taken)

    def rescue(self, rescue: fx.Rescue, has_raised: bool) -> ev.Saved:
        """On a thread of its own. `has_raised` is whether any thread of this rank has."""
        try:
            return self._rescue(rescue, has_raised)
        except RuntimeError as error:  # The device is broken, or another rank has died.
            return ev.Saved(rescue.task, str(error), is_hopeless=True)

    def examine(self, order: fx.Examine) -> ev.Examined:
        """On a thread of its own, and never beside a rescue."""
        try:
            return ev.Examined(
                order.task, capture.take_digest(self._c, self._rescue_ranks, order.commit_index)
            )
        except (SaveError, RuntimeError):  # If this copy is needed, its rescue gives the cause.
            return ev.Examined(order.task, "")

    def close(self) -> None:
        """A write uses a process group, so it must end first. One that has stalled is given up."""
        self._writer.hurry()
        wait(self._writing)

    def _rescue(self, rescue: fx.Rescue, has_raised: bool) -> ev.Saved:
        c, ranks, writer = self._c, self._rescue_ranks, self._writer
        if c.state.device.type != "cpu":
            torch.cuda.set_device(c.state.device)
        wait(self._writing)
        held = ranks.from_first(lambda: c.state.ledger.commit if c.state.ledger else None)
        if rescue.sets_aside:
            time.sleep(rescue.delay_seconds)
        elif held is not None and writer.await_others(ranks, held, rescue.delay_seconds):
            return ev.Saved(rescue.task)
        try:
            with contextlib.ExitStack() as stack:
                if is_idle := self._trainer_lock.acquire(timeout=_TRAINER_IDLE_SECONDS):
                    stack.callback(self._trainer_lock.release)
                # After an error the trainer's groups may be broken, or its ranks in different collectives.
                is_safe = ranks.all(is_idle and (ranks.size == 1 or not has_raised))
                taken = capture.take_last(c, ranks, None, can_use_trainer=is_safe)
            if rescue.sets_aside:
                if not writer.is_set_aside(ranks, taken.commit):
                    writer.save(ranks, dataclasses.replace(taken, sets_aside=True), Release(True))
            elif not writer.await_others(ranks, taken.commit, 0.0):
                writer.save(ranks, taken, Release(True))
        except SaveError as error:
            return self._failed(rescue.task, held.step if held else 0, error)
        return ev.Saved(rescue.task)

    def _needs_last(self, commit: Commit, is_complete: bool) -> bool:
        config, ranks, writer = self._c.config, self._ranks, self._writer
        is_wanted = not is_complete or (
            not config.is_load_only and (config.is_enabled or writer.has_checkpoints(ranks))
        )
        return is_wanted and not writer.is_on_disk(ranks, commit, ["dcp"])

    def _share(self, commit: Commit, place: int, num_writers: int) -> shares.Share | None:
        weights = self._c.state.model.trained
        num_bytes = sum(self._ranks.gather(sum(tensors.local(each).nbytes for each in weights.values())))
        if num_writers == 1 or num_bytes < shares.MIN_BYTES:
            return None
        return shares.Share(place, num_writers, hash_of(commit.id), weights.keys())

    def _await_short_write(self) -> bool:
        """Whether no write is under way."""
        seconds = max(0.0, self._began_at + _SHORT_WRITE_SECONDS - time.monotonic())
        return not wait(self._writing, seconds).not_done

    def _failed(self, task: int, step: int, error: SaveError) -> ev.Saved:
        self._warn(step, error)
        return ev.Saved(task, str(error), is_hopeless=isinstance(error, UnfitError))

    def _warn(self, step: int, error: SaveError) -> None:
        """A last save is retried for as long as an outage lasts, and says each problem once."""
        failure = step, re.sub(r"\.partial-[\w-]+", "", str(error))
        if failure != self._last_failure:
            self._c.emit("checkpoint_failed", step=step, detail=str(error), traceback=error.trace or None)
            if self._c.rank == 0:
                logger.error("Step %d could not be saved: %s\n%s", step, error, error.trace)
        self._last_failure = failure
