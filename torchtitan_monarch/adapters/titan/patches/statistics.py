"""These patches reach the statistics that TorchTitan's layers gather in a step's forward passes.

Layers are known by their attributes, since importing their classes would load every family of models.

Why: TorchTitan reduces each statistic over its own meshes, which end at the replica's ranks.

Remove when TorchTitan has one function for reductions over data parallelism, which a caller can extend.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from torchtitan.distributed import ParallelismContext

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


def sum_batch_counts_with(module: torch.nn.Module, sum_in_place: Callable[[torch.Tensor], object]) -> None:
    """Wherever an auxiliary loss sums over data parallelism in the forward pass, sum the result further."""
    reduce_in_replica = getattr(module, "_reduce_token_partials", None)
    if reduce_in_replica is None:
        return
    import spmd_types

    def reduce(partial: torch.Tensor, *, include_dp_axis: bool = False) -> torch.Tensor:
        total: torch.Tensor = reduce_in_replica(partial, include_dp_axis=include_dp_axis)
        if include_dp_axis:
            total = total.clone()
            with spmd_types.no_typecheck():
                sum_in_place(total.detach())
        return total

    vars(module)["_reduce_token_partials"] = reduce


def allow_loss_mesh_of_one(context: "ParallelismContext") -> None:
    """QK-clip refuses to start without data parallelism, and all of a job's may lie between its replicas."""
    get_mesh = context.get_mesh

    def get_mesh_of_any_size(axes: str | list[str]) -> object:
        if axes == "loss":
            return context.get_optional_mesh(axes, include_singleton_axes=True)
        return get_mesh(axes)

    context.get_mesh = get_mesh_of_any_size
