"""The private attributes of torch's objects that `ft/` reads or sets."""

from collections.abc import Sequence
from datetime import timedelta

import torch
from torch.autograd import profiler
from torch.optim.lr_scheduler import LRScheduler


def set_connect_timeout(nccl_options: object, timeout: timedelta) -> None:
    """Set the timeout in the options of a `ProcessGroupNCCL`.

    Why: nothing else bounds the connect of torch's newer NCCL backend.

    Remove when the options have a public `timeout`.
    """
    nccl_options._timeout = timeout  # type: ignore[attr-defined]


def chained_schedulers(scheduler: LRScheduler) -> Sequence[LRScheduler]:
    """Return the schedulers inside a `SequentialLR` or a `ChainedScheduler`, and none for any other.

    Why: each of them needs an entry for a parameter group that is added in mid-run.

    Remove when torch has a public name for them.
    """
    return getattr(scheduler, "_schedulers", ())


def is_profiling() -> bool:
    """Return whether any thread of this process runs one of torch's profilers.

    Why: a span that nobody records would still slow a sync.

    Remove when torch has a public name for this flag.
    """
    return profiler._is_profiler_enabled


def version_of(tensor: torch.Tensor) -> int:
    """Return a number that rises whenever the tensor is changed in place.

    Why: a gradient that changes after its all-reduce has begun spoils the step, and comparing values would
    cost a pass over all gradients.

    Remove when torch has a public name for the counter.
    """
    return tensor._version


def shares_memory(tensor: torch.Tensor) -> bool:
    """Return whether another tensor refers to the same storage.

    Why: a gradient may be summed in place during the backward pass only if nothing else reads its memory.

    Remove when torch has a public way to count a storage's users.
    """
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2  # The tensor, and the object just made.


def num_step_hooks(optimizer: torch.optim.Optimizer) -> int:
    """Return how many hooks run before and after the optimizer's step.

    Why: a step may be queued behind a gate only if no hook acts outside it.

    Remove when an optimizer can list its hooks.
    """
    return len(optimizer._optimizer_step_pre_hooks) + len(optimizer._optimizer_step_post_hooks)


def dcp_location(file_name: str, offset: int, length: int) -> object:
    """Return the entry by which a DCP checkpoint's index finds one item in its files.

    Why: torch's writer keeps each tensor until its file is complete, which would be a second copy of the
    state in host memory. So we write the items ourselves, and the index must hold this very class.

    Remove when `FileSystemWriter` lets go of each tensor that it has written.
    """
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo(file_name, offset, length)
