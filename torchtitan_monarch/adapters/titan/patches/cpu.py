"""Run TorchTitan's trainer on the CPU, over Gloo.

Remove when `torchtitan.tools.utils.get_device_info` can answer "cpu".
"""

import functools
import os
import resource
from types import SimpleNamespace
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule

from torchtitan_monarch.adapters.titan import layout
from torchtitan_monarch.adapters.titan.patches.tools import rebind
from torchtitan_monarch.errors import ConfigError


def _is_asked_for() -> bool:
    return os.environ.get("GPU_PLATFORM", "").strip().lower() == "cpu"


def hide_gpus_if_asked() -> None:
    """Keep this process and its children off the GPUs under `GPU_PLATFORM=cpu`."""
    if _is_asked_for():
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def is_selected() -> bool:
    """Whether training runs on the CPU."""
    return _is_asked_for() or not torch.accelerator.is_available()


class CpuDeviceModule:
    """`torch.cpu`, with the calls of `torch.cuda` that TorchTitan's metrics make."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch.cpu, name)

    def get_device_name(self, device: object = None) -> str:
        return "CPU"

    def get_device_properties(self, device: object = None) -> SimpleNamespace:
        return SimpleNamespace(name="CPU", total_memory=psutil.virtual_memory().total)

    def memory_stats(self, device: object = None) -> dict[str, int]:
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        return {"active_bytes.all.peak": peak_bytes, "reserved_bytes.all.peak": peak_bytes}

    def reset_peak_memory_stats(self) -> None:
        """The kernel's high-water mark covers the life of the process."""

    def empty_cache(self) -> None:
        """The CPU allocator has no cache."""


def install() -> None:
    from torchtitan.tools import utils

    from torchtitan_monarch.adapters.titan.patches import cpu_attention

    rebind("device_type", utils.device_type, "cpu")
    rebind("device_module", utils.device_module, CpuDeviceModule())
    rebind("get_local_device", utils.get_local_device, lambda: torch.device("cpu"))
    _ignore_barrier_devices()
    _reduce_with_plain_sums()
    cpu_attention.install()


def _ignore_barrier_devices() -> None:
    """Given `device_ids`, a GPU build of torch puts the barrier's tensor on a GPU, present or not."""
    barrier = dist.barrier

    @functools.wraps(barrier)
    def barrier_on_cpu(*args: Any, device_ids: object = None, **kwargs: Any) -> Any:
        return barrier(*args, **kwargs)

    dist.barrier = barrier_on_cpu  # type: ignore[assignment]


def _reduce_with_plain_sums() -> None:
    """Given a divide factor, FSDP reduces with a scaled sum, which Gloo does not have."""
    set_factor = FSDPModule.set_gradient_divide_factor

    @functools.wraps(set_factor)
    def set_gradient_divide_factor(self: FSDPModule, factor: float) -> None:
        set_factor(self, factor)
        self.set_force_sum_reduction_for_comms(True)

    FSDPModule.set_gradient_divide_factor = set_gradient_divide_factor  # type: ignore


def check(config: Any) -> None:
    """Refuse what needs attention kernels that only GPUs have."""
    if config.parallelism.context_parallel_degree > 1:
        raise ConfigError("Context parallelism needs GPUs; set parallelism.context_parallel_degree to 1.")
    if layout.model_name(config)[0] == "transformers_modeling_backend":
        raise ConfigError(
            "The model transformers_modeling_backend needs a GPU, for the backward pass of its attention; "
            "on the CPU, use one of TorchTitan's own models, such as qwen3."
        )


def required_settings(config: Any) -> list[tuple[str, object, str]]:
    """Name, value and reason of each setting that the CPU forces."""
    settings: list[tuple[str, object, str]] = [
        ("training.disable_cuda_graphs", True, "there is no GPU"),
        ("training.enable_cpu_offload", False, "the model is on the CPU already"),
    ]
    if config.training.dtype == "float32":
        settings.append(("training.mixed_precision_param", "float32", "most CPUs emulate bfloat16, slowly"))
    return settings
