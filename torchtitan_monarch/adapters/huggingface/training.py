"""A Trainer's steps, epochs and evaluations, in the order that the job gives them."""

import contextlib
import math
import operator
import os
from typing import Any

import torch
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments

from torchtitan_monarch.adapters.huggingface import refusals, shims
from torchtitan_monarch.adapters.huggingface.batches import StepData, StepDataset, numbers_of
from torchtitan_monarch.adapters.huggingface.description import TrainerModel
from torchtitan_monarch.adapters.huggingface.memory import TrainerProgress
from torchtitan_monarch.adapters.pytorch import checks
from torchtitan_monarch.adapters.pytorch.launched import LaunchedJob
from torchtitan_monarch.adapters.pytorch.read_ahead import ReadAhead
from torchtitan_monarch.adapters.pytorch.steps import ScriptSteps
from torchtitan_monarch.store import events

_NO_SAVING = (
    "The Trainer's save_strategy and save_steps are not used. The job saves every checkpoint.interval "
    "steps, and `torchtitan-monarch export` makes a model of any checkpoint."
)


class _StepDropped(Exception):
    """The sync did not admit this step's gradients, so the optimizer must not apply them."""


class _Passes:
    """One step's hooks. The gradients are reduced after the last pass, and so before the clipping."""

    def __init__(self, session: ScriptSteps, memory: TrainerProgress, count: int) -> None:
        self._session, self._memory, self._left = session, memory, count
        self._loss: torch.Tensor | float = 0.0

    def before_pass(self) -> None:
        self._left -= 1
        if not self._left:
            self._session.before_last_pass()

    def after_pass(self, loss: torch.Tensor) -> None:
        self._loss = self._loss + loss
        if not self._left:
            self._memory.add_loss(self._loss)
            if not self._session.reduce():
                raise _StepDropped

    def on_clipped(self, grad_norm: torch.Tensor | float) -> None:
        self._session.log(self._loss, grad_norm)


class Training:
    def __init__(
        self, trainer: Trainer, steps: shims.Steps, loader: DataLoader[Any], job: LaunchedJob
    ) -> None:
        refusals.check_prepared(trainer, loader)
        checks.check_parallelism(steps.model, trainer.args.world_size)
        self._trainer, self._steps, self._job = trainer, steps, job
        self._data, self._memory = StepDataset(trainer, loader), TrainerProgress(trainer)
        with torch.random.fork_rng(devices=[]):  # A collator may mask tokens at random.
            self._first = self._data[0]
        self._reader = ReadAhead(loader, self._data, operator.itemgetter(0), list)
        args = trainer.args
        self._num_epochs = None if args.max_steps > 0 else args.num_train_epochs
        self._session = ScriptSteps(
            job,
            steps.model,
            [trainer.optimizer.optimizer],  # Inside Accelerate's wrapper.
            [trainer.lr_scheduler],
            numbers_of(trainer, self._data, self._first),
            steps=args.max_steps if self._num_epochs is None else None,
            epochs=self._num_epochs,
            state=self._memory,
        )
        self._session.bridge.known_model = TrainerModel(trainer)
        self._num_epochs_ended: int | None = None
        self._evaluated_commit: str | None = None

    def run(self) -> None:
        """Returns in one replica, once the job is complete."""
        session = self._session
        with self._own_folder_for_completions(), contextlib.closing(self._reader):
            with session.rehearsal():
                self._steps.rehearse(self._first.batches[0])
            while (passes := session.next_step()) is not None:
                if self._num_epochs_ended is None:
                    self._on_joined()
                with contextlib.suppress(_StepDropped):
                    self._take_step(self._read(passes))
        self._finish()

    def _on_joined(self) -> None:
        session, args = self._session, self._trainer.args
        self._num_epochs_ended = math.ceil(self._epoch) - 1
        self._trainer.state.epoch = 0.0 if session.step == 1 else self._epoch
        usual = TrainingArguments.save_strategy, TrainingArguments.save_steps
        wants_saves = args.save_strategy != "no" and (args.save_strategy, args.save_steps) != usual
        if wants_saves and (session.step, session.replica.slot, args.process_index) == (1, 0, 0):
            self._job.context.link.emit(events.NoteEvent(detail=_NO_SAVING))

    def _read(self, passes: list[range]) -> list[StepData]:
        data, left = [], list(passes)
        while left:
            if (numbers := left.pop(0)).start % len(self._data) == 0:
                shims.draw_as_an_epoch_does()
            data.append(self._reader.read(numbers, lambda: left + self._session.upcoming()))
        return data

    def _take_step(self, data: list[StepData]) -> None:
        """`data` has several steps' worth while this replica makes up for one that is away."""
        trainer, session, state = self._trainer, self._session, self._trainer.state
        batches = [batch for each in data for batch in each.batches]
        if batches:
            session.weigh(sum(each.weight for each in data))
        if refusals.generates(trainer.args):
            self._steps.forget_generations()
        epoch, state.max_steps = self._epoch, session.last_step
        self._steps.take(session.step, epoch, batches, _Passes(session, self._memory, len(batches)))
        self._log_and_evaluate()
        # The last epoch ends after the loop, with the final weights.
        is_last = state.global_step >= state.max_steps or epoch >= (self._num_epochs or math.inf)
        if math.floor(epoch) > (self._num_epochs_ended or 0) and not is_last:
            self._num_epochs_ended = math.floor(epoch)
            self._call("on_epoch_end")
            self._log_and_evaluate()
            if not trainer.control.should_training_stop:
                self._call("on_epoch_begin")
        # The Trainer stops by itself at max_steps, but the job's end moves if work is lost.
        if trainer.control.should_training_stop and state.global_step < state.max_steps:
            session.finish()
        trainer.control.should_training_stop = False

    @property
    def _epoch(self) -> float:
        """Of the whole job, so all replicas end an epoch in one step."""
        return self._data.epoch_after(math.ceil(round(self._session.epoch * len(self._data), 3)))

    def _call(self, event: str) -> None:
        trainer = self._trainer
        trainer.control = getattr(trainer.callback_handler, event)(
            trainer.args, trainer.state, trainer.control
        )

    def _log_and_evaluate(self) -> None:
        control = self._trainer.control
        refusals.check_control(control)
        should_evaluate = control.should_evaluate
        self._steps.log_if_due()
        if should_evaluate:
            self._session.validate(self._evaluate)

    def _evaluate(self) -> float | None:
        """Each commit once, or early stopping would take the same weights for a lack of progress."""
        commit, before = self._session.replica.base.id, self._evaluated_commit
        self._evaluated_commit = commit
        return None if commit == before else self._steps.evaluate()

    def _finish(self) -> None:
        trainer, state, step = self._trainer, self._trainer.state, self._session.step
        state.global_step = state.max_steps = step
        state.epoch = self._epoch
        if state.epoch != self._num_epochs_ended:  # They are equal if training stopped as an epoch ended.
            self._call("on_epoch_end")
        trainer.control.should_evaluate |= trainer.args.eval_strategy != "no"
        self._log_and_evaluate()
        self._steps.set_mean_loss(self._memory.mean_loss)

    def _own_folder_for_completions(self) -> contextlib.AbstractContextManager[None]:
        """TRL names a file of completions after the step, so all replicas would write the same one."""
        args = self._trainer.args
        if not getattr(args, "log_completions", False):
            return contextlib.nullcontext()
        folder = os.path.join(self._job.checkpointing.run_dir, "replicas", self._job.context.name)
        os.makedirs(os.path.join(folder, "completions"), exist_ok=True)
        return shims.replaced(args, output_dir=folder)
