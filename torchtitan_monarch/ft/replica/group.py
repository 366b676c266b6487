"""The process group that joins the same rank of each replica in a quorum, over Gloo, NCCL or RCCL."""

import contextlib
import os
import threading
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import AllreduceOptions
from torchft import ProcessGroupGloo
from torchft.process_group import create_store_client

from torchtitan_monarch import background
from torchtitan_monarch.ft.patches import private_names
from torchtitan_monarch.ft.state.tallies import ReduceOp

_NCCL_POLL_SECONDS = 0.0001
# Gloo wakes a waiter as soon as the work is complete, so this bounds only how late a cancel is noticed.
_GLOO_POLL = timedelta(milliseconds=10)
# Once NCCL is connected, a call only queues work. One that takes this long waits for a peer that is gone.
_STUCK_CALL_SECONDS = 1.0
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
    """A collective's handle keeps the work's backend alive, and lets go of the work first."""

    def __init__(self, work: dist.Work, communicator: "_Communicator", backend: object = None) -> None:
        self.work = work
        self.communicator = communicator
        self._backend = backend

    def __del__(self) -> None:
        del self.work


class ReplicaGroup:
    """A group serves one membership. After an error it is aborted and replaced, never mended.

    One thread at a time connects it or waits on it, and any thread may abort it.
    """

    def __init__(
        self, name: str, backend: str, timeout_seconds: float, *, has_host_tensors: bool = False
    ) -> None:
        """With `has_host_tensors`, a group of NCCL also connects Gloo, for the tensors in host memory."""
        self.name = name
        self.size = 1
        self.is_connected = False
        self._is_aborted = False
        self._nccl = _NcclCommunicator(timeout_seconds) if backend == "nccl" else None
        self._gloo = _GlooCommunicator(timeout_seconds) if backend != "nccl" or has_host_tensors else None
        self._communicators = [each for each in (self._nccl, self._gloo) if each is not None]

    def connect(self, store: str, channel: int, rank: int, size: int) -> None:
        """Meet the other members at `store`, unless already connected."""
        if self.is_connected:
            return
        self.raise_if_aborted()
        for number, communicator in enumerate(self._communicators):
            communicator.connect(f"{store}/{self.name}/{channel}/{number}", rank, size)
            if self._is_aborted:  # That abort may have found nothing to end yet.
                communicator.abort()
        self.size = size
        self.is_connected = True

    def all_reduce(self, tensor: torch.Tensor, op: ReduceOp = "sum") -> None:
        """Reduce in place. If this raises, the tensor may still be written to, so drop it."""
        self.finish([self.begin_all_reduce(tensor, op)])

    def begin_all_reduce(self, tensor: torch.Tensor, op: ReduceOp = "sum") -> PendingAllReduce:
        self.raise_if_aborted()
        options = AllreduceOptions()
        options.reduceOp = dist.ReduceOp.SUM if op == "sum" else dist.ReduceOp.MAX  # type: ignore[assignment]
        communicator = self._nccl if self.is_on_stream(tensor) else self._gloo
        assert communicator is not None
        return communicator.begin_all_reduce(tensor, options)

    def is_on_stream(self, tensor: torch.Tensor) -> bool:
        """Return whether an all-reduce of this tensor is work on the GPU, for which a stream can wait."""
        return self._nccl is not None and not (tensor.is_cpu and self._gloo is not None)

    def block_stream(self, pending: PendingAllReduce) -> None:
        """Have the current stream wait for the all-reduce, in place of the host.

        If a peer is dead, only an abort frees the stream. It then goes on with a result that is wrong, so
        trust the result only after `finish`.
        """
        assert self._nccl is not None
        self._nccl.block_stream(pending)

    def gather_rows(self, row: torch.Tensor, check: Callable[[], None]) -> torch.Tensor:
        """Return every member's row, in host memory. Each sends to all the others, so this takes one hop."""
        self.raise_if_aborted()
        assert self._gloo is not None
        rows = torch.empty(self.size, len(row), dtype=row.dtype)
        self.finish([self._gloo.begin_all_to_all(rows, row.repeat(self.size, 1))], check)
        return rows

    def finish(self, box: list[PendingAllReduce], check: Callable[[], None] = lambda: None) -> None:
        """Take the only handle of a collective out of `box`, and wait. `check` may raise to end the wait.

        Gloo closes its sockets, and so tells the peers, only when the last handle goes.
        """
        try:
            while not box[0].communicator.poll(box[0]):
                check()
        except BaseException as error:
            box.clear()
            traceback.clear_frames(error.__traceback__)  # They have the handle too.
            raise
        box.clear()
        self.raise_if_aborted()

    def abort(self) -> None:
        """Return at once, because an abort can itself hang. Any thread may call this, any number of times."""
        if self._is_aborted:
            return
        self._is_aborted = True
        for communicator in self._communicators:
            communicator.forbid_calls()
            background.start("abort", communicator.abort)

    def raise_if_aborted(self) -> None:
        if self._is_aborted:
            raise AbortedError


