"""The facts that the checks judge, read from this host or from a captured /sys."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.rocm import (
    child,
    collectives,
    devices,
    health,
    libraries,
    nics,
    rdma,
    table,
    topology,
)

_VERSION_TIMEOUT_SECONDS = 60.0


@dataclass(frozen=True)
class HostFacts:
    platform: str
    sysfs: Path
    amd_gpus: list[topology.Gpu]
    """All that sysfs lists, even those that this process cannot open."""
    gpus: list[topology.Gpu]
    """Those that this process can open, before any mask."""
    nics: list[nics.Nic]
    rdma_obstacle: str | None
    torch: libraries.TorchBuild | None = None
    """None for a captured tree."""
    environ: Mapping[str, str] = field(default_factory=dict)
    platform_error: str | None = None
    cpu_requested: bool = False
    versions: Mapping[str, list[int] | str] = field(default_factory=dict)
    numa_balancing: bool = False


def library_versions(platform: str) -> dict[str, list[int] | str]:
    paths = [libraries.find_library(sonames[platform]) for sonames in (table.SONAMES, collectives.SONAMES)]
    try:
        return child.call(
            health.library_versions, platform, *paths, environ=os.environ, seconds=_VERSION_TIMEOUT_SECONDS
        )
    except child.ChildError as error:
        return {"driver": f"Loading the GPU libraries failed ({error}); look for driver errors in `dmesg`."}


def read_this_host() -> HostFacts:
    torch = libraries.torch_build()
    platform, platform_error, cpu_requested = "cpu", None, False
    try:
        platform = devices.detect_platform()
        cpu_requested = platform == "cpu" and devices.requested_platform(os.environ) is not None
    except ConfigError as error:
        platform_error = str(error)
    ports = nics.list_nics(topology.SYSFS, topology.DEV)
    # With a CPU build of torch, the GPUs that it leaves idle are still worth naming.
    vendors = ("rocm", "cuda") if torch.platform == "cpu" else (torch.platform,)
    return HostFacts(
        platform=platform,
        sysfs=topology.SYSFS,
        amd_gpus=topology.amd_gpus(topology.SYSFS),
        gpus=[gpu for vendor in vendors for gpu in topology.usable_gpus(vendor)],
        nics=ports,
        rdma_obstacle=rdma.obstacle(ports, os.environ),
        torch=torch,
        environ=dict(os.environ),
        platform_error=platform_error,
        cpu_requested=cpu_requested,
        versions={} if torch.platform == "cpu" or cpu_requested else library_versions(torch.platform),
        numa_balancing=topology.read_text(topology.PROC / "sys/kernel/numa_balancing") == "1",
    )


def read_capture(root: Path) -> HostFacts:
    """Only what sysfs says: this host's torch, masks and limits tell nothing about the captured one."""
    if not (root / "class").is_dir():
        raise ConfigError(f"--sysfs-root {root} has no class/ folder; give the root of a copy of /sys.")
    gpus, ports = topology.amd_gpus(root), nics.list_nics(root, None)
    return HostFacts("rocm" if gpus else "cpu", root, gpus, gpus, ports, rdma.port_obstacle(ports, {}))
