"""Where the protocol hooks into TorchTitan 0.3's trainer."""

from collections.abc import Iterator
from typing import Any

import torch
from torchtitan.distributed import ParallelDims

from torchtitan_monarch.adapters.titan.trainer import FaultTolerantTrainer


def degrees_of(parallelism: Any, num_ranks: int) -> Any:
    return ParallelDims.from_config(parallelism, num_ranks)


def unsupported(config: Any) -> list[tuple[bool, str, str]]:
    return []


class HookedTrainer(FaultTolerantTrainer):
    can_overlap = True
    _num_passes = 0

    def init_distributed(self) -> Any:
        dims = super().init_distributed()
        self.core = self
        self.on_ranks_met(dims.dp_replicate * dims.dp_shard)
        return dims

    def train(self) -> None:
        # A CUDA graph is captured in its second step.
        is_eager = self.config.training.disable_cuda_graphs or self.device.type == "cpu"
        self.num_warm_up_steps = 1 if is_eager else 2
        super().train()

    def train_step(self, data_iterator: Iterator[Any]) -> None:
        self._num_passes = 0
        super().train_step(data_iterator)

    def forward_backward_step(self, **inputs: Any) -> torch.Tensor:
        self._num_passes += 1
        is_last = self.replica is None or self._num_passes == self.gradient_accumulation_steps
        if is_last:
            self.before_last_pass()
        loss = (
            torch.zeros((), device=self.device) if self.is_idle else super().forward_backward_step(**inputs)
        )
        if is_last:
            self.after_last_pass()
        return loss
