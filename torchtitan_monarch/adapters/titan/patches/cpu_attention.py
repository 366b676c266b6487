"""Flex attention on the CPU, as dense masked attention with nothing to compile.

Remove when flex attention has a backward pass on the CPU and needs no C++ compiler there.
"""

import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxOutput, AuxRequest, BlockMask
from torch.nn.functional import scaled_dot_product_attention

from torchtitan_monarch.adapters import versions


def _index_grid(*sizes: int) -> list[Tensor]:
    """Batch, head, query and key indices that broadcast against each other."""
    return [
        torch.arange(size).view([-1 if other == axis else 1 for other in range(len(sizes))])
        for axis, size in enumerate(sizes)
    ]


def create_block_mask(
    mask_mod: Callable[..., Tensor], B: int | None, H: int | None, Q_LEN: int, KV_LEN: int, **_: Any
) -> BlockMask:
    """One block that covers everything, so that `mask_mod` alone decides. It is evaluated once."""
    shape = (B or 1, H or 1, Q_LEN, KV_LEN)
    dense = mask_mod(*_index_grid(*shape)).expand(shape)

    def lookup(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return dense

    return BlockMask.from_kv_blocks(
        torch.ones(*shape[:2], 1, dtype=torch.int32),
        torch.zeros(*shape[:2], 1, 1, dtype=torch.int32),
        BLOCK_SIZE=(Q_LEN, KV_LEN),
        mask_mod=lookup,
        seq_lengths=(Q_LEN, KV_LEN),
    )


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    score_mod: Callable[..., Tensor] | None,
    block_mask: BlockMask,
    scale: float | None,
    enable_gqa: bool,
    return_aux: AuxRequest,
    kernel_options: object = None,
) -> tuple[Tensor, AuxOutput]:
    """Stands in for `FlexAttention.compiled_flex_attn`. Tensors are (batch, head, position, dim)."""
    grid = _index_grid(*q.shape[:3], k.shape[2])
    mask = block_mask.mask_mod(*grid)
    if score_mod is None and not return_aux.lse:
        return scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=enable_gqa), AuxOutput()

    k, v = (tensor.repeat_interleave(q.shape[1] // tensor.shape[1], dim=1) for tensor in (k, v))
    scores = q.float() @ k.float().mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if score_mod is not None:
        scores = score_mod(scores, *grid)
    scores = scores.masked_fill(~mask, -torch.inf)
    return scores.softmax(-1).to(v.dtype) @ v, AuxOutput(lse=scores.logsumexp(-1))


def attend_by_rows(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> tuple[Tensor, AuxOutput]:
    """TorchTitan 0.4 packs a batch into one sequence, over which dense attention would cost its square."""
    if (
        options["score_mod"] is not None
        or options["return_aux"].lse
        or len(q) > 1
        or q.shape[2] != k.shape[2]
    ):
        return attend(q, k, v, **options)
    mask = _diagonal_blocks(options["block_mask"].mask_mod)
    q, k, v = (tensor[0].unflatten(1, (len(mask), -1)).transpose(0, 1) for tensor in (q, k, v))
    rows = scaled_dot_product_attention(
        q, k, v, mask, scale=options["scale"], enable_gqa=options["enable_gqa"]
    )
    return rows.transpose(0, 1).flatten(1, 2)[None], AuxOutput()


@functools.lru_cache(maxsize=2)
def _diagonal_blocks(lookup: Callable[..., Tensor]) -> Tensor:
    """The smallest equal blocks that hold all of a mask from `create_block_mask`, as a batch of masks."""
    dense = lookup(None, None, None, None)[0]
    length, total = dense.shape[-1], dense.count_nonzero()
    sizes = (
        size for size in range(1, length + 1) if length % size == 0 and size * length * len(dense) >= total
    )
    tiles = (dense.unflatten(2, (-1, size)).unflatten(1, (-1, size)) for size in sizes)
    blocks = (each.diagonal(dim1=1, dim2=3).movedim(-1, 0) for each in tiles)
    return next(each for each in blocks if each.count_nonzero() == total).contiguous()


def install() -> None:
    # The module calls `torch.compile` on the two functions that are replaced here. That would import
    # Inductor, which is a fifth of a replica's start.
    with mock.patch.object(torch, "compile", lambda function, **_: function):
        from torchtitan.models.common import attention

    if versions.is_0_4():
        attention.attention._compiled_create_block_mask = create_block_mask
        attention.FlexInnerAttention.compiled_flex_attn = staticmethod(attend_by_rows)
    else:
        attention._compiled_create_block_mask = create_block_mask
        attention.FlexAttention.compiled_flex_attn = staticmethod(attend)
