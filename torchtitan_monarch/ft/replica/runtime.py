"""A replica as its trainer sees it. Every rank has one, and calls the same methods in the same order."""

import contextlib
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait

from torch.optim.lr_scheduler import LRScheduler

from torchtitan_monarch import background
from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.errors import ConfigError, FatalError
from torchtitan_monarch.ft.checkpoint.service import Checkpoints
from torchtitan_monarch.ft.lighthouse import Lighthouse
from torchtitan_monarch.ft.methods.shared_state import SharedState
from torchtitan_monarch.ft.protocol.ledger import Commit
from torchtitan_monarch.ft.protocol.messages import Addresses, Ending, Failure
from torchtitan_monarch.ft.protocol.replica import effects as fx
from torchtitan_monarch.ft.protocol.replica import events as ev
from torchtitan_monarch.ft.protocol.replica import state as machine_state
from torchtitan_monarch.ft.protocol.spans import Spans
from torchtitan_monarch.ft.protocol.watchdog import Activity
from torchtitan_monarch.ft.replica import failures
from torchtitan_monarch.ft.replica.advice import describe_rule
from torchtitan_monarch.ft.replica.collectives import Collectives
from torchtitan_monarch.ft.replica.donor import DonorState
from torchtitan_monarch.ft.replica.driver import Driver
from torchtitan_monarch.ft.replica.healing import Healer
from torchtitan_monarch.ft.replica.interfaces import RankContext, TrainerAdapter
from torchtitan_monarch.ft.replica.lanes import BroadcastQueue
from torchtitan_monarch.ft.replica.progress import Progress
from torchtitan_monarch.ft.replica.rendezvous import open_store
from torchtitan_monarch.ft.replica.sync import SyncRunner
from torchtitan_monarch.ft.state import tensors
from torchtitan_monarch.ft.threads import vital_in_background
from torchtitan_monarch.transport import open_server

# After this long, a trainer that has not noticed the replica's abnormal end is taken to be stuck.
_NOTICE_END_SECONDS = 3.0


