"""The process group that joins the same rank of each replica in a quorum, over Gloo, NCCL or RCCL."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import AllreduceOptions
from torchft import ProcessGroupGloo
from torchft.process_group import create_store_client

from torchtitan_monarch import background
from torchtitan_monarch.ft.patches import private_names
from torchtitan_monarch.ft.state.tallies import ReduceOp

_POLL_SECONDS = 0.0005
_STAGED_ELEMENTS = 1 << 25
# The newer NCCL backend times an all-reduce from its call, which may rightly queue behind many others.
_SHORTEST_ALL_REDUCE_TIMEOUT = timedelta(minutes=10)

# Torch's watchdog ends the process when a collective fails, which is right inside a replica and
# wrong between replicas. A group made under these settings has no watchdog, and raises instead.
_NO_WATCHDOG = {
    "TORCH_NCCL_BLOCKING_WAIT": "1",
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
}


def limit_waits(timeout_seconds: float) -> None:
    """Bound the waits of torch's older NCCL backend, which reads this at the process's first collective."""
    os.environ.setdefault("TORCH_NCCL_NONBLOCKING_TIMEOUT", str(int(timeout_seconds)))


class AbortedError(RuntimeError):
    """A communicator was used after its abort."""

    def __init__(self) -> None:
        super().__init__("the communicator was aborted")


class PendingAllReduce:
    """An all-reduce's handle keeps the work's backend alive, and lets go of the work first."""

    def __init__(self, work: dist.Work, backend: object = None) -> None:
        self.work = work
        self._backend = backend

    def __del__(self) -> None:
        del self.work


class ReplicaGroup:
    """A group serves one membership. After an error it is aborted and replaced, never mended.

    One thread at a time connects it or waits on it, and any thread may abort it.
    """

    def __init__(self, name: str, backend: str, timeout_seconds: float) -> None:
        self.name = name
        self._is_aborted = False
        self.is_connected = False
        self._communicator: _NcclCommunicator | _GlooCommunicator
        if backend == "nccl":
            self._communicator = _NcclCommunicator(timeout_seconds)
        else:
            self._communicator = _GlooCommunicator(timeout_seconds)

    def connect(self, store: str, channel: int, rank: int, size: int) -> None:
        """Meet the other members at `store`, unless already connected."""
        if not self.is_connected:
            self._communicator.connect(f"{store}/{self.name}/{channel}", rank, size)
            self.is_connected = True
            if self._is_aborted:  # That abort may have found nothing to end yet.
                self._communicator.abort()

    def all_reduce(self, tensor: torch.Tensor, op: ReduceOp = "sum") -> None:
        """Reduce in place. If this raises, the tensor may still be written to, so drop it."""
        if not (tensor.is_cpu and isinstance(self._communicator, _NcclCommunicator)):
            self.finish([self.begin_all_reduce(tensor, op)])
            return
        # NCCL cannot read host memory. With CPU offload, the GPU has room for only a piece at a time.
        for piece in tensor.view(-1).split(_STAGED_ELEMENTS):
            on_gpu = piece.cuda()
            self.all_reduce(on_gpu, op)
            piece.copy_(on_gpu)

    def begin_all_reduce(self, tensor: torch.Tensor, op: ReduceOp = "sum") -> PendingAllReduce:
        self._raise_if_aborted()
        options = AllreduceOptions()
        options.reduceOp = dist.ReduceOp.SUM if op == "sum" else dist.ReduceOp.MAX  # type: ignore[assignment]
        return self._communicator.begin_all_reduce(tensor, options)

    def finish(self, box: list[PendingAllReduce]) -> None:
        """Take the only handle of an all-reduce out of `box`, and wait for the all-reduce.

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


class _GlooCommunicator:
    """Gloo runs through TorchFT's group, whose abort interrupts nothing and only drops the backend."""

    def __init__(self, timeout_seconds: float) -> None:
        self._group = ProcessGroupGloo(timedelta(seconds=timeout_seconds))

    def connect(self, store: str, rank: int, size: int) -> None:
        self._group.configure(store, str(rank), rank, size)

    def begin_all_reduce(self, tensor: torch.Tensor, options: AllreduceOptions) -> PendingAllReduce:
        return PendingAllReduce(self._group.parent.allreduce([tensor], options))

    def wait(self, pending: PendingAllReduce) -> None:
        try:
            pending.work.wait()
        finally:
            del pending  # An error's traceback would keep it.

    def forbid_calls(self) -> None:
        """A call beside an abort does no harm in Gloo."""

    def abort(self) -> None:
        self._group.abort(errored=False)


class _NcclCommunicator:
    """NCCL or RCCL runs all-reduces on the current GPU, in a way that lets another thread abort them.

    Torch has two NCCL backends, and from torch 2.16 `ProcessGroupNCCL` is the newer, which needs care:

    - Nothing in it keeps two threads from aborting the communicator, which then frees its memory twice.
    - An abort makes every work count as complete, and waiting for such a work aborts again.
    - A work points to its backend, and does not keep it alive.
    - Only the timeout in its options bounds its connect.

    So no call reaches the backend once an abort has been asked for, and the one abort waits for the call that
    is under way. The older backend gets the same treatment.
    """

    def __init__(self, timeout_seconds: float) -> None:
        # The replica's own groups exist by now, and have read these.
        os.environ.update(_NO_WATCHDOG)
        self._timeout = timedelta(seconds=timeout_seconds)
        self._backend: dist.ProcessGroupNCCL | None = None
        self._is_forbidden = False
        self._call_lock = threading.Lock()
        self._handover_lock = threading.Lock()

    def connect(self, store: str, rank: int, size: int) -> None:
        backend_class = dist.ProcessGroupNCCL  # type: ignore[attr-defined]
        options = backend_class.Options()
        options.config.blocking = False
        private_names.set_connect_timeout(options, self._timeout)
        backend = backend_class(create_store_client(store, self._timeout), rank, size, options)
        backend.eager_connect_single_device(torch.device("cuda", torch.cuda.current_device()))
        self._backend = backend

    def begin_all_reduce(self, tensor: torch.Tensor, options: AllreduceOptions) -> PendingAllReduce:
        options.timeout = max(self._timeout, _SHORTEST_ALL_REDUCE_TIMEOUT)
        with self._calling():
            backend = self._backend
            assert backend is not None
            return PendingAllReduce(backend.allreduce([tensor], options), backend)  # type: ignore[attr-defined]

    def wait(self, pending: PendingAllReduce) -> None:
        """Poll on the host, because a stream that waited for a dead peer would be stuck for good."""
        while True:
            with self._calling():
                if pending.work.is_completed():
                    pending.work.wait()
                    return
            time.sleep(_POLL_SECONDS)

    def forbid_calls(self) -> None:
        """Make every later call raise `AbortedError`, and return at once. Call `abort` next."""
        self._is_forbidden = True

    def abort(self) -> None:
        """Abort the backend if it is connected and nobody else has. This can hang."""
        # A call that outlasts its own timeout is stuck, and only the abort can end it.
        if self._call_lock.acquire(timeout=self._timeout.total_seconds()):
            self._call_lock.release()
        with self._handover_lock:
            backend = self._backend
            self._backend = None
        if backend is not None:
            backend.abort()

    @contextlib.contextmanager
    def _calling(self) -> Iterator[None]:
        with self._call_lock:
            if self._is_forbidden:
                raise AbortedError
            yield
