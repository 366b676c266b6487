"""Everything that differs by GPU vendor. Importing it loads neither torch nor a driver."""

from torchtitan_monarch.rocm.checks import preflight
from torchtitan_monarch.rocm.devices import (
    count_devices,
    detect_platform,
    device_environment,
    requested_platform,
)
from torchtitan_monarch.rocm.fitness import judge_this_host
from torchtitan_monarch.rocm.health import DeviceFault
from torchtitan_monarch.rocm.libraries import torch_platform
from torchtitan_monarch.rocm.probe import ReleaseWatch, probe_devices
from torchtitan_monarch.rocm.rdma import find_rdma_path
from torchtitan_monarch.rocm.worker import prepare_worker

__all__ = [
    "DeviceFault",
    "ReleaseWatch",
    "count_devices",
    "detect_platform",
    "device_environment",
    "find_rdma_path",
    "judge_this_host",
    "preflight",
    "prepare_worker",
    "probe_devices",
    "requested_platform",
    "torch_platform",
]
