"""This patch runs flex attention on the CPU, as dense masked attention with nothing to compile.

Why: flex attention has no backward pass on the CPU, and needs a C++ compiler there.

Remove when torch's own flex attention trains on the CPU without a compiler.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from unittest import mock

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxOutput, AuxRequest, BlockMask
from torch.nn.functional import scaled_dot_product_attention


def install() -> None:
    attention = import_attention_uncompiled()
    attention.attention._compiled_create_block_mask = create_block_mask
    attention.FlexInnerAttention.compiled_flex_attn = staticmethod(attend_by_rows)


def import_attention_uncompiled() -> ModuleType:
    """Import TorchTitan's attention, which calls `torch.compile` on the two functions that are replaced here.

    That call would import Inductor, which is a fifth of a replica's start.
    """
    with mock.patch.object(torch, "compile", lambda function, **_: function):
        from torchtitan.models.common import attention
    return attention


def _index_grid(*sizes: int) -> list[Tensor]:
    """Return batch, head, query and key indices that broadcast against each other."""
    return [
        torch.arange(size).view([-1 if other == axis else 1 for other in range(len(sizes))])
        for axis, size in enumerate(sizes)
    ]


def create_block_mask(
    mask_mod: Callable[..., Tensor], B: int | None, H: int | None, Q_LEN: int, KV_LEN: int, **_: object
) -> BlockMask:
    """Return one block that covers everything, so that `mask_mod` alone decides. It is evaluated once."""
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
    """Stand in for compiled flex attention. Tensors are (batch, head, position, dim)."""
    grid = _index_grid(*q.shape[:3], k.shape[2])
    mask = block_mask.mask_mod(*grid)
    if score_mod is None and not (return_aux.lse or return_aux.max_scores):
        return scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=enable_gqa), AuxOutput()

    k, v = (tensor.repeat_interleave(q.shape[1] // tensor.shape[1], dim=1) for tensor in (k, v))
    scores = q.float() @ k.float().mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if score_mod is not None:
        scores = score_mod(scores, *grid)
    scores = scores.masked_fill(~mask, -torch.inf)
    aux = AuxOutput(lse=scores.logsumexp(-1), max_scores=scores.detach().amax(-1))
    return scores.softmax(-1).to(v.dtype) @ v, aux


def attend_by_rows(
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
    """Do what `attend` does, but within each row of a batch.

    TorchTitan packs a batch into one sequence, over which dense attention would cost the square of its
    length.
    """
    is_one_sequence = len(q) <= 1 and q.shape[2] == k.shape[2]
    if score_mod is not None or return_aux.lse or return_aux.max_scores or not is_one_sequence:
        return attend(
            q, k, v, score_mod=score_mod, block_mask=block_mask, scale=scale, enable_gqa=enable_gqa,
            return_aux=return_aux,
        )  # fmt: skip
    mask = _diagonal_blocks(block_mask.mask_mod)
    q, k, v = (tensor[0].unflatten(1, (len(mask), -1)).transpose(0, 1) for tensor in (q, k, v))
    rows = scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=enable_gqa)
    return rows.transpose(0, 1).flatten(1, 2)[None], AuxOutput()


@functools.lru_cache(maxsize=2)
def _diagonal_blocks(lookup: Callable[..., Tensor]) -> Tensor:
    """Return the smallest equal blocks that hold all of a `create_block_mask`, as a batch of masks."""
    dense = lookup(None, None, None, None)[0]
    length = dense.shape[-1]
    num_unmasked = dense.count_nonzero()
    for size in range(1, length):
        if length % size or size * length * len(dense) < num_unmasked:
            continue
        tiles = dense.unflatten(2, (-1, size)).unflatten(1, (-1, size))
        blocks = tiles.diagonal(dim1=1, dim2=3).movedim(-1, 0)
        if blocks.count_nonzero() == num_unmasked:
            return blocks.contiguous()
    return dense[None].contiguous()
