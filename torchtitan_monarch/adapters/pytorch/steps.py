"""A script's training steps: as those of a replica under `launch`, and by themselves under plain `python`.

`loop.Run` and the Hugging Face mixin both take their steps from here, as ranges of sample numbers.
"""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import SupportsFloat

import torch
import torch.distributed as dist
from msgspec.structs import replace
from torch.amp import GradScaler
from torch.distributed.checkpoint.stateful import Stateful
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from torchtitan_monarch.adapters.pytorch import checks
from torchtitan_monarch.adapters.pytorch.adapter import ScriptAdapter
from torchtitan_monarch.adapters.pytorch.buffers import BatchCounts, ModelBuffers
from torchtitan_monarch.adapters.pytorch.data import (
    NumberCutter,
    NumberLoader,
    SampleNumbers,
    numbers_in,
    parts_in,
)
from torchtitan_monarch.adapters.pytorch.launched import LaunchedJob
from torchtitan_monarch.adapters.pytorch.loss_scale import LossScale
from torchtitan_monarch.adapters.pytorch.optimizers import SeekableSchedule, create_state, describe
from torchtitan_monarch.adapters.pytorch.patches import private
from torchtitan_monarch.adapters.pytorch.patches.grad_scaler import watching_scalers
from torchtitan_monarch.adapters.pytorch.random_state import RandomState
from torchtitan_monarch.adapters.pytorch.speed import SpeedMeter
from torchtitan_monarch.adapters.session import Session
from torchtitan_monarch.errors import EXIT_STOPPED, ConfigError
from torchtitan_monarch.ft.checkpoint.interfaces import KnownModel
from torchtitan_monarch.ft.protocol import data_plan
from torchtitan_monarch.ft.settings import flatten
from torchtitan_monarch.ft.state import added_groups, tensors
from torchtitan_monarch.store import events

_PASSES_AHEAD = 1000


