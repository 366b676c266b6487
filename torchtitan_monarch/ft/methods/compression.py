"""The weighted average of one flat delta across replicas, in floats or in 8-bit integers."""

import torch

from torchtitan_monarch.config.schema import MAX_INT8_REPLICAS
from torchtitan_monarch.ft.methods.part import MemberShare

SCALE_BLOCK = 256
"""Values that share one scale. A delta's length is a multiple of it."""

# A ring rounds its running sum at each member, and that error is not fed back. Here it is 0.4%.
_MAX_BFLOAT16_MEMBERS = 16


def average_floats(delta: torch.Tensor, share: MemberShare) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the average, and the delta as the others received it."""
    total = (delta.float() if share.num_members > _MAX_BFLOAT16_MEMBERS else delta) * share.weight
    share.all_reduce(total)
    return total.to(delta.dtype), delta


def average_int8(delta: torch.Tensor, share: MemberShare) -> tuple[torch.Tensor, torch.Tensor]:
    """The members first agree on scales under which their sum cannot overflow.

    One ordinary all-reduce then adds the integers exactly, so each member knows its own rounding
    error, and that is the only error there is.
    """
    if share.num_members > MAX_INT8_REPLICAS:  # The job has been scaled up since it was checked.
        return average_floats(delta, share)
    weighted = delta.view(-1, SCALE_BLOCK).float() * share.weight
    scales = weighted.abs().amax(dim=1, keepdim=True)
    share.all_reduce(scales)
    levels = 127 - (share.num_members + 1) // 2  # Each member rounds up by half a level at most.
    scales = (scales / levels).clamp_min(torch.finfo(torch.float32).tiny)
    total = weighted.div_(scales).round_().to(torch.int8)
    sent = (total * (scales / share.weight)).to(delta.dtype).view(-1) if share.weight else delta
    share.all_reduce(total)
    return (total * scales).to(delta.dtype).view(-1), sent
