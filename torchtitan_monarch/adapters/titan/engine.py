"""Where the protocol hooks into TorchTitan 0.4's trainer and its engine."""

import copy
import functools
import math
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torchtitan.components.optim import optim
from torchtitan.distributed import ParallelismContext
from torchtitan.distributed.cuda_graph import NUM_CUDA_GRAPH_WARMUP_STEPS, cuda_graphs_supported
from torchtitan.distributed.parallelism_context import DistributedTopology
from torchtitan.training_engine import ForwardBackwardResult, TrainingEngine

from torchtitan_monarch.adapters.titan import layout
from torchtitan_monarch.adapters.titan.patches import private
from torchtitan_monarch.adapters.titan.switches import SwitchedCheckpointer
from torchtitan_monarch.adapters.titan.trainer import FaultTolerantTrainer, StepDropped
from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.replica.interfaces import RankContext


def degrees_of(parallelism: Any, num_ranks: int) -> Any:
    parallelism = copy.copy(parallelism)
    parallelism.save_parallelism_folder = None  # Saving it needs the ranks.
    return ParallelismContext.from_config(parallelism, DistributedTopology(num_ranks), dump_folder="")


def unsupported(config: Any) -> list[tuple[bool, str, str]]:
    """Whether it is set, its name and the fix, for each of this release's settings that a replica refuses."""
    return [
        (config.optim.ema is not None, "optim.ema", 'set it to "none", since no replica could heal it'),
        (config.optim.enable_cuda_graph, "optim.enable_cuda_graph", "turn it off"),
    ]


class HookedTrainer(FaultTolerantTrainer):
    engine_cls: Any

    def __init__(self, config: Any, settings: FaultToleranceConfig, context: RankContext) -> None:
        _leave_bad_numbers_to_the_sync()
        config.checkpointer = config.checkpointer or SwitchedCheckpointer.Config()
        if validator := layout.validator_of(config):
            config.validator = _eager_and_even(validator)
        if config.training.num_tokens_per_train_step > 0 or settings.enable_constant_global_batch:
            _allow_any_number_of_passes(config)
        has_graph = not config.training.disable_cuda_graphs and cuda_graphs_supported()
        self.num_warm_up_steps = NUM_CUDA_GRAPH_WARMUP_STEPS + 1 if has_graph else 1
        # A graph runs no hooks, and a replay for silent corruption runs each pass again.
        self.can_overlap = not has_graph and config.sdc_replayer is None
        own = self.engine_cls
        self.engine_cls = functools.partial(type(f"Hooked{own.__name__}", (HookedEngine, own), {}), self)
        super().__init__(config, settings, context)
        if not isinstance(self.engine, HookedEngine):
            raise ConfigError(
                "The trainer builds its engine by itself; have it name the class in engine_cls."
            )
        self._stop_at_a_bad_loss()

    def train_step(self, data_iterator: Iterator[Any]) -> None:
        engine, metrics = self.core, self.metrics_processor
        # TorchTitan divides by the steps since the last log, and a replica may have gone back.
        if (metrics.step_last_log or 0) > engine.step:
            metrics.step_last_log = engine.step
        engine.step += 1
        engine.is_in_step = True
        try:
            super().train_step(data_iterator)
        finally:
            engine.is_in_step = False

    def _stop_at_a_bad_loss(self) -> None:
        log = self.metrics_processor.log

        def log_if_finite(step: int, loss: float, *args: Any, **kwargs: Any) -> None:
            if not math.isfinite(loss):
                raise RuntimeError(f"Loss is not finite ({loss}) at step {step}.")
            log(step, loss, *args, **kwargs)

        self.metrics_processor.log = log_if_finite


class HookedEngine(TrainingEngine):
    step = 0
    """As the runtime counts: it rises before a step, whether or not the optimizer then applies it."""

    is_in_step = False

    def __init__(self, trainer: HookedTrainer, *args: Any, **kwargs: Any) -> None:
        self._trainer, trainer.core = trainer, self
        self._passes_left = 0
        super().__init__(*args, **kwargs)
        trainer.on_ranks_met(self.parallelism_context.dp_replicate * self.parallelism_context.dp_shard)

    @property
    def num_completed_steps(self) -> int:
        return self.step - self.is_in_step

    @num_completed_steps.setter
    def num_completed_steps(self, count: int) -> None:
        self.step, self.is_in_step = count, False

    @property
    def optimizers(self) -> Any:
        return self.optim.optimizers

    @property
    def lr_schedulers(self) -> Any:
        return self.optim.lr_schedulers

    @lr_schedulers.setter
    def lr_schedulers(self, schedulers: Any) -> None:
        self.optim.lr_schedulers = schedulers

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"step": self.step}

    def forward_backward(self, *, microbatch_groups: list[Any], **counts: Any) -> Any:
        trainer = self._trainer
        runs_each_pass = trainer.can_overlap and not (trainer.is_idle or self.parallelism_context.pp_enabled)
        self._passes_left = len(microbatch_groups) if runs_each_pass else 0
        if not runs_each_pass:
            trainer.before_last_pass()
        if trainer.is_idle:
            # A graph for each pass adds to gradients that must stay where they are.
            self.optim.zero_grad(set_to_none=not self.config.training.cuda_graph_per_microbatch_group)
            self.loss = torch.zeros((), device=self.device)
            result = ForwardBackwardResult(self.loss, [])
        else:
            result = super().forward_backward(microbatch_groups=microbatch_groups, **counts)
        try:
            trainer.after_last_pass()
        except StepDropped:
            private.forget_auxiliary_losses(self.model_parts)
            raise
        self.is_in_step = trainer.replica is not None  # The sync may have loaded a state.
        return result

    def _non_pp_forward_backward_microbatch(self, **inputs: Any) -> torch.Tensor:
        self._passes_left -= 1
        if self._passes_left == 0:
            self._trainer.before_last_pass()
        return super()._non_pp_forward_backward_microbatch(**inputs)


def _leave_bad_numbers_to_the_sync() -> None:
    """TorchTitan asserts on the device that a step is finite, and a failure there takes the GPU's memory.

    That may be the last copy of the state. A sync admits no update that is not finite.
    """
    optim.torch = SimpleNamespace(**{**vars(torch), "_assert_async": lambda condition, message: None})


def _allow_any_number_of_passes(config: Any) -> None:
    """A replica's share of a step changes with the members and at the data's end, and a graph's cannot."""
    training = config.training
    if training.disable_cuda_graphs or not cuda_graphs_supported():
        return
    if config.sdc_replayer is None and not config.parallelism.fsdp_defer_gradient_reduction:
        training.cuda_graph_per_microbatch_group = True
    else:
        training.disable_cuda_graphs = True


def _eager_and_even(config: Any) -> Any:
    """A copy of a validator's config, for one that has no CUDA graph and may read all its data on any ranks.

    Its graph would put off the training's until syncs are under way. `keep_ranks_in_step` evens the data.
    """

    def build(self: Any, **arguments: Any) -> Any:
        is_whole = getattr(config, "steps", None) == -1
        num_ranks = arguments["dp_world_size"]
        changes = {"cuda_graph_enabled": False, "dp_world_size": 1 if is_whole else num_ranks}
        validator = config.build(**arguments | changes)
        validator.dp_world_size = num_ranks
        return validator

    return private.building_with(config, build)
