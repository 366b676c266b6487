"""DiLoCo's outer step as one Triton kernel, which reads and writes each buffer once. For NVIDIA and AMD."""

import torch
import triton
import triton.language as tl

from torchtitan_monarch.ft.protocol.outer_rule import OuterSGD

_BLOCK = 2048


@triton.jit
def _kernel(  # type: ignore[no-untyped-def]  # Triton reads annotations as its own types.
    anchor_ptr, momentum_ptr, weights_ptr, average_ptr, sent_ptr, count, lr, beta, lookahead,
    HAS_MOMENTUM: tl.constexpr, NESTEROV: tl.constexpr, HAS_SENT: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    step = tl.load(average_ptr + at, mask=inside).to(tl.float32)
    if HAS_MOMENTUM:
        momentum = beta * tl.load(momentum_ptr + at, mask=inside) + step
        tl.store(momentum_ptr + at, momentum, mask=inside)
        step = step + lookahead * momentum if NESTEROV else momentum
    anchor = tl.load(anchor_ptr + at, mask=inside) - lr * step
    tl.store(anchor_ptr + at, anchor, mask=inside)
    weights = anchor
    if HAS_SENT:
        sent = tl.load(sent_ptr + at, mask=inside).to(tl.float32)
        weights = tl.load(weights_ptr + at, mask=inside).to(tl.float32) + (sent - lr * step)
    tl.store(weights_ptr + at, weights.to(weights_ptr.dtype.element_ty), mask=inside)


def fused_outer_step(
    sgd: OuterSGD,
    anchor: torch.Tensor,
    momentum: torch.Tensor | None,
    weights: torch.Tensor,
    average: torch.Tensor,
    sent: torch.Tensor | None,
) -> None:
    """Do what `diloco.outer_step` does on a CPU."""
    count = anchor.numel()
    _kernel[(triton.cdiv(count, _BLOCK),)](
        anchor, momentum, weights, average, sent, count, float(sgd.lr), float(sgd.momentum),
        float(sgd.buffer_weight), momentum is not None, sgd.nesterov, sent is not None, _BLOCK,
    )  # fmt: skip
