"""Refuses the scripts whose replicas would drift apart in silence."""

import math
from collections.abc import Sequence

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from torchtitan_monarch.errors import ConfigError


def check_length(steps: int | None, epochs: float | None, passes: int) -> None:
    if (steps is None) == (epochs is None):
        raise ConfigError("Say how long to train, with one of steps= and epochs=.")
    if epochs is not None and not (isinstance(epochs, int | float) and 0 < epochs < math.inf):
        raise ConfigError(f"epochs is {epochs!r}; set it to a number above 0.")
    for name, value in (("steps", steps), ("accumulation_steps", passes)):
        if value is not None and not (isinstance(value, int) and value > 0):
            raise ConfigError(f"{name} is {value!r}; set it to an integer, 1 or more.")


def check_weights(model: nn.Module, optimizers: Sequence[torch.optim.Optimizer]) -> None:
    """Require that the model holds every weight that is trained, and that there is some such weight."""
    own = set(map(id, model.parameters()))
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    if any(id(weight) not in own for group in groups for weight in group["params"]):
        raise ConfigError(
            "The optimizer has weights that the model does not, which would not be synced. Put every "
            "trained module in one, such as an nn.ModuleDict, and make the optimizer after fully_shard."
        )
    if not any(weight.requires_grad for weight in model.parameters()):
        raise ConfigError("Every weight of the model is frozen, so there is nothing to train.")


def uses_ddp(model: nn.Module) -> bool:
    return any(isinstance(module, DistributedDataParallel) for module in model.modules())


def check_parallelism(model: nn.Module, num_ranks: int) -> None:
    """Require that the ranks average their gradients, since each rank is given other samples."""
    uses_fsdp = any(isinstance(module, FSDPModule) for module in model.modules())
    for name, weight in model.named_parameters():
        if num_ranks == 1 or not weight.requires_grad:
            continue
        if isinstance(weight, DTensor):
            is_whole = weight.device_mesh.size() == num_ranks
            is_data_parallel = all(each.is_replicate() for each in weight.placements[:-1])
            if not (uses_fsdp and is_whole and is_data_parallel):
                raise ConfigError(
                    f"{name} is split in another way than by fully_shard over all {num_ranks} ranks of the "
                    "replica. Tensor and pipeline parallelism need a TorchTitan job."
                )
        elif not uses_ddp(model):
            raise ConfigError(
                f"A replica has {num_ranks} ranks, and nothing averages the gradient of {name} between them. "
                "Apply fully_shard to the whole model, or use one rank (monarch.procs_per_host)."
            )
