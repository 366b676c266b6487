"""Reads the facts of a host, and says what is wrong with the host and how to fix it.

`doctor` prints these problems, and a launch stops on a fatal problem.
"""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from torchtitan_monarch.config.fitness import Problem
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.rocm import child, devices, health, libraries, masks, rdma, table, topology

MIN_ROCM_MAJOR = 7
NEWEST_TESTED_TORCH = (2, 16)
_DEFAULT_HW_QUEUES = 4
_VERSION_TIMEOUT_SECONDS = 60.0


@dataclass(frozen=True)
class HostFacts:
    """Holds the facts that the checks judge, read from this host or from a captured /sys."""

    platform: str
    sysfs: Path
    amd_gpus: list[topology.Gpu]
    """All that sysfs lists, even those that this process cannot open."""
    gpus: list[topology.Gpu]
    """Those that this process can open, before any mask."""
    nics: list[rdma.Nic]
    rdma_obstacle: str | None
    torch: libraries.TorchBuild | None = None
    """None for a captured tree."""
    environ: Mapping[str, str] = field(default_factory=dict)
    platform_error: str | None = None
    cpu_requested: bool = False
    versions: Mapping[str, list[int] | str] = field(default_factory=dict)
    numa_balancing: bool = False


def library_versions(platform: str) -> dict[str, list[int] | str]:
    """Ask a child process for the versions of the GPU libraries, as `health.library_versions` gives them."""
    paths = [
        libraries.find_library(sonames[platform]) for sonames in (table.SONAMES, libraries.COLLECTIVE_SONAMES)
    ]
    try:
        return child.call(
            health.library_versions, platform, *paths, environ=os.environ, seconds=_VERSION_TIMEOUT_SECONDS
        )
    except child.ChildError as error:
        return {"driver": f"Loading the GPU libraries failed ({error}); look for driver errors in `dmesg`."}


def read_this_host() -> HostFacts:
    torch = libraries.torch_build()
    platform = "cpu"
    platform_error = None
    cpu_requested = False
    try:
        platform = devices.detect_platform()
        cpu_requested = platform == "cpu" and devices.requested_platform(os.environ) is not None
    except ConfigError as error:
        platform_error = str(error)
    ports = rdma.list_nics(topology.SYSFS, topology.DEV)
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
    """Read only what sysfs says. This host's torch, masks and limits tell nothing about the captured host."""
    if not (root / "class").is_dir():
        raise ConfigError(f"--sysfs-root {root} has no class/ folder; give the root of a copy of /sys.")
    gpus = topology.amd_gpus(root)
    ports = rdma.list_nics(root, None)
    return HostFacts("rocm" if gpus else "cpu", root, gpus, gpus, ports, rdma.port_obstacle(ports, {}))


def _check_access(host: HostFacts) -> Iterator[Problem]:
    if host.torch is None:
        return
    if host.torch.platform == "rocm" and host.amd_gpus and not host.gpus:
        yield Problem(
            "kfd",
            True,
            "This host has AMD GPUs, but /dev/kfd or /dev/dri/renderD* cannot be opened; join the groups "
            "render and video, or start the container with `--device /dev/kfd --device /dev/dri`. "
            "To train on the CPU, set GPU_PLATFORM=cpu.",
        )
    elif host.torch.platform == "rocm" and not host.amd_gpus:
        yield Problem(
            "kfd",
            False,
            "torch is a ROCm build, but the kernel lists no AMD GPU, so training runs on the CPU; "
            "load the amdgpu module, or set GPU_PLATFORM=cpu.",
        )
    elif host.torch.platform == "cuda" and not host.gpus and not host.amd_gpus:
        yield Problem(
            "driver",
            False,
            "torch is a CUDA build, but the driver lists no NVIDIA GPU, so training runs on the CPU; "
            "check `nvidia-smi`, start the container with `--gpus all`, or set GPU_PLATFORM=cpu.",
        )
    if host.platform == "cpu" and host.torch.platform != "rocm" and host.amd_gpus:
        wanted = "ROCm"
    elif host.torch.platform == "cpu" and host.gpus:
        wanted = "CUDA"
    else:
        return
    yield Problem(
        "torch",
        False,
        f"torch {host.torch.version} cannot use this host's GPUs, so training runs on the CPU; "
        f"install a {wanted} build of torch, or set GPU_PLATFORM=cpu.",
    )


def _check_masks(host: HostFacts) -> Iterator[Problem]:
    if host.torch is None or host.torch.platform == "cpu" or not host.gpus:
        return
    platform = host.torch.platform
    environ = host.environ
    shown = masks.describe(environ)
    names = [masks.inner_variable(environ), masks.ROCR] if platform == "rocm" else [masks.CUDA]
    deciding = next((masks.entries(environ[name]) for name in names if name in environ), None)
    count = len(masks.visible(platform, environ, [gpu.uuid for gpu in host.gpus]))
    if deciding is not None and count < len(deciding) and deciding != ["-1"]:
        advice = "list each GPU once, by an index that exists or by a UUID that only it has"
        if platform == "rocm":
            advice += f", and set only {masks.ROCR}: the other masks index what it leaves"
        message = f"The masks name {len(deciding)} GPUs but leave {count} ({shown}); {advice}."
        yield Problem("masks", count == 0, message)
    elif count == 0:
        message = f"The masks hide every GPU ({shown}); unset them, or set GPU_PLATFORM=cpu."
        yield Problem("masks", False, message)
    if platform != "rocm":
        return
    if masks.HIP in environ and environ.get(masks.CUDA, environ[masks.HIP]) != environ[masks.HIP]:
        message = f"{masks.CUDA} is ignored because {masks.HIP} is set ({shown}); unset one of them."
        yield Problem("masks", False, message)
    if masks.ORDINAL in environ and deciding is None:
        message = f"{masks.ORDINAL} alone does not limit the workers' GPUs; set {masks.ROCR} instead."
        yield Problem("masks", False, message)


