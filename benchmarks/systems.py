"""Ours and the two baselines, behind one interface: start a job, and make one of its replicas fail."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from runs import HERE, ISOLATED_FAILURES, Run

from torchtitan_monarch import rocm
from torchtitan_monarch.ft.patches import lighthouse_import

_ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "=lo"}


class Failure(NamedTuple):
    time: float
    replica: int
    attempt: int


class RankGroup:
    """Starts the ranks of one plain job as torchrun would, and holds the store at which they meet."""

    def __init__(self, run: Run, command: Sequence[object], size: int) -> None:
        from torchtitan_monarch.ft.replica.rendezvous import open_store

        self._store = open_store("127.0.0.1")
        num_gpus = max(1, rocm.count_devices())
        self.processes = [
            run.spawn(
                command,
                RANK=str(rank),
                LOCAL_RANK=str(rank % num_gpus),
                WORLD_SIZE=str(size),
                MASTER_ADDR="127.0.0.1",
                MASTER_PORT=str(self._store.port),
                TORCHELASTIC_USE_AGENT_STORE="True",
                OMP_NUM_THREADS=_threads_for_each(size),
                **_ON_LOOPBACK,
                # As for our replicas: NCCL refuses two ranks on one GPU of one host.
                **({"NCCL_HOSTID": f"plain{rank}"} if num_gpus < size else {}),
            )
            for rank in range(size)
        ]


def _threads_for_each(num_processes: int) -> str:
    """Share the cores out as our local scheduler does."""
    return os.environ.get("OMP_NUM_THREADS") or str(max(1, len(os.sched_getaffinity(0)) // num_processes))


class System:
    def __init__(self, run: Run, config: Path, num_replicas: int, flags: list[str]) -> None:
        self.run = run
        self.num_replicas = num_replicas
        self._config = config
        self._flags = [f"--fault_tolerance.num_replicas={num_replicas}", *flags]

    def start(self) -> None:
        raise NotImplementedError

    def kill(self, replica: int) -> Failure:
        raise NotImplementedError

    def has_crashed(self) -> bool:
        """Return whether a process that nothing will restart has failed by itself."""
        return False


class Ours(System):
    def start(self) -> None:
        self.run.train(self._config, *ISOLATED_FAILURES, *self._flags)

    def kill(self, replica: int) -> Failure:
        return self.send(replica, signal.SIGKILL)

    def send(self, replica: int, number: signal.Signals) -> Failure:
        """Send a signal to the replica's process. If the slot is empty, wait for the next process."""
        self.run.poll()
        attempt = len(self.run.select("replica_failed", replica=replica))
        pid = self.run.wait_for("replica_started", replica=replica, attempt=attempt)["pids"][0]
        failure = Failure(time.time(), replica, attempt)
        os.kill(pid, number)
        return failure


class _Baseline(System):
    """A supervisor would take seconds to notice a death. Here the restart comes at once."""

    def __init__(self, run: Run, config: Path, num_replicas: int, flags: list[str]) -> None:
        super().__init__(run, config, num_replicas, flags)
        self._processes: dict[int, list[subprocess.Popen[bytes]]] = {}
        self._attempts: dict[int, int] = {}

    def kill(self, replica: int) -> Failure:
        failure = Failure(time.time(), replica, self._attempts[replica])
        for process in self._processes[replica]:
            process.kill()
        for process in self._processes[replica]:
            process.wait()
        self.run.events.append({**failure._asdict(), "event": "replica_failed", "time": time.time()})
        self._spawn(replica)
        return failure

    def has_crashed(self) -> bool:
        return any(process.poll() for group in self._processes.values() for process in group)

    def _spawn(self, replica: int) -> None:
        raise NotImplementedError

    def _next_command(self, trainer: str, replica: int) -> list[object]:
        self._attempts[replica] = self._attempts.get(replica, -1) + 1
        script = [sys.executable, HERE / "baseline_trainers.py", trainer, replica, self._attempts[replica]]
        return [*script, self._config, "--dump_folder", self.run.folder, *self._flags]


class Stock(_Baseline):
    """This is `torchtitan.experiments.torchft`, with a Lighthouse as TorchFT's README starts it."""

    def start(self) -> None:
        os.environ.setdefault("RUST_LOG", "WARN")
        self._lighthouse = lighthouse_import.server_class()(
            "127.0.0.1:0", min_replicas=1, quorum_tick_ms=100, join_timeout_ms=10_000
        )
        for replica in range(self.num_replicas):
            self._spawn(replica)

    def _spawn(self, replica: int) -> None:
        port = self._lighthouse.address().rpartition(":")[2]
        environment = {
            "TORCHFT_LIGHTHOUSE": f"http://127.0.0.1:{port}",
            "OMP_NUM_THREADS": _threads_for_each(self.num_replicas),
            **_ON_LOOPBACK,
        }
        if num_gpus := rocm.count_devices():
            masks = rocm.device_environment([replica % num_gpus])
            environment |= {name: value for name, value in masks.items() if value}
        self._processes[replica] = [self.run.spawn(self._next_command("torchft", replica), **environment)]


class Plain(_Baseline):
    """This is TorchTitan's replicated data parallelism. Any death restarts it from its last checkpoint."""

    def start(self) -> None:
        self._spawn(0)

    def kill(self, replica: int) -> Failure:
        return super().kill(0)

    def _spawn(self, replica: int) -> None:
        degree = f"--parallelism.data_parallel_replicate_degree={self.num_replicas}"
        self._ranks = RankGroup(self.run, [*self._next_command("plain", 0), degree], self.num_replicas)
        self._processes[0] = self._ranks.processes
