"""Which build of torch is installed, and which GPU libraries go with it, without importing it."""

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
    version: str
    platform: str
    toolkit: str | None
    """The version of HIP or CUDA that it was built with."""
    site: Path
    """The folder that holds the package."""


@functools.cache
def torch_build() -> TorchBuild:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise ConfigError("torch is not installed; install the build for your GPUs (see docs/rocm.md).")
    folder = Path(spec.origin).parent
    values = runpy.run_path(str(folder / "version.py"))
    hip, cuda = values.get("hip"), values.get("cuda")
    platform = "rocm" if hip else "cuda" if cuda else "cpu"
    return TorchBuild(values["__version__"], platform, hip or cuda, folder.parent)


def loaded_copies(name: str) -> list[str]:
    """Every file of the library, such as `libamdhip64`, that is mapped into this process."""
    with open("/proc/self/maps", errors="replace") as maps:
        paths = {line.split(maxsplit=5)[-1].strip() for line in maps}
    return sorted(path for path in paths if os.path.basename(path).startswith(f"{name}.so"))


def find_library(soname: str) -> str:
    """What to give dlopen to get the copy that torch has loaded or will load.

    A second HIP runtime in one process has its own devices and does not know torch's allocations.
    """
    name = soname.partition(".so")[0]
    if copies := loaded_copies(name):
        return copies[0]
    site = torch_build().site
    for folder in _WHEEL_FOLDERS:
        if bundled := sorted(site.glob(f"{folder}/{name}.so*")):
            return str(bundled[0])
    for folder in filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":")):
        if os.path.exists(path := os.path.join(folder, soname)):
            return path
        if other_versions := sorted(Path(folder).glob(f"{name}.so.*")):
            return str(other_versions[0])
    root = Path(os.environ.get("ROCM_PATH", "/opt/rocm"))
    installed = [path for folder in _ROCM_FOLDERS for path in sorted(root.glob(f"{folder}/{name}.so*"))]
    return str(installed[0]) if installed else soname


def torch_platform() -> str:
    return torch_build().platform
