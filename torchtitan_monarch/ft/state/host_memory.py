"""Host memory that a GPU copies to and from beside its kernels, and how much of it a rank may take."""

import contextlib
import mmap
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.state.memory_limits import bytes_in_memory_copies, memory_limits
from torchtitan_monarch.rocm import topology

_NUM_THREADS = 8


def bytes_for_each_gpu() -> int:
    """Return the host's or the container's memory divided among its GPUs, but at most what is free.

    Memory copies count as free. They were taken after the first rank here had asked this, and its successor
    must get the same answer.
    """
    limits = memory_limits()
    total = min(limit.total_bytes for limit in limits)
    num_gpus = len(topology.usable_gpus("rocm" if torch.version.hip else "cuda"))
    return min(total // max(1, num_gpus), limits[0].free_bytes + bytes_in_memory_copies())


def pinned_zeros(shapes: Sequence[tuple[int, torch.dtype]], device: torch.device) -> list[torch.Tensor]:
    """Return a flat tensor of each length and dtype, in pinned host memory.

    Torch's own pinned tensors are rounded up to a power of two, and never go back to the system. Most of the
    time goes into the kernel's clearing of new pages, so several threads share the work.
    """
    if device.type == "cpu":
        return [torch.zeros(length, dtype=dtype) for length, dtype in shapes]
    with ThreadPoolExecutor(_NUM_THREADS, "pin") as pool:
        return list(pool.map(lambda shape: _pinned(shape[0], shape[1], device), shapes))


def _pinned(length: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    pages = mmap.mmap(-1, length * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    pages.madvise(mmap.MADV_DONTFORK)  # A fork, as of a loader's worker, would copy every pinned page.
    with contextlib.suppress(OSError):  # The kernel may have no huge pages.
        pages.madvise(mmap.MADV_HUGEPAGE)
    tensor = torch.frombuffer(pages, dtype=dtype)
    tensor[:: mmap.PAGESIZE // dtype.itemsize] = 0
    runtime = torch.cuda.cudart()  # type: ignore[no-untyped-call]
    with torch.cuda.device(device):
        error = int(runtime.cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0))
    if error:
        raise ConfigError(
            f"The GPU's driver cannot pin host memory for the outer state (error {error}); "
            "set fault_tolerance.enable_host_offload = false."
        )
    weakref.finalize(pages, runtime.cudaHostUnregister, tensor.data_ptr()).atexit = False
    return tensor
