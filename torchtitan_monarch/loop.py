"""The public API for a training loop of your own. `torchtitan-monarch launch` runs a script that uses it."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, SupportsFloat, TypeAlias, TypeVar

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from torchtitan_monarch.adapters.pytorch import checks, launched
from torchtitan_monarch.adapters.pytorch.buffers import ModelBuffers
from torchtitan_monarch.adapters.pytorch.data import LoaderBatches
from torchtitan_monarch.adapters.pytorch.optimizers import SeekableSchedule
from torchtitan_monarch.adapters.pytorch.steps import ScriptSteps, StandaloneSteps
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.state.inner import is_dry_step

__all__ = ["Run"]

T = TypeVar("T")

Batch: TypeAlias = Any
"""A batch is whatever the user's `collate_fn` returns, so the user's code decides its shape."""

_ALONE = "note: training alone, with no checkpoints. `torchtitan-monarch launch` makes it fault-tolerant."


class Run:
    """Gives a loop its batches, and syncs, heals and saves its model between them.

        for batch in run:
            if run.backward(loss_of(batch)):
                optimizer.step()

    It clears the gradients and steps the scheduler. The code after the loop runs in one replica.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        dataloader: DataLoader[object],
        *,
        steps: int | None = None,
        epochs: float | None = None,
        scheduler: LRScheduler | Sequence[LRScheduler] | None = None,
        accumulation_steps: int = 1,
    ) -> None:
        """Each replica takes `steps` steps, or all replicas together make `epochs` passes over the data."""
        self._model = model
        self._optimizers = _as_list(optimizer)
        schedulers = _as_list(scheduler)
        checks.check_length(steps, epochs, accumulation_steps)
        self._batches = LoaderBatches(dataloader)
        self._buffers = ModelBuffers(model)
        checks.check_parallelism(model, self._batches.num_ranks)
        numbers = self._batches.numbers
        job = launched.current()
        self._steps: ScriptSteps | StandaloneSteps
        if job is None:
            print(_ALONE, file=sys.stderr)
            schedule = SeekableSchedule(self._optimizers, schedulers)
            self._steps = StandaloneSteps(model, schedule, numbers, steps, epochs, accumulation_steps)
        else:
            self._steps = ScriptSteps(
                job, model, self._optimizers, schedulers, numbers,
                steps=steps, epochs=epochs, passes=accumulation_steps,
            )  # fmt: skip
            self._batches.reader.seed_by(self._steps.random.reading_seed)
        self._on_loss: Callable[[torch.Tensor], bool] | None = None
        """What `backward` does with the loss of the batch that the loop now has."""

        self._may_step = False
        self._has_begun = False

    @property
    def step(self) -> int:
        """The number of the step under way, from 1. After a heal it goes on from the job's step."""
        return self._steps.step

    def backward(self, loss: torch.Tensor) -> bool:
        """Take the batch's mean loss, in place of `loss.backward()`. Return whether to step the optimizer."""
        on_loss = self._on_loss
        self._on_loss = None
        if on_loss is None:
            raise ConfigError(
                "run.backward takes one loss for each batch; add the losses up, and call it once."
            )
        self._may_step = on_loss(loss)
        return self._may_step

    def validate(self, score: Callable[[], SupportsFloat]) -> float | None:
        """Record what `score` returns for the weights of the last commit. Call this after the optimizer.

        Return the score, or None without calling `score` if this batch made no step or the replica heals.
        """
        self._may_step = False
        return self._steps.validate(score)

    def finish(self) -> None:
        """End the loop in every replica, at the job's next commit. Use it in place of `break`."""
        self._steps.finish()

    def __iter__(self) -> Iterator[Batch]:
        if self._has_begun:
            raise ConfigError("A Run is looped over once; give it epochs= in place of a loop over epochs.")
        self._has_begun = True
        return self._loop()

    def _loop(self) -> Iterator[object]:
        steps = self._steps
        with contextlib.ExitStack() as stack:
            stack.callback(self._batches.reader.close)
            for optimizer in self._optimizers:
                stack.enter_context(optimizer.register_step_pre_hook(self._check_step))
            if isinstance(steps, ScriptSteps):
                with steps.warm_up():
                    yield from self._yield_batch(self._batches.stand_in(), self._warm_up)
            while (passes := steps.next_step()) is not None:
                yield from self._step(passes) if passes else self._step_with_the_others()

    def _yield_batch(self, batch: object, on_loss: Callable[[torch.Tensor], bool]) -> Iterator[object]:
        self._on_loss = on_loss
        yield batch
        self._may_step = False
        if self._on_loss is not None:
            raise ConfigError("The loop went on to its next batch without calling run.backward(loss).")

    def _warm_up(self, loss: torch.Tensor) -> bool:
        self._steps.before_last_pass()
        loss.backward()
        return False

    def _step(self, passes: list[range]) -> Iterator[object]:
        """Yield a batch for each pass, and reduce the gradients after the last."""
        steps = self._steps
        batches = self._batches
        left = list(passes)
        num_samples = sum(map(len, passes))
        # The ranks' gradients are averaged, so this is the number of rows that one rank stands for.
        mean_rows = num_samples / batches.num_ranks
        losses: list[torch.Tensor] = []
        gradients = _GradientsAside(self._model)

        def on_loss(loss: torch.Tensor) -> bool:
            gradients.put_back()
            if not left:
                steps.before_last_pass()
            loss = loss / (mean_rows / num_rows) if num_rows else loss * 0
            loss.backward()
            stand_in.close()
            steps.end_pass(len(numbers) / num_samples)
            losses.append(loss.detach())
            if left:
                gradients.take()
                return False
            step_loss = torch.stack(losses).sum()
            if steps.has_overflowed(step_loss):
                losses.clear()
                left.extend(passes)
                return False
            is_kept = steps.reduce()
            if is_kept:
                steps.log(step_loss)
            return is_kept

        while left:
            numbers = left.pop(0)
            num_rows = batches.num_rows(numbers)
            stand_in = contextlib.ExitStack()
            if not num_rows:
                stand_in.enter_context(self._buffers.kept())
            batch = batches.reader.read(numbers, lambda: left + steps.upcoming())
            steps.begin_pass(numbers)
            if num_rows:
                steps.note_batch(batch)
            yield from self._yield_batch(batch, on_loss)

    def _step_with_the_others(self) -> Iterator[object]:
        """Yield a stand-in batch, so that the loop clips and applies the gradients of the other replicas."""
        steps = self._steps
        assert isinstance(steps, ScriptSteps), "only a replica has others"
        gradients = _GradientsAside(self._model)
        gradients.take()
        stand_in = contextlib.ExitStack()
        stand_in.enter_context(self._buffers.kept())

        def on_loss(loss: torch.Tensor) -> bool:
            stand_in.close()
            gradients.put_back()
            steps.before_update()
            return True

        yield from self._yield_batch(self._batches.stand_in(), on_loss)

    def _check_step(self, optimizer: Optimizer, *_: object) -> None:
        if not self._may_step and not is_dry_step(optimizer):
            raise ConfigError(
                "The optimizer stepped on gradients that are not complete. Step it only under "
                "`if run.backward(loss):`, and before run.validate."
            )


class _GradientsAside:
    """Holds a model's gradients while the loop has control, since a loop may clear them with each batch.

    Such a loop was written for one batch in a step, and gets several while it makes up for a peer.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self._held: list[tuple[torch.Tensor, torch.Tensor]] = []

    def take(self) -> None:
        self._held = [(weight, weight.grad) for weight in self._model.parameters() if weight.grad is not None]
        for weight, _ in self._held:
            weight.grad = None

    def put_back(self) -> None:
        for weight, gradient in self._held:
            weight.grad = gradient
        self._held = []


def _as_list(given: T | Sequence[T] | None) -> list[T]:
    if given is None:
        return []
    return list(given) if isinstance(given, Sequence) else [given]
