"""Decides which platform a process trains on, and gives a worker its GPUs before torch touches a device."""

import os
import sys
from collections.abc import Mapping, Sequence

from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.rocm import libraries, masks, topology

PLATFORMS = ("rocm", "cuda", "cpu")
OVERRIDES = ("GPU_PLATFORM", "MONARCH_GPU_PLATFORM")
VENDORS = {"rocm": "AMD", "cuda": "NVIDIA"}


def requested_platform(environ: Mapping[str, str]) -> tuple[str, str] | None:
    """Return the variable that overrides the platform and its value, if such a variable is set."""
    choices = {name: environ[name].strip().lower() for name in OVERRIDES if environ.get(name, "").strip()}
    for name, choice in choices.items():
        if choice not in PLATFORMS:
            raise ConfigError(f'{name} is "{environ[name]}"; set it to rocm, cuda or cpu, or unset it.')
    if len(set(choices.values())) > 1:
        both = " and ".join(f"{name}={choice}" for name, choice in choices.items())
        raise ConfigError(f"{both} disagree; unset one of them.")
    return next(iter(choices.items()), None)


def _uuids(platform: str) -> list[str]:
    return [gpu.uuid for gpu in topology.usable_gpus(platform)]


def detect_platform() -> str:
    """Return "rocm" or "cuda" if torch is such a build and has a GPU to use, and otherwise "cpu".

    This creates no GPU context.
    """
    name, choice = requested_platform(os.environ) or (None, None)
    if choice == "cpu":
        return "cpu"
    torch = libraries.torch_build()
    if choice not in (None, torch.platform):
        raise ConfigError(
            f"{name}={choice}, but torch {torch.version} is a {torch.platform} build; "
            f"install a {choice} build of torch, or unset {name}."
        )
    uuids = _uuids(torch.platform)
    if masks.visible(torch.platform, os.environ, uuids):
        return torch.platform
    if choice is None:
        return "cpu"
    if uuids:
        raise ConfigError(
            f"{name}={choice}, but the masks hide every GPU ({masks.describe(os.environ)}); unset them."
        )
    raise ConfigError(
        f"{name}={choice}, but this process can open no {VENDORS[choice]} GPU; "
        f"`torchtitan-monarch doctor` says why. To train on the CPU, unset {name}."
    )


def count_devices() -> int:
    """Count the GPUs that this process sees under its masks. This creates no GPU context."""
    platform = detect_platform()
    return len(masks.visible(platform, os.environ, _uuids(platform)))


def device_environment(indices: Sequence[int]) -> dict[str, str | None]:
    """Return the variables under which a process sees exactly these of the visible GPUs.

    A value of None means that the variable is to be unset. On the CPU platform the variables hide every GPU.
    """
    platform = detect_platform()
    return masks.select(platform, os.environ, _uuids(platform), () if platform == "cpu" else indices)


# From AMD's tuning guides for Instinct GPUs; docs/rocm.md says what each does.
ROCM_DEFAULTS = {
    "HSA_NO_SCRATCH_RECLAIM": "1",
    "HIP_FORCE_DEV_KERNARG": "1",
    "TORCH_NCCL_HIGH_PRIORITY": "1",
}
_THREAD_VARIABLES = ("MKL_NUM_THREADS", "OMP_NUM_THREADS")  # In torch's order of precedence.


def worker_environment(
    platform: str, indices: Sequence[int] | None, shares_device_as: str | None
) -> dict[str, str | None]:
    """Return what `prepare_worker` changes in the environment. A value of None unsets the variable."""
    if platform == "cpu":
        return dict(masks.NO_DEVICES)
    if indices is None and platform == "rocm" and masks.is_duplicated(os.environ):
        indices = range(count_devices())
    changes = {} if indices is None else device_environment(indices)
    if platform == "rocm":
        changes |= {name: value for name, value in ROCM_DEFAULTS.items() if name not in os.environ}
    if shares_device_as is not None:
        # NCCL and RCCL refuse two ranks on one GPU, unless each claims to be on a host of its own.
        changes["NCCL_HOSTID"] = shares_device_as
    return changes


def prepare_worker(indices: Sequence[int] | None, process_group: str, shares_device_as: str | None) -> str:
    """Mask this process to `indices` of its GPUs (None: all) and return its backend, "gloo" or "nccl".

    `shares_device_as` is a name unique to this process, given when other replicas use its GPU too.
    """
    platform = detect_platform()
    backend = libraries.choose_backend(platform, process_group)
    _change_environment(worker_environment(platform, indices, shares_device_as))
    if "torch" in sys.modules:
        _apply_thread_count()
    if backend == "nccl":
        # This comes last, because a runtime may read its variables as it loads.
        _check_collective_library(platform)
    return backend


def _change_environment(changes: Mapping[str, str | None]) -> None:
    moves_mask = any(os.environ.get(name) != changes[name] for name in masks.VARIABLES if name in changes)
    if moves_mask and "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized():
        raise ConfigError(
            "A GPU was used before this worker got its device mask, so the mask would be ignored; "
            "move GPU calls out of the import of your recipe's module."
        )
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _apply_thread_count() -> None:
    """Tell torch its number of threads. In a forked rank, torch read the variables before they were set."""
    counts = (os.environ.get(name, "").partition(",")[0] for name in _THREAD_VARIABLES)
    num_threads = next((int(count) for count in counts if count.isdecimal()), 0)
    if num_threads:
        sys.modules["torch"].set_num_threads(num_threads)


def _check_collective_library(platform: str) -> None:
    import torch.cuda.nccl
    import torch.distributed

    if not torch.distributed.is_nccl_available():
        raise ConfigError(
            f"This torch was built without {libraries.COLLECTIVE_NAMES[platform]}; install an official "
            'build, or set fault_tolerance.process_group = "gloo".'
        )
    libraries.require_abortable(platform, tuple(torch.cuda.nccl.version()[:3]))
