"""One rank of a replica: the calls that its trainer makes, and the loops that carry out the protocol."""

import contextlib
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from typing import assert_never

import torch
from msgspec.structs import replace
from torch.optim.lr_scheduler import LRScheduler

from torchtitan_monarch import background
from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.errors import ConfigError, FatalError
from torchtitan_monarch.ft.checkpoint.checkpointer import Checkpointer
from torchtitan_monarch.ft.memory.restoring import CopyLoader
from torchtitan_monarch.ft.memory.taking import CopyTaker
from torchtitan_monarch.ft.methods.shared_state import SharedState, with_digests
from torchtitan_monarch.ft.profiling import profiler_span
from torchtitan_monarch.ft.protocol import data_plan
from torchtitan_monarch.ft.protocol.ledger import Commit
from torchtitan_monarch.ft.protocol.messages import Ending
from torchtitan_monarch.ft.protocol.replica import effects as fx
from torchtitan_monarch.ft.protocol.replica import events as ev
from torchtitan_monarch.ft.protocol.spans import Spans
from torchtitan_monarch.ft.protocol.watchdog import Activity
from torchtitan_monarch.ft.replica import failures
from torchtitan_monarch.ft.replica.collectives import Collectives
from torchtitan_monarch.ft.replica.donor import DonorState
from torchtitan_monarch.ft.replica.driver import Driver
from torchtitan_monarch.ft.replica.healing import Healer
from torchtitan_monarch.ft.replica.initial_fetch import InitialFetch
from torchtitan_monarch.ft.replica.interfaces import RankContext, TrainerAdapter
from torchtitan_monarch.ft.replica.progress import Progress
from torchtitan_monarch.ft.replica.step_sync import StepSync
from torchtitan_monarch.ft.replica.sync import FinishCommit, OfferUpdate, SyncRunner
from torchtitan_monarch.ft.state.extras import Extras
from torchtitan_monarch.ft.threads import vital_in_background
from torchtitan_monarch.transport import open_server

# After this long, a trainer that has not noticed the replica's abnormal end is taken to be stuck.
_NOTICE_END_SECONDS = 3.0