def _runtime_suits_build(platform: str, runtime: list[int], built: list[int]) -> bool:
    if platform == "rocm":
        return runtime == built
    return runtime[0] >= built[0]


def _check_versions(host: HostFacts, process_group: str) -> Iterator[Problem]:
    if host.torch is None or host.platform == "cpu":
        return
    built = [int(part) for part in str(host.torch.toolkit).split(".")[:2]]
    if host.platform == "rocm" and built[0] < MIN_ROCM_MAJOR:
        message = f"torch was built for HIP {host.torch.toolkit}; install a build for ROCm 7.0 or later."
        yield Problem("versions", True, message)
        return
    driver = host.versions.get("driver")
    library = host.versions.get("collectives")
    if isinstance(driver, str):
        yield Problem("versions", True, driver)
    elif driver and not _runtime_suits_build(host.platform, driver, built):
        fix = "correct LD_LIBRARY_PATH and ROCM_PATH" if host.platform == "rocm" else "upgrade the driver"
        yield Problem(
            "versions",
            False,
            f"torch was built for version {host.torch.toolkit}, but the GPU runtime is "
            f"{driver[0]}.{driver[1]}; {fix}, or install the matching build of torch.",
        )
    # A library that does not load here may be linked into torch, so each worker asks torch as well.
    if isinstance(library, list) and process_group != "gloo":
        try:
            libraries.require_abortable(host.platform, tuple(library))
        except ConfigError as error:
            yield Problem("versions", True, str(error))


def note_on_untested_torch(version: str) -> str:
    major, minor = NEWEST_TESTED_TORCH
    return (
        f"torch {version} is newer than {major}.{minor}, the newest that this package was tested with; "
        "rehearse a failure with [chaos] before a long run."
    )


def _check_torch_release(host: HostFacts) -> Iterator[Problem]:
    if host.torch is None:
        return
    release = tuple(map(int, re.findall(r"\d+", host.torch.version)[:2]))
    if release > NEWEST_TESTED_TORCH:
        yield Problem("versions", False, note_on_untested_torch(host.torch.version))


def _check_hardware_queues(host: HostFacts) -> Iterator[Problem]:
    """HIP spreads a process's streams over these queues, and the kernels of one queue wait for each other."""
    limit = host.environ.get("GPU_MAX_HW_QUEUES", "").strip()
    if host.platform == "rocm" and limit.isdecimal() and int(limit) < _DEFAULT_HW_QUEUES:
        yield Problem(
            "queues",
            False,
            f"GPU_MAX_HW_QUEUES={limit}, as some of AMD's images set it, lets a sync that waits for a dead "
            f"replica hold up the GPU's other work; unset it, or set it to {_DEFAULT_HW_QUEUES} or more.",
        )


def _check_kernel(host: HostFacts) -> Iterator[Problem]:
    if host.platform != "rocm":
        return
    pci_devices = host.sysfs / "bus/pci/devices"
    modes = {topology.read_text(pci_devices / gpu.pci_address / "iommu_group/type") for gpu in host.gpus}
    if any(mode.startswith("DMA") for mode in modes):
        yield Problem(
            "iommu",
            False,
            "The IOMMU translates the GPUs' DMA, which can slow or hang peer-to-peer transfers; "
            "add iommu=pt to the kernel's command line.",
        )
    if host.numa_balancing:
        message = "Automatic NUMA balancing can stall AMD GPUs; run `sysctl kernel.numa_balancing=0`."
        yield Problem("numa", False, message)


def _check_transport(host: HostFacts, transport: str) -> Iterator[Problem]:
    if transport == "rdma" and host.rdma_obstacle:
        yield Problem(
            "rdma",
            True,
            f'fault_tolerance.transport is "rdma", but {host.rdma_obstacle}. "auto" falls back to TCP.',
        )
    elif transport == "auto" and host.rdma_obstacle not in (None, rdma.NO_NIC):
        yield Problem("rdma", False, f"State will move over TCP because {host.rdma_obstacle}.")


def find_problems(host: HostFacts, process_group: str, transport: str) -> list[Problem]:
    """Run every check for a job with these settings."""
    problems = [Problem("platform", True, host.platform_error)] if host.platform_error else []
    problems += _check_torch_release(host)
    if not host.cpu_requested:
        problems += [
            *_check_access(host),
            *_check_masks(host),
            *_check_versions(host, process_group),
            *_check_hardware_queues(host),
            *_check_kernel(host),
        ]
    try:
        libraries.choose_backend(host.platform, process_group)
    except ConfigError as error:
        problems.append(Problem("process_group", True, str(error)))
    return [*problems, *_check_transport(host, transport)]


def preflight(process_group: str, transport: str) -> list[str]:
    """Raise ConfigError for what would stop training on this host, and return the warnings."""
    problems = find_problems(read_this_host(), process_group, transport)
    if fatal := [problem.message for problem in problems if problem.fatal]:
        raise ConfigError("\n".join(fatal))
    return [problem.message for problem in problems]
