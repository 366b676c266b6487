"""This package holds everything that differs by GPU vendor. Importing it loads neither torch nor a driver.

- `libraries`, `topology` and `masks` read what is installed, which GPUs exist, and which of them are visible.
- `devices` chooses the platform from those facts, and gives a worker its GPUs.
- `table` and `driver` call the CUDA or HIP driver, and `child` does so from a process that may crash.
- `health` probes the GPUs before a restart, and `rdma` finds the NIC for a GPU.
- `checks` says what is wrong with a host, and `doctor` reports it to a user or to a controller.
"""

from torchtitan_monarch.rocm.checks import NEWEST_TESTED_TORCH, note_on_untested_torch, preflight
from torchtitan_monarch.rocm.devices import (
    count_devices,
    detect_platform,
    device_environment,
    prepare_worker,
    requested_platform,
)
from torchtitan_monarch.rocm.doctor import judge_this_host
from torchtitan_monarch.rocm.health import DeviceFault, ReleaseWatch, probe_devices
from torchtitan_monarch.rocm.libraries import torch_platform
from torchtitan_monarch.rocm.rdma import find_rdma_path

__all__ = [
    "NEWEST_TESTED_TORCH",
    "DeviceFault",
    "ReleaseWatch",
    "count_devices",
    "detect_platform",
    "device_environment",
    "find_rdma_path",
    "judge_this_host",
    "note_on_untested_torch",
    "preflight",
    "prepare_worker",
    "probe_devices",
    "requested_platform",
    "torch_platform",
]
