"""What a worker does to its environment before torch touches a device."""

import os
import sys
from collections.abc import Sequence

from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.rocm import collectives, devices, masks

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
    if platform == "cpu":
        return dict(masks.NO_DEVICES)
    if indices is None and platform == "rocm" and masks.is_duplicated(os.environ):
        indices = range(devices.count_devices())
    changes = {} if indices is None else devices.device_environment(indices)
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
    platform = devices.detect_platform()
    backend = collectives.choose_backend(platform, process_group)
    changes = worker_environment(platform, indices, shares_device_as)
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
    if "torch" in sys.modules:
        # A forked rank's torch read these variables before they were set.
        counts = (os.environ.get(name, "").partition(",")[0] for name in _THREAD_VARIABLES)
        if num_threads := next((int(count) for count in counts if count.isdecimal()), 0):
            sys.modules["torch"].set_num_threads(num_threads)
    if backend == "nccl":
        # Only now: a runtime may read its variables as it loads.
        import torch.cuda.nccl
        import torch.distributed

        if not torch.distributed.is_nccl_available():
            raise ConfigError(
                f"This torch was built without {collectives.LIBRARY_NAMES[platform]}; install an official "
                'build, or set fault_tolerance.process_group = "gloo".'
            )
        collectives.require_abortable(platform, tuple(torch.cuda.nccl.version()[:3]))
    return backend
