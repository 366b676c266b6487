"""These patches reach the statistics that TorchTitan's layers gather in a step's forward passes.

Layers are known by their attributes, since importing their classes would load every family of models.

Why: TorchTitan reduces each statistic over its own meshes, which end at the replica's ranks.

Remove when TorchTitan has one function for reductions over data parallelism, which a caller can extend.
"""

import torch

_SUMS = ("tokens_per_expert_E", "required_bias_histogram_EB", "instance_acc", "_cumulative_expert_counts_E")


def sums_in(module: torch.nn.Module) -> list[torch.Tensor]:
    """Return the module's own buffers to which each pass adds."""
    return [buffer for name, buffer in module.named_buffers(recurse=False) if name in _SUMS]


def maxima_in(module: torch.nn.Module) -> list[torch.Tensor]:
    """Return the tensor in which `keep_running_maximum` has the module keep its largest logits, if any."""
    logits = vars(module).get("max_attention_logits_H")
    return list(logits) if isinstance(logits, _RunningMaximum) else []


def keep_running_maximum(module: torch.nn.Module) -> None:
    """Have attention for QK-clip keep one tensor, in place of a list that grows with each pass."""
    if "max_attention_logits_H" in vars(module):
        vars(module)["max_attention_logits_H"] = _RunningMaximum()


class _RunningMaximum(list[torch.Tensor]):
    """A list whose one tensor stays in place. So it can be reduced, and a step with no passes has it too."""

    def append(self, logits: torch.Tensor) -> None:
        import spmd_types

        with spmd_types.no_typecheck():
            if not self:
                super().append(torch.full(logits.shape, -torch.inf, dtype=logits.dtype, device=logits.device))
            self[0].clamp_(min=logits)

    def clear(self) -> None:
        for maximum in self:
            maximum.fill_(-torch.inf)
