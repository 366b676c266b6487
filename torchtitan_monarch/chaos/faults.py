"""The faults themselves, as they happen inside a replica's process."""

import ctypes
import os
import signal
import time
from pathlib import Path
from typing import Any

from torchtitan_monarch.chaos import outages
from torchtitan_monarch.config.schema import ChaosConfig, FaultKind

HOST_PID = "TORCHTITAN_MONARCH_HOST_PID"
"""The variable in which a host's Monarch worker gives its pid to its ranks."""

_SLOWDOWN = 4
_FLIPPED_BIT = 1 << 6


class InjectedError(Exception):
    pass


class FaultInjector:
    def __init__(self, config: ChaosConfig, run_dir: Path) -> None:
        self.replica: Any = None
        self._config, self._run_dir = config, run_dir
        self._slow_until = 0.0
        self._added_seconds = 0.0

    def slow_down(self, last_step_seconds: float) -> None:
        """Called at the start of each step, with the last one's time, which includes what was added."""
        wanted = (last_step_seconds - self._added_seconds) * (_SLOWDOWN - 1)
        self._added_seconds = max(0.0, min(wanted, self._slow_until - time.monotonic()))
        if self._added_seconds:
            time.sleep(self._added_seconds)

    def inject(self, kind: FaultKind) -> None:
        """`lighthouse` and `controller_loss` are the controller's to carry out."""
        replica = self.replica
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
                # All the host's processes end with its Monarch worker.
                os.kill(int(os.environ[HOST_PID]), signal.SIGKILL)
                os.kill(os.getpid(), signal.SIGKILL)
            case "comm_abort" if replica and replica.collectives.group:
                replica.collectives.group.abort()
            case "nan" if replica:
                _first_shard(replica.state.model.trained.values()).fill_(float("nan"))
            case "bit_flip" if replica:
                import torch

                shared = _first_shard(
                    group[0] for part in replica.state.parts for group in part.block().groups
                )
                shared.view(torch.uint8)[1] ^= _FLIPPED_BIT


def _first_shard(tensors: Any) -> Any:
    shards = (tensor.detach() for tensor in tensors)
    return next(s for s in (t.to_local() if hasattr(t, "to_local") else t for t in shards) if s.numel()).view(
        -1
    )


def _exhaust_memory(device: Any) -> None:
    import torch

    try:
        torch.empty(1 << 50, dtype=torch.uint8, device=device)
    except RuntimeError as error:
        raise MemoryError("out of memory, injected by [chaos]") from error