class ScriptSteps:
    """Drives a `Session` for a script, and adds what a framework would have brought.

    That is the step counter, the schedule, the log of the loss, the checks on the user's objects, and the
    hand-over to the code after the loop. Every rank makes the same calls:

        with steps.warm_up():
            forward_and_backward(some_batch)    # With `before_last_pass`, as below.
        while (passes := steps.next_step()) is not None:
            for numbers in passes:
                batch = batch_of(numbers)
                steps.begin_pass(numbers)
                forward_and_backward(batch)     # Call `before_last_pass` before the last backward pass.
                steps.end_pass(its_part_of_the_loss)
            if steps.reduce():
                clip_and_step_optimizer()

    In exact mode a replica also takes the passes of a peer that is away, and takes a step again if a peer
    is lost in the middle of it. Neither may change the result, so a pass's random numbers follow its data,
    and the buffers end as if each replica had taken its own passes.
    """

    def __init__(
        self,
        job: LaunchedJob,
        model: torch.nn.Module,
        optimizers: Sequence[Optimizer],
        schedulers: Sequence[LRScheduler],
        numbers: SampleNumbers,
        *,
        steps: int | None = None,
        epochs: float | None = None,
        passes: int = 1,
        state: Stateful | None = None,
        known_model: KnownModel | None = None,
        cutter: NumberCutter | None = None,
    ) -> None:
        """`state` holds plain values. Each commit keeps them for the slot, for a heal or a resume.

        With a `cutter`, a replica may get only some parts of a pass, which `parts` then names.
        """
        if job.stage != "before":
            raise ConfigError(
                "The script trains a second time, and a job has one loop; launch each by itself."
            )
        job.stage = "built"
        checks.check_length(steps, epochs, passes)
        self._job = job
        self._numbers = numbers
        self._schedulers = schedulers
        self._model = private.unwrap(model)
        self._uses_ddp = checks.uses_ddp(model)
        tensors.reshard([model])
        checks.check_weights(model, optimizers)
        self._buffers = ModelBuffers(self._model)
        self._passes_per_share = passes
        self._num_groups_at_start: dict[Optimizer, int] = {}

        if not dist.is_initialized():
            dist.init_process_group("gloo")
        self._session = Session(job.context, job.settings, may_bypass_optimizer=True)
        self.extras = self._session.extras
        job.context.on_ranks_met()
        schedule = SeekableSchedule(optimizers, schedulers)
        for optimizer in optimizers:
            create_state(optimizer)
        data_spec = numbers.data_spec(job.settings, epochs, passes)
        self._session.plan(replace(data_spec, keeps_steps_whole=not self._buffers.is_empty), steps)
        sample = next(iter(NumberLoader(numbers)))
        feed = self._session.open_feed(
            lambda shard, num_shards: NumberLoader(numbers),
            sample,
            cutter=cutter if self._buffers.is_empty else None,
        )

        own = {"steps": steps, "epochs": epochs, "batch": numbers.per_pass, "accumulation_steps": passes}
        recorded = job.checkpointing.settings | describe(optimizers) | dict(flatten("loop", own))
        device = next(weight.device for weight in model.parameters() if weight.requires_grad)
        self.random = RandomState(device, is_exact=job.settings.is_exact)
        if job.settings.num_replicas > 1:
            self.random.follow_data()
        self._adapter = ScriptAdapter(
            job.context,
            dataclasses.replace(job.checkpointing, settings=recorded),
            self._model,
            optimizers,
            schedule,
            feed,
            scheduled_steps=steps or numbers.steps_for(epochs or 0, passes),
            state=state,
            known_model=known_model,
            random=self.random,
        )
        self._adapter.has_static_gradients = self._uses_ddp  # They may be views of its buckets.
        self._batch_counts = BatchCounts.of(self._model) if job.settings.is_exact else None
        if self._batch_counts is not None:
            self._adapter.tallies = [self._batch_counts.tally]
        self._warming_weights: list[torch.Tensor] = []
        self._scalers: list[GradScaler] = []
        """The scalers that the warm-up has shown the loop to use."""

        self._loss_scale: LossScale | None = None
        self._num_ended_passes = 0
        self._share_weight = 0.0
        self._speed = SpeedMeter()
        self._passes: list[range] = []
        self.parts: dict[range, range | None] = {}
        """For each pass of the step under way, the parts that this replica takes, or None for all."""

        self._is_reduced = False

    @property
    def step(self) -> int:
        """The number of the step under way, from 1. A heal or a rollback may move it either way."""
        return self._adapter.step

    @property
    def epoch(self) -> float:
        """About how many epochs the whole job has done once this step is over."""
        data_spec = replace(self._job.context.rules.data_spec, max_tokens=None)
        planned = data_plan.planned_step(self._session.last_commit, self.step, data_spec)
        epoch = planned * data_spec.global_passes * data_spec.pass_size / self._numbers.per_epoch
        return min(epoch, data_spec.epochs or epoch)

    @property
    def last_step(self) -> int:
        """The step at which the job is now expected to end."""
        return self._session.last_step

    @property
    def last_commit_id(self) -> str:
        return self._session.last_commit.id

    @property
    def slot(self) -> int:
        return self._session.slot

    @contextlib.contextmanager
    def warm_up(self) -> Iterator[None]:
        """Wrap one pass that leaves no trace, so that all is compiled before any peer waits for us."""
        # They are listed now, because FSDP puts other weights in their place during a pass.
        self._warming_weights = [weight for weight in self._model.parameters() if weight.requires_grad]
        with self._buffers.kept(), watching_scalers() as self._scalers:
            yield
        self._session.reduce()
        if self._scalers and self._job.settings.is_exact:
            if len(self._scalers) > 1:
                raise ConfigError("The loop has several GradScalers, and one set of gradients; use one.")
            self._loss_scale = LossScale(self._scalers[0], self._model, self._session.ranks)
            self.extras.keep("loss scale", self._loss_scale.state, self._loss_scale.restore)
        for number, scaler in enumerate(self._scalers):
            self.extras.keep(f"state of GradScaler {number}", scaler.state_dict, scaler.load_state_dict)

    def next_step(self) -> list[range] | None:
        """Return the sample numbers for each pass of the next step. It may wait, heal or save.

        With no passes, the others' gradients are in place and only the update is left. Once training is
        complete it returns None, in just one replica. It raises SystemExit if the replica has stopped.
        """
        if self._job.stage == "built":
            self._join()
        self._end_step()
        session = self._session
        while session.should_continue():
            tensors.reshard([self._model])  # What the script has gathered may be from before a commit.
            self._model.zero_grad()
            self._adapter.advance()
            num_passes = session.begin_step()
            if num_passes is None:
                continue
            batches = [session.next_batch() for _ in range(num_passes)]
            self.parts = {numbers_in(batch): parts_in(batch) for batch in batches}
            self._passes = sorted(self.parts, key=lambda numbers: numbers.start)  # As `upcoming` has them.
            self._begin_step()
            self._speed.begin_step()
            if self._passes or self.reduce():
                return self._passes
        self._leave()
        return None

    def upcoming(self) -> list[range]:
        """Return the passes that are likely to follow this step's, for a loader to read ahead."""
        passes = []
        for span in self._session.unread_data():
            passes += self._numbers.passes_in(span.start, span.end)
        return passes

    def count_tokens(self, num_tokens: int) -> None:
        """Weigh the step by this rank's tokens, in place of its samples. Call this before the last pass."""
        # The replica takes the mean over its ranks, since they are all fed the same numbers.
        self._session.count_step_as(num_tokens * self._session.ranks.size)

    def sum_over_ranks(self, counts: Sequence[int]) -> list[int]:
        """Return the whole replica's counts, given this rank's."""
        return [sum(each) for each in zip(*self._session.ranks.gather(counts), strict=True)]

    def begin_pass(self, numbers: range, part: int = 0) -> None:
        """Call this between reading a pass's batch and computing on it, and for each part that it has."""
        self._session.before_pass()
        self.random.seed_pass(numbers, part)

    def before_last_pass(self) -> None:
        """Let the reduce begin during the backward pass that follows."""
        # DDP replaces the gradients once the pass is over, and a scaler's are unscaled then.
        if self._job.stage == "built" and not self._uses_ddp and not self._scalers:
            self._session.allow_overlap(self._warming_weights)
        self._session.before_last_pass()

    def end_pass(self, weight: float) -> None:
        """Call this after a pass's backward. `weight` is the pass's part of the replica's step."""
        self._num_ended_passes += 1
        is_last = self._num_ended_passes == len(self._passes)
        if not is_last:
            self._allow_repeated_groups()
        elif self._job.settings.is_exact:
            self._make_gradients_dense()
        if not self._has_several_shares:
            return
        self._share_weight += weight
        if is_last or self._num_ended_passes % self._passes_per_share == 0:
            self._buffers.end_share(self._share_weight, is_last=is_last)
            self._share_weight = 0.0

    def has_overflowed(self, loss: torch.Tensor) -> bool:
        """Return whether the passes must be taken again, at the lower loss scale that this has set."""
        if self._loss_scale is None or not self._loss_scale.backs_off(loss):
            return False
        self._model.zero_grad()
        self._buffers.rewind()
        self._num_ended_passes = 0
        return True

    def reduce(self) -> bool:
        """Return whether the optimizer may step. Call this after the last backward pass."""
        if self._is_reduced:
            return True
        if self._loss_scale is not None:
            self._loss_scale.unscale()
        if self._batch_counts is not None:
            self._batch_counts.offer(has_batches=bool(self._passes))
        self._is_reduced = self._session.reduce()
        if self._is_reduced and self._batch_counts is not None:
            self._batch_counts.adopt()
        self._notice_company()
        self.before_update()
        return self._is_reduced

    def before_update(self) -> None:
        """Seed the optimizer's step. `reduce` does this, so call it only if a pass has come since."""
        self.random.seed_update(self.step)

    def note_batch(self, batch: object) -> None:
        """Count a batch of the step under way towards the tokens per second."""
        self._speed.count(batch)

    def log(self, loss: SupportsFloat, grad_norm: SupportsFloat | None = None) -> None:
        """Record this rank's mean loss. The value is read only in the steps that are recorded."""
        self._speed.keep_step()
        is_due = self.step == 1 or self.step % self._job.log_freq == 0
        if not (self._passes and is_due):
            return
        own = (float(loss) / self._scale_of_loss, self._speed.take())
        losses, speeds = zip(*self._session.ranks.gather(own), strict=True)
        device = self._adapter.device
        self._emit(
            events.StepEvent(
                step=self.step,
                loss=sum(losses) / len(losses),
                tokens=self._session.position.tokens,
                lr=self._session.learning_rate,
                grad_norm=None if grad_norm is None else float(grad_norm),
                peak_memory_bytes=None if device.type == "cpu" else torch.cuda.max_memory_reserved(device),
                loss_tokens=self._session.count_step_tokens(),
                tokens_per_second=sum(speeds),
            )
        )

    def validate(self, score: Callable[[], SupportsFloat | None]) -> float | None:
        """Score the last commit's weights, at the end of a step or of the loop. A joiner skips this."""
        session = self._session
        has_ended_step = self._end_step()
        if not (has_ended_step or self._job.stage == "complete"):
            return None
        if not session.has_whole_copy or session.ending in ("stopped", "failed"):
            return None
        began_at = time.perf_counter()
        with session.validation(self.step if session.ending is None else None):
            loss = score()
        self._speed.leave_out(time.perf_counter() - began_at)
        if loss is None:
            return None
        self._emit(events.ValidationEvent(step=self.step, loss=float(loss)))
        return float(loss)

    def finish(self) -> None:
        """Have the whole job complete at its next commit."""
        self._session.request_end()

    @property
    def _scale_of_loss(self) -> float:
        if self._loss_scale is not None:
            return self._loss_scale.value
        return self._scalers[0].get_scale() if self._scalers else 1.0

    @property
    def _has_several_shares(self) -> bool:
        """Whether this replica takes more passes than it would in a whole job."""
        return self._job.settings.is_exact and len(self._passes) > self._passes_per_share

    def _notice_company(self) -> None:
        """A job that was launched with one replica may have been scaled up."""
        if self._session.is_step_shared or self.slot != 0:
            self.random.follow_data()

    def _make_gradients_dense(self) -> None:
        """An embedding's gradient may be sparse, and the replicas sum only dense ones."""
        for weight in self._model.parameters():
            if weight.grad is not None and weight.grad.is_sparse:
                weight.grad = weight.grad.to_dense()

    def _begin_step(self) -> None:
        self._notice_company()
        self._num_ended_passes = 0
        self._share_weight = 0.0
        if self._loss_scale is not None:
            self._loss_scale.begin_step()
        if self._has_several_shares or self._loss_scale is not None:
            self._buffers.remember()

    def _allow_repeated_groups(self) -> None:
        """A loop that adds a parameter group in some step does so again with each batch of that step."""
        for optimizer, num_at_start in self._num_groups_at_start.items():
            schedulers = [each for each in self._schedulers if each.optimizer is optimizer]
            added_groups.take_over(optimizer, schedulers, num_at_start)

    def _end_step(self) -> bool:
        """End the step under way, if its gradients were admitted. Return whether there was such a step.

        The script does not say when its optimizer has stepped, so this waits for the script's next call.
        """
        if not self._is_reduced:
            return False
        self._is_reduced = False
        self._adapter.go_to_step(self.step)  # This is the scheduler's step, which the script may leave out.
        self._session.end_step()
        return True

    def _emit(self, event: events.RunEvent) -> None:
        if self._session.ranks.rank == 0:
            self._job.context.link.emit(event)

    def _join(self) -> None:
        job = self._job
        session = self._session
        self._model.zero_grad()
        if self._adapter.device.type != "cpu":
            torch.cuda.empty_cache()  # Or the outer state would settle in blocks that every step needs.
        self._num_groups_at_start = {each: len(each.param_groups) for each in self._adapter.optimizers}
        session.attach(self._adapter, self._schedulers)
        job.stage = "training"
        job.around_loop.enter_context(session.guard_optimizers())
        job.around_loop.enter_context(session.guard())
        session.join()

    def _leave(self) -> None:
        job = self._job
        session = self._session
        job.around_loop.close()
        job.stage = "stopped"
        session.leave()
        session.close()
        if session.ending != "completed":
            raise SystemExit(EXIT_STOPPED)
        job.context.await_epilogue()
        job.stage = "complete"
        self._model.zero_grad()
        session.load_final_weights()


