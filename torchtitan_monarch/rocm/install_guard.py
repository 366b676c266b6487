"""This hook of the package's build stops pip before it replaces a ROCm torch with a CUDA one.

TorchTitan's own requirements ask for torch 2.11.0 or later, and pip meets them from PyPI, whose builds are
for CUDA. A ready wheel runs no code as it is installed, so only a constraint can protect that path.
"""

import subprocess
import sys

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from packaging.version import Version

OLDEST = Version("2.11.0")
_PRINT_ROCM_TORCH = """
import importlib.metadata, runpy
torch = importlib.metadata.distribution("torch")
if "rocm" in torch.version or runpy.run_path(str(torch.locate_file("torch/version.py"))).get("hip"):
    print(torch.version)
"""


class KeepRocmTorch(BuildHookInterface):
    """Ends the build if the installed torch is a ROCm build that pip would replace."""

    def initialize(self, version: str, build_data: dict[str, object]) -> None:
        # pip hides the environment from a build through Python's variables, which -E ignores.
        command = [sys.executable, "-E", "-c", _PRINT_ROCM_TORCH]
        installed = subprocess.run(command, capture_output=True, text=True).stdout.strip()
        if installed and Version(installed) < OLDEST:
            sys.exit(
                f"error: torch {installed} is a ROCm build older than {OLDEST}, and pip would replace it "
                "with a CUDA build. Install a newer ROCm build of torch first (see docs/rocm.md)."
            )
