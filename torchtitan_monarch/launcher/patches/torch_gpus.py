"""Keeps torch from starting a GPU runtime while a template imports what the ranks need."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def assuming_gpus(count: int | None) -> Iterator[None]:
    """Answer torch's question for the number of GPUs, unless `count` is None.

    Why: TorchTitan asks as it is imported. The real answer starts the GPU runtime, which then ignores device
    masks and does not work after a fork.

    Remove when TorchTitan chooses its device lazily.
    """
    import torch

    ask_runtime = getattr(torch._C, "_cuda_getDeviceCount", None)
    if count is None or ask_runtime is None:
        yield
        return
    torch._C._cuda_getDeviceCount = lambda: count
    try:
        yield
    finally:
        torch._C._cuda_getDeviceCount = ask_runtime
