"""TorchTitan 0.3 has no engine. This module shows its trainer as one, and hooks the trainer's passes."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, cast

import torch
from torchtitan.distributed import ParallelDims
from torchtitan.trainer import Trainer

from torchtitan_monarch.adapters.titan.trainer import FaultTolerantTrainer
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.replica.readers import Batch

if TYPE_CHECKING:
    from torchtitan_monarch.adapters.titan.engine import HookedEngine


class EnginelessTrainer(FaultTolerantTrainer):
    """Finds a step's last pass by counting the calls of `forward_backward_step`."""

    can_overlap = True
    _num_passes = 0

    def init_distributed(self) -> ParallelDims:
        dims = super().init_distributed()
        self._hooked_engine = cast("HookedEngine", _TrainerAsEngine(self))
        self.on_ranks_met(dims.dp_replicate * dims.dp_shard)
        return dims

    def train(self) -> None:
        # A CUDA graph is captured in its second step.
        is_eager = self.config.training.disable_cuda_graphs or self.device.type == "cpu"
        self.num_warm_up_steps = 1 if is_eager else 2
        self.has_static_gradients = not is_eager
        super().train()

    def train_step(self, data_iterator: Iterator[Batch]) -> None:
        self._num_passes = 0
        super().train_step(data_iterator)

    def forward_backward_step(self, **inputs: object) -> torch.Tensor:
        self.seed_pass(self._num_passes, "pass")
        self._num_passes += 1
        own_tokens = self._count_tokens(inputs.get("global_valid_tokens"))
        is_last = not self.has_replica or self._num_passes == self.gradient_accumulation_steps
        if is_last:
            self.before_last_pass()
        if self.is_idle:
            loss = torch.zeros((), device=self.device)
        elif own_tokens is None:
            loss = super().forward_backward_step(**inputs)
        else:
            loss = super().forward_backward_step(**inputs | {"global_valid_tokens": self._job_tokens})
            loss = self.as_own_mean(loss, own_tokens, self._job_tokens)
        if is_last:
            self.after_last_pass()
        return loss

    def _count_tokens(self, given: object) -> torch.Tensor | None:
        """Return the replica's count, or None if each pass makes its loss a mean by itself, as Flux's do."""
        if given is None:
            if self._rank_context.rules.data_spec.keeps_global_batch:
                raise ConfigError(
                    "The trainer gives forward_backward_step no global_valid_tokens, so it cannot add a "
                    "missing replica's passes to its own. Set "
                    "fault_tolerance.enable_constant_global_batch = false."
                )
            return None
        own_tokens = torch.as_tensor(given, device=self.device)
        if self._num_passes == 1:
            [self._job_tokens] = self.job_totals(own_tokens)
        return own_tokens

    def _step_optimizers(self, step: Callable[[], object], may_gate: bool) -> None:
        """The container's hooks may move weights after the last optimizer, and are part of the commit."""
        with self._replica_session.optimizer_step():
            super()._step_optimizers(step, may_gate)


TRAINER_HOOKS = EnginelessTrainer
"""The class that goes before the recipe's trainer."""


class _TrainerAsEngine:
    """Reads and writes the trainer's attributes as if they were an engine's.

    The trainer has, under the same names, all that 0.4 keeps in the engine and in `engine.optim`.
    """

    def __init__(self, trainer: Trainer) -> None:
        vars(self)["_trainer"] = trainer

    @property
    def optim(self) -> "_TrainerAsEngine":
        return self

    @property
    def pp_has_last_stage(self) -> bool:
        """TorchTitan 0.3 sets this attribute only in a pipeline."""
        return getattr(self._trainer, "pp_has_last_stage", True)

    def __getattr__(self, name: str) -> object:
        return getattr(self._trainer, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._trainer, name, value)
