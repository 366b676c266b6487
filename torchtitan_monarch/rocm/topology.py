"""Lists the host's GPUs, whatever the masks say: AMD's from the KFD topology, and NVIDIA's from NVML.

Neither source starts a GPU runtime, so a mask that is set afterwards still takes effect.
"""

import ctypes
import functools
import os
from dataclasses import dataclass
from pathlib import Path

SYSFS = Path("/sys")
DEV = Path("/dev")
PROC = Path("/proc")
KFD_NODES = "class/kfd/kfd/topology/nodes"


@dataclass(frozen=True)
class Gpu:
    """Describes a GPU, or one compute partition of an AMD GPU."""

    arch: str
    uuid: str
    pci_address: str
    render_node: str | None = None


def read_text(path: Path) -> str:
    """Return a sysfs attribute, or "" when the attribute is absent or a device cgroup forbids it."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def gfx_name(target_version: int) -> str:
    """Return an architecture's name, such as gfx90a.

    KFD writes in decimal what the name has in hexadecimal.
    """
    return f"gfx{target_version // 10000}{target_version // 100 % 100:x}{target_version % 100:x}"


def amd_gpus(sysfs: Path) -> list[Gpu]:
    """List each AMD GPU or compute partition, in the order in which ROCR numbers them."""
    nodes = [node for node in (sysfs / KFD_NODES).glob("*") if node.name.isdigit()]
    gpus = []
    for node in sorted(nodes, key=lambda node: int(node.name)):
        pairs = (line.partition(" ") for line in read_text(node / "properties").splitlines())
        values = {key: int(value) for key, _, value in pairs if value.isdigit()}
        if not values.get("simd_count"):
            continue
        # The low three bits number the partition; on the bus, all of them are function 0.
        location = values.get("location_id", 0)
        unique_id = values.get("unique_id")
        gpus.append(
            Gpu(
                arch=gfx_name(values.get("gfx_target_version", 0)),
                uuid=f"GPU-{unique_id:016x}" if unique_id else "GPU-XX",
                pci_address=f"{values.get('domain', 0):04x}:{location >> 8:02x}:{location >> 3 & 31:02x}.0",
                render_node=f"dri/renderD{values.get('drm_render_minor', 0)}",
            )
        )
    return gpus


def can_open(device: Path) -> bool:
    return os.access(device, os.R_OK | os.W_OK)


def usable_amd_gpus(sysfs: Path, dev: Path) -> list[Gpu]:
    """List the AMD GPUs whose devices this process can open.

    A container sees every GPU in sysfs, but ROCR numbers only those that it can open.
    """
    if not can_open(dev / "kfd"):
        return []
    return [gpu for gpu in amd_gpus(sysfs) if can_open(dev / str(gpu.render_node))]


class _NvmlPciInfo(ctypes.Structure):
    _fields_ = (
        ("legacy_bus_id", ctypes.c_char * 16),
        ("domain", ctypes.c_uint),
        ("bus", ctypes.c_uint),
        ("device", ctypes.c_uint),
        ("ids", ctypes.c_uint * 2),
        ("bus_id", ctypes.c_char * 32),
    )


@functools.cache
def nvidia_gpus() -> tuple[Gpu, ...]:
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return ()
    if nvml.nvmlInit_v2():
        return ()
    count = ctypes.c_uint()
    nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
    gpus = []
    for index in range(count.value):
        handle = ctypes.c_void_p()
        if nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(handle)):
            continue  # Forbidden by a device cgroup, so CUDA skips it too.
        uuid = ctypes.create_string_buffer(96)
        pci = _NvmlPciInfo()
        major = ctypes.c_int()
        minor = ctypes.c_int()
        nvml.nvmlDeviceGetUUID(handle, uuid, len(uuid))
        nvml.nvmlDeviceGetPciInfo_v3(handle, ctypes.byref(pci))
        nvml.nvmlDeviceGetCudaComputeCapability(handle, ctypes.byref(major), ctypes.byref(minor))
        address = f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0"
        gpus.append(Gpu(f"sm_{major.value}{minor.value}", uuid.value.decode(), address))
    nvml.nvmlShutdown()
    return tuple(gpus)


def usable_gpus(platform: str) -> list[Gpu]:
    """List the platform's GPUs that this process can open."""
    if platform == "rocm":
        return usable_amd_gpus(SYSFS, DEV)
    return list(nvidia_gpus()) if platform == "cuda" else []
