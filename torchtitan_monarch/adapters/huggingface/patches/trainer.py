"""Lets a Trainer be taken one step at a time. The extras pin the releases that have these private names."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol, cast

import torch
from accelerate import DistributedType
from torch.utils.data import DataLoader
from transformers import Trainer, TrainerControl, TrainerState, TrainingArguments


@contextlib.contextmanager
def replaced(owner: object, **values: object) -> Iterator[None]:
    """Replace attributes for a while, on the instance, so that no subclass's override can bypass them.

    Why: the Trainer has no hooks at the places where a replica must act.

    Remove when no other patch here needs it.
    """
    own = vars(owner)
    before = {name: own[name] for name in values if name in own}
    own.update(values)
    try:
        yield
    finally:
        for name in values:
            del own[name]
        own.update(before)


@contextlib.contextmanager
def epochs_run_by(
    trainer: Trainer, run: Callable[["TrainerStepper", DataLoader[object]], None]
) -> Iterator[None]:
    """Have `train()` call `run` once, after `on_epoch_begin`, in place of all its epochs.

    Why: the job decides which step comes next, and the Trainer's loop over epochs is private.

    Remove when the Trainer lets a subclass supply the loop over steps.
    """
    run_epoch = trainer._run_epoch

    def run_all(*, train_dataloader: DataLoader[object], **context: object) -> None:
        run(TrainerStepper(trainer, run_epoch, context), train_dataloader)
        trainer.control.should_training_stop = True

    with replaced(trainer, _run_epoch=run_all):
        yield


def draw_as_an_epoch_does() -> None:
    """Take one number from torch's generator, as a `DataLoader` does when it begins an epoch.

    Why: dropout comes after that draw, and one replica must end with the plain Trainer's weights.

    Remove when a `DataLoader` no longer draws its base seed from the global generator.
    """
    torch.empty((), dtype=torch.int64).random_()


def has_adapters(model: torch.nn.Module) -> bool:
    """Say whether `add_adapter` has put PEFT's layers into a transformers model.

    Why: `export` cannot write such a model, and a private flag is what shows it.

    Remove when transformers makes that flag public.
    """
    return getattr(model, "_hf_peft_config_loaded", False)


def leave_out_ddp(trainer: Trainer) -> None:
    """Tell Accelerate that a replica of one rank is not distributed.

    Why: it wraps even one rank's model in DDP, whose copy of the gradients would serve nothing.

    Remove when Accelerate leaves out DDP for a world of one rank.
    """
    if trainer.args.world_size == 1 and not trainer.is_fsdp_enabled:
        for state in (trainer.accelerator.state, trainer.args.distributed_state):
            state.distributed_type = DistributedType.NO


def shifts_labels(trainer: Trainer) -> bool:
    """Say whether the loss leaves out each row's first label.

    Why: an update is weighed by the labels that its loss counts, and the Trainer keeps this private.

    Remove when the Trainer has a public way to count one rank's labels.
    """
    return trainer._loss_shifts_labels


class TrainerShare(NamedTuple):
    """The batches of one step of the Trainer's dataloader, which one replica of a whole job would take.

    Why: a survivor takes several in a step, or a part of one, and the Trainer would normalize its loss over
    just the batches that it is given.

    Remove when `TrainerStepper` is removed.
    """

    batches: list[object]
    parts: range
    """The places of the batches that this replica computes."""

    weight: float
    """The factor on the share's loss, which makes the replica's loss a mean over its own labels."""


class StepHooks(Protocol):
    """Hears of the phases of one of the Trainer's steps.

    Why: no callback comes between a step's last backward pass and its clipping.

    Remove when `TrainerStepper` is removed.
    """

    def before_pass(self) -> None: ...

    def after_pass(self, loss: torch.Tensor) -> None:
        """The Trainer has counted the pass's loss and tokens."""

    def on_clipped(self, grad_norm: torch.Tensor | float) -> None:
        """The optimizer is about to step. The norm is from before the clipping."""


