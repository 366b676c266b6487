"""The parts of torch 2.14 that both releases of TorchTitan use, and older releases of torch lack."""

import functools
import inspect
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.fsdp
from torch.nn.attention import flex_attention

from torchtitan_monarch.adapters import versions
from torchtitan_monarch.adapters.titan.patches.tools import rebind

RELEASE = versions.minor_release(torch.__version__)

Setting = tuple[str, object, str]
"""The name and the value of a setting that is forced, and the reason."""


@dataclass(frozen=True)
class DataParallelMeshDims:
    """Lets TorchTitan import. FSDP is never given one."""

    shard: Any = None
    replicate: Any = None


def install() -> None:
    # Remove when the oldest supported torch is 2.14.
    if not hasattr(dist, "set_timeout"):
        dist.set_timeout = dist.distributed_c10d._set_pg_timeout  # type: ignore[attr-defined]

    # Remove these two when the oldest supported torch is 2.13.
    if not hasattr(torch.distributed.fsdp, "DataParallelMeshDims"):
        torch.distributed.fsdp.DataParallelMeshDims = DataParallelMeshDims  # type: ignore
    if "separate_full_blocks" not in inspect.signature(flex_attention.create_block_mask).parameters:
        _accept_separate_full_blocks()


def has_mesh_dims() -> bool:
    return torch.distributed.fsdp.DataParallelMeshDims is not DataParallelMeshDims


def _accept_separate_full_blocks() -> None:
    from torchtitan.models.common import attention

    create = attention.create_attention_mask

    # Older releases always separate them. Only batch-invariant mode, which the trainer refuses, does not.
    @functools.wraps(create)
    def create_attention_mask(*args: Any, separate_full_blocks: bool = True, **kwargs: Any) -> Any:
        return create(*args, **kwargs)

    rebind("create_attention_mask", create, create_attention_mask)


def required_settings(config: Any) -> list[Setting]:
    """Remove with the shims above."""
    from torchtitan.components.loss import ChunkedLossWrapper

    release = f"torch {torch.__version__}"
    settings: list[Setting] = []
    if not has_mesh_dims():
        settings.append(("training.disable_cuda_graphs", True, f"{release} cannot replay attention masks"))
    if RELEASE < (2, 13) and isinstance(config.loss, ChunkedLossWrapper.Config):
        reason = f"with a chunked loss, FSDP in {release} crashes in the backward pass"
        settings.append(("loss", config.loss.loss_fn, reason))
    return settings
