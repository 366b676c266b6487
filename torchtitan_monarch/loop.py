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
        self._buffers = checks.BufferGuard(model)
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
            stack.callback(self._batches.close)
            for optimizer in self._optimizers:
                stack.enter_context(optimizer.register_step_pre_hook(self._check_step))
            if isinstance(steps, ScriptSteps):
                with steps.warm_up():
                    yield from self._yield_batch(self._batches.stand_in(), _warm_up)
            while (passes := steps.next_step()) is not None:
                yield from self._step(passes) if passes else self._step_with_the_others()

    def _yield_batch(self, batch: object, on_loss: Callable[[torch.Tensor], bool]) -> Iterator[object]:
        self._on_loss = on_loss
        yield batch
        self._may_step = False
        if self._on_loss is not None:
            raise ConfigError("The loop went on to its next batch without calling run.backward(loss).")

    def _step(self, passes: list[range]) -> Iterator[object]:
        """Yield a batch for each pass, and reduce the gradients after the last."""
        steps = self._steps
        batches = self._batches
        left = list(passes)
        # The ranks' gradients are averaged, so this is the number of rows that one rank stands for.
        mean_rows = sum(map(len, passes)) / batches.num_ranks
        losses: list[torch.Tensor] = []
        witness: torch.Tensor | None = None  # A weight whose gradient must last until the next pass.

        def on_loss(loss: torch.Tensor) -> bool:
            nonlocal witness
            if witness is not None and witness.grad is None:
                raise ConfigError(
                    "The loop clears gradients that are being accumulated; remove its zero_grad."
                )
            if not left:
                steps.before_last_pass()
            loss = loss / (mean_rows / num_rows) if num_rows else loss * 0
            loss.backward()
            stand_in.close()
            losses.append(loss.detach())
            if left:
                witness = next((each for each in self._model.parameters() if each.grad is not None), None)
                return False
            is_kept = steps.reduce()
            if is_kept:
                steps.log(sum(losses))
            return is_kept

        while left:
            numbers = left.pop(0)
            num_rows = batches.num_rows(numbers)
            stand_in = contextlib.ExitStack()
            if not num_rows:
                stand_in.enter_context(self._buffers.kept())
            yield from self._yield_batch(batches.read(numbers, lambda: left + steps.upcoming()), on_loss)

    def _step_with_the_others(self) -> Iterator[object]:
        """Yield a stand-in batch, so that the loop clips and applies the gradients of the other replicas."""
        gradients = [(weight, weight.grad) for weight in self._model.parameters()]
        self._model.zero_grad()  # They are kept aside, since a loop may begin by clearing them.
        stand_in = contextlib.ExitStack()
        stand_in.enter_context(self._buffers.kept())

        def on_loss(loss: torch.Tensor) -> bool:
            stand_in.close()
            for weight, gradient in gradients:
                weight.grad = gradient
            return True

        yield from self._yield_batch(self._batches.stand_in(), on_loss)

    def _check_step(self, optimizer: Optimizer, *_: object) -> None:
        if not self._may_step and not is_dry_step(optimizer):
            raise ConfigError(
                "The optimizer stepped on gradients that are not complete. Step it only under "
                "`if run.backward(loss):`, and before run.validate."
            )


def _warm_up(loss: torch.Tensor) -> bool:
    loss.backward()
    return False


def _as_list(given: T | Sequence[T] | None) -> list[T]:
    if given is None:
        return []
    return list(given) if isinstance(given, Sequence) else [given]
