"""Which library reduces between replicas. A ROCm build of torch calls RCCL "nccl"."""

from torchtitan_monarch.errors import ConfigError

# The first version whose communicators TorchFT can abort. ROCm ships it from 7.0.
MIN_ABORTABLE_VERSION = (2, 25)
LIBRARY_NAMES = {"rocm": "RCCL", "cuda": "NCCL"}
SONAMES = {"rocm": "librccl.so.1", "cuda": "libnccl.so.2"}


def choose_backend(platform: str, process_group: str) -> str:
    """Torch's name for the backend. `nccl` and `rccl` both mean the platform's own library."""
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
    if version[:2] < MIN_ABORTABLE_VERSION:
        upgrade = "for ROCm 7.0 or later" if platform == "rocm" else "with NCCL 2.25 or later"
        raise ConfigError(
            f"{LIBRARY_NAMES[platform]} {'.'.join(map(str, version))} cannot abort a collective, so one dead "
            f"replica would hang the others; install a build of torch {upgrade}, "
            'or set fault_tolerance.process_group = "gloo".'
        )
