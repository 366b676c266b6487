"""A script's steps as those of a replica. Every rank has a session, and makes the same calls."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import SupportsFloat

import torch
import torch.distributed as dist
from msgspec.structs import replace
from torch.distributed.checkpoint.stateful import Stateful
from torch.optim.lr_scheduler import LRScheduler

from torchtitan_monarch.adapters.pytorch import checks, shims
from torchtitan_monarch.adapters.pytorch.adapter import ScriptAdapter
from torchtitan_monarch.adapters.pytorch.buffers import BufferGuard
from torchtitan_monarch.adapters.pytorch.launched import LaunchedJob
from torchtitan_monarch.adapters.pytorch.numbers import NumberLoader, SampleNumbers, numbers_in
from torchtitan_monarch.adapters.pytorch.optimizers import create_state, describe
from torchtitan_monarch.adapters.pytorch.rates import SeekableSchedule
from torchtitan_monarch.errors import EXIT_STOPPED, ConfigError
from torchtitan_monarch.ft.protocol import data_plan
from torchtitan_monarch.ft.protocol.spans import ENDLESS
from torchtitan_monarch.ft.ranks import Ranks
from torchtitan_monarch.ft.replica.feed import Feed
from torchtitan_monarch.ft.replica.head_start import may_overlap
from torchtitan_monarch.ft.replica.loader_cache import LoaderCache
from torchtitan_monarch.ft.replica.runtime import ReplicaRuntime
from torchtitan_monarch.ft.settings import flatten
from torchtitan_monarch.ft.state import tensors
from torchtitan_monarch.ft.state.backward import Backward
from torchtitan_monarch.store import events


class ScriptSteps:
    """A step is `next_step`, its passes, `reduce`, and if that is true the clipping and the optimizer."""

    replica: ReplicaRuntime
    """It exists from the first `next_step`."""

    def __init__(
        self,
        launched: LaunchedJob,
        model: torch.nn.Module,
        optimizers: Sequence[torch.optim.Optimizer],
        schedulers: Sequence[LRScheduler],
        numbers: SampleNumbers,
        *,
        steps: int | None = None,
        epochs: float | None = None,
        passes: int = 1,
        state: Stateful | None = None,
    ) -> None:
        """`state` holds plain values. Each commit keeps it for the slot, and each return to one loads it."""
        if launched.stage != "before":
            raise ConfigError(
                "The script trains a second time, and a job has one loop; launch each by itself."
            )
        launched.stage = "built"
        checks.check_length(steps, epochs, passes)
        self._launched, self._numbers, self._model = launched, numbers, shims.unwrap(model)
        self._uses_ddp = checks.uses_ddp(model)
        tensors.reshard([model])
        checks.check_weights(model, optimizers)
        if not dist.is_initialized():
            dist.init_process_group("gloo")
        context, self._ranks = launched.context, Ranks()
        context.on_ranks_met()
        self._schedulers = schedulers
        rates = SeekableSchedule(optimizers, schedulers)
        for optimizer in optimizers:
            create_state(optimizer)
        data_spec = numbers.data_spec(launched.settings, epochs, passes)
        context.rules = replace(
            context.rules, data_spec=data_spec, total_steps=ENDLESS if data_spec.is_bounded else steps
        )
        loader_cache = LoaderCache(lambda shard, num_shards: NumberLoader(numbers), data_spec, 0)
        self._feed = Feed(
            loader_cache, data_spec, self._ranks, next(iter(NumberLoader(numbers))), is_endless=True
        )
        own = {"steps": steps, "epochs": epochs, "batch": numbers.per_pass, "accumulation_steps": passes}
        recorded = launched.checkpointing.settings | describe(optimizers) | dict(flatten("loop", own))
        checkpointing = dataclasses.replace(launched.checkpointing, settings=recorded)
        length = steps or numbers.steps_for(epochs or 0, passes)
        self.bridge = ScriptAdapter(
            context, checkpointing, self._model, optimizers, rates, length, self._feed, state
        )
        self._passes: list[range] = []
        self._tokens_before = 0
        self._has_head_start = self._is_reduced = self._wants_end = False

    @property
    def step(self) -> int:
        """The number of the step under way, from 1. It may jump either way."""
        return self.bridge.step

    @property
    def epoch(self) -> float:
        """About how many the whole job has done once this step is over."""
        data_spec = replace(self._launched.context.rules.data_spec, max_tokens=None)
        planned = data_plan.planned_step(self.replica.base, self.step, data_spec)
        epoch = planned * data_spec.global_passes * data_spec.pass_size / self._numbers.per_epoch
        return min(epoch, data_spec.epochs or epoch)

    @property
    def last_step(self) -> int:
        """The step at which the job is now expected to end."""
        return self.replica.base.end_step(self._launched.context.rules.total_steps)

    @contextlib.contextmanager
    def rehearsal(self) -> Iterator[None]:
        """Around one pass before the first step, so that all is compiled before anyone waits for us."""
        launched, backward = self._launched, None
        # DDP replaces the gradients once the pass is over.
        if may_overlap(launched.context, launched.settings, self._ranks) and not self._uses_ddp:
            backward = Backward(weight for weight in self._model.parameters() if weight.requires_grad)
            backward.learn()
        with BufferGuard(self._model).kept():
            yield
        if backward is not None:
            backward.stop()
        self.bridge.backward = backward

    def next_step(self) -> list[range] | None:
        """The numbers for each pass, or None once training is complete. It may wait, heal or save.

        With no passes the others' gradients are in place, and only the update is left. It returns None in
        just one replica, and raises SystemExit if the replica has stopped.
        """
        if self._launched.stage == "built":
            self._join()
        self.end_step()
        replica, bridge = self.replica, self.bridge
        while replica.should_continue():
            tensors.reshard([self._model])  # What the script has gathered may be from before a commit.
            self._model.zero_grad()
            bridge.go_to_step(bridge.step)
            bridge.step += 1
            num_passes = replica.before_step(wants_end=self._wants_end)
            if not (num_passes or replica.is_joining) and (self._wants_end or not replica.state.is_per_step):
                replica.end_round(wants_end=self._wants_end)
                continue
            self._tokens_before, self._has_head_start = self._feed.position.tokens, False
            self._passes = [numbers_in(next(self._feed)) for _ in range(num_passes)]
            if self._passes or self.reduce():
                return self._passes
        self._leave()
        return None

    def upcoming(self) -> list[range]:
        """The passes that are likely to follow this step's, for a loader to read ahead."""
        return [
            each for span in self._feed.unread() for each in self._numbers.passes_in(span.start, span.end)
        ]

    def weigh(self, num_tokens: int) -> None:
        """This rank's tokens in the step, in place of its numbers. It comes before `before_last_pass`."""
        # The runtime takes the mean over the ranks, since they are all fed the same numbers.
        tokens = self._tokens_before + num_tokens * self._ranks.size
        self._feed.position = dataclasses.replace(self._feed.position, tokens=tokens)

    def before_last_pass(self) -> None:
        """After a rehearsal, it lets the reduce begin during the backward pass."""
        if self.replica.state.is_per_step and not self._has_head_start:
            self._has_head_start = True
            self.replica.before_last_pass()

    def reduce(self) -> bool:
        """After the last backward pass. If it is false, the optimizer must not step."""
        if not self._is_reduced:
            self.before_last_pass()
            self.replica.state.notice_changes()  # Not every script moves its weights by our optimizers.
            self._is_reduced = not self.replica.state.is_per_step or self.replica.reduce_gradients()
        return self._is_reduced

    def end_step(self) -> bool:
        """After the optimizer's step. Returns whether there was a step to end."""
        was_reduced, self._is_reduced = self._is_reduced, False
        if was_reduced:
            self.replica.state.skip_optimizer_step()  # It does nothing unless the script has not stepped.
            self.bridge.go_to_step(self.step)
            self.replica.after_step()
        return was_reduced

    def log(self, loss: SupportsFloat, grad_norm: SupportsFloat | None = None) -> None:
        """This rank's mean loss, before `end_step`. It is read only in the steps that are recorded."""
        if not self._passes or (self.step % self._launched.log_freq and self.step != 1):
            return
        losses, device = self._ranks.gather(float(loss)), self.bridge.device
        self._emit(
            events.StepEvent(
                step=self.step,
                loss=sum(losses) / len(losses),
                tokens=self._feed.position.tokens,
                lr=self.replica.state.inner.lr,
                grad_norm=None if grad_norm is None else float(grad_norm),
                peak_memory_bytes=None if device.type == "cpu" else torch.cuda.max_memory_reserved(device),
            )
        )

    def validate(self, score: Callable[[], SupportsFloat | None]) -> float | None:
        """Score the last commit's weights, at the end of a step or of the loop. A joiner has none."""
        replica = self.replica if self.end_step() or self._launched.stage == "complete" else None
        if (
            replica is None
            or replica.is_joining
            or replica.is_following
            or replica.ending in ("stopped", "failed")
        ):
            return None
        if replica.ending is None:
            self._launched.context.link.report_activity("validate", self.step)
        with replica.state.global_weights():
            if (loss := score()) is None:
                return None
        self._emit(events.ValidationEvent(step=self.step, loss=float(loss)))
        return float(loss)

    def finish(self) -> None:
        """Have the whole job complete at its next commit."""
        self._wants_end = True

    def _emit(self, event: events.RunEvent) -> None:
        if self._ranks.rank == 0:
            self._launched.context.link.emit(event)

    def _join(self) -> None:
        launched = self._launched
        self._model.zero_grad()
        if self.bridge.device.type != "cpu":
            torch.cuda.empty_cache()  # Or the outer state would settle in blocks that every step needs.
        self.replica = ReplicaRuntime(self.bridge, launched.settings, launched.context, self._schedulers)
        launched.stage = "training"
        if self.replica.state.is_per_step:
            check = checks.refuse_later_optimizers(self._model, self.bridge.optimizers, lambda: self.step)
            launched.around_loop.enter_context(check)
        launched.around_loop.enter_context(self.replica.guard())
        self.replica.start()

    def _leave(self) -> None:
        launched, replica = self._launched, self.replica
        launched.around_loop.close()
        launched.stage = "stopped"
        replica.leave()
        replica.close()
        if replica.ending != "completed":
            raise SystemExit(EXIT_STOPPED)
        launched.context.await_epilogue()
        launched.stage = "complete"
        self._model.zero_grad()
        replica.state.weights_to_anchors()
