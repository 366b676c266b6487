"""Finds the installed build of torch and the GPU libraries that go with it, without importing torch.

It also chooses the library that reduces between replicas. A ROCm build of torch calls RCCL "nccl".
"""

import functools
import importlib.util
import os
import runpy
from dataclasses import dataclass
from pathlib import Path

from torchtitan_monarch.errors import ConfigError

# Where the wheels of PyTorch, AMD and NVIDIA keep their libraries, relative to site-packages.
_WHEEL_FOLDERS = ("torch/lib", "_rocm_sdk_core/lib", "_rocm_sdk_libraries*/lib", "nvidia/nccl/lib")
# Relative to ROCM_PATH. ROCm 10 installs into a folder such as core-10.0.
_ROCM_FOLDERS = ("lib", "core*/lib")


@dataclass(frozen=True)
class TorchBuild:
    """Describes the installed torch, as its `version.py` does."""

    version: str
    platform: str
    toolkit: str | None
    """The version of HIP or CUDA that torch was built with."""

    site_packages: Path
    """The folder that holds the package."""


@functools.cache
def torch_build() -> TorchBuild:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise ConfigError("torch is not installed; install the build for your GPUs (see docs/rocm.md).")
    folder = Path(spec.origin).parent
    values = runpy.run_path(str(folder / "version.py"))
    hip = values.get("hip")
    cuda = values.get("cuda")
    if hip:
        platform = "rocm"
    elif cuda:
        platform = "cuda"
    else:
        platform = "cpu"
    return TorchBuild(values["__version__"], platform, hip or cuda, folder.parent)


def loaded_copies(name: str) -> list[str]:
    """Return every file of a library, such as `libamdhip64`, that is mapped into this process."""
    with open("/proc/self/maps", errors="replace") as maps:
        paths = {line.split(maxsplit=5)[-1].strip() for line in maps}
    return sorted(path for path in paths if os.path.basename(path).startswith(f"{name}.so"))


def find_library(soname: str) -> str:
    """Return the name under which dlopen gets the copy of a library that torch has loaded or will load.

    A second HIP runtime in one process has its own devices and does not know torch's allocations.
    """
    name = soname.partition(".so")[0]
    if copies := loaded_copies(name):
        return copies[0]
    site_packages = torch_build().site_packages
    for folder in _WHEEL_FOLDERS:
        if bundled := sorted(site_packages.glob(f"{folder}/{name}.so*")):
            return str(bundled[0])
    for folder in filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":")):
        path = os.path.join(folder, soname)
        if os.path.exists(path):
            return path
        if other_versions := sorted(Path(folder).glob(f"{name}.so.*")):
            return str(other_versions[0])
    root = Path(os.environ.get("ROCM_PATH", "/opt/rocm"))
    installed = [path for folder in _ROCM_FOLDERS for path in sorted(root.glob(f"{folder}/{name}.so*"))]
    return str(installed[0]) if installed else soname


def torch_platform() -> str:
    """Return the platform that torch was built for, whether or not this host has such a GPU."""
    return torch_build().platform


# The first version whose communicators TorchFT can abort. ROCm ships it from 7.0.
MIN_ABORTABLE_VERSION = (2, 25)
COLLECTIVE_NAMES = {"rocm": "RCCL", "cuda": "NCCL"}
COLLECTIVE_SONAMES = {"rocm": "librccl.so.1", "cuda": "libnccl.so.2"}


def choose_backend(platform: str, process_group: str) -> str:
    """Return torch's name for the backend. `nccl` and `rccl` both mean the platform's own library."""
    if process_group not in ("auto", "gloo", "nccl", "rccl"):
        raise ConfigError(
            f'fault_tolerance.process_group is "{process_group}"; use "auto", "gloo", "nccl" or "rccl".'
        )
    if platform != "cpu":
        return "gloo" if process_group == "gloo" else "nccl"
    if process_group in ("nccl", "rccl"):
        raise ConfigError(
            f'fault_tolerance.process_group "{process_group}" needs a GPU, and this job is on the CPU; '
            'use "auto" or "gloo", or run `torchtitan-monarch doctor` to see why no GPU is used.'
        )
    return "gloo"


def require_abortable(platform: str, version: tuple[int, ...]) -> None:
    """Raise `ConfigError` if this version of NCCL or RCCL cannot abort a collective."""
    if version[:2] < MIN_ABORTABLE_VERSION:
        upgrade = "for ROCm 7.0 or later" if platform == "rocm" else "with NCCL 2.25 or later"
        raise ConfigError(
            f"{COLLECTIVE_NAMES[platform]} {'.'.join(map(str, version))} cannot abort a collective, "
            f"so one dead replica would hang the others; install a build of torch {upgrade}, "
            'or set fault_tolerance.process_group = "gloo".'
        )
