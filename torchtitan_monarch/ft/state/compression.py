"""The weighted average of one flat delta across replicas, in floats or in 8-bit integers."""

import torch

from torchtitan_monarch.ft.state.part import Share

SCALE_BLOCK = 256
"""Values that share one scale. A delta's length is a multiple of it."""


def average_floats(delta: torch.Tensor, share: Share) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the average, and the delta as the others received it."""
    total = delta * share.weight
    share.all_reduce(total)
    return total, delta


def average_int8(delta: torch.Tensor, share: Share) -> tuple[torch.Tensor, torch.Tensor]:
    """The members first agree on scales under which their sum cannot overflow.

    One ordinary all-reduce then adds the integers exactly, so each member knows its own rounding
    error, and that is the only error there is.
    """
    weighted = delta.view(-1, SCALE_BLOCK).float() * share.weight
    scales = weighted.abs().amax(dim=1, keepdim=True)
    share.all_reduce(scales)
    levels = 127 - (share.num_members + 1) // 2  # Each member rounds up by half a level at most.
    scales = (scales / levels).clamp_min(torch.finfo(torch.float32).tiny)
    total = weighted.div_(scales).round_().to(torch.int8)
    sent = (total * (scales / share.weight)).to(delta.dtype).view(-1) if share.weight else delta
    share.all_reduce(total)
    return (total * scales).to(delta.dtype).view(-1), sent
