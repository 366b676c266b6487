"""The step protocol between a training framework and its replica. A new framework plugs in here.

A framework keeps its own model, optimizer and loop. To become fault-tolerant it does two things:

- It implements `TrainerAdapter` (`ft/replica/interfaces.py`), through which the replica sets the step and
  the learning rate, and saves and loads the framework's state.
- It drives a `Session`, which is all that an adapter sees of the replica.

`titan/trainer.py` does so for TorchTitan. `pytorch/steps.py` does so for scripts, and `loop.Run` and the
Hugging Face mixin stand on that.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from msgspec.structs import replace
from torch.optim.lr_scheduler import LRScheduler

from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.ft.methods.base import method_of
from torchtitan_monarch.ft.profiling import profiler_span
from torchtitan_monarch.ft.protocol import data_plan
from torchtitan_monarch.ft.protocol.assignments import DataSpec
from torchtitan_monarch.ft.protocol.ledger import Commit
from torchtitan_monarch.ft.protocol.messages import Ending
from torchtitan_monarch.ft.protocol.spans import ENDLESS, Spans
from torchtitan_monarch.ft.ranks import Ranks
from torchtitan_monarch.ft.replica import held_out
from torchtitan_monarch.ft.replica.feed import Feed
from torchtitan_monarch.ft.replica.interfaces import RankContext, TrainerAdapter
from torchtitan_monarch.ft.replica.optimizer_gate import OptimizerGate
from torchtitan_monarch.ft.replica.readers import Batch, Cutter, LoaderCache, StatefulLoader
from torchtitan_monarch.ft.replica.runtime import ReplicaRuntime
from torchtitan_monarch.ft.roster.link.wire import Score, ValidationId
from torchtitan_monarch.ft.state.averages import WeightAverages
from torchtitan_monarch.ft.state.backward import Backward
from torchtitan_monarch.ft.state.cursor import Position
from torchtitan_monarch.ft.state.extras import Extras


class StepDropped(Exception):
    """Unwinds a framework's own step when the session has said that the optimizer must not step."""


