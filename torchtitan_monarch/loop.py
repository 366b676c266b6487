"""The public API for a training loop of your own. `torchtitan-monarch launch` runs a script that uses it."""

import contextlib
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, SupportsFloat, TypeVar

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from torchtitan_monarch.adapters.pytorch import checks, launched
from torchtitan_monarch.adapters.pytorch.alone import Alone
from torchtitan_monarch.adapters.pytorch.batches import Batches
from torchtitan_monarch.adapters.pytorch.buffers import BufferGuard
from torchtitan_monarch.adapters.pytorch.rates import SeekableSchedule
from torchtitan_monarch.adapters.pytorch.steps import ScriptSteps
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.state.inner import is_dry_step

__all__ = ["Run"]

T = TypeVar("T")

_ALONE = "note: training alone, with no checkpoints. `torchtitan-monarch launch` makes it fault-tolerant."


class Run:
    """Deals a loop its batches, and syncs, heals and saves its model between them.

        for batch in run:
            if run.backward(loss_of(batch)):
                optimizer.step()

    It clears the gradients and steps the scheduler. The code after the loop runs in one replica.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        dataloader: DataLoader[Any],
        *,
        steps: int | None = None,
        epochs: float | None = None,
        scheduler: LRScheduler | Sequence[LRScheduler] | None = None,
        accumulation_steps: int = 1,
    ) -> None:
        """Each replica takes `steps` steps, or all replicas together make `epochs` passes over the data."""
        self._model, self._optimizers, schedulers = model, _as_list(optimizer), _as_list(scheduler)
        checks.check_length(steps, epochs, accumulation_steps)
        self._batches = Batches(dataloader)
        self._buffers = BufferGuard(model)
        checks.check_parallelism(model, self._batches.num_ranks)
        numbers = self._batches.numbers
        self._session: ScriptSteps | Alone
        if (job := launched.current()) is None:
            print(_ALONE, file=sys.stderr)
            rates = SeekableSchedule(self._optimizers, schedulers)
            self._session = Alone(model, rates, numbers, steps, epochs, accumulation_steps)
        else:
            self._session = ScriptSteps(
                job, model, self._optimizers, schedulers, numbers,
                steps=steps, epochs=epochs, passes=accumulation_steps,
            )  # fmt: skip
        self._on_loss: Callable[[torch.Tensor], bool] | None = None
        self._may_step = self._has_begun = False

    @property
    def step(self) -> int:
        """The number of the step under way, from 1. After a heal it goes on from the job's step."""
        return self._session.step

    def backward(self, loss: torch.Tensor) -> bool:
        """In place of `loss.backward()`, on the batch's mean loss. If it is true, step the optimizer."""
        on_loss, self._on_loss = self._on_loss, None
        if on_loss is None:
            raise ConfigError(
                "run.backward takes one loss for each batch; add the losses up, and call it once."
            )
        self._may_step = on_loss(loss)
        return self._may_step

    def validate(self, score: Callable[[], SupportsFloat]) -> float | None:
        """After the optimizer's step: record what `score` returns for the weights of the last commit.

        It returns that, or None without calling `score` if this batch made no step or the replica is healing.
        """
        self._may_step = False
        return self._session.validate(score)

    def finish(self) -> None:
        """In place of `break`: the loop ends in every replica, at the job's next commit."""
        self._session.finish()

    def __iter__(self) -> Iterator[Any]:
        if self._has_begun:
            raise ConfigError("A Run is looped over once; give it epochs= in place of a loop over epochs.")
        self._has_begun = True
        return self._loop()

    def _loop(self) -> Iterator[Any]:
        session = self._session
        with contextlib.ExitStack() as stack:
            stack.callback(self._batches.close)
            for optimizer in self._optimizers:
                stack.enter_context(optimizer.register_step_pre_hook(self._check_step))
            if isinstance(session, ScriptSteps):
                with session.rehearsal():
                    yield from self._offer(self._batches.stand_in(), _rehearse)
            while (passes := session.next_step()) is not None:
                yield from self._step(passes) if passes else self._step_with_the_others()

    def _offer(self, batch: Any, on_loss: Callable[[torch.Tensor], bool]) -> Generator[Any, None, None]:
        self._on_loss = on_loss
        yield batch
        self._may_step = False
        if self._on_loss is not None:
            raise ConfigError("The loop went on to its next batch without calling run.backward(loss).")

    def _step(self, passes: list[range]) -> Iterator[Any]:
        session, batches, left = self._session, self._batches, list(passes)
        # The ranks' gradients are averaged, so this is the number of rows that one rank stands for.
        mean_rows = sum(map(len, passes)) / batches.num_ranks
        losses: list[torch.Tensor] = []
        witness: torch.Tensor | None = None

        def on_loss(loss: torch.Tensor) -> bool:
            nonlocal witness
            if witness is not None and witness.grad is None:
                raise ConfigError(
                    "The loop clears gradients that are being accumulated; remove its zero_grad."
                )
            if not left:
                session.before_last_pass()
            loss = loss / (mean_rows / num_rows) if num_rows else loss * 0
            loss.backward()
            stand_in.close()
            losses.append(loss.detach())
            if left:
                witness = next((each for each in self._model.parameters() if each.grad is not None), None)
                return False
            if is_kept := session.reduce():
                session.log(sum(losses))
            return is_kept

        while left:
            numbers, stand_in = left.pop(0), contextlib.ExitStack()
            if not (num_rows := batches.num_rows(numbers)):
                stand_in.enter_context(self._buffers.kept())
            yield from self._offer(batches.read(numbers, lambda: left + session.upcoming()), on_loss)

    def _step_with_the_others(self) -> Iterator[Any]:
        """The gradients are here already. A batch is only the way to the loop's clipping and optimizer."""
        gradients = [(weight, weight.grad) for weight in self._model.parameters()]
        self._model.zero_grad()  # Out of reach of a loop that begins by clearing them.
        stand_in = contextlib.ExitStack()
        stand_in.enter_context(self._buffers.kept())

        def on_loss(loss: torch.Tensor) -> bool:
            stand_in.close()
            for weight, gradient in gradients:
                weight.grad = gradient
            return True

        yield from self._offer(self._batches.stand_in(), on_loss)

    def _check_step(self, optimizer: Optimizer, *_: object) -> None:
        if not self._may_step and not is_dry_step(optimizer):
            raise ConfigError(
                "The optimizer stepped on gradients that are not complete. Step it only under "
                "`if run.backward(loss):`, and before run.validate."
            )


def _rehearse(loss: torch.Tensor) -> bool:
    loss.backward()
    return False


def _as_list(given: T | Sequence[T] | None) -> list[T]:
    return list(given) if isinstance(given, Sequence) else [] if given is None else [given]
