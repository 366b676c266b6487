"""Carries out faults inside a rank's process."""

import ctypes
import os
import signal
import time
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from torchtitan_monarch.chaos import outages
from torchtitan_monarch.config.schema import ChaosConfig, FaultKind

if TYPE_CHECKING:
    import torch

    from torchtitan_monarch.ft.replica.runtime import ReplicaRuntime

HOST_PID = "TORCHTITAN_MONARCH_HOST_PID"
"""The variable in which a host's Monarch worker gives its pid to its ranks."""

_SLOWDOWN = 4
_FLIPPED_BIT = 1 << 6


class InjectedError(Exception):
    """The `exception` fault raises this error."""


class FaultInjector:
    """Injects faults into this rank, on whichever thread has reached the fault's phase.

    The faults that need a model do nothing until the training thread has called `attach`.
    """

    def __init__(self, config: ChaosConfig, run_dir: Path) -> None:
        self._config = config
        self._run_dir = run_dir
        self._replica: ReplicaRuntime | None = None
        self._slow_until = 0.0
        self._added_seconds = 0.0
        self._last_step_seconds = 0.0
        self._own_seconds = 0.0
        """The time of the last timed step, without the sleep that was added to it."""

    def attach(self, replica: "ReplicaRuntime") -> None:
        self._replica = replica

    def slow_down(self, last_step_seconds: float) -> None:
        """Sleep at the start of a step while a `slow` fault lasts.

        `last_step_seconds` includes the sleep that was added to that step. It stays the same after a step
        that is not timed, such as a joiner's.
        """
        if last_step_seconds != self._last_step_seconds:
            self._last_step_seconds = last_step_seconds
            self._own_seconds = last_step_seconds - self._added_seconds
        wanted = self._own_seconds * (_SLOWDOWN - 1)
        self._added_seconds = max(0.0, min(wanted, self._slow_until - time.monotonic()))
        if self._added_seconds:
            time.sleep(self._added_seconds)

    def inject(self, kind: FaultKind) -> None:
        """Carry out a fault. The controller carries out `lighthouse`, `controller_loss` and `spare_loss`."""
        replica = self._replica
        match kind:
            case "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            case "segfault":
                ctypes.string_at(0)
            case "exception":
                raise InjectedError("injected by [chaos]")
            case "oom":
                _exhaust_memory(replica.state.device if replica else "cpu")
            case "hang":
                while True:
                    ctypes.PyDLL(None).sleep(3600)  # PyDLL keeps the GIL.
            case "freeze":
                os.kill(os.getpid(), signal.SIGSTOP)
            case "slow":
                self._slow_until = time.monotonic() + self._config.slow_seconds
            case "pause":
                outages.pause(self._config.outage_seconds)
            case "partition":
                outages.partition(self._config.outage_seconds)
            case "storage_stall":
                outages.stall_storage(self._config.outage_seconds, self._run_dir)
            case "full_disk":
                outages.fill_disk(self._config.outage_seconds)
            case "host_loss":
                lose_host()
            case "comm_abort" if replica and replica.collectives.group:
                replica.collectives.group.abort()
            case "corrupt_copy" if replica:
                if (buffer := replica.copies.newest_buffer()) is not None:
                    buffer.bytes[1] ^= _FLIPPED_BIT
                os.kill(os.getpid(), signal.SIGKILL)  # Or later copies would replace this one unread.
            case "nan" if replica:
                _first_shard(replica.state.model.trained.values()).fill_(float("nan"))
            case "bit_flip" if replica:
                import torch

                shared = _first_shard(
                    group[0] for part in replica.state.parts for group in part.block().groups
                )
                shared.view(torch.uint8)[1] ^= _FLIPPED_BIT


def lose_host() -> None:
    """Kill the Monarch worker of this process's host. The host's processes and memory copies end with it."""
    os.kill(int(os.environ[HOST_PID]), signal.SIGKILL)
    os.kill(os.getpid(), signal.SIGKILL)


def _first_shard(tensors: Iterable["torch.Tensor"]) -> "torch.Tensor":
    """Return a flat view of the first tensor of which this rank holds a part."""
    detached = (tensor.detach() for tensor in tensors)
    shards = (tensor.to_local() if hasattr(tensor, "to_local") else tensor for tensor in detached)
    return next(shard for shard in shards if shard.numel()).view(-1)


def _exhaust_memory(device: "torch.device | str") -> None:
    import torch

    try:
        torch.empty(1 << 50, dtype=torch.uint8, device=device)
    except RuntimeError as error:
        raise MemoryError("out of memory, injected by [chaos]") from error
