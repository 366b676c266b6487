"""The mixin, which lets the Trainer prepare everything and then takes its steps in the job's order.

The Trainer's own code still takes each step, through `patches/trainer.py`.
"""

import contextlib
import functools
import math
import operator
import os

import torch
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments
from transformers.trainer_utils import TrainOutput

from torchtitan_monarch.adapters.huggingface import refusals
from torchtitan_monarch.adapters.huggingface.batches import StepData, StepDataset, numbers_of
from torchtitan_monarch.adapters.huggingface.patches import trainer as patches
from torchtitan_monarch.adapters.huggingface.state import ProgressValues, TrainerModel, TrainerProgress
from torchtitan_monarch.adapters.pytorch import checks, launched
from torchtitan_monarch.adapters.pytorch.data import NumberCutter, ReadAhead
from torchtitan_monarch.adapters.pytorch.launched import LaunchedJob
from torchtitan_monarch.adapters.pytorch.steps import ScriptSteps
from torchtitan_monarch.adapters.session import StepDropped
from torchtitan_monarch.store import events

_NO_SAVING = (
    "The Trainer's save_strategy and save_steps are not used. The job saves every checkpoint.interval "
    "steps, and `torchtitan-monarch export` makes a model of any checkpoint."
)


class FaultTolerantMixin:
    """Makes a Trainer fault-tolerant. Put it first: `class MyTrainer(FaultTolerantMixin, Trainer)`.

    Under `torchtitan-monarch launch`, `train()` trains as one replica of the job, and returns in only one
    replica, which has the final weights. Run in any other way, the trainer is unchanged.
    """

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        if Trainer in cls.__mro__[: cls.__mro__.index(FaultTolerantMixin)]:
            raise TypeError(
                f"Make FaultTolerantMixin the first base of {cls.__name__}; after the trainer it is unused."
            )

    def __init__(self, *arguments: object, **options: object) -> None:
        job = launched.current()
        if job is not None:  # The check cannot wait, since the constructor already starts vLLM or DeepSpeed.
            for each in (*arguments, *options.values()):
                if isinstance(each, TrainingArguments):
                    refusals.check_arguments(each, job.settings)
        super().__init__(*arguments, **options)

    def train(
        self: Trainer, resume_from_checkpoint: str | bool | None = None, *more: object, **options: object
    ) -> TrainOutput:
        job = launched.current()
        if job is None:
            return super().train(resume_from_checkpoint, *more, **options)  # type: ignore[misc]
        refusals.check_arguments(self.args, job.settings)
        refusals.check_trainer(self, resume_from_checkpoint)
        patches.leave_out_ddp(self)

        def run(stepper: patches.TrainerStepper, loader: DataLoader[object]) -> None:
            TrainerLoop(self, stepper, loader, job).run()

        with patches.epochs_run_by(self, run):
            return super().train(None, *more, **options)  # type: ignore[misc]


