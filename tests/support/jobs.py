"""Runs real jobs as a user would, and follows them through `events.jsonl`."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import psutil
from warm_start import MARK

from torchtitan_monarch.access import secret_files
from torchtitan_monarch.adapters.versions import is_0_4
from torchtitan_monarch.observe.events import read_events

SUPPORT = Path(__file__).parent
CLI = [sys.executable, "-m", "torchtitan_monarch", "train"]
LAUNCH = [sys.executable, "-m", "torchtitan_monarch", "launch"]
# TorchTitan 0.4's own entry point imports only on a newer torch than the tests' own.
_TITAN_ENTRY = [str(SUPPORT / "titan_entry.py")] if is_0_4() else ["-m", "torchtitan.train"]
TORCHTITAN = [sys.executable, *_TITAN_ENTRY, "--module", "torchtitan_monarch", "--config"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
STOCK = [sys.executable, str(SUPPORT / "stock_trainer.py")]
CPU_TRAINER = [sys.executable, str(SUPPORT / "cpu_trainer.py")]
_CAN_START_WARM = (CLI, LAUNCH, STOCK, CPU_TRAINER)
# No test may touch the user's own secret. A process that a test has started keeps that test's.
if not Path(os.environ.get(secret_files.VARIABLE, "")).match("titan-tests-*/secret"):
    _config = tempfile.TemporaryDirectory(prefix="titan-tests-")
    os.environ[secret_files.VARIABLE] = f"{_config.name}/secret"
# Taken early, because imports of torch and Monarch in this process add variables that a user does not have.
_INHERITED = dict(os.environ)

DEFAULTS = {
    "base": {"module": "paced_recipe", "config": "tiny"},
    "training": {"steps": 60},
    "monarch": {"enable": True},
    "fault_tolerance": {"enable": True},
}
# The default is exact mode, which commits every step. With DiLoCo's own defaults, several replicas commit
# each of their first 80 steps, and a lone one commits every 20.
DILOCO = {"semi_sync_method": "diloco"}
# These rounds are for a test whose subject is a round: work that no commit has yet, a sync that is in flight
# beside a step, or faults that each need a round of their own. Commits fall on multiples of 4.
SHORT_ROUNDS = {"sync_steps": 4, "sync_delay_steps": 1, "outer_lr": 0.7}
SHORT_LOCAL_SGD_ROUNDS = {"semi_sync_method": "local_sgd", "sync_steps": 4, "sync_delay_steps": 1}


def torchrun(num_ranks, *options):
    """Its store is on a port of its own, so that jobs can run side by side."""
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--rdzv-conf=is_host=1"]
    return [*TORCHRUN, f"--nproc-per-node={num_ranks}", *rendezvous, *options]


def offline_hub(folder):
    """The environment in which Hugging Face's libraries use no network, and keep their cache in `folder`."""
    return {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HOME": str(folder)}


def fault(kind, replica, step, phase="compute"):
    return {"kind": kind, "replica": replica, "step": step, "phase": phase}


def to_toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {to_toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(to_toml, value)) + "]"
    return json.dumps(value)


def new_environment():
    return {
        **_INHERITED,
        "PYTHONPATH": os.pathsep.join(filter(None, [str(SUPPORT), _INHERITED.get("PYTHONPATH")])),
        "GPU_PLATFORM": "cpu",
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_DISABLE_TELEMETRY": "1",  # TRL reports each trainer that is made.
        MARK: uuid.uuid4().hex,
    }


class Job:
    """One run folder. It can be started again, to resume."""

    def __init__(self, folder, **tables):
        self.folder = Path(folder)
        self.run_dir = self.folder / "run"
        self.config = self.folder / "job.toml"
        self.folder.mkdir(parents=True, exist_ok=True)
        settings = {"dump_folder": str(self.run_dir), **DEFAULTS}
        for name, table in tables.items():
            settings[name] = {**settings.get(name, {}), **table} if isinstance(table, dict) else table
        self._settings = settings
        self._write_config()
        self.environment = new_environment()
        self.server = None
        """With a `warm_start.Server`, the commands that import torch are forked from it where that suits."""
        self.process = None
        self._children = []
        self._other_ranks = []

    def _write_config(self, leave_out=()):
        tables = {key: value for key, value in self._settings.items() if key not in leave_out}
        self.config.write_text("".join(f"{key} = {to_toml(value)}\n" for key, value in tables.items()))

    def spawn(self, command, **environment):
        command, environment = [str(word) for word in command], {**self.environment, **environment}
        imports_torch = any(command[: len(known)] == known for known in _CAN_START_WARM)
        with (self.folder / "output").open("ab") as output:
            if imports_torch and self.server and self.server.suits(environment):
                process = self.server.fork(command, environment, self.folder, output.name)
            else:
                process = subprocess.Popen(
                    command,
                    env=environment,
                    cwd=self.folder,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
        self._children.append(process)
        return process

    def start(self, *flags, command=CLI):
        self.process = self.spawn([*command, self.config, *flags])
        return self

    def start_stock(self, *flags, num_ranks=1):
        return self.start_ranks([*STOCK, self.config, *flags], num_ranks)

    def start_ranks(self, command, num_ranks):
        """Give each rank what torchrun would, without the seconds for which torchrun's ranks import."""
        from torchtitan_monarch.ft.replica.rendezvous import open_store

        self._store = open_store("127.0.0.1")
        world = {"WORLD_SIZE": str(num_ranks), "TORCHELASTIC_USE_AGENT_STORE": "True"}
        world |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(self._store.port)}
        self.process, *self._other_ranks = [
            self.spawn(command, RANK=str(rank), LOCAL_RANK=str(rank), **world) for rank in range(num_ranks)
        ]
        return self

    def launch(self, script, *arguments, flags=(), prefix=()):
        """Like `start`, for a script."""
        self._write_config(leave_out=("base", "training"))
        self.process = self.spawn([*prefix, *LAUNCH, "--config", self.config, *flags, script, *arguments])
        return self

    def finish(self, status=0):
        """Wait for the controller, and check its exit status and that nothing outlives it."""
        assert self.process.wait() == status, self.output
        while self._other_ranks:
            assert self._other_ranks.pop().wait() == status, self.output
        assert not self.processes()
        return self

    @property
    def output(self):
        return (self.folder / "output").read_text()

    def events(self, name=None, **fields):
        if not (self.run_dir / "events.jsonl").exists():
            return []
        wanted = {**fields, "event": name} if name else fields
        return [
            event for event in read_events(self.run_dir) if all(event.get(k) == v for k, v in wanted.items())
        ]

    def wait_for(self, name, where=lambda event: True, **fields):
        """The first such event. Fails if the job ends without one."""
        while True:
            began = time.thread_time()
            has_ended = all(process.poll() is not None for process in self._children)
            if found := [event for event in self.events(name, **fields) if where(event)]:
                return found[0]
            assert not has_ended, f"no {name} event with {fields}:\n{self.output}"
            time.sleep(0.05 + 10 * (time.thread_time() - began))  # A long record is slow to read.

    def signal_replica(self, replica, number=signal.SIGKILL, rank=0):
        os.kill(self.events("replica_started", replica=replica)[-1]["pids"][rank], number)

    def checkpoint(self, step):
        return self.run_dir / "checkpoint" / f"step-{step}"

    def stop_at_gate(self, step, number=signal.SIGTERM):
        """As a terminal does, to the controller's whole process group."""
        self.wait_for("commit", step=step)
        os.killpg(self.process.pid, number)
        self.wait_for("stop_requested")
        self.open_gate(step)
        return self.finish(75)

    def open_gate(self, step):
        (self.run_dir / f"gate-{step}").touch()

    def processes(self):
        """Every live process that descends from this job, found by the environment that it inherited."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get(MARK) == self.environment[MARK]:
                    found.append(process)
        return found

    def close(self):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        for process in self._children:
            process.wait()


def mean_loss(events):
    return sum(event["loss"] for event in events) / len(events)


def assert_loss_fell(job):
    steps = job.events("step")
    assert mean_loss(steps[-4:]) < mean_loss(steps[:2]) - 1


def read_weights(checkpoint):
    """A checkpoint's model tensors, read with torch's own DCP."""
    import torch
    import torch.distributed.checkpoint as dcp

    stored = dcp.FileSystemReader(checkpoint).read_metadata().state_dict_metadata
    others = ("outer.", "optimizer.", "ema.", "lr_scheduler.", "dataloader.", "train_state.")
    weights = {
        key: torch.empty(entry.size, dtype=entry.properties.dtype)
        for key, entry in stored.items()
        if not key.startswith(others)
    }
    dcp.load(weights, checkpoint_id=checkpoint, no_dist=True)
    assert weights
    return weights


def assert_same_weights(left, right, tolerance=0.0):
    import torch

    torch.testing.assert_close(read_weights(left), read_weights(right), rtol=0, atol=tolerance)
