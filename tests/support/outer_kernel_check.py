"""The Triton outer step against the plain one. As a script it uses the CPU, for Triton's interpreter."""

import itertools

import torch

from torchtitan_monarch.ft.methods.diloco import MOMENTUM, outer_step
from torchtitan_monarch.ft.methods.fragment import SliceUpdate, slices_of
from torchtitan_monarch.ft.protocol.outer_rule import AVERAGE, OuterSGD


def check(device):
    from torchtitan_monarch.ft.methods.outer_kernel import fused_outer_step

    optimizers = [
        OuterSGD(0.7, 0.9, True),
        OuterSGD(0.5, 0.8, False),
        OuterSGD(1.0, 0.95, True, 0.2),
        AVERAGE,
    ]
    for sgd, dtype, keeps_progress in itertools.product(
        optimizers, [torch.float32, torch.bfloat16], [True, False]
    ):
        anchor, momentum, weights, average, sent = torch.randn(
            5, 5000, generator=torch.Generator().manual_seed(0)
        )
        sent = sent.to(dtype) if keeps_progress else None
        expected = [anchor, momentum if sgd.momentum else None, weights, average.to(dtype), sent]
        found = [None if tensor is None else tensor.to(device, copy=True) for tensor in expected]
        (piece,) = slices_of({"weights": weights})
        outer_state = {MOMENTUM: momentum} if sgd.momentum else {}
        outer_step(SliceUpdate(piece, weights, anchor, outer_state, average.to(dtype), sent), sgd)
        fused_outer_step(sgd, *found)
        torch.testing.assert_close(found, expected, check_device=False)


if __name__ == "__main__":
    check("cpu")