class ReplicaRuntime:
    """The runtime makes a trainer one rank of a replica, by carrying out the effects of the state machine.

    The user's framework owns the training loop, so the runtime gets the training thread only when it is
    called. Every rank makes the same calls in the same order, whichever sync method is on:

        with replica.guard():
            replica.start()
            while replica.should_continue():
                replica.before_step()
                if replica.skip_idle_step():
                    continue
                ...  # The passes, with `before_last_pass()` before the last.
                if replica.after_last_pass() and replica.before_update():
                    ...  # Clipping, which may also come before `before_update`, and the optimizer's step.
                    replica.after_step()
        replica.leave()

    The sync method decides what those calls do, and moves the replica through a sync as its `ReplicaControl`.

    The training thread makes all public calls, and carries out the effects that change tensors. The
    `collectives` thread serves `SyncRunner`. The `signals` thread takes the effects that cannot wait for
    either. Any thread that fails may call `_crash`.
    """

    def __init__(
        self,
        trainer: TrainerAdapter,
        settings: FaultToleranceConfig,
        context: RankContext,
        schedulers: Sequence[LRScheduler],
        extras: Extras,
    ) -> None:
        """Do all that needs no slot, so that a standby has done it already."""
        self._trainer = trainer
        self._settings = settings
        self._context = context
        self._link = context.link
        self._busy = threading.Lock()
        """The training thread holds this, except while it waits for an effect or for its end."""

        self._busy.acquire()
        self.state = SharedState(
            trainer.model_parts,
            trainer.optimizers,
            trainer.device,
            settings,
            trainer.canonical_name,
            trainer.backward.order if trainer.backward else (),
            schedulers,
            lambda: trainer.step,
            extras,
        )
        state = self.state
        self._method = state.method
        self._driver = Driver(context, trainer.device.type, sums_gradients=bool(self._method.buckets))
        self._ranks = self._driver.trainer_queue.ranks
        state.inner.clear()  # The warm-up's steps have left moments in the optimizer.
        state.warm_up()
        self._progress = Progress(trainer, state.inner, len(self._method.fragments), context.rules.data_spec)
        self._feed = trainer.feed
        self._feed.seeking = lambda is_in_step: self._doing("seek", "compute" if is_in_step else "wait")
        self._donor = DonorState(state, lambda: context.fault_point("donate", trainer.step))
        self._server = open_server(
            self._donor, host=context.host, token=context.token, device=state.device, settings=settings
        )
        self._healer = Healer(context, trainer, state, self._donor, self._ranks, settings)
        self.collectives = Collectives(
            context,
            state.device,
            settings.collective_timeout_seconds,
            has_host_tensors=state.model.device.type == "cpu",
        )
        store = context.open_copy_store()
        self.copies = CopyTaker(context, store, state, self._progress, self._ranks)
        self._copy_loader = CopyLoader(context, store, state, self._progress, self._ranks)
        runner = StepSync if self._method.buckets else SyncRunner
        self._sync = runner(
            context,
            trainer,
            state,
            self._progress,
            self._driver,
            self.collectives,
            self._donor,
            self._healer,
            self.copies,
        )
        self.step_sync = self._sync if isinstance(self._sync, StepSync) else None
        """The same runner, if the method sums gradients at every step."""

        self._checkpointer = Checkpointer(
            context,
            trainer,
            state,
            self._progress,
            settings,
            self._driver.post,
            self._busy,
            InitialFetch(context, state, self._progress, settings).take_from_readers,
        )
        self._driver.open(self._server.address)

        self._train: fx.Train | None = None
        """The order that the trainer is working on. With None, it must first wait for an order."""

        self._last_spare_step = 0
        """How far the trainer may go past a commit that is late."""

        self.num_passes = 0
        self.is_idle = False
        """The step under way has no data."""

        self._threads: list[Future[None]] = []
        self._last_in_turn: list[Future[None]] = []
        self._error: BaseException | None = None
        self._end: Future[fx.End] = Future()
        self._has_noticed_end = threading.Event()
        self.ending: Ending | None = None

    # Where the replica stands

    @property
    def slot(self) -> int:
        return self._progress.slot

    @property
    def base(self) -> Commit:
        """The commit on which the current step builds."""
        base = self.state.ledger.commit if self.state.ledger else self._healer.followed
        assert base is not None
        return base

    @property
    def is_joining(self) -> bool:
        """Whether the next step is a joiner's, which takes the others' gradients and computes none."""
        return self._train is not None and self._train.is_joining

    @property
    def is_following(self) -> bool:
        """Whether the tensors are part of a copy, which is kept up to date while the rest is fetched."""
        return self._healer.followed is not None

    @property
    def is_at_bound(self) -> bool:
        """Whether the last commit has completed a job that is bounded by tokens or epochs."""
        rules = self._context.rules
        ledger = self.state.ledger
        if ledger is None or not rules.data_spec.is_bounded:
            return False
        return ledger.commit.step >= ledger.commit.end_step(rules.total_steps)

    # What the trainer calls, in order

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """Wrap the training loop. After an error, the state is kept until it is known to be safe."""
        try:
            yield
        except BaseException as error:
            if not self._threads:  # There is no state yet, and no thread that could hear of the end.
                raise
            if not self._has_noticed_end.is_set():
                self._crash(error, self._feed.at_stake)
                traceback.print_exception(error)
                self._link.report_activity("wait", self._trainer.step)
                self._busy.release()
                self._notice_end(self._end.result())
            self.leave()
            raise

    def start(self) -> None:
        """Join the job. Return once the replica has a slot and a state, or has ended."""
        context = self._context
        is_required = bool(self._settings.enable_memory_copies)
        self.copies.start(self._checkpointer.plan_spill, is_required=is_required)
        context.on_ready(self)
        self._link.report_activity("wait", 0)
        if self._ranks.size > 1:
            relay = self._ranks.from_first(lambda: self._link.open_relay(context.host, context.token))
            if self._ranks.rank != 0:
                self._link.pulse_through(relay, context.token, self._ranks.rank)
        self._ranks.gather(None)
        background.on_failure = self._on_thread_failed
        self._threads = [
            vital_in_background(
                "collectives", lambda: self._driver.collective_queue.serve(self._sync.advance)
            ),
            vital_in_background("signals", lambda: self._driver.signal_queue.serve(self._on_signal)),
        ]
        self._driver.start()
        self._serve()

    def should_continue(self) -> bool:
        """Call this between steps, after any validation. It may save, heal or close the job."""
        if self._train is None:
            self._serve()
        return self.ending is None

    def before_step(self, *, wants_end: bool = False) -> int:
        """Read the step's data. Return the number of passes that it fills, which may be none."""
        step = self._trainer.step
        ledger = self.state.ledger
        skips = self.train.skips
        workers = self.train.workers
        if ledger is not None and workers is not None:
            commit = data_plan.share_among(ledger.commit, workers.slots, self._context.rules)
            ledger = replace(ledger, commit=commit)
        self._progress.time_last_step(self._link.last_step_seconds)
        self._progress.follow_bound(self.base, step - 1)
        takes_data = not self.is_joining and not wants_end
        data = self._feed.plan_step(ledger, skips) if ledger and takes_data else ()
        # A step with no data takes no time, and would make the others' steps look slow.
        self._link.report_activity("compute", step, is_timed=bool(data))
        if self.step_sync is not None:
            self.step_sync.begin_step(self.train)
        num_passes = 0
        if takes_data:
            self._report_step(data)
            num_passes = self._feed.read_step()
            self._link.report_load(self._progress.load)
            if self._feed.at_stake != data:
                self._report_step(self._feed.at_stake)
        self.num_passes = num_passes
        self.is_idle = num_passes == 0
        if not self.is_idle:
            self._progress.count_step()
        self._context.fault_point("compute", step)
        return num_passes

    def skip_idle_step(self, *, wants_end: bool = False) -> bool:
        """Return True if the step has no data, and the replica has gone on to the next commit without it."""
        if not self.is_idle or self.is_joining:
            return False
        return self._method.skip_idle_step(self, wants_end=wants_end)

    def before_last_pass(self) -> None:
        """Call this when the step's batches are read, and the next backward pass completes its gradients."""
        if self.step_sync is not None:
            self.step_sync.begin_overlap(self.num_passes)

    def after_last_pass(self) -> bool:
        """Call this before clipping. If it returns True, call `before_update`."""
        return self._method.after_last_pass(self)

    def agree_on_norm(self, norm: torch.Tensor) -> bool:
        """Put the job's norm in place of the one that is about to clip. Return as `before_update` does."""
        if self.step_sync is None or not self.step_sync.note_norm(norm):
            return True
        if not self.before_update():
            return False
        norm.fill_(self.step_sync.agreed_norm or 0.0)
        return True

    def before_update(self) -> bool:
        """If this returns True, step the optimizer and call `after_step`. It may be called again."""
        return self._method.before_update(self)

    def after_step(self) -> None:
        """Call this after the optimizer's step. It may offer an update, or wait for a commit."""
        self._feed.at_stake = ()
        self._method.after_step(self)
        self.copies.after_step()

    def leave(self) -> None:
        """Call this after the training loop, which may still validate and log once the replica has ended."""
        self._context.on_end(self._end.result(), self._committed_step)

    def close(self) -> None:
        """Close the group and the servers. This also runs after an error, so it waits for nobody."""
        self.collectives.abort_groups()
        self._server.close()
        self._driver.close()

    def _report_step(self, data: Spans) -> None:
        if self._ranks.rank == 0 and data:
            self._link.report_step(self._trainer.step, data[0].start, data)

    # What the sync method calls. `ReplicaControl` describes these.

    @property
    def step(self) -> int:
        return self._trainer.step

    @property
    def train(self) -> fx.Train:
        assert self._train is not None
        return self._train

    @property
    def has_offered(self) -> bool:
        return self._sync.has_offered(self.train)

    def begin_training(self, train: fx.Train) -> None:
        self._train = train
        self._donor.clear_update_offered()

    def go_to_step(self, step: int) -> None:
        self._trainer.go_to_step(step)

    def is_hurried(self) -> bool:
        # Rank 0 alone decides, because ranks that took different numbers of steps would deadlock.
        if not self._context.rules.has_uneven_rounds:
            return False
        return self._ranks.from_first(lambda: self._driver.is_hurried(self.train.task))

    def may_train_on(self) -> bool:
        return self._trainer.step < self._last_spare_step and self._driver.trainer_queue.is_empty()

    def offer_update(self, train: fx.Train, *, wants_end: bool = False) -> None:
        self._sync.advance(OfferUpdate(train, wants_end))

    def wait_for_commit(self) -> None:
        self._serve(until_commit=True)

    def skip_to_commit(self) -> None:
        # The trainer has counted the step that it is not going to take.
        self._trainer.go_to_step(max(self.train.sync.step, self._trainer.step - 1))
        self.wait_for_commit()

    def report_no_data(self) -> None:
        self._driver.post(ev.DataRanOut(self.train.task))

    def begin_sum(self) -> bool:
        assert self.step_sync is not None
        self.offer_update(self.train)
        self._serve()
        while self.step_sync.has_queued_sum and self.step_sync.has_failed:
            self.step_sync.settle()
            self._serve()
        if not self.step_sync.has_queued_sum:
            self.step_sync.rewind()
        return self.step_sync.has_queued_sum

    def await_sum(self) -> Commit | None:
        assert self.step_sync is not None
        while self.step_sync.has_queued_sum:  # A joiner takes part in each try, with no step in between.
            self.step_sync.settle()
            self._serve()
        unfinished = self._sync.unfinished
        if unfinished is None:
            self.step_sync.rewind()
        return None if unfinished is None else unfinished.commit

    def skip_optimizer_step(self) -> None:
        self.state.skip_optimizer_step()

    def finish_commit(self) -> None:
        self._sync.advance(FinishCommit())

    # The training thread's effects

    def _serve(self, *, until_commit: bool = False) -> None:
        """Carry out effects until one of them sends the trainer back to its work.

        With `until_commit`, also return after a commit, and while the trainer may train past a late one.
        """
        with self._sync.blocking_trainer():
            interrupted = self._train
            self._train = None
            self._last_spare_step = 0
            while not self._has_work_for_trainer():
                effect = self._await_effect()
                if isinstance(effect, fx.Reduce) and self.step_sync is not None:
                    self.step_sync.queue_sum(effect)
                    continue
                if isinstance(effect, fx.Reduce | fx.Confirm):
                    self._sync.advance(effect)
                    continue
                self._last_spare_step = 0
                self._carry_out(effect)
                if until_commit and isinstance(effect, fx.Apply):
                    break
                if not isinstance(effect, fx.TrainOn):
                    interrupted = None  # Any other effect ends the order that the trainer had.
                elif until_commit and interrupted is not None and self.may_train_on():
                    self._train = interrupted
                    self._sync.note_training_on()
        if self.step_sync is not None and not self.step_sync.has_queued_sum and self.ending is None:
            # The optimizer and the user's own code come next. They are in no step's time, but can hang.
            self._link.report_untimed_work(self._trainer.step, self._settings.collective_timeout_seconds)

    def _has_work_for_trainer(self) -> bool:
        """Return whether the trainer is to take a step, to step its optimizer, or to leave its loop."""
        if self.step_sync is not None and self.step_sync.has_queued_sum:
            return True
        return self._train is not None or self._sync.unfinished is not None or self.ending is not None

    def _await_effect(self) -> fx.TrainerEffect | fx.Reduce | fx.Confirm:
        self._busy.release()
        try:
            with profiler_span("ft::sync::wait"):
                effect = self._driver.trainer_queue.take()
        finally:
            self._busy.acquire()
        assert effect is not None
        return effect

    def _carry_out(self, effect: fx.TrainerEffect) -> None:
        post = self._driver.post
        match effect:
            case fx.BecomeMember(member):
                self._link.set_member(member)
                self._progress.slot = member.slot
            case fx.OpenEpoch():
                post(self._open_epoch(effect))
            case fx.FetchState():
                self._drop_passes()
                self.copies.start_afresh()
                post(self._healer.heal(effect, lambda: self.collectives.is_cancelled(effect.task)))
            case fx.Train(is_joining=True):
                self._method.join(self, effect)
            case fx.Train():
                self.begin_training(effect)
            case fx.GatherBallots():
                assert self.step_sync is not None
                self.step_sync.gather_ballots(effect)
            case fx.ReduceAndConfirm():
                assert self.step_sync is not None
                self.step_sync.queue_sum(effect)
            case fx.TrainOn(last_step):
                self._last_spare_step = last_step
            case fx.Apply():
                self._sync.advance(effect)
            case fx.RewindToCommit():
                self._rewind(effect)
            case fx.Check(task):
                self._check_state(task)
            case fx.TakeCopy():
                with self._doing("save"):
                    self.copies.take(effect.commit, is_urgent=effect.is_urgent)
            case fx.Snapshot():
                with self._doing("save"):
                    self._checkpointer.snapshot(effect.commit, self.copies.hold)
            case fx.SaveLast():
                with self._doing("save"):
                    post(self._checkpointer.save_last(effect))
            case fx.HelpSave():
                with self._doing("save"):
                    self._checkpointer.help_save(effect)
            case fx.End():
                self._notice_end(effect)
                self._raise_if_failed(effect)
            case _:
                assert_never(effect)

    def _open_epoch(self, effect: fx.OpenEpoch) -> ev.EpochOpened:
        self.copies.start_afresh()
        with self._doing("seek"):
            opened = self._checkpointer.open_epoch(effect, self._copy_loader.load)
        if opened.commit and effect.start.memory:
            self.copies.keep(effect.start.memory)
        if effect.start.copy is None:
            self.state.record_checksums()
        self._donor.offer_if_whole()
        self._healer.reset()
        speaks_for_job = self._ranks.rank == 0 and self._link.member == effect.start.members[0]
        if opened.commit and speaks_for_job and not effect.start.memory:  # This launch has said it before.
            for event in self._method.describe(self._settings, self._context.rules, opened.commit):
                self._link.emit(event)
        return opened

    def _drop_passes(self) -> None:
        if self.step_sync is not None:
            self.step_sync.rewind()

    def _rewind(self, effect: fx.RewindToCommit) -> None:
        """Drop all work since the last commit, and go back in the data."""
        self._drop_passes()
        ledger = self.state.ledger
        if ledger is None:
            return
        self.state.before_change(True)
        if effect.clears_optimizer:
            self.state.inner.clear()
        self.state.restore_committed_weights()
        with self._doing("seek"):
            self._progress.return_to(ledger)

    def _check_state(self, task: int) -> None:
        """Make sure that the state has digests, and still matches them."""
        state = self.state
        ledger = state.ledger
        if ledger is None:
            return
        is_intact = self._ranks.all(state.is_intact(state.parts))
        if is_intact and ledger.commit.digest is None:  # A joiner would trust a corrupt state's digest.
            ledger = with_digests(replace(ledger, digests={}), state.parts, self._ranks)
            state.adopt_ledger(ledger)
        self._driver.post(ev.Checked(task, ledger.commit.digest or "", is_intact))

    @contextlib.contextmanager
    def _doing(self, activity: Activity, then: Activity = "wait") -> Iterator[None]:
        """Tell the watchdog what the block does, so that it is timed as that."""
        self._link.report_activity(activity, self._trainer.step)
        yield
        self._link.report_activity(then, self._trainer.step)

    # The `signals` thread's effects

    def _on_signal(self, signal: fx.SignalEffect | fx.End) -> None:
        match signal:
            case fx.Cancel(task):
                self.collectives.cancel(task)
            case fx.PublishDecision(is_confirmed):
                self._checkpointer.decide(is_confirmed)
            case fx.Rescue():
                has_raised = self._error is not None
                self._in_turn("rescue", lambda: self._checkpointer.rescue(signal, has_raised))
            case fx.Examine():
                self._in_turn("examine", lambda: self._checkpointer.examine(signal))
            case fx.End():
                self._on_end_signalled(signal)
            case _:
                assert_never(signal)

    def _in_turn(self, name: str, work: Callable[[], ev.ReplicaEvent]) -> None:
        """Do the work on a thread of its own, after the last such work. All ranks then keep one order."""
        earlier = self._last_in_turn

        def run() -> None:
            wait(earlier)
            self._driver.post(work())

        self._last_in_turn = [vital_in_background(name, run)]

    # Failing and ending

    def _on_thread_failed(self, name: str, error: BaseException) -> None:
        self._crash(error, ())
        if name == "signals":  # No word of the end can reach this rank any more.
            self._on_end_signalled(fx.End("failed", failures.describe(error, "")))

    def _crash(self, error: BaseException, data: Spans) -> None:
        """Report the error. The protocol then decides whether this copy must be saved before it ends."""
        self._error = self._error or error
        failure = failures.describe(error, self._trainer.checkpointing.run_dir, self._trainer.step, data)
        self._link.report_failure(failure)
        self._driver.post(ev.Crashed(failure))

    def _on_end_signalled(self, end: fx.End) -> None:
        """Let the training thread know of the end, and end the rank without it if it is stuck."""
        if self._end.done():
            return
        self._end.set_result(end)
        if end.failure is not None and not self._has_noticed_end.wait(_NOTICE_END_SECONDS):
            self._context.on_end(end, self._committed_step)

    def _notice_end(self, end: fx.End) -> None:
        self._has_noticed_end.set()
        self.ending = end.ending
        if end.failure is None:
            self._checkpointer.close()
            for thread in self._threads:  # Their process groups may be destroyed next.
                thread.result()

    def _raise_if_failed(self, end: fx.End) -> None:
        if end.ending != "failed":
            return
        if self._error is not None:
            raise self._error
        if end.failure is None:
            raise FatalError("The job has failed; its events have the cause.")
        if end.failure.cause == "refused":
            raise ConfigError(end.failure.detail)
        raise FatalError(end.failure.detail)

    @property
    def _committed_step(self) -> int:
        ledger = self.state.ledger
        return ledger.commit.step if ledger else 0
