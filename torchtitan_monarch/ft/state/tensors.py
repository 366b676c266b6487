"""This rank's shards of the model, and digests of tensors."""

from collections.abc import Iterable, Sequence

import torch
import xxhash
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torchtitan.components.checkpointer.utils import canonical_fqn

from torchtitan_monarch.errors import ConfigError

_DIGEST_ROW_BYTES = 1 << 17


def local(tensor: torch.Tensor) -> torch.Tensor:
    """A flat view of this rank's shard. `state_dict()` would be a collective, and may copy."""
    with torch.no_grad():  # Any operation on the DTensor itself would take several times as long.
        return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach().view(-1)


def reshard(model_parts: Sequence[nn.Module]) -> None:
    """Drop FSDP's gathered weights, which outlive a forward pass with no backward."""
    for part in model_parts:
        for module in part.modules():
            if isinstance(module, FSDPModule):
                module.reshard()


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.cuda.current_stream(device).synchronize()


class ModelTensors:
    """The model's state by what a sync does with it. Tied weights appear once."""

    def __init__(self, model_parts: Sequence[nn.Module]) -> None:
        reshard(model_parts)
        self.trained: dict[str, torch.Tensor] = {}
        self.averaged: dict[str, torch.Tensor] = {}
        """Buffers that training changes, such as an MoE router's bias."""
        self.copied: dict[str, torch.Tensor] = {}
        """Frozen weights and counters, which only a joiner needs."""

        for part in model_parts:
            for name, parameter in part.named_parameters():
                (self.trained if parameter.requires_grad else self.copied)[canonical_fqn(name)] = parameter
            persistent = part.state_dict().keys()
            for name, buffer in part.named_buffers():
                if (name := canonical_fqn(name)) in persistent:
                    (self.averaged if buffer.is_floating_point() else self.copied)[name] = buffer
        for name, tensor in (self.trained | self.averaged | self.copied).items():
            try:
                local(tensor)
            except RuntimeError as error:
                raise ConfigError(f"{name} is not contiguous, so it cannot be healed in place.") from error


def digest(tensors: Iterable[torch.Tensor], device: torch.device) -> str:
    """A hash of the tensors' bits that runs at the speed of device memory.

    Rows are summed as integers where they lie, and the sums are hashed. Any one changed word
    changes the result. It guards against faults, not against an adversary.
    """
    pieces = [torch.empty(0, dtype=torch.uint8, device=device)]
    for tensor in tensors:
        if not tensor.numel():
            continue
        raw = tensor.to(device, non_blocking=True).view(torch.uint8)
        if raw.storage_offset() % 8:
            raw = raw.clone()
        whole = raw.numel() - raw.numel() % _DIGEST_ROW_BYTES
        if whole:
            rows = raw[:whole].view(torch.int64).view(-1, _DIGEST_ROW_BYTES // 8)
            pieces.append(rows.sum(dim=1).view(torch.uint8))
        if whole < raw.numel():
            pieces.append(raw[whole:].clone())
    return xxhash.xxh3_64_hexdigest(torch.cat(pieces).cpu().numpy().data)