class Session:
    """Runs a framework's training loop as one rank of a replica.

    A replica syncs, heals and saves between the phases of a step, and a heal or a rollback can move the
    step either way. So the framework asks the session whether to go on, what to read and whether to update.
    The calls are the same for every sync method. Every rank makes them in this order, on its training thread:

        # The model and the optimizer are built, and the replica's ranks have their process group.
        session = Session(context, settings)
        session.allow_overlap(trained_weights)       # Optional.
        session.plan(data_spec, total_steps)
        feed = session.open_feed(build_loader, sample_batch)
        warm_up()                                    # With `before_last_pass` and `reduce`, as below.
        session.attach(MyAdapter(feed), schedulers)

        with session.guard():
            session.join()                           # Waits for a slot, and restores or heals.
            while session.should_continue():         # May commit, save or heal.
                adapter.step += 1
                num_passes = session.begin_step()
                if num_passes is None:
                    continue
                totals = session.job_totals(token_counts)    # Optional: the loss's denominators.
                for number in range(num_passes):     # With 0, `reduce` brings the others' gradients.
                    loss = model(session.next_batch())
                    if number == num_passes - 1:
                        session.before_last_pass()
                    loss.backward()
                if session.reduce():
                    clip_and_step_optimizer()
                    session.end_step()               # May offer an update, or wait for a commit.
                if wants_to_validate and session.has_whole_copy:
                    with session.validation(adapter.step):
                        validate()

        session.leave()
        session.close()

    A profile shows the phases as `ft::step::wait`, `read`, `skip_if_idle`, `before_last_pass`, `reduce`,
    `agree_on_norm`, `before_update`, `end` and `validate`. A sync, a save and a heal have spans inside those.
    """

    def __init__(
        self, context: RankContext, settings: FaultToleranceConfig, *, may_bypass_optimizer: bool = False
    ) -> None:
        """Set `may_bypass_optimizer` if the user's code may move weights by itself, or leave out a step.

        The replica otherwise learns all that it needs from hooks on the optimizer.
        """
        self.ranks = Ranks()
        """The replica's ranks, for small agreements on the training thread."""

        self.extras = Extras()
        """A framework may add small values here, which a replica gets back with a memory copy."""

        self._context = context
        self._settings = settings
        self._may_bypass_optimizer = may_bypass_optimizer
        self._backward: Backward | None = None
        self._replica: ReplicaRuntime | None = None
        self._gate: OptimizerGate | None = None
        self._wants_end = False
        self.extras.keep("request to end the job", lambda: self._wants_end, self.request_end)
        self.is_step_unfinished = False
        """A step has begun and has not come to `end_step`. Between two steps, the sync has dropped it."""

        self._has_begun_last_pass = False
        self._tokens_before_step = 0

    # Before training

    def allow_overlap(self, weights: Iterable[torch.Tensor]) -> None:
        """Let the sync method send each gradient as soon as it is complete. The warm-up shows their order.

        Call this only if each backward pass runs its hooks, and nothing changes the gradients after the pass.
        """
        self._backward = method_of(self._settings).watch_backward(
            weights, self._settings, backend=self._context.backend, num_ranks=self.ranks.size
        )

    def plan(self, data_spec: DataSpec, total_steps: int | None) -> None:
        """Give the job's rules the shape of the data, and the length unless the data bounds the job."""
        last_step = ENDLESS if data_spec.is_bounded else total_steps
        rules = replace(self._context.rules, total_steps=last_step)
        self._context.rules = data_plan.with_data(
            rules, data_spec, self._settings.enable_constant_global_batch
        )

    def open_feed(
        self,
        build_loader: Callable[[int, int], StatefulLoader],
        sample: Batch,
        *,
        first_row: int = 0,
        is_endless: bool = True,
        cutter: Cutter | None = None,
    ) -> Feed:
        """Make the feed that reads this replica's share of the data, for `TrainerAdapter.feed`.

        `build_loader` takes a shard and the number of shards. `sample` gives the shape of a batch, and
        `first_row` is where this rank's rows begin in a batch of the whole replica. All replicas must have
        the same random state at this call, since a loader may draw its order from it. Without a `cutter`,
        replicas share a step in whole passes.
        """
        data_spec = self._context.rules.data_spec
        loaders = LoaderCache(build_loader, data_spec, first_row)
        self._feed = Feed(loaders, data_spec, self.ranks, sample, is_endless=is_endless, cutter=cutter)
        return self._feed

    def attach(self, adapter: TrainerAdapter, schedulers: Sequence[LRScheduler]) -> None:
        """End the warm-up, and build the replica around the framework. This needs no slot yet."""
        adapter.backward = self._backward
        self._adapter = adapter
        self._replica = ReplicaRuntime(adapter, self._settings, self._context, schedulers, self.extras)

    def keep_averages(self, averages: WeightAverages) -> None:
        """Have moving averages of the weights healed and saved. Update them inside `optimizer_step`."""
        averages.restart()  # The warm-up has moved them.
        self._attached.state.inner.averages = averages

    def read_rates_from(self, rates: Callable[[], Sequence[float]]) -> None:
        """Give the rate of each of the optimizers' groups, if the groups have theirs on the device."""
        self._attached.state.inner.rates = rates

    # The loop

    def guard(self) -> contextlib.AbstractContextManager[None]:
        """Wrap the training loop. After an error the replica keeps its state until a copy is safe."""
        return self._attached.guard()

    def guard_optimizers(self) -> contextlib.AbstractContextManager[object]:
        """Wrap a user's own loop, to refuse any new optimizer whose state could not be healed."""
        return self._attached.state.method.guard_optimizers()

    def join(self) -> None:
        """Return once the replica has a slot and a state, or has ended."""
        self._attached.start()

    def should_continue(self) -> bool:
        """Say whether there is another step. Call this after any validation: it may commit, save or heal."""
        with profiler_span("ft::step::wait"):
            return self._attached.should_continue()

    def request_end(self, wants_end: bool = True) -> None:
        """Have the whole job complete at its next commit. The loop must go on until it is told to stop."""
        self._wants_end = wants_end

    def begin_step(self) -> int | None:
        """Read the step's data, once the framework has raised its step. Return the number of passes.

        With 0 this replica has no data or is joining, but it takes the step on the others' gradients.
        With None there is no step to take: the replica has waited for the next commit instead.
        """
        replica = self._attached
        self.is_step_unfinished = False
        with profiler_span("ft::step::read"):
            num_passes = replica.before_step(wants_end=self._wants_end)
        with profiler_span("ft::step::skip_if_idle"):
            if replica.skip_idle_step(wants_end=self._wants_end):
                return None
        self._tokens_before_step = self._feed.position.tokens
        self._has_begun_last_pass = False
        self.is_step_unfinished = True
        return num_passes

    def next_batch(self) -> Batch:
        return next(self._feed)

    def count_step_as(self, num_tokens: int) -> None:
        """Weigh the step by these tokens, in place of its batches' labels. Call this before the last pass."""
        tokens = self._tokens_before_step + num_tokens
        self._feed.position = dataclasses.replace(self._feed.position, tokens=tokens)

    def job_totals(self, counts: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        """Return the denominators for the step's losses, given the whole replica's counts of tokens.

        Call this before the passes, with the loss's own count first. In exact mode the result has the job's
        totals, so the gradients need only be added up. A framework that does not call this must make its
        loss the mean over its own tokens. It raises `StepDropped` if a peer is lost.
        """
        replica = self._replica
        if replica is None or replica.step_sync is None:
            return counts
        if not replica.step_sync.has_peers:  # Reading the counts would only wait for the device.
            replica.step_sync.count((), replica.num_passes)
            return counts
        flat = torch.cat([each.reshape(-1) for each in counts])
        own = [0] * len(flat) if replica.is_idle else flat.tolist()
        totals = replica.step_sync.count(own, replica.num_passes)
        if totals is None:
            replica.after_last_pass()
            raise StepDropped
        pieces = flat.new_tensor(totals).split([each.numel() for each in counts])
        return [piece.view_as(each) for piece, each in zip(pieces, counts, strict=True)]

    def before_pass(self) -> None:
        """Say that the step's batches are read and counted, in a framework that does not call `job_totals`.

        This is optional. The wait for the other replicas' counts then comes before the passes, not in them.
        """
        replica = self._replica
        if replica is not None and replica.step_sync is not None:
            replica.step_sync.count_for_own_mean(replica.num_passes)

    def sum_over_workers(self, tensor: torch.Tensor) -> bool:
        """Sum a small tensor in place over the replicas, in the middle of a pass. Return whether it was done.

        That needs exact mode, `job_totals`, and the same number of passes on every replica. It must not run
        inside a CUDA graph. If it fails, `reduce` drops the step.
        """
        step_sync = self._replica.step_sync if self._replica else None
        return step_sync is not None and step_sync.sum_over_workers(tensor)

    def before_last_pass(self) -> None:
        """Say that the step's batches are read, and that the next backward pass completes its gradients."""
        if self._replica is None:
            if self._backward is not None:
                self._backward.learn()
        elif not self._has_begun_last_pass:
            self._has_begun_last_pass = True
            with profiler_span("ft::step::before_last_pass"):
                self._replica.before_last_pass()

    def reduce(self, *, defers: bool = False) -> bool:
        """Sum the gradients across replicas, if the sync method does. Return whether to update.

        Call this after the last backward pass, before clipping, and outside any CUDA graph. If it returns
        False, the sync did not admit the step: leave out the optimizer and `end_step`. The same step may
        then come again.

        With `defers` the sum is only queued on the device, and the host does not wait for it. The framework
        then calls `agree_on_norm` as it clips, and `before_update` ahead of the optimizer and its hooks.
        """
        replica = self._replica
        if replica is None:
            if self._backward is not None:
                self._backward.stop()
            return True
        self.before_last_pass()  # A step with no passes has not called it.
        with profiler_span("ft::step::reduce"):
            if self._may_bypass_optimizer:
                replica.state.notice_changes()
                replica.state.before_change(False)
            return replica.after_last_pass() and (defers or replica.before_update())

    def agree_on_norm(self, norm: torch.Tensor) -> None:
        """Take the norm of all the replica's gradients, and replace it in place with one that all clip by.

        This spares the replica a pass over the gradients of its own. It may raise `StepDropped`.
        """
        if self._replica is not None:
            with profiler_span("ft::step::agree_on_norm"):
                if not self._replica.agree_on_norm(norm):
                    raise StepDropped

    def before_update(self) -> None:
        """Wait until a deferred sum may be applied, or raise `StepDropped`. Later calls do nothing."""
        step_sync = self._replica.step_sync if self._replica else None
        if step_sync is None or not step_sync.has_queued_sum or (self._gate and self._gate.is_queueing):
            return
        if not self._may_update():
            raise StepDropped

    def allow_gate(self) -> None:
        """Let `step_optimizers` queue a fused Adam early. Call it after `attach`, if the gate `fits`."""
        self._gate = OptimizerGate(self._attached.state, self._adapter.optimizers)

    def step_optimizers(self, step: Callable[[], object], *, may_gate: bool) -> None:
        """Call `before_update`, and then `step`. Do so inside `optimizer_step`.

        With `may_gate`, `step` does nothing but step the optimizers, and may be called early, or twice.
        """
        step_sync = self._attached.step_sync
        gate = self._gate
        if may_gate and gate and step_sync and step_sync.is_ahead_of_device and gate.is_ready():
            if not gate.step(step, self._may_update):
                raise StepDropped
        else:
            self.before_update()
            step()

    def _may_update(self) -> bool:
        with profiler_span("ft::step::before_update"):
            return self._attached.before_update()

    def optimizer_step(self, *, is_replayed: bool = False) -> contextlib.AbstractContextManager[None]:
        """Wrap the optimizers' step, if more state changes with it, or if a CUDA graph replays it."""
        return self._attached.state.inner.framework_step(is_replayed=is_replayed)

    def end_step(self) -> None:
        """Say that the optimizer has stepped. The replica offers an update or commits, if either is due."""
        replica = self._attached
        self.is_step_unfinished = False
        with profiler_span("ft::step::end"):
            if self._may_bypass_optimizer:
                replica.state.skip_optimizer_step()  # This does nothing if the optimizer has stepped.
            replica.after_step()

    @contextlib.contextmanager
    def validation(self, step: int | None) -> Iterator[None]:
        """Put the last commit's weights in the model for a while, so that all replicas score the same.

        The watchdog is told that the replica validates at `step`. Pass None once training is over.
        """
        if step is not None:
            self._context.link.report_activity("validate", step)
        with profiler_span("ft::step::validate"), self._attached.state.global_weights():
            yield

    def score_with_peers(self, step: int, dataset: int, score: Callable[[int, int], Score]) -> Score | None:
        """Inside `validation`, share the held-out data with the other replicas, and return the job's sum.

        `score` takes a share's number and the number of shares, and is called for any that this replica is
        dealt. `dataset` numbers the calls of one step. With None, this replica has nothing to report.
        """
        num_shares = self._settings.num_replicas
        validation = ValidationId(self.last_commit.id, step, dataset, num_shares)
        link = self._context.link
        return held_out.score_with_peers(link, self.ranks, validation, lambda share: score(share, num_shares))

    # After training

    def leave(self) -> None:
        """Tell the launcher how the replica has ended, once the framework has done its last logging."""
        self._attached.leave()

    def close(self) -> None:
        """Release the replica's sockets and groups. This waits for nobody, so it is safe after an error."""
        if self._replica is not None:
            self._replica.close()

    def load_final_weights(self) -> None:
        """Leave the last commit's weights in the model, for code that runs after training."""
        self._attached.state.restore_committed_weights()

    # What a framework may ask

    @property
    def is_attached(self) -> bool:
        """Whether the warm-up is over."""
        return self._replica is not None

    @property
    def slot(self) -> int:
        return self._attached.slot

    @property
    def ending(self) -> Ending | None:
        """How the replica has ended, or None while it trains."""
        return self._attached.ending

    @property
    def is_idle(self) -> bool:
        """Whether the step under way has no data of its own."""
        return self._replica is not None and self._replica.is_idle

    @property
    def is_step_shared(self) -> bool:
        """Whether another replica takes the step under way, in exact mode. A joiner shows after `reduce`."""
        step_sync = self._attached.step_sync
        return step_sync is not None and step_sync.is_sum_shared

    @property
    def has_whole_copy(self) -> bool:
        """Whether the weights can be scored, which they cannot be while the replica is still healing."""
        return not (self._attached.is_joining or self._attached.is_following)

    @property
    def is_at_bound(self) -> bool:
        """Whether the last commit has completed a job that is bounded by tokens or epochs."""
        return self._attached.is_at_bound

    @property
    def last_commit(self) -> Commit:
        """The commit that the step under way goes on from."""
        return self._attached.base

    @property
    def last_step(self) -> int:
        """The step at which the job is now expected to end."""
        return self.last_commit.end_step(self._context.rules.total_steps)

    @property
    def learning_rate(self) -> float:
        return self._attached.state.inner.lr

    @property
    def position(self) -> Position:
        """How much data this slot has been fed."""
        return self._feed.position

    @property
    def read_seconds(self) -> float:
        """How long `begin_step` has taken to read the data of the step under way."""
        return self._feed.read_seconds

    @property
    def tokens_seen_by_job(self) -> int:
        """The tokens, masked or not, that the whole job has had by the end of the step under way."""
        return data_plan.tokens_seen(self.last_commit, self._adapter.step, self._context.rules.data_spec)

    def count_step_tokens(self) -> int:
        """Return the labels that count in this replica's step. Every rank calls this."""
        own = self._feed.position.tokens - self._tokens_before_step
        return sum(self.ranks.gather(own)) // (self.ranks.size // self._adapter.dp_degree)

    def unread_data(self) -> Spans:
        """Return the data that this replica is likely to read next, for a loader to read ahead."""
        return self._feed.upcoming()

    @property
    def _attached(self) -> ReplicaRuntime:
        assert self._replica is not None, "Session.attach comes first"
        return self._replica