class TrainerStepper:
    """Takes a Trainer that is ready to train one step at a time, by running epochs of one step.

    Why: the Trainer's step is in the middle of its private `_run_epoch`, and a copy of that code would miss
    a subclass's overrides and the next release's fixes.

    Remove when the Trainer has a public method that takes one optimizer step on given batches.
    """

    def __init__(self, trainer: Trainer, run_epoch: Callable[..., None], context: dict[str, object]) -> None:
        self._trainer = trainer
        self._run_epoch = run_epoch
        self._context = context
        """The arguments that the Trainer has passed to `_run_epoch`."""

        self.model = cast(torch.nn.Module, context["model"])
        """The model with its wrappers, such as DDP."""

        self._num_unlogged = 0
        self._rate: float | None = None
        self._grad_norm: torch.Tensor | float | None = None

    def warm_up(self, batch: object) -> None:
        """Take one forward and backward pass, which no log counts."""
        trainer = self._trainer
        trainer.current_gradient_accumulation_steps = 1
        _, num_items = trainer.get_batch_samples(iter([batch]), 1, trainer.args.device)
        trainer.training_step(self.model, batch, num_items)
        if hasattr(trainer, "_metrics"):  # TRL's trainers collect them as they compute the loss.
            trainer._metrics["train"].clear()

    def take(self, step: int, epoch: float, shares: list[TrainerShare], hooks: StepHooks) -> None:
        """Accumulate, clip and step, as an epoch of only these batches. It neither logs nor ends an epoch.

        With no batches it clips and steps on the gradients that are there, and callbacks run then too,
        since they may change gradients. An error from a hook leaves no trace in the logged loss.
        """
        trainer = self._trainer
        handler = trainer.callback_handler
        on_substep_end = handler.on_substep_end
        on_step_end = handler.on_step_end
        get_grad_norm = trainer._get_grad_norm
        training_step = trainer.training_step
        count_tokens = trainer._track_num_input_tokens
        loss_before = trainer._tr_loss.clone()
        stop_requests: set[str] = set()
        losses: list[torch.Tensor] = []
        batches = [share.batches[part] for share in shares for part in share.parts]
        share_of_pass = (share for share in shares for _ in share.parts)

        def take_pass(model: torch.nn.Module, inputs: object, num_items: object) -> torch.Tensor:
            if not batches:
                return torch.zeros_like(loss_before)
            hooks.before_pass()
            if len(shares) == 1 and len(batches) == len(shares[0].batches):
                losses.append(training_step(model, inputs, num_items))
            else:
                losses.append(self._take_pass_of(next(share_of_pass), training_step, inputs))
            return losses[-1]

        def end_pass(inputs: object) -> None:
            if batches:
                count_tokens(inputs)
                hooks.after_pass(losses.pop())

        def end_substep(*arguments: object) -> TrainerControl:
            """Put off a callback's request to stop, which would leave the step's data half trained on."""
            control = on_substep_end(*arguments)
            for flag in ("should_training_stop", "should_epoch_stop"):
                if getattr(control, flag):
                    stop_requests.add(flag)
                setattr(control, flag, False)
            return control

        def end_step(args: TrainingArguments, state: TrainerState, control: TrainerControl) -> TrainerControl:
            state.epoch = epoch
            for flag in stop_requests:
                setattr(control, flag, True)
            return on_step_end(args, state, control)

        def clipped(*arguments: object, **options: object) -> torch.Tensor | float:
            norm = get_grad_norm(*arguments, **options)
            hooks.on_clipped(norm)
            return norm

        def keep_for_log(
            _: object, grad_norm: torch.Tensor | None, *__: object, learning_rate: float
        ) -> None:
            self._grad_norm = grad_norm
            self._rate = learning_rate

        epoch_of_one = {
            "train_dataloader": batches or [{}],
            "steps_in_epoch": len(batches) or 1,
            "num_update_steps_per_epoch": 1,
        }
        trainer.state.global_step = step - 1
        # The Trainer divides by the distance to the last logged step, which a heal would have stretched.
        trainer._globalstep_last_logged = step - 1 - self._num_unlogged
        with (
            replaced(
                trainer,
                training_step=take_pass,
                _track_num_input_tokens=end_pass,
                _get_grad_norm=clipped,
                _maybe_log_save_evaluate=keep_for_log,
            ),
            replaced(trainer.args, gradient_accumulation_steps=len(batches) or 1),
            replaced(
                handler,
                on_substep_end=end_substep,
                on_step_end=end_step,
                on_epoch_end=lambda args, state, control: control,
            ),
        ):
            try:
                self._run_epoch(**self._context | epoch_of_one)
            except BaseException:
                trainer._tr_loss.copy_(loss_before)
                raise
        if batches:
            self._num_unlogged += 1

    def _take_pass_of(
        self, share: TrainerShare, training_step: Callable[..., torch.Tensor], inputs: object
    ) -> torch.Tensor:
        """Take a pass as if its share were the whole step, and weigh its gradients as the sync would."""
        trainer = self._trainer
        backward = trainer.accelerator.backward
        _, num_items = trainer.get_batch_samples(iter(share.batches), len(share.batches), trainer.args.device)
        trainer.current_gradient_accumulation_steps = len(share.batches)

        def weighted_backward(loss: torch.Tensor, **options: object) -> None:
            backward(loss * share.weight, **options)

        with replaced(trainer.accelerator, backward=weighted_backward):
            return training_step(self.model, inputs, num_items) * share.weight

    def log_if_due(self) -> None:
        """Log the mean loss of the steps that this process has trained since it last logged, if due."""
        trainer = self._trainer
        control = trainer.control
        context = self._context
        control.should_evaluate = control.should_save = False
        if control.should_log and self._num_unlogged:
            trainer._globalstep_last_logged = trainer.state.global_step - self._num_unlogged
            self._num_unlogged = 0
            trainer._maybe_log_save_evaluate(
                trainer._tr_loss, self._grad_norm, self.model, context["trial"], trainer.state.epoch,
                context["ignore_keys_for_eval"], context["start_time"], learning_rate=self._rate,
            )  # fmt: skip

    def evaluate(self) -> float | None:
        """Evaluate, and return the loss, which is that of the first set if there are several."""
        trainer = self._trainer
        trial = self._context["trial"]
        metrics = trainer._evaluate(trial, self._context["ignore_keys_for_eval"])
        trainer._determine_best_metric(metrics=metrics, trial=trial)
        return next((value for name, value in metrics.items() if name.endswith("_loss")), None)

    def set_mean_loss(self, loss: float) -> None:
        """Set what `train()` returns as the training loss."""
        self._trainer._tr_loss.zero_()
        self._trainer._total_loss_scalar = loss * self._trainer.state.global_step

    def forget_generations(self) -> None:
        """Drop the completions that TRL keeps between passes, since a heal changes policy and prompts."""
        self._trainer._buffered_inputs = None
        self._trainer._step = 0


def counters_of(trainer: Trainer) -> dict[str, float]:
    """Return the numbers that training changes in the trainer itself, by the names of its attributes.

    Why: a replacement must get them back, and `TrainerState` does not have them.

    Remove when transformers and TRL keep these counters in `TrainerState`.
    """
    names = ["current_flos", "_total_train_tokens"]
    if getattr(trainer, "use_adaptive_entropy", False):
        names += ["entropy_coef", "_last_world_entropy"]
    return {name: getattr(trainer, name) for name in names if hasattr(trainer, name)}
