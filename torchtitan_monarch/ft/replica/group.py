"""The process group that joins the same rank of each replica in a quorum."""

import os
from datetime import timedelta
from typing import Any

import torch
from torch.distributed.distributed_c10d import AllreduceOptions
from torchft import ProcessGroupGloo

from torchtitan_monarch import background
from torchtitan_monarch.ft.replica.nccl import AbortedError, NcclCommunicator


def limit_waits(timeout_seconds: float) -> None:
    """Bound the waits of torch's older NCCL backend, which reads this at the process's first collective."""
    os.environ.setdefault("TORCH_NCCL_NONBLOCKING_TIMEOUT", str(int(timeout_seconds)))


class _GlooCommunicator:
    """Wraps TorchFT's Gloo group. Its abort interrupts nothing, and only lets go of the backend."""

    def __init__(self, timeout_seconds: float) -> None:
        self._group: Any = ProcessGroupGloo(timedelta(seconds=timeout_seconds))

    def connect(self, store: str, rank: int, size: int) -> None:
        self._group.configure(store, str(rank), rank, size)

    def begin_all_reduce(self, tensor: torch.Tensor) -> Any:
        return self._group.parent.allreduce([tensor], AllreduceOptions())

    def wait(self, work: Any) -> None:
        try:
            work.wait()
        finally:
            del work  # An error's traceback would keep it.

    def forbid_calls(self) -> None:
        """A call beside an abort does no harm in Gloo."""

    def abort(self) -> None:
        self._group.abort(errored=False)


class ReplicaGroup:
    """Serves one membership. After an error it is aborted and replaced, never mended."""

    def __init__(self, name: str, backend: str, timeout_seconds: float) -> None:
        self.name = name
        self._is_aborted = False
        self.is_connected = False
        self._communicator: NcclCommunicator | _GlooCommunicator
        if backend == "nccl":
            self._communicator = NcclCommunicator(timeout_seconds)
        else:
            self._communicator = _GlooCommunicator(timeout_seconds)

    def connect(self, store: str, channel: int, rank: int, size: int) -> None:
        """Meet the other members at `store`, unless already connected."""
        if not self.is_connected:
            self._communicator.connect(f"{store}/{self.name}/{channel}", rank, size)
            self.is_connected = True
            if self._is_aborted:  # That abort may have found nothing to end yet.
                self._communicator.abort()

    def all_reduce(self, tensor: torch.Tensor) -> None:
        """Sum in place. If this raises, the tensor may still be written to: drop it."""
        self.finish([self.begin_all_reduce(tensor)])

    def begin_all_reduce(self, tensor: torch.Tensor) -> Any:
        self._raise_if_aborted()
        return self._communicator.begin_all_reduce(tensor)

    def finish(self, box: list[Any]) -> None:
        """Take the only handle of an all-reduce out of `box`, and wait for it.

        Gloo closes its sockets, and so tells the peers, only when the last handle goes.
        """
        self._communicator.wait(box.pop())
        self._raise_if_aborted()

    def abort(self) -> None:
        """Return at once, because an abort can itself hang. Any thread may call this, any number of times."""
        self._communicator.forbid_calls()
        self._is_aborted = True
        background.start("abort", self._communicator.abort)

    def _raise_if_aborted(self) -> None:
        if self._is_aborted:
            raise AbortedError
