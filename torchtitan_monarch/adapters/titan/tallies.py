"""Finds all that TorchTitan reduces over data parallelism besides gradients, to reduce it over replicas too.

| A step's passes fill in | Reduced by | For |
|---|---|---|
| The load of each expert | Sum | The biases that balance the experts |
| A histogram of the biases that tokens require | Sum | Quantile balancing |
| The largest logit of each head | Maximum | QK-clip |
| Each auxiliary loss | Sum | The logged figure |

The optimizer's hooks then reduce these over a replica's own ranks, as in plain TorchTitan, and clear them.
The batch-wise balance loss is the exception: it needs all ranks' loads already in the forward pass.

`tests/parity/test_reductions.py` fails when a release of TorchTitan has a reduction that is not known here.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import torch

from torchtitan_monarch.adapters.titan.compat import as_0_4
from torchtitan_monarch.adapters.titan.patches import statistics
from torchtitan_monarch.adapters.versions import is_0_4
from torchtitan_monarch.ft.state import tensors
from torchtitan_monarch.ft.state.tallies import Tally

if TYPE_CHECKING:
    from torchtitan.trainer import Trainer

    from torchtitan_monarch.adapters.session import Session


def prepare_model(model_parts: Sequence[torch.nn.Module], session: Session, *, runs_hooks: bool) -> None:
    """Call this before the warm-up. `runs_hooks` says that each pass runs the model's Python, once."""
    for module in _modules_in(model_parts):
        statistics.keep_running_maximum(module)
        if runs_hooks:
            statistics.sum_batch_counts_with(module, session.sum_over_workers)


def tallies_in(model_parts: Sequence[torch.nn.Module]) -> list[Tally]:
    """Return the model's tallies. Call this after the warm-up, whose optimizer step has cleared them.

    What no hook clears is not read either, as with a frozen bias, and must not be summed over and over.
    """
    tallies = []
    for module in _modules_in(model_parts):
        sums = statistics.sums_in(module)
        tallies += [Tally(tensor, "sum") for tensor in sums if not tensors.local(tensor).any()]
        tallies += [Tally(tensor, "max") for tensor in statistics.maxima_in(module)]
    return tallies


def notes_on(config: Trainer.Config, num_replicas: int) -> list[str]:
    """Return what a job is told at its start, if its model can differ from plain TorchTitan's."""
    if num_replicas == 1 or not is_0_4():
        return []
    from torchtitan.models.common.moe.moe import BatchWiseLoadBalanceLoss

    if next(as_0_4(config).model.traverse(BatchWiseLoadBalanceLoss.Config), None) is None:
        return []
    return [
        "The batch-wise balance loss is plain TorchTitan's only in exact mode, without CUDA graphs or "
        "sdc_replayer, in steps of which all replicas have equal shares. Otherwise it counts the experts' "
        "loads over other parts of the batch."
    ]


def _modules_in(model_parts: Sequence[torch.nn.Module]) -> Iterator[torch.nn.Module]:
    for part in model_parts:
        yield from part.modules()
