"""The TorchFT process group that joins the same rank of each replica in a quorum."""

import os
import time
from datetime import timedelta
from typing import Any

import torch
from torch.distributed.distributed_c10d import AllreduceOptions
from torchft import ProcessGroupGloo, ProcessGroupNCCL

from torchtitan_monarch import background

_POLL_SECONDS = 0.0005

# Torch's watchdog ends the process when a collective fails, which is right inside a replica and
# wrong between replicas. A group made under these settings has no watchdog, and raises instead.
_NO_WATCHDOG = {
    "TORCH_NCCL_BLOCKING_WAIT": "1",
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
}


def limit_waits(timeout_seconds: float) -> None:
    """Call it before the process's first collective, at which torch reads this for good."""
    os.environ.setdefault("TORCH_NCCL_NONBLOCKING_TIMEOUT", str(int(timeout_seconds)))


class Group:
    """Serves one membership. After an error it is aborted and replaced, never mended."""

    def __init__(self, name: str, backend: str, timeout_seconds: float) -> None:
        self.name = name
        self._is_nccl = backend == "nccl"
        self._is_aborted = False
        self.is_connected = False
        if self._is_nccl:
            # The replica's own groups exist by now, and have read these.
            os.environ.update(_NO_WATCHDOG)
        kind = ProcessGroupNCCL if self._is_nccl else ProcessGroupGloo
        self._group: Any = kind(timedelta(seconds=timeout_seconds))

    def connect(self, store: str, channel: int, rank: int, size: int) -> None:
        """Meet the other members at `store`, unless already connected."""
        if not self.is_connected:
            self._group.configure(f"{store}/{self.name}/{channel}", str(rank), rank, size)
            self.is_connected = True
            if self._is_aborted:
                self._group.abort()

    def all_reduce(self, tensor: torch.Tensor) -> None:
        """Sum in place. If this raises, the tensor may still be written to: drop it."""
        self.finish([self.begin_all_reduce(tensor)])

    def begin_all_reduce(self, tensor: torch.Tensor) -> Any:
        self._raise_if_aborted()
        return self._group.parent.allreduce([tensor], AllreduceOptions())

    def finish(self, box: list[Any]) -> None:
        """Takes the only handle of an all-reduce out of `box`, and waits for it."""
        work = box.pop()
        try:
            # A stream that waited for a collective with a dead peer would be stuck behind it.
            while self._is_nccl and not work.is_completed():
                self._raise_if_aborted()
                time.sleep(_POLL_SECONDS)
            work.wait()
        finally:
            del work  # Gloo closes its sockets, and so tells the peers, only when the last handle goes.
        self._raise_if_aborted()

    def abort(self) -> None:
        """Returns at once, because an abort can itself hang."""
        self._is_aborted = True
        background.start("abort", lambda: self._group.abort(errored=False))

    def _raise_if_aborted(self) -> None:
        if self._is_aborted:
            raise RuntimeError("the communicator was aborted")