class TrainerLoop:
    """Takes the place of the Trainer's loop over epochs.

    The Trainer counts epochs and steps from its start, but a replica may join at any step and shares each
    epoch with its peers. So this loop asks the job for each step, and calls the Trainer's logging,
    evaluation and callbacks where the job's step and epoch make them due.
    """

    def __init__(
        self, trainer: Trainer, stepper: patches.TrainerStepper, loader: DataLoader[object], job: LaunchedJob
    ) -> None:
        refusals.check_prepared(trainer, loader)
        checks.check_parallelism(stepper.model, trainer.args.world_size)
        self._trainer = trainer
        self._stepper = stepper
        self._job = job
        self._data = StepDataset(trainer, loader)
        self._progress = TrainerProgress(trainer)
        with torch.random.fork_rng(devices=[]):  # A collator may mask tokens at random.
            self._first = self._data[0]
        self._reader: ReadAhead[StepData, StepData] = ReadAhead(
            loader, self._data, operator.itemgetter(0), list
        )
        args = trainer.args
        self._num_epochs = None if args.max_steps > 0 else args.num_train_epochs
        # Replicas can share the batches that a step accumulates, unless one generation serves several.
        cutter = NumberCutter(args.gradient_accumulation_steps, self._data.count_batches)
        self._steps = ScriptSteps(
            job,
            stepper.model,
            [trainer.optimizer.optimizer],  # The real optimizer is inside Accelerate's wrapper.
            [trainer.lr_scheduler],
            numbers_of(trainer, self._data, self._first),
            steps=args.max_steps if self._num_epochs is None else None,
            epochs=self._num_epochs,
            state=self._progress,
            known_model=TrainerModel(trainer),
            cutter=None if refusals.generates(args) else cutter,
        )
        self._reader.seed_by(self._steps.random.reading_seed)
        self._dropped: tuple[int, ProgressValues] | None = None
        """The step that was last dropped, and the Trainer's progress from just before it."""

        self._num_epochs_ended: int | None = None
        """The epochs whose end the callbacks have heard of, or None until the replica has joined."""

        self._evaluated_commit: str | None = None
        self._is_restored_commit_evaluated = False
        """A memory copy's commit has a new id once it is restored."""

        self._steps.extras.keep(
            "record of the last evaluation",
            lambda: self._evaluated_commit == self._steps.last_commit_id,
            functools.partial(setattr, self, "_is_restored_commit_evaluated"),
        )

    def run(self) -> None:
        """Train until the job is complete. The call returns in only one replica."""
        with self._own_folder_for_completions(), contextlib.closing(self._reader):
            with self._steps.warm_up():
                self._steps.before_last_pass()
                self._stepper.warm_up(self._first.batches[0])
            while (passes := self._steps.next_step()) is not None:
                if self._num_epochs_ended is None:
                    self._on_joined()
                self._try_step(passes)
        self._finish()

    def _try_step(self, passes: list[range]) -> None:
        """Take a step, which leaves no trace if it is dropped and comes again.

        A drop goes back to the last commit's values, and those are from before that step's callbacks.
        """
        step = self._steps.step
        if self._dropped is not None and self._dropped[0] == step:
            self._progress.restore(self._dropped[1])
        self._dropped = None
        before = self._progress.values()
        try:
            self._take_step(passes, self._read(passes))
        except StepDropped:
            self._dropped = (step, before)

    def _on_joined(self) -> None:
        args = self._trainer.args
        is_first_step = self._steps.step == 1
        self._num_epochs_ended = math.ceil(self._epoch) - 1
        if self._is_restored_commit_evaluated:
            self._evaluated_commit = self._steps.last_commit_id
        self._trainer.state.epoch = 0.0 if is_first_step else self._epoch
        is_first_rank_of_job = self._steps.slot == 0 and args.process_index == 0
        if _asks_for_saves(args) and is_first_step and is_first_rank_of_job:
            self._job.context.link.emit(events.NoteEvent(detail=_NO_SAVING))

    def _read(self, passes: list[range]) -> list[StepData]:
        data = []
        left = list(passes)
        while left:
            numbers = left.pop(0)
            if numbers.start % len(self._data) == 0:
                patches.draw_as_an_epoch_does()
            data.append(self._reader.read(numbers, lambda: left + self._steps.upcoming()))
        return data

    def _take_step(self, passes: list[range], data: list[StepData]) -> None:
        """Take one step. `data` has several steps' worth while this replica makes up for an absent peer."""
        trainer = self._trainer
        state = trainer.state
        shares = self._count_shares(passes, data)
        for share in shares:
            for part in share.parts:
                self._steps.note_batch(share.batches[part])
        if refusals.generates(trainer.args):
            self._stepper.forget_generations()
        epoch = self._epoch
        state.max_steps = self._steps.last_step
        self._steps.random.seed_step(self._steps.step)
        hooks = _SessionHooks(self._steps, self._progress, passes, shares)
        self._stepper.take(self._steps.step, epoch, shares, hooks)
        self._log_and_evaluate()

        # The last epoch ends after the loop, with the final weights.
        is_last = state.global_step >= state.max_steps or epoch >= (self._num_epochs or math.inf)
        if math.floor(epoch) > (self._num_epochs_ended or 0) and not is_last:
            self._num_epochs_ended = math.floor(epoch)
            self._call_callbacks("on_epoch_end")
            self._log_and_evaluate()
            if not trainer.control.should_training_stop:
                self._call_callbacks("on_epoch_begin")

        # The Trainer stops by itself at max_steps, but the job's end moves if work is lost.
        if trainer.control.should_training_stop and state.global_step < state.max_steps:
            self._steps.finish()
        trainer.control.should_training_stop = False

    def _count_shares(self, passes: list[range], data: list[StepData]) -> list[patches.TrainerShare]:
        """Tell the job how many labels this replica computes, and weigh each share by all that it has."""
        shares = []
        num_own = 0
        for numbers, each in zip(passes, data, strict=True):
            parts = self._steps.parts[numbers] or range(len(each.batches))
            num_own += sum(each.weights[part] for part in parts)
            shares.append(patches.TrainerShare(each.batches, parts, 1.0))
        if not shares:
            return shares
        self._steps.count_tokens(num_own)
        if list(self._steps.parts.values()) == [None]:
            return shares
        total, *counts = self._steps.sum_over_ranks([num_own, *(sum(each.weights) for each in data)])
        pairs = zip(shares, counts, strict=True)
        return [share._replace(weight=count / max(total, 1)) for share, count in pairs]

    @property
    def _epoch(self) -> float:
        """The whole job's epoch, so that all replicas end an epoch in the same step."""
        num_steps = math.ceil(round(self._steps.epoch * len(self._data), 3))
        return self._data.epoch_after(num_steps)

    def _call_callbacks(self, event: str) -> None:
        trainer = self._trainer
        call = getattr(trainer.callback_handler, event)
        trainer.control = call(trainer.args, trainer.state, trainer.control)

    def _log_and_evaluate(self) -> None:
        control = self._trainer.control
        refusals.check_control(control)
        should_evaluate = control.should_evaluate
        self._stepper.log_if_due()
        if should_evaluate:
            self._steps.validate(self._evaluate)

    def _evaluate(self) -> float | None:
        """Score each commit once, or early stopping would take the same weights for a lack of progress."""
        commit_id = self._steps.last_commit_id
        if commit_id == self._evaluated_commit:
            return None
        self._evaluated_commit = commit_id
        return self._stepper.evaluate()

    def _finish(self) -> None:
        trainer = self._trainer
        state = trainer.state
        state.global_step = state.max_steps = self._steps.step
        state.epoch = self._epoch
        if state.epoch != self._num_epochs_ended:  # They are equal if training stopped as an epoch ended.
            self._call_callbacks("on_epoch_end")
        if trainer.args.eval_strategy != "no":
            trainer.control.should_evaluate = True
        self._log_and_evaluate()
        self._stepper.set_mean_loss(self._progress.mean_loss)

    def _own_folder_for_completions(self) -> contextlib.AbstractContextManager[None]:
        """TRL names a file of completions after the step, so all replicas would write the same file."""
        args = self._trainer.args
        if not getattr(args, "log_completions", False):
            return contextlib.nullcontext()
        folder = os.path.join(self._job.checkpointing.run_dir, "replicas", self._job.context.name)
        os.makedirs(os.path.join(folder, "completions"), exist_ok=True)
        return patches.replaced(args, output_dir=folder)


