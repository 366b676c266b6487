"""Refuses the scripts whose replicas would drift apart in silence."""

import contextlib
import math
from collections.abc import Iterator, Sequence

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from torchtitan_monarch.adapters.pytorch.patches import private
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.state import tensors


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


class BufferGuard:
    """Undoes what a pass that is thrown away does to a model's buffers, such as batch norm's statistics."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        state = tensors.ModelTensors([model], private.canonical_name)
        everything = (state.averaged | state.copied).items()
        self._buffers = {name: each for name, each in everything if not isinstance(each, torch.nn.Parameter)}

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """Restore the buffers afterwards, and refuse a model that has replaced a buffer meanwhile."""
        saved = [tensors.local(buffer).clone() for buffer in self._buffers.values()]
        yield
        tensors.reshard([self._model])
        present = set(map(id, self._model.buffers()))
        for (name, buffer), values in zip(self._buffers.items(), saved, strict=True):
            if id(buffer) not in present:
                raise ConfigError(
                    f"The model replaces its buffer {name} with a new tensor, which would not be synced. "
                    "Change it in place, as with copy_, or register it with persistent=False."
                )
            tensors.local(buffer).copy_(values)
