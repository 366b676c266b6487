"""What records a run goes on while a real mount is frozen, read-only or full, and loses nothing."""

import contextlib
import json
import os
import subprocess
import sys

import pytest
from lab_network import wait_until
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from torchtitan_monarch.launcher.host.pid_folder import PidFolder
from torchtitan_monarch.observe.events import read_events

pytestmark = pytest.mark.lab

STEPS = 3000
RANK = f"""
import os, sys
from pathlib import Path
from torchtitan_monarch.adapters.titan import process
from torchtitan_monarch.adapters.titan.patches import background_writes
from torchtitan_monarch.adapters.titan.upstream import metrics
from torchtitan_monarch.launcher import log_pipe
from torchtitan_monarch.observe.events import EventLog
from torchtitan.config import CommConfig
from torchtitan.distributed import utils
from torchtitan.observability import structured_logger as sl

folder, answers = Path(sys.argv[1]), os.dup(1)
def pause():
    os.write(answers, b"paused\\n")
    sys.stdin.readline()

background_writes.open_structured_log(str(folder), is_enabled=True)
background_writes.install()
events = EventLog(folder)
events.append({{"event": "job_started"}})
events.flush()
pause()
log = log_pipe.redirect_output(folder / "logs" / "standby.log")
process.default_to_one_rank()
utils.init_distributed(CommConfig(), base_folder=str(folder))
board = metrics.TensorBoardLogger(str(folder / "tb"))
for step in range({STEPS}):
    os.write(1, b"step %d %s\\n" % (step, b"." * 100))  # At once, or a warning could split the line.
    events.append({{"event": "step", "step": step}})
    board.log({{"loss": 1.0}}, step)
    sl.log_trace_scalar({{"seen": step}})
log.rename(folder / "logs" / "replica.log")
assert events.flush(1) > 0
pause()
"""


def run(*command):
    subprocess.run(command, check=True)


@contextlib.contextmanager
def frozen(mount):
    run("fsfreeze", "--freeze", mount)
    try:
        yield
    finally:
        run("fsfreeze", "--unfreeze", mount)


@contextlib.contextmanager
def read_only(mount):
    run("mount", "-o", "remount,ro", mount)
    yield
    run("mount", "-o", "remount,rw", mount)


@contextlib.contextmanager
def full(mount):
    with (mount / "filler").open("wb", buffering=0) as filler, contextlib.suppress(OSError):
        while True:
            filler.write(bytes(1024))
    yield
    (mount / "filler").unlink()


@pytest.fixture
def mount(tmp_path):
    with (image := tmp_path / "disk.img").open("wb") as disk:
        disk.truncate(32 * 2**20)
    run("mkfs.ext4", "-q", image)
    (folder := tmp_path / "mount").mkdir()
    run("mount", "-o", "loop", image, folder)
    yield folder
    run("umount", "--lazy", folder)


@pytest.mark.parametrize("outage", [frozen, read_only, full])
def test_a_rank_goes_on_and_its_records_arrive_afterwards(mount, tmp_path, outage):
    host = PidFolder(tmp_path / "pids")
    environment = {**os.environ, **host.environment, "GPU_PLATFORM": "cpu", "GLOO_SOCKET_IFNAME": "lo"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([sys.executable, "-c", RANK, mount], env=environment, **pipes) as rank:
        assert rank.stdout.readline() == b"paused\n"
        with outage(mount):
            rank.stdin.write(b"\n")
            assert rank.stdout.readline() == b"paused\n"
    assert rank.returncode == 0
    wait_until(lambda: not host.alive("relay"))

    steps = list(range(STEPS))
    assert [event["step"] for event in read_events(mount) if event["event"] == "step"] == steps
    lines = (mount / "logs" / "replica.log").read_text().splitlines()
    assert [int(line.split()[1]) for line in lines if line.startswith("step ")] == steps
    assert [point.step for point in EventAccumulator(str(mount / "tb")).Reload().Scalars("loss")] == steps
    (trace,) = (mount / "structured_logs").iterdir()
    seen = []
    for line in trace.read_text().splitlines():
        with contextlib.suppress(ValueError):  # A full disk tears a line, which is then written again.
            seen += [record["value"]] if (record := json.loads(line))["event_name"] == "seen" else []
    assert seen == steps
