"""The systems that `recovery.py` compares, behind one interface: start, kill, and wait until it is over."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from runs import HERE, Event, Run

from torchtitan_monarch import rocm
from torchtitan_monarch.ft.patches import lighthouse_import


class System:
    def __init__(self, run: Run, config: Path, num_replicas: int, flags: list[str]) -> None:
        self.run = run
        self.num_replicas = num_replicas
        self._config = config
        self._flags = ["--fault_tolerance.num_replicas", str(num_replicas), *flags]

    def start(self) -> None:
        raise NotImplementedError

    def wait_until_whole(self, since: float) -> int:
        """Wait for two syncs of all replicas after that time, and return the last one's step."""
        for _ in range(2):
            commit = self.run.wait_for(
                "commit",
                lambda event: event["time"] > since and len(event["participants"]) == self.num_replicas,  # noqa: B023
                replica=0,
            )
            since = commit["time"]
        return commit["step"]

    def kill(self, replica: int, step: int) -> Event:
        """SIGKILL a replica once it has done that step. Returns the time, the replica and its attempt."""
        attempt = self.run.select("replica_started", replica=replica)[-1]
        self.run.wait_for(
            "step", lambda event: event["step"] >= step, replica=replica, attempt=attempt["attempt"]
        )
        killed_at = time.time()
        os.kill(attempt["pids"][0], signal.SIGKILL)
        return {"time": killed_at, "replica": replica, "attempt": attempt["attempt"], "step": step}

    def wait_for_recovery(self, kill: Event) -> Event:
        """The replacement's first commit with a whole state."""
        successor = {"replica": kill["replica"], "attempt": kill["attempt"] + 1}
        fetched = self.run.wait_for("replica_rejoined", **successor)
        return self.run.wait_for("commit", lambda event: event["time"] > fetched["time"], **successor)


class Ours(System):
    def start(self) -> None:
        self.run.train(self._config, *self._flags)


class OursWithStandby(System):
    def start(self) -> None:
        self.run.train(self._config, *self._flags, "--monarch.num_standbys", 1)

    def wait_until_whole(self, since: float) -> int:
        ready = self.run.wait_for("standby_ready", lambda event: event["time"] > since)
        step = super().wait_until_whole(since)
        if self.run.select("commit", replica=0, step=step)[0]["time"] > ready["time"]:
            return step
        return self.run.wait_for("commit", lambda event: event["time"] > ready["time"], replica=0)["step"]


class Stock(System):
    """`torchtitan.experiments.torchft`. Each replica is restarted the moment that it has exited."""

    trainer = "torchft"

    def start(self) -> None:
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._environment = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        self._prepare()
        for replica in range(self.num_replicas):
            self._spawn(replica, 0)

    def kill(self, replica: int, step: int) -> Event:
        kill = super().kill(replica, step)
        self._processes[replica].wait()
        self.run.events.append({**kill, "event": "replica_failed", "time": time.time()})
        self._spawn(replica, kill["attempt"] + 1)
        return kill

    def _prepare(self) -> None:
        """A Lighthouse as TorchFT's README starts it, and a share of the cores for each replica."""
        os.environ.setdefault("RUST_LOG", "WARN")
        self._lighthouse = lighthouse_import.server_class()(
            "127.0.0.1:0", min_replicas=1, quorum_tick_ms=100, join_timeout_ms=10_000
        )
        port = self._lighthouse.address().rpartition(":")[2]
        self._environment["TORCHFT_LIGHTHOUSE"] = f"http://127.0.0.1:{port}"
        self._environment["OMP_NUM_THREADS"] = str(max(1, len(os.sched_getaffinity(0)) // self.num_replicas))

    def _spawn(self, replica: int, attempt: int) -> None:
        script = [sys.executable, HERE / "baseline_trainers.py", self.trainer, replica, attempt, self._config]
        environment = dict(self._environment)
        if num_gpus := rocm.count_devices():
            environment |= {k: v for k, v in rocm.device_environment([replica % num_gpus]).items() if v}
        self._processes[replica] = self.run.spawn(
            [*script, "--dump_folder", self.run.folder, *self._flags], **environment
        )


class Plain(Stock):
    """TorchTitan's trainer, as one process. It restarts from its last checkpoint."""

    trainer = "plain"

    def _prepare(self) -> None:
        pass

    def wait_until_whole(self, since: float) -> int:
        saved = self.run.wait_for("checkpoint", lambda event: event["time"] > since)
        return max(event["step"] for event in self.run.select("step") if event["time"] < saved["time"])

    def wait_for_recovery(self, kill: Event) -> Event:
        return self.run.wait_for("step", step=kill["step"], attempt=kill["attempt"] + 1)