class ReplicaRuntime:
    def __init__(
        self,
        trainer: TrainerAdapter,
        settings: FaultToleranceConfig,
        context: RankContext,
        schedulers: Sequence[LRScheduler],
    ) -> None:
        """Does all that needs no slot, so that a standby has done it already."""
        self._trainer, self._settings, self._context, self._link = trainer, settings, context, context.link
        self._chores: BroadcastQueue[fx.TrainerEffect | fx.CollectiveEffect] = BroadcastQueue()
        self._collective_lane: BroadcastQueue[fx.CollectiveEffect] = BroadcastQueue()
        self._signals: BroadcastQueue[fx.SignalEffect | fx.End] = BroadcastQueue()
        self._ranks = self._chores.ranks
        self._busy = threading.Lock()
        """The training thread holds it, except while it waits for a chore or for its end."""

        self._busy.acquire()
        state = self.state = SharedState(
            trainer.model_parts,
            trainer.optimizers,
            trainer.device,
            settings,
            trainer.canonical_name,
            trainer.backward.order if trainer.backward else (),
            trainer.routers,
            schedulers,
            lambda: trainer.step,
        )
        state.inner.clear()  # Of what the warm-up steps left.
        state.warm_up()
        self._progress = Progress(trainer, state.inner, len(state.fragments), context.rules.data_spec)
        self._feed = trainer.feed
        self._feed.seeking = lambda is_in_step: self._doing("seek", "compute" if is_in_step else "wait")
        self._donor = DonorState(state, lambda: context.fault_point("donate", trainer.step))
        self._server = open_server(
            self._donor, host=context.host, token=context.token, device=state.device, settings=settings
        )
        self.collectives = Collectives(
            context,
            state,
            self._donor,
            self._post,
            settings.collective_timeout_seconds,
        )
        self._syncs = SyncRunner(
            context,
            trainer,
            state,
            self._progress,
            self.collectives,
            self._ranks,
            self._post,
            vital_in_background,
        )
        self._checkpoints = Checkpoints(
            context, trainer, state, self._progress, settings, self._post, self._busy
        )
        self._driver = self._new_driver(tuple(self._ranks.gather(self._server.address)))
        self._threads: list[Future[None]] = []
        self._last_turn: list[Future[None]] = []
        self._train: fx.Train | None = None
        self._last_spare_step = 0
        self._applying: fx.Apply | None = None
        self._healer = Healer(context, trainer, state, self._donor, self._ranks, settings)
        self.is_idle = False
        """The step under way has no data."""

        self._error: BaseException | None = None
        self._end: Future[fx.End] = Future()
        self._has_noticed_end = threading.Event()
        self.ending: Ending | None = None

    @property
    def slot(self) -> int:
        return self._progress.slot

    @property
    def is_joining(self) -> bool:
        """Per-step sync only: the next step takes the others' gradients and computes none."""
        return self._train is not None and self._train.is_joining

    @property
    def is_following(self) -> bool:
        """Its tensors are part of a copy, which it is keeping up to date while it fetches the rest."""
        return self._healer.followed is not None

    @property
    def is_at_bound(self) -> bool:
        """The last commit has completed a job that is bounded by tokens or epochs."""
        rules, ledger = self._context.rules, self.state.ledger
        if ledger is None or not rules.data_spec.is_bounded:
            return False
        return ledger.commit.step >= ledger.commit.end_step(rules.total_steps)

    def start(self) -> None:
        """Returns once the replica has a slot and a state, or has ended."""
        self._context.on_ready(self)
        self._link.report_activity("wait", 0)
        if self._ranks.size > 1:
            relay = self._ranks.from_first(
                lambda: self._link.open_relay(self._context.host, self._context.token)
            )
            if self._ranks.rank:
                self._link.pulse_through(relay, self._context.token, self._ranks.rank)
        self._ranks.gather(None)
        background.on_failure = self._on_thread_failed
        self._threads = [
            vital_in_background(
                "collectives", lambda: self._collective_lane.serve(self.collectives.carry_out)
            ),
            vital_in_background("signals", lambda: self._signals.serve(self._on_signal)),
        ]
        if self._driver is not None:
            self._driver.start()
        self._serve()

    def should_continue(self) -> bool:
        """Call it between steps, after any validation: it may save, heal or close the job."""
        if self._train is None:
            self._serve()
        return self.ending is None

    def before_step(self, *, wants_end: bool = False) -> int:
        """Reads the step's data. Returns the number of passes that it fills, which may be none."""
        assert self._train is not None
        step, ledger, num_passes = self._trainer.step, self.state.ledger, 0
        self._progress.follow_bound(self.base, step - 1)
        takes_data = not self.is_joining and not wants_end
        data = self._feed.plan_step(ledger, self._train.skips) if ledger and takes_data else ()
        # A step with no data takes no time, and would make the others' steps look slow.
        self._link.report_activity("compute", step, is_timed=bool(data))
        if takes_data:
            self._report_step(data)
            num_passes = self._feed.read_step()
            if self._feed.at_stake != data:
                self._report_step(self._feed.at_stake)
        self.is_idle = not num_passes
        self._progress.num_steps += not self.is_idle
        self._context.fault_point("compute", step)
        return num_passes

    def after_step(self) -> None:
        """Offer an update or wait for a commit, as the schedule says."""
        self._feed.at_stake = ()
        if self._applying is not None:
            return self._finish_commit(self._applying)
        assert self._train is not None
        sync, step = self._train.sync, self._trainer.step
        if not self._has_offered and (step >= sync.start or self._is_hurried()):
            self._syncs.offer(self._train)
            if step < sync.start:
                self._trainer.go_to_step(step := sync.step)
        if step >= sync.step and not self._may_train_on():
            self._serve(until_commit=True)

    def before_last_pass(self) -> None:
        """Per-step sync: the step's batches are read, and the next backward pass completes its gradients."""
        assert self._train is not None
        self._syncs.begin_head_start(self._train)

    def reduce_gradients(self) -> bool:
        """Per-step sync: average the gradients. If True, step the optimizer and call `after_step`."""
        assert self._train is not None
        self._feed.at_stake = ()
        self._syncs.offer(self._train)
        self._serve()
        if self._applying is not None and self._applying.commit.total_tokens == self.base.total_tokens:
            self.state.skip_optimizer_step()  # No member had data, and momentum would still move the weights.
            self._trainer.go_to_step(self._trainer.step)
            self._finish_commit(self._applying)
        return self._applying is not None

    def end_round(self, *, wants_end: bool) -> None:
        """In place of a step that has no data: go straight to the next commit."""
        assert self._train is not None
        if self.state.is_per_step:
            self._post(ev.DataRanOut(self._train.task))
        elif not self._has_offered:
            self._syncs.offer(self._train, wants_end=wants_end)
        self._trainer.go_to_step(max(self._train.sync.step, self._trainer.step - 1))
        self._serve(until_commit=True)

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """Around the training loop. After an error the state is kept until it is known to be safe."""
        try:
            yield
        except BaseException as error:
            if not self._threads:  # It has no state yet, and no thread that could hear of the end.
                raise
            if not self._has_noticed_end.is_set():
                self._crash(error, self._feed.at_stake)
                traceback.print_exception(error)
                self._link.report_activity("wait", self._trainer.step)
                self._busy.release()
                self._notice(self._end.result())
            self.leave()
            raise

    def leave(self) -> None:
        """After the training loop, which may still validate and log once the replica has ended."""
        self._context.on_end(self._end.result(), self._committed_step)

    def close(self) -> None:
        """Also runs after an error, so it waits for nobody."""
        self.collectives.disband()
        self._server.close()
        if self._driver is not None:
            self._lighthouse.close()

    @property
    def _has_offered(self) -> bool:
        exchange = self._syncs.exchange
        return exchange is not None and self._train is not None and exchange.task == self._train.task

    def _is_hurried(self) -> bool:
        """Rank 0 alone decides, because ranks that took different numbers of steps would deadlock."""
        train, driver = self._train, self._driver
        return self._context.rules.has_uneven_rounds and self._ranks.from_first(
            lambda: train is not None and driver is not None and driver.hurried == train.task
        )

    def _may_train_on(self) -> bool:
        return self._trainer.step < self._last_spare_step and self._chores.is_empty()

    def _report_step(self, data: Spans) -> None:
        if self._ranks.rank == 0 and data:
            self._link.report_step(self._trainer.step, data[0].start, data)

    def _new_driver(self, servers: tuple[str, ...]) -> Driver | None:
        if self._ranks.rank != 0:
            return None
        store = self._store = open_store(self._context.host)
        self._lighthouse = Lighthouse(self._context.host)
        addresses = Addresses(
            state=servers, store=f"{store.host}:{store.port}", lighthouse=self._lighthouse.new_url()
        )
        state = machine_state.ReplicaState(rules=self._context.rules, addresses=addresses)
        # Two communicators of one library can deadlock unless all ranks use them in one order. So the
        # thread that runs the replica's own collectives then runs those between replicas too.
        own_backend = "gloo" if self.state.device.type == "cpu" else "nccl"
        in_order = self._ranks.size > 1 and self._context.backend == own_backend
        lanes = self._chores, self._collective_lane, self._signals
        return Driver(state, self._link, self._context.token, *lanes, reduces_between_steps=in_order)

    def _post(self, event: ev.ReplicaEvent) -> None:
        if self._driver is not None:
            self._driver.post(event)

    def _on_thread_failed(self, name: str, error: BaseException) -> None:
        self._crash(error, ())
        if name == "signals":  # No word of the end can reach this rank any more.
            self._on_signal(fx.End("failed", failures.describe(error, "")))

    def _crash(self, error: BaseException, data: Spans) -> None:
        self._error = self._error or error
        failure = failures.describe(error, self._trainer.checkpointing.run_dir, self._trainer.step, data)
        self._link.report_failure(failure)
        self._post(ev.Crashed(failure))

    def _serve(self, *, until_commit: bool = False) -> None:
        """Do chores until one of them sends the trainer back to its work."""
        exchange = self._syncs.exchange
        tensors.synchronize(self.state.device)
        self._link.report_activity("wait", self._trainer.step)
        if exchange is not None:
            exchange.blocked.start()
        train, self._train, self._last_spare_step = self._train, None, 0
        while self._train is None and self._applying is None and self.ending is None:
            self._busy.release()
            try:
                chore = self._chores.take()
            finally:
                self._busy.acquire()
            assert chore is not None
            if isinstance(chore, fx.TrainOn):
                self._last_spare_step = chore.last_step
                if exchange is not None and until_commit and self._may_train_on():
                    self._train, exchange.lr = train, self.state.inner.lr
                continue
            if isinstance(chore, fx.CollectiveEffect):
                self.collectives.carry_out(chore)
                continue
            train, self._last_spare_step = None, 0
            self._do(chore)
            if until_commit and isinstance(chore, fx.Apply):
                break
        if exchange is not None:
            exchange.blocked.stop()

    def _do(self, chore: fx.TrainerEffect) -> None:
        match chore:
            case fx.Train() if chore.is_joining and not self.state.is_per_step:
                self._syncs.offer(chore)
            case fx.Train():
                self._train = chore
                self._donor.clear_update_offered()
            case fx.Apply() if self._is_cancelled(chore):
                pass
            case fx.Apply():
                self._context.on_taking(chore.commit, self._trainer.checkpointing)
                self._donor.begin_commit()
                (self._syncs.apply_to_part if self.is_following else self._syncs.apply)(chore)
                self._applying = chore
                if not self.state.is_per_step:
                    self._finish_commit(chore)
            case fx.BecomeMember(member):
                self._link.member, self._progress.slot = member, member.slot
            case fx.Check(task):
                self._syncs.check(task)
            case fx.RewindToCommit() if self.state.ledger is not None:
                if chore.clears_optimizer:
                    self.state.inner.clear()
                self.state.weights_to_anchors()
                with self._doing("seek"):
                    self._progress.return_to(self.state.ledger)
            case fx.OpenEpoch():
                with self._doing("seek"):
                    started = self._checkpoints.begin(chore)
                if chore.start.copy is None:
                    self.state.seal()
                self._donor.offer_if_whole()
                self._healer.reset()
                if started.commit and self._ranks.rank == 0 and self._link.member == chore.start.members[0]:
                    for event in describe_rule(self._settings, self._context.rules, started.commit):
                        self._link.emit(event)
                self._post(started)
            case fx.FetchState():
                self._post(self._healer.heal(chore, lambda: self.collectives.cancelled >= chore.task))
            case fx.Snapshot():
                with self._doing("save"):
                    self._checkpoints.snapshot(chore.commit)
            case fx.SaveLast():
                with self._doing("save"):
                    self._post(self._checkpoints.save_last(chore))
            case fx.HelpSave():
                with self._doing("save"):
                    self._checkpoints.help_save(chore)
            case fx.End():
                self._notice(chore)
                self._raise_if_failed(chore.ending, chore.failure)

    @contextlib.contextmanager
    def _doing(self, activity: Activity, then: Activity = "wait") -> Iterator[None]:
        self._link.report_activity(activity, self._trainer.step)
        yield
        self._link.report_activity(then, self._trainer.step)

    def _is_cancelled(self, apply: fx.Apply) -> bool:
        """Only a commit that waits for the steps of a delay can be given up before its turn."""
        return not self.state.is_per_step and not self._ranks.all(self.collectives.cancelled < apply.task)

    def _finish_commit(self, apply: fx.Apply) -> None:
        if self.is_following:
            self._healer.follow_commit(apply.commit)
            self._applying = None
            self._donor.end_commit()
            return self._post(ev.Applied(apply.task, None))
        exchange = self._syncs.exchange
        assert exchange is not None and self.state.ledger is not None
        exchange.blocked.start()
        event = self._syncs.finish(apply)
        self._applying = None
        self._healer.reset()
        self._donor.clear_update_offered()
        self._donor.end_commit()
        if not exchange.updates:
            self._trainer.go_to_step(apply.commit.step)
        if self._context.rules.data_spec.is_bounded:  # The commit has moved the schedule.
            self._progress.follow_bound(apply.commit, apply.commit.step)
            exchange.lr = None
        if self._driver is not None:
            exchange.blocked.stop()
            lr = self.state.inner.lr if exchange.lr is None else exchange.lr
            event.lr = lr
            event.blocked_seconds = exchange.blocked.seconds
            event.quorum_seconds = self._driver.voting_seconds
            self._link.emit(event)
        self._post(ev.Applied(apply.task, self.state.ledger.commit.digest))

    def _on_signal(self, signal: fx.SignalEffect | fx.End) -> None:
        match signal:
            case fx.Cancel(task):
                self.collectives.cancelled = task
            case fx.PublishDecision(is_confirmed):
                self._checkpoints.release(is_confirmed)
            case fx.Rescue():
                has_raised = self._error is not None
                self._in_turn("rescue", lambda: self._checkpoints.rescue(signal, has_raised))
            case fx.Examine():
                self._in_turn("examine", lambda: self._checkpoints.examine(signal))
            case fx.End() if not self._end.done():
                self._end.set_result(signal)
                if signal.failure is not None and not self._has_noticed_end.wait(_NOTICE_END_SECONDS):
                    self._context.on_end(signal, self._committed_step)

    def _in_turn(self, name: str, work: Callable[[], ev.ReplicaEvent]) -> None:
        """Do the work on a thread of its own, after the last such work. All ranks then keep one order."""
        earlier = self._last_turn

        def run() -> None:
            wait(earlier)
            self._post(work())

        self._last_turn = [vital_in_background(name, run)]

    def _notice(self, end: fx.End) -> None:
        self._has_noticed_end.set()
        self.ending = end.ending
        if end.failure is None:
            self._checkpoints.close()
            for thread in self._threads:  # Their process groups may be destroyed next.
                thread.result()

    def _raise_if_failed(self, ending: Ending, failure: Failure | None) -> None:
        if ending != "failed":
            return
        if self._error is not None:
            raise self._error
        if failure is not None and failure.cause == "refused":
            raise ConfigError(failure.detail)
        raise FatalError(failure.detail if failure else "The job has failed; its events have the cause.")

    @property
    def base(self) -> Commit:
        """The commit that the step under way goes on from."""
        base = self.state.ledger.commit if self.state.ledger else self._healer.followed
        assert isinstance(base, Commit)
        return base

    @property
    def _committed_step(self) -> int:
        return self.state.ledger.commit.step if self.state.ledger else 0
