"""Per-step sync: gradients are averaged, so weights and optimizer are themselves the shared state."""

import torch

from torchtitan_monarch.ft.protocol.outer_rule import OuterSGD
from torchtitan_monarch.ft.state import tensors
from torchtitan_monarch.ft.state.digest import digest
from torchtitan_monarch.ft.state.inner import InnerState
from torchtitan_monarch.ft.state.part import Share
from torchtitan_monarch.transport import Block

_BUCKET_ELEMENTS = 1 << 26


class Gradients:
    """A `Part`. Its update is the gradients, and the optimizer step that follows completes its commit."""

    name = "weights"

    def __init__(self, parameters: list[torch.Tensor], inner: InnerState, device: torch.device) -> None:
        self._parameters = parameters
        self._inner = inner
        self._device = device
        self._sizes = [tensors.local(parameter).numel() for parameter in parameters]

    def block(self) -> Block:
        weights = [[tensors.local(parameter)] for parameter in self._parameters]
        return Block(self.name, [*weights, *self._inner.block().groups])

    def digest(self) -> str:
        return digest([tensor for group in self.block().groups for tensor in group], self._device)

    def take_update(self) -> tuple[list[torch.Tensor], torch.Tensor]:
        gradients = self._gradients()
        return gradients, torch.nn.utils.get_total_norm(gradients).float().square()

    def reduce(self, update: list[torch.Tensor] | None, share: Share) -> torch.Tensor | None:
        if share.num_members == 1:
            return None
        total = torch.zeros(sum(self._sizes), device=self._device)
        if update is not None:
            for gradient, copy in zip(update, total.split(self._sizes), strict=True):
                torch.mul(gradient, share.weight, out=copy)
        for bucket in total.split(_BUCKET_ELEMENTS):
            share.all_reduce(bucket)
        return total

    def apply(self, reduced: torch.Tensor | None, sgd: OuterSGD, *, keep_progress: bool) -> None:
        if reduced is not None:
            for gradient, average in zip(self._gradients(), reduced.split(self._sizes), strict=True):
                gradient.copy_(average)

    def _gradients(self) -> list[torch.Tensor]:
        """A weight that this replica did not use may have a gradient on another."""
        gradients = []
        for parameter in self._parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(tensors.local(parameter.grad))
        return gradients