class StandaloneSteps:
    """Stands in for `ScriptSteps` with no launcher: the same data and rates, but no peers or checkpoints."""

    def __init__(
        self,
        model: torch.nn.Module,
        schedule: SeekableSchedule,
        numbers: SampleNumbers,
        steps: int | None,
        epochs: float | None,
        passes: int,
    ) -> None:
        self._model = model
        self._schedule = schedule
        self._numbers = numbers
        self._step_size = numbers.per_pass * passes
        self._end = steps * self._step_size if steps else math.ceil((epochs or 0) * numbers.per_epoch)
        self._is_reduced = False
        self._is_over = False
        self.step = 0

    def next_step(self) -> list[range] | None:
        self._is_reduced = False
        self._model.zero_grad()
        self._schedule.move_to(self.step)
        passes = self._next_passes(self._step_size)
        if not passes:
            self._is_over = True
            return None
        self.step += 1
        return passes

    def upcoming(self) -> list[range]:
        return self._next_passes(_PASSES_AHEAD * self._numbers.per_pass)

    def begin_pass(self, numbers: range) -> None:
        """Do nothing, since the script's own random numbers go on."""

    def before_last_pass(self) -> None:
        """Do nothing, since there is nobody to reduce with."""

    def end_pass(self, weight: float) -> None:
        """Do nothing, since every pass is this process's own."""

    def has_overflowed(self, loss: torch.Tensor) -> bool:
        """A scaler that is alone can skip a step by itself."""
        return False

    def reduce(self) -> bool:
        self._is_reduced = True
        return True

    def note_batch(self, batch: object) -> None:
        """Do nothing, since there is no record."""

    def log(self, loss: SupportsFloat) -> None:
        """Do nothing, since there is no record."""

    def validate(self, score: Callable[[], SupportsFloat]) -> float | None:
        may_validate = self._is_reduced or self._is_over
        self._is_reduced = False
        return float(score()) if may_validate else None

    def finish(self) -> None:
        self._end = 0

    def _next_passes(self, num_samples: int) -> list[range]:
        start = self.step * self._step_size
        return self._numbers.passes_in(start, min(start + num_samples, self._end))
