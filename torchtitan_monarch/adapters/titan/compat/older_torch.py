"""No patch gives torch before 2.15 all that TorchTitan uses, so some settings are changed or refused."""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING

import torch

from torchtitan_monarch.adapters.titan.host import ForcedSetting
from torchtitan_monarch.adapters.titan.patches import older_torch as patched

if TYPE_CHECKING:
    from torchtitan.trainer import Trainer

# The oldest torch on which TorchTitan 0.4 runs with each of these above 1.
_OLDEST_TORCH = {
    "tensor_parallel_degree": (2, 14),
    "context_parallel_degree": (2, 14),
    "expert_parallel_degree": (2, 14),
    "pipeline_parallel_degree": (2, 15),
}


def check_parallelism(config: Trainer.Config) -> None:
    """Refuse the kinds of parallelism that TorchTitan 0.4 cannot run on this torch."""
    for key, oldest in _OLDEST_TORCH.items():
        if getattr(config.parallelism, key) > 1 and oldest > patched.RELEASE:
            raise patched.too_old(f"parallelism.{key} above 1", oldest)


def forced_settings(config: Trainer.Config) -> list[ForcedSetting]:
    """Return what torch before 2.13 forces on both releases of TorchTitan."""
    from torchtitan.components.loss import ChunkedLossWrapper

    release = f"torch {torch.__version__}"
    forced = []
    if not patched.has_mesh_dims():
        reason = f"{release} cannot replay attention masks"
        forced.append(ForcedSetting("training.disable_cuda_graphs", True, reason))
    if patched.RELEASE < (2, 13) and isinstance(config.loss, ChunkedLossWrapper.Config):
        reason = f"with a chunked loss, FSDP in {release} crashes in the backward pass"
        forced.append(ForcedSetting("loss", config.loss.loss_fn, reason))
    return forced


def has_varlen_options() -> bool:
    """Whether torch's varlen attention takes the arguments that TorchTitan 0.4 gives it."""
    from torch.nn.attention.varlen import varlen_attn

    needed = {"enable_gqa"} if torch.version.hip else {"enable_gqa", "num_splits"}
    return needed <= inspect.signature(varlen_attn).parameters.keys()
