"""Writes the events of a made-up run, on a clock that the test moves."""

from pathlib import Path
from typing import Any

from torchtitan_monarch.observe.events import EventLog
from torchtitan_monarch.store.events import RawEvent

START = 1_700_000_000.0
SYNC_STEPS = 10
TOKENS_PER_STEP = 100
TRACEBACK = (
    'Traceback (most recent call last):\n  File "train.py", line 7, in step\n'
    "    loss.backward()\nRuntimeError: HIP error: an illegal memory access\n"
)


class ScriptedRun:
    """A step takes one second, and the loss of replica `r` at a step is `100 / step + r`."""

    def __init__(self, run_dir: Path, num_replicas: int = 2) -> None:
        self.dir = run_dir
        self.now = START
        self.step = self.tokens = 0
        self.events: list[RawEvent] = []
        self.attempts = dict.fromkeys(range(num_replicas), 0)
        self.up: list[int] = []
        self.listeners: list[Any] = []
        self._log = EventLog(run_dir)

    def emit(self, event: str, after: float = 0.0, **fields: Any) -> None:
        self.now += after
        self.events.append(self._log.append({"event": event, "time": self.now, **fields}))
        self._log.flush()
        for listener in self.listeners:
            listener.on_event(self.events[-1])

    def launch(self, step: int = 0, **fields: Any) -> "ScriptedRun":
        """Start-up takes 5 s."""
        self.step, self.up = step, list(self.attempts)
        self.tokens = step * TOKENS_PER_STEP * len(self.up)
        fields = {"num_replicas": len(self.up), "platform": "cpu", "total_steps": 100, **fields}
        self.emit("job_started", format=1, step=step, **fields)
        for replica in self.up:
            self._start(replica)
        self.now += 5
        for replica in self.up:
            self.emit("replica_ready", replica=replica, attempt=self.attempts[replica])
            self.emit(
                "restored", replica=replica, step=step, path=f"checkpoint/step-{step}" if step else None
            )
        return self

    def round(self, blocked_seconds: float = 0.0, joiners: tuple[int, ...] = ()) -> "ScriptedRun":
        for _ in range(SYNC_STEPS):
            self.step += 1
            self.now += 1
            for replica in self.up:
                self.tokens += TOKENS_PER_STEP
                self.emit("step", replica=replica, step=self.step, loss=100 / self.step + replica)
        self.now += blocked_seconds
        self.up = sorted([*self.up, *joiners])
        for replica in self.up:
            self.emit(
                "commit", replica=replica, attempt=self.attempts[replica], step=self.step,
                participants=self.up, blocked_seconds=blocked_seconds, digest=f"d{self.step}",
                total_tokens=self.tokens,
            )  # fmt: skip
        return self

    def fail(self, replica: int, after: float = 0.0, **fields: Any) -> "ScriptedRun":
        self.up = [other for other in self.up if other != replica]
        fields = {"cause": "exception", "detail": TRACEBACK, **fields}
        self.emit("replica_failed", after, replica=replica, attempt=self.attempts[replica], **fields)
        self.attempts[replica] += 1
        return self

    def recover(self, replica: int) -> "ScriptedRun":
        """Promote takes 3 s, fetch 2 s, and regroup the 10 s of the survivors' round."""
        self._start(replica)
        self.emit("replica_ready", 3, replica=replica, attempt=self.attempts[replica])
        self.emit(
            "replica_rejoined", 2, replica=replica, donor=self.up[0], bytes=64, seconds=2, reason="restart"
        )
        return self.round(joiners=(replica,))

    def finish(self, status: str = "completed", **fields: Any) -> "ScriptedRun":
        self.emit("job_finished", status=status, step=self.step, **fields)
        self._log.close()
        return self

    def _start(self, replica: int) -> None:
        attempt = self.attempts[replica]
        log = f"logs/replica-{replica}.{attempt}.log"
        ranks = {"pids": [100 + 2 * replica, 101 + 2 * replica], "hosts": [f"node{replica}"] * 2}
        self.emit("replica_started", replica=replica, attempt=attempt, log=log, **ranks)
