"""Only TorchTitan 0.3 needs these patches and private names. The module goes with `compat/titan_0_3/`."""

import functools
import importlib.util
import inspect
import sys
from collections.abc import Callable, Collection
from types import ModuleType
from typing import Any, NoReturn

import torch
from torch.distributed.pipelining import PipelineStage, schedules

from torchtitan_monarch.adapters.titan.patches import cpu, lazy_imports, older_torch
from torchtitan_monarch.adapters.titan.patches.tools import rebind
from torchtitan_monarch.errors import ConfigError


def install() -> None:
    """Do for 0.3 what `patches.install` does for 0.4."""
    _import_without_triton()
    older_torch.install_for_both_releases()
    _accept_split_microbatches()
    _accept_stage_mesh()
    if cpu.is_selected():
        cpu.install()
        _attend_on_cpu()
    lazy_imports.import_deferring(
        "torchtitan.hf_datasets.text_datasets",
        {"datasets": ("Dataset", "load_dataset"), "datasets.distributed": ("split_dataset_by_node",)},
    )


def short_module_names() -> tuple[Collection[str], Collection[str]]:
    """Return the models and the experiments that TorchTitan's `--module` knows by a short name.

    Why: `base.module` takes the same names, and TorchTitan lists them only privately.

    Remove when TorchTitan 0.3 is dropped.
    """
    from torchtitan.experiments import _supported_experiments
    from torchtitan.models import _supported_models

    return _supported_models, _supported_experiments


def skip_next_parse(config: object) -> None:
    """Make tyro's next parse return `config` as it is, if that is the config being parsed.

    Why: this package has applied the flags already. TorchTitan's parser knows neither `[base]` nor the keys
    of 0.2, so `torchtitan.train` would differ from our own command.

    Remove when TorchTitan 0.3 is dropped.
    """
    import tyro

    parse = tyro.cli

    def parse_once(*args: Any, **kwargs: Any) -> object:
        tyro.cli = parse
        return config if kwargs.get("default") is config else parse(*args, **kwargs)

    tyro.cli = parse_once  # type: ignore[assignment]


def can_shard_experts() -> bool:
    """Whether this torch's FSDP can place experts on a mesh of their own.

    Why: only a private name shows it, and a job must be refused before it starts.

    Remove when the oldest supported torch is 2.13.
    """
    from torch.distributed.fsdp._fully_shard import _fsdp_common

    return hasattr(_fsdp_common, "ShardPlacementResult")


def can_stages_pass_dtensors() -> bool:
    """Whether a pipeline's stages can pass DTensors, as they must under tensor parallelism."""
    return "get_mesh" in inspect.signature(PipelineStage.__init__).parameters


def _import_without_triton() -> None:
    """Replace the one module of GPU kernels that TorchTitan's trainer imports.

    Why: CPU builds of torch do not bring Triton. `triton` itself is not replaced, so that torch and TorchFT
    still see that it is absent.

    Remove when TorchTitan 0.3 is dropped.
    """
    name = "torchtitan.distributed.minimal_async_ep.kernels"
    if importlib.util.find_spec("triton") is None:
        sys.modules.setdefault(name, _MissingKernels(name))


class _MissingKernels(ModuleType):
    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        if name.startswith("__"):
            raise AttributeError(name)

        def missing(*args: object, **kwargs: object) -> NoReturn:
            raise ConfigError(f"The expert-parallel kernel {name} needs Triton; run pip install triton.")

        return missing


def _attend_on_cpu() -> None:
    """Put `cpu_attention`'s functions where TorchTitan 0.3 has flex attention.

    Why: flex attention has no backward pass on the CPU.

    Remove when TorchTitan 0.3 is dropped, or with `cpu_attention`.
    """
    from torchtitan_monarch.adapters.titan.patches import cpu_attention

    attention = cpu_attention.import_attention_uncompiled()
    attention._compiled_create_block_mask = cpu_attention.create_block_mask  # type: ignore[attr-defined]
    attention.FlexAttention.compiled_flex_attn = staticmethod(cpu_attention.attend)


def _accept_stage_mesh() -> None:
    """Drop the argument `get_mesh` on its way to a pipeline's stage.

    Why: TorchTitan always passes it. Only tensor parallelism needs it, and that is refused on this torch.

    Remove when the oldest supported torch is 2.13.
    """
    if can_stages_pass_dtensors():
        return
    from torchtitan.distributed import pipeline_parallel

    def stage_without_mesh(*args: Any, get_mesh: object = None, **kwargs: Any) -> PipelineStage:
        return PipelineStage(*args, **kwargs)

    rebind("PipelineStage", pipeline_parallel.PipelineStage, stage_without_mesh)


def _accept_split_microbatches() -> None:
    """Let a pipeline's schedule take microbatches that are already split.

    Why: TorchTitan splits them itself, and the schedules of torch 2.11 to 2.13 take only a whole batch.

    Remove when the oldest supported torch is 2.14.
    """

    def accepting_microbatches(step: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(step)
        def step_on_microbatches(
            schedule: Any,
            *args: object,
            arg_mbs: list[tuple[object, ...]] | None = None,
            kwarg_mbs: list[dict[str, object]] | None = None,
            target_mbs: list[torch.Tensor] | None = None,
            **kwargs: Any,
        ) -> object:
            if kwarg_mbs is None:
                return step(schedule, *args, **kwargs)
            # Attention masks cannot be joined and split again, so the split is bypassed. Targets can.
            kwargs["target"] = torch.cat(target_mbs) if target_mbs else None
            loss_fn = schedule._loss_fn
            schedule._loss_fn = functools.partial(loss_fn, **(kwargs.pop("loss_kwargs", None) or {}))
            schedule._split_inputs = lambda *_: (arg_mbs or [()] * len(kwarg_mbs), kwarg_mbs)
            try:
                return step(schedule, **kwargs)
            finally:
                schedule._loss_fn = loss_fn
                del schedule._split_inputs

        return step_on_microbatches

    for schedule_class in (schedules.PipelineScheduleSingle, schedules.PipelineScheduleMulti):
        if "kwarg_mbs" not in inspect.signature(schedule_class.step).parameters:
            schedule_class.step = accepting_microbatches(schedule_class.step)  # type: ignore
