"""Scripts whose replicas would drift apart in silence, refused before they train."""

import math
import weakref
from collections.abc import Callable, Sequence

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.state.inner import is_dry_step


def check_length(steps: int | None, epochs: float | None, passes: int) -> None:
    if (steps is None) == (epochs is None):
        raise ConfigError("Say how long to train, with one of steps= and epochs=.")
    if epochs is not None and not (isinstance(epochs, int | float) and 0 < epochs < math.inf):
        raise ConfigError(f"epochs is {epochs!r}; set it to a number above 0.")
    for name, value in (("steps", steps), ("accumulation_steps", passes)):
        if value is not None and not (isinstance(value, int) and value > 0):
            raise ConfigError(f"{name} is {value!r}; set it to an integer, 1 or more.")


def check_weights(model: nn.Module, optimizers: Sequence[torch.optim.Optimizer]) -> None:
    own = set(map(id, model.parameters()))
    if any(id(w) not in own for each in optimizers for group in each.param_groups for w in group["params"]):
        raise ConfigError(
            "The optimizer has weights that the model does not, which would not be synced. Put every "
            "trained module in one, such as an nn.ModuleDict, and make the optimizer after fully_shard."
        )
    if not any(weight.requires_grad for weight in model.parameters()):
        raise ConfigError("Every weight of the model is frozen, so there is nothing to train.")


def refuse_later_optimizers(
    model: nn.Module, optimizers: Sequence[torch.optim.Optimizer], current_step: Callable[[], int]
) -> RemovableHandle:
    """In exact mode a joiner must step as its peers do, and it cannot get the state of an unknown optimizer.

    One that steps from the first step on is let through, since it may be inside one of `optimizers`.
    """
    known = weakref.WeakSet(optimizers)
    first_step: int | None = None

    def check(optimizer: torch.optim.Optimizer, *_: object) -> None:
        nonlocal first_step
        if first_step is None and not is_dry_step(optimizer):
            first_step = current_step()
        if optimizer in known:
            return
        held = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
        if first_step not in (None, current_step()) and not held.isdisjoint(map(id, model.parameters())):
            raise ConfigError(
                "The script has made a new optimizer in mid-run, whose state cannot be healed or saved. "
                "Give the new weights to the first optimizer, with add_param_group."
            )
        known.add(optimizer)

    return register_optimizer_step_pre_hook(check)


def uses_ddp(model: nn.Module) -> bool:
    return any(isinstance(module, DistributedDataParallel) for module in model.modules())


def check_parallelism(model: nn.Module, num_ranks: int) -> None:
    """Each rank is given other samples, so the ranks must average their gradients."""
    uses_fsdp = any(isinstance(module, FSDPModule) for module in model.modules())
    for name, weight in model.named_parameters():
        if num_ranks == 1 or not weight.requires_grad:
            continue
        if isinstance(weight, DTensor):
            is_whole = weight.device_mesh.size() == num_ranks
            if not (uses_fsdp and is_whole and all(each.is_replicate() for each in weight.placements[:-1])):
                raise ConfigError(
                    f"{name} is split in another way than by fully_shard over all {num_ranks} ranks of the "
                    "replica. Tensor and pipeline parallelism need a TorchTitan job."
                )
        elif not uses_ddp(model):
            raise ConfigError(
                f"A replica has {num_ranks} ranks, and nothing averages the gradient of {name} between them. "
                "Apply fully_shard to the whole model, or use one rank (monarch.procs_per_host)."
            )
