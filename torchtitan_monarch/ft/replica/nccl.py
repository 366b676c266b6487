"""An NCCL or RCCL communicator between replicas, which another thread can abort.

Torch has two NCCL backends, and from torch 2.16 `ProcessGroupNCCL` is the newer one. That one needs care:

- Nothing in it keeps two threads from aborting the communicator, which then frees its memory twice.
- An abort makes every work count as complete, and waiting for such a work aborts again.
- A work points to its backend, and does not keep it alive.
- Only the timeout in its options bounds its connect.

So no call reaches the backend once an abort has been asked for, and the one abort waits for the call that
is under way. The older backend gets the same treatment.
"""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import AllreduceOptions
from torchft.process_group import create_store_client

_POLL_SECONDS = 0.0005
# The newer backend times an all-reduce from its call, and one may rightly queue behind many others.
_SHORTEST_ALL_REDUCE_TIMEOUT = timedelta(minutes=10)

# Torch's watchdog ends the process when a collective fails, which is right inside a replica and
# wrong between replicas. A group made under these settings has no watchdog, and raises instead.
_NO_WATCHDOG = {
    "TORCH_NCCL_BLOCKING_WAIT": "1",
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
}


class AbortedError(RuntimeError):
    """A communicator was used after its abort."""

    def __init__(self) -> None:
        super().__init__("the communicator was aborted")


class PendingAllReduce:
    """Holds a work together with its backend, and lets go of the work first."""

    def __init__(self, work: Any, backend: Any) -> None:
        self.work = work
        self._backend = backend

    def __del__(self) -> None:
        self.work = None


class NcclCommunicator:
    """Runs all-reduces on the current GPU. Every method raises `AbortedError` after `forbid_calls`."""

    def __init__(self, timeout_seconds: float) -> None:
        # The replica's own groups exist by now, and have read these.
        os.environ.update(_NO_WATCHDOG)
        self._timeout = timedelta(seconds=timeout_seconds)
        self._backend: Any = None
        self._is_forbidden = False
        self._call_lock = threading.Lock()
        self._handover_lock = threading.Lock()

    def connect(self, store: str, rank: int, size: int) -> None:
        backend_class = dist.ProcessGroupNCCL  # type: ignore[attr-defined]
        options = backend_class.Options()
        options.config.blocking = False
        options._timeout = self._timeout
        backend = backend_class(create_store_client(store, self._timeout), rank, size, options)
        backend.eager_connect_single_device(torch.device("cuda", torch.cuda.current_device()))
        self._backend = backend

    def begin_all_reduce(self, tensor: torch.Tensor) -> PendingAllReduce:
        options = AllreduceOptions()
        options.timeout = max(self._timeout, _SHORTEST_ALL_REDUCE_TIMEOUT)
        with self._calling():
            backend = self._backend
            return PendingAllReduce(backend.allreduce([tensor], options), backend)

    def wait(self, pending: PendingAllReduce) -> None:
        """Poll on the host, because a stream that waited for a dead peer would be stuck for good."""
        while True:
            with self._calling():
                if pending.work.is_completed():
                    pending.work.wait()
                    return
            time.sleep(_POLL_SECONDS)

    def forbid_calls(self) -> None:
        """Return at once. Call `abort` next."""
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
