"""DiLoCo's outer SGD step, merged into the local weights in the same pass."""

import torch

from torchtitan_monarch.ft.protocol.outer_rule import OuterSGD


def outer_step(
    sgd: OuterSGD,
    anchor: torch.Tensor,
    momentum: torch.Tensor | None,
    weights: torch.Tensor,
    average: torch.Tensor,
    sent: torch.Tensor | None,
) -> None:
    """Step `anchor` along the average delta, then move `weights` to it. All are flat.

    Given `sent`, the delta that this replica contributed, `weights` keep their distance from
    where that delta put them. That distance is the steps taken while the sync was in flight plus
    the rounding error of compression, so error feedback needs no buffer of its own.
    """
    if anchor.is_cuda:
        from torchtitan_monarch.ft.methods.outer_kernel import fused_outer_step

        fused_outer_step(sgd.lr, sgd.momentum, sgd.nesterov, anchor, momentum, weights, average, sent)
        return
    step = average.float()
    if momentum is not None:
        momentum.mul_(sgd.momentum).add_(step)
        step = step.add(momentum, alpha=sgd.momentum) if sgd.nesterov else momentum
    anchor.sub_(step, alpha=sgd.lr)
    if sent is None:
        weights.copy_(anchor)
    else:
        weights.add_(sent.float().sub(step, alpha=sgd.lr))
