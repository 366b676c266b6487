"""The private names and the patches that our hooks on TorchTitan's trainer and engine need.

Importing this module must not import torch, or `train` could not fork its template.
"""

from __future__ import annotations

import copy
import inspect
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from torchtitan_monarch.adapters.titan.patches.tools import override_in

if TYPE_CHECKING:
    import torch
    from torchtitan.components.optim import EMA, OptimizersContainer
    from torchtitan.config import Configurable
    from torchtitan.observability.metrics import BaseLogger, MetricsProcessor


def owner_of(config: Configurable.Config) -> type:
    """Return the class that a config builds.

    Why: our trainer subclasses the recipe's own, and a config keeps that class under a private name.

    Remove when a config has a public name for its class.
    """
    return config._owner


def saves_in_own_way(checkpointer: Configurable.Config) -> bool:
    """Return whether a checkpointer's class has replaced the saving of TorchTitan's `CheckpointManager`.

    Why: the job never calls those methods, and one of them is private.

    Remove when the job saves through the recipe's checkpointer.
    """
    from torchtitan.components.checkpointer import CheckpointManager

    owner = owner_of(checkpointer)
    names = ("save", "_save")
    return any(getattr(owner, name, None) is not getattr(CheckpointManager, name, None) for name in names)


def building_with(config: Configurable.Config, build: Callable[..., object]) -> Configurable.Config:
    """Return a copy of a config whose `build` is the given function.

    Why: the trainer builds its dataloader and validator inside its constructor, with no hook around either.

    Remove when the trainer builds each component in a method that a subclass can override.
    """
    proxy = copy.copy(config)
    members = {"__slots__": (), "build": staticmethod(build)}
    proxy.__class__ = type(type(config).__name__, (type(config),), members)
    return proxy


class MicrobatchHook:
    """Goes before `TrainingEngine`, and calls `before_microbatch` before each pass outside a pipeline.

    Why: a reduce that overlaps the backward pass must know which pass is the last, and the engine runs all
    of a step's passes inside one public method.

    Remove when the engine has a public hook for each microbatch.
    """

    def before_microbatch(self) -> None:
        raise NotImplementedError

    def _non_pp_forward_backward_microbatch(self, **inputs: object) -> torch.Tensor:
        self.before_microbatch()
        return super()._non_pp_forward_backward_microbatch(**inputs)  # type: ignore[misc]


class PassSeedingHook:
    """Goes before `TrainingEngine`, and calls `seed_pass` before each pass is prepared and before it runs.

    Why: a pass must draw the same random numbers in any replica. The engine prepares all of a step's passes
    and then runs them, some in a CUDA graph, and all that is common to its ways is a loop over a list.

    Remove when the engine has public hooks for each pass, or seeds a pass by its data.
    """

    seed_pass: Callable[[int, str], None] | None = None

    def _preprocess_microbatch_groups(self, groups: list[object], **options: object) -> list[object]:
        groups = self._seeded(groups, "inputs")
        return self._seeded(super()._preprocess_microbatch_groups(groups, **options), "pass")  # type: ignore[misc]

    def _forward_backward_body(self, groups: list[object], *args: object, **options: object) -> object:
        if options.get("preprocess_microbatch_groups_lazily"):
            groups = self._seeded(groups, "pass")
        return super()._forward_backward_body(groups, *args, **options)  # type: ignore[misc]

    def _seeded(self, groups: list[object], stage: str) -> list[object]:
        if self.seed_pass is None:
            return groups
        seed_pass: Callable[[int, str], None] = self.seed_pass

        class Seeded(list[object]):
            def __iter__(self) -> Iterator[object]:
                for number, group in enumerate(groups):
                    seed_pass(number, stage)
                    yield group

        return Seeded(groups)


def queue_behind_offloaded_ema(ema: EMA) -> None:
    """Have the trainer's stream wait until an EMA in host memory has its last update.

    Why: the update ends on a stream of its own, and a digest or a donor waits only for the trainer's.

    Remove when the EMA has a public way to wait for its update.
    """
    if ema._pending_event is not None:
        ema._pending_event.wait()