class _SessionHooks:
    """Reduces one step's gradients after its last pass, and so before the Trainer clips them.

    What the job calls a pass is here a whole share, which is as many of the Trainer's passes as it
    accumulates.
    """

    def __init__(
        self,
        steps: ScriptSteps,
        progress: TrainerProgress,
        passes: list[range],
        shares: list[patches.TrainerShare],
    ) -> None:
        self._steps = steps
        self._progress = progress
        self._shares_left = list(zip(passes, shares, strict=True))
        self._num_begun = 0
        """The batches of the first of `_shares_left` that have begun."""

        self._loss: torch.Tensor | float = 0.0

    def before_pass(self) -> None:
        numbers, share = self._shares_left[0]
        self._steps.begin_pass(numbers, share.parts[self._num_begun])
        self._num_begun += 1
        if len(self._shares_left) == 1 and self._num_begun == len(share.parts):
            self._steps.before_last_pass()

    def after_pass(self, loss: torch.Tensor) -> None:
        self._loss = self._loss + loss
        _, share = self._shares_left[0]
        if self._num_begun < len(share.parts):
            return
        self._steps.end_pass(share.weight)
        self._shares_left.pop(0)
        self._num_begun = 0
        if not self._shares_left:
            self._progress.add_loss(self._loss)
            if not self._steps.reduce():
                raise StepDropped

    def on_clipped(self, grad_norm: torch.Tensor | float) -> None:
        self._steps.log(self._loss, grad_norm)


def _asks_for_saves(args: TrainingArguments) -> bool:
    """Say whether the script has chosen when to save, as against leaving the Trainer's defaults."""
    defaults = (TrainingArguments.save_strategy, TrainingArguments.save_steps)
    return args.save_strategy != "no" and (args.save_strategy, args.save_steps) != defaults