class _Communicator(ABC):
    """No call reaches a backend once an abort has been asked for, and the abort waits for one under way."""

    def __init__(self, timeout_seconds: float) -> None:
        self._timeout = timedelta(seconds=timeout_seconds)
        self._is_forbidden = False
        self._call_lock = threading.Lock()
        self._longest_call_seconds = timeout_seconds

    @abstractmethod
    def connect(self, store: str, rank: int, size: int) -> None: ...

    @abstractmethod
    def begin_all_reduce(self, tensor: torch.Tensor, options: AllreduceOptions) -> PendingAllReduce: ...

    @abstractmethod
    def poll(self, pending: PendingAllReduce) -> bool:
        """Wait for a moment, and return whether the work is complete. Raise its error if it has failed."""

    @abstractmethod
    def abort(self) -> None:
        """Abort the backend if it is connected and nobody else has. This can hang."""

    def forbid_calls(self) -> None:
        """Make every later call raise `AbortedError`, and return at once. Call `abort` next."""
        self._is_forbidden = True

    def _await_call(self) -> None:
        # A call that outlasts this is stuck, and only the abort can end it.
        if self._call_lock.acquire(timeout=self._longest_call_seconds):
            self._call_lock.release()

    @contextlib.contextmanager
    def _calling(self) -> Iterator[None]:
        with self._call_lock:
            if self._is_forbidden:
                raise AbortedError
            yield


class _GlooCommunicator(_Communicator):
    """Gloo runs through TorchFT's group, whose abort interrupts nothing and only drops the backend.

    Whichever thread drops the backend last waits for its collectives to time out. That must be the abort's.
    """

    def __init__(self, timeout_seconds: float) -> None:
        super().__init__(timeout_seconds)
        self._group = ProcessGroupGloo(self._timeout)

    def connect(self, store: str, rank: int, size: int) -> None:
        self._group.configure(store, str(rank), rank, size)

    def begin_all_reduce(self, tensor: torch.Tensor, options: AllreduceOptions) -> PendingAllReduce:
        with self._calling():
            return PendingAllReduce(self._group.parent.allreduce([tensor], options), self)

    def begin_all_to_all(self, received: torch.Tensor, sent: torch.Tensor) -> PendingAllReduce:
        with self._calling():
            return PendingAllReduce(self._group.parent.alltoall_base(received, sent, [], []), self)

    def poll(self, pending: PendingAllReduce) -> bool:
        if self._is_forbidden:
            raise AbortedError
        with contextlib.suppress(RuntimeError):  # This is also how the wait says that its time is up.
            return pending.work.wait(_GLOO_POLL)
        return pending.work.is_completed() and pending.work.wait()

    def abort(self) -> None:
        self._await_call()
        self._group.abort(errored=False)


class _NcclCommunicator(_Communicator):
    """NCCL or RCCL runs all-reduces on the current GPU, in a way that lets another thread abort them.

    Torch has two NCCL backends, and from torch 2.16 `ProcessGroupNCCL` is the newer, which needs care:

    - Nothing in it keeps two threads from aborting the communicator, which then frees its memory twice.
    - An abort makes every work count as complete, and waiting for such a work aborts again.
    - A work points to its backend, and does not keep it alive.
    - Only the timeout in its options bounds its connect.

    The older backend gets the same treatment.
    """

    def __init__(self, timeout_seconds: float) -> None:
        super().__init__(timeout_seconds)
        # The replica's own groups exist by now, and have read these.
        os.environ.update(_NO_WATCHDOG)
        self._backend: dist.ProcessGroupNCCL | None = None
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
            return PendingAllReduce(backend.allreduce([tensor], options), self, backend)  # type: ignore[attr-defined]

    def block_stream(self, pending: PendingAllReduce) -> None:
        with self._calling():
            pending.work.block_current_stream()

    def poll(self, pending: PendingAllReduce) -> bool:
        """The work's own wait would block inside the call, where no abort can reach it."""
        with self._calling():
            if pending.work.is_completed():
                pending.work.wait()
                self._longest_call_seconds = _STUCK_CALL_SECONDS
                return True
        time.sleep(_NCCL_POLL_SECONDS)
        return False

    def abort(self) -> None:
        self._await_call()
        with self._handover_lock:
            backend = self._backend
            self._backend = None
        if backend is not None:
            backend.abort()
