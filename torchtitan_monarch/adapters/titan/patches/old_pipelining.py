"""Let the pipeline schedules of torch 2.11 to 2.13 take microbatches that are already split.

Remove when the oldest supported torch is 2.14.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.pipelining import PipelineStage, schedules

from torchtitan_monarch.adapters.titan.patches.tools import rebind


def install() -> None:
    for schedule in (schedules.PipelineScheduleSingle, schedules.PipelineScheduleMulti):
        if "kwarg_mbs" not in inspect.signature(schedule.step).parameters:
            schedule.step = _accept_microbatches(schedule.step)  # type: ignore[method-assign]
    if not has_mesh_argument():
        from torchtitan.distributed import pipeline_parallel

        rebind("PipelineStage", pipeline_parallel.PipelineStage, _stage_without_mesh)


def has_mesh_argument() -> bool:
    """Whether stages can pass DTensors, as they must under tensor parallelism."""
    return "get_mesh" in inspect.signature(PipelineStage.__init__).parameters


def _stage_without_mesh(*args: Any, get_mesh: object = None, **kwargs: Any) -> PipelineStage:
    return PipelineStage(*args, **kwargs)


def _accept_microbatches(step: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(step)
    def step_on_microbatches(
        self: Any,
        *args: Any,
        arg_mbs: list[tuple[Any, ...]] | None = None,
        kwarg_mbs: list[dict[str, Any]] | None = None,
        target_mbs: list[torch.Tensor] | None = None,
        **kwargs: Any,
    ) -> Any:
        if kwarg_mbs is None:
            return step(self, *args, **kwargs)
        # Attention masks cannot be joined and split again, so the split is bypassed. Targets can.
        kwargs["target"] = torch.cat(target_mbs) if target_mbs else None
        loss_fn = self._loss_fn
        self._loss_fn = functools.partial(loss_fn, **(kwargs.pop("loss_kwargs", None) or {}))
        self._split_inputs = lambda *_: (arg_mbs or [()] * len(kwarg_mbs), kwarg_mbs)
        try:
            return step(self, **kwargs)
        finally:
            self._loss_fn = loss_fn
            del self._split_inputs

    return step_on_microbatches