def watch_clipping(num_weights: int, on_norm: Callable[[torch.Tensor], None]) -> None:
    """Call `on_norm` between the norm of all the model's gradients and their clipping. It may change it.

    Why: replicas must clip by one norm, and that norm also tells whether a sum is sound. TorchTitan takes it
    and uses it inside one function.

    Remove when TorchTitan's clipper has a hook between the two.
    """
    from torchtitan.distributed import utils

    clip = utils.clip_grad_norm_
    scale = utils.torch.nn.utils.clip_grads_with_norm_
    is_due = False

    def watched_clip(parameters: object, *args: object, **kwargs: object) -> torch.Tensor:
        nonlocal is_due
        is_due = isinstance(parameters, list) and len(parameters) >= num_weights
        norm: torch.Tensor = clip(parameters, *args, **kwargs)
        if is_due:  # A pipeline's stage with no gradients scales nothing, and the other stages wait for it.
            is_due = False
            on_norm(norm)
        return norm

    def watched_scale(parameters: object, max_norm: float, norm: torch.Tensor, *args: object) -> None:
        nonlocal is_due
        if is_due:  # Weights on different meshes are scaled in several calls.
            is_due = False
            on_norm(norm)
        scale(parameters, max_norm, norm, *args)

    utils.clip_grad_norm_ = watched_clip
    override_in(utils, "torch")
    override_in(utils.torch, "nn")
    override_in(utils.torch.nn, "utils", clip_grads_with_norm_=watched_scale)


def route_optimizer_step(
    optimizers: torch.optim.Optimizer, run: Callable[[Callable[[], object], bool], None]
) -> None:
    """Have `run` take each step of TorchTitan's container of optimizers.

    It gets the step, with the container's hooks, and whether that does nothing but step the optimizers.

    Why: a hook of ours would come after those that move the experts' biases.

    Remove when an optimizer's hook can be put before the others.
    """
    from torchtitan_monarch.ft.patches.private_names import num_step_hooks

    step = optimizers.step
    is_stock = inspect.unwrap(type(optimizers).step).__qualname__ == "OptimizersContainer.step"
    vars(optimizers)["step"] = lambda closure=None: run(step, is_stock and not num_step_hooks(optimizers))


def has_hooks_after_step(optimizers: OptimizersContainer) -> bool:
    """Return whether the container of optimizers, or any optimizer in it, has a hook after its step.

    Why: such a hook may move weights in the warm-up, and only then is it worth copying them beforehand.

    Remove when an optimizer has a public way to list its hooks.
    """
    return any(each._optimizer_step_post_hooks for each in (optimizers, *optimizers))


def skip_assertion_on_device() -> None:
    """Turn off TorchTitan 0.4's assertion that a step's loss and gradients are finite.

    Why: an assertion that fails on the device takes the GPU's memory with it, and that may be the last copy
    of the state. A sync admits no update that is not finite.

    Remove when TorchTitan has a setting for the assertion.
    """
    from torchtitan.components.optim import optim

    override_in(optim, "torch", _assert_async=lambda condition, message: None)


def raise_on_logged_bad_loss(processor: MetricsProcessor) -> None:
    """Raise, on the host, when a loss that is logged is not finite.

    Why: without the assertion on the device, a recipe that diverges would otherwise log NaN and go on.

    Remove when `skip_assertion_on_device` is removed.
    """
    log = processor.log

    def log_if_finite(step: int, loss: float, *args: object, **kwargs: object) -> None:
        if not math.isfinite(loss):
            raise RuntimeError(f"Loss is not finite ({loss}) at step {step}.")
        log(step, loss, *args, **kwargs)

    processor.log = log_if_finite


def skip_metrics_while(processor: MetricsProcessor, is_throwaway: Callable[[], bool]) -> None:
    """Log no metrics for the steps whose result is thrown away.

    Why: a warm-up step or a step with no data would show as a loss, and the trainer logs inside its step.

    Remove when the trainer's step returns its metrics, and leaves the logging to its loop.
    """
    should_log = processor.should_log
    processor.should_log = lambda step: not is_throwaway() and should_log(step)


def before_metrics_log(processor: MetricsProcessor, correct: Callable[[float], float]) -> None:
    """Call `correct` with a step's loss before the step is logged, and log the loss that it returns.

    Why: the processor works out the speed and prints the loss in the one method that the trainer calls.

    Remove when the trainer's step returns its metrics, and leaves the logging to its loop.
    """
    log = processor.log

    def log_corrected(step: int, loss: float, *args: object, **kwargs: object) -> None:
        log(step, correct(loss), *args, **kwargs)

    processor.log = log_corrected


def add_metrics_logger(processor: MetricsProcessor, logger: BaseLogger) -> None:
    """Send the metrics to one more logger.

    Why: the job's events need the loss, and the processor builds its loggers from the config alone.

    Remove when the processor has a public way to add a logger.
    """
    from torchtitan_monarch.adapters.titan.upstream import metrics

    loggers = metrics.LoggerContainer()
    loggers.add_logger(processor.logger)
    loggers.add_logger(logger)
    processor.logger = loggers
