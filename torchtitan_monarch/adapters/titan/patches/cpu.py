"""These patches run TorchTitan's trainer on the CPU, over Gloo.

Why: TorchTitan falls back to "cuda" where it finds no accelerator, and the tests and the demo need no GPU.

Remove when `torchtitan.tools.utils.get_device_info` can answer "cpu".
"""

import functools
import os
import resource
from dataclasses import dataclass
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule

from torchtitan_monarch.adapters.titan.patches.tools import rebind


def is_selected() -> bool:
    """Whether training runs on the CPU."""
    return _is_asked_for() or not torch.accelerator.is_available()


def hide_gpus_if_asked() -> None:
    """Keep this process and its children off the GPUs under `GPU_PLATFORM=cpu`."""
    if _is_asked_for():
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def _is_asked_for() -> bool:
    return os.environ.get("GPU_PLATFORM", "").strip().lower() == "cpu"


def install() -> None:
    """Make the CPU TorchTitan's device. Attention has a patch of its own, in `cpu_attention.py`."""
    from torchtitan.tools import utils

    rebind("device_type", utils.device_type, "cpu")
    rebind("device_module", utils.device_module, CpuDeviceModule())
    rebind("get_local_device", utils.get_local_device, lambda: torch.device("cpu"))
    _ignore_barrier_devices()
    _reduce_with_plain_sums()


@dataclass(frozen=True)
class _CpuProperties:
    name: str
    total_memory: int


class CpuDeviceModule:
    """Extends `torch.cpu` with the calls of `torch.cuda` that TorchTitan's metrics make."""

    def __getattr__(self, name: str) -> object:
        return getattr(torch.cpu, name)

    def get_device_name(self, device: object = None) -> str:
        return "CPU"

    def get_device_properties(self, device: object = None) -> _CpuProperties:
        return _CpuProperties(name="CPU", total_memory=psutil.virtual_memory().total)

    def memory_stats(self, device: object = None) -> dict[str, int]:
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        return {"active_bytes.all.peak": peak_bytes, "reserved_bytes.all.peak": peak_bytes}

    def reset_peak_memory_stats(self) -> None:
        """The kernel's high-water mark covers the life of the process."""

    def empty_cache(self) -> None:
        """The CPU allocator has no cache."""


def _ignore_barrier_devices() -> None:
    """Given `device_ids`, a GPU build of torch puts the barrier's tensor on a GPU, present or not."""
    barrier = dist.barrier

    @functools.wraps(barrier)
    def barrier_on_cpu(*args: Any, device_ids: object = None, **kwargs: Any) -> object:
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
