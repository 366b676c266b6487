"""Gives a real job an operator's commands."""

import contextlib
import io
import json
import re
import subprocess
import sys
import time
from pathlib import Path

from lab_network import wait_until
from warm_start import MARK

from torchtitan_monarch import cli

COMMAND = [sys.executable, "-m", "torchtitan_monarch"]
# Steps that mostly sleep cost little while a test waits for a replica to be built.
ENDLESS = {"is_paced": False, "step_seconds": 0.25, "training": {"steps": 100_000}}
# Nothing waits for a lone replica's peer to be built, so its steps are shorter.
ENDLESS_ALONE = ENDLESS | {"step_seconds": 0.1, "fault_tolerance": {"num_replicas": 1}}


def command(job, name, *words, status=0):
    """Returns what it printed."""
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        actual = cli.main([name, str(job.run_dir), *map(str, words)])
    assert actual == status, output.getvalue()
    return output.getvalue()


def start_command(job, name, *words):
    """In a process of its own, which is not counted as one of the job's."""
    environment = {key: value for key, value in job.environment.items() if key != MARK}
    return subprocess.Popen(
        [*COMMAND, name, job.run_dir, *map(str, words)],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def start_lighthouse(job, address="127.0.0.1:0", command=COMMAND, **environment):
    """Returns its process and its URL."""
    (job.folder / "output").touch()
    before = len(job.output)
    # Unbuffered, it would write a line's end by itself, and another process's text could come between.
    process = job.spawn([*command, "lighthouse", f"--bind={address}"], PYTHONUNBUFFERED="", **environment)
    while not (found := re.search(r"export TORCHFT_LIGHTHOUSE=(\S+)\n", job.output[before:])):
        assert process.poll() is None, job.output
        time.sleep(0.05)
    return process, found[1]


def wait_for_work(job, slots):
    """The next commit that has exactly these members, and work from the last of them."""
    since = max((event["time"] for event in job.events()), default=0)

    def is_wanted(commit):
        return commit["time"] > since and commit["participants"] == list(slots) and commit["tokens"]

    return job.wait_for("commit", is_wanted, replica=slots[-1])


def assert_left_with_its_work(job, replica, attempt, reason):
    left = job.wait_for("replica_left", replica=replica, attempt=attempt)
    last = job.events("commit", replica=replica, attempt=attempt)[-1]
    assert left["reason"] == reason and left["step"] == last["step"] and last["tokens"]
    return left


def scale_and_drain(job, count_allocations, *, by_host):
    """A job of two replicas, with hosts for three, grows and shrinks, and has one replica replaced."""
    wait_for_work(job, [0, 1])
    assert "from 2 to 3" in command(job, "scale", 3)
    wait_for_work(job, [0, 1, 2])
    assert count_allocations() == 3
    command(job, "scale", 2)
    assert_left_with_its_work(job, 2, 0, "scale")
    wait_until(lambda: count_allocations() == 2)

    (old,) = job.events("replica_started", replica=1)
    command(job, "drain", *(["--host", old["hosts"][0]] if by_host else ["--replica", 1]))
    left = assert_left_with_its_work(job, 1, 0, "drain")
    new = job.wait_for("replica_started", replica=1, attempt=1)
    assert new["standby"] and job.events("standby_ready")[-1]["time"] < left["time"]
    assert not by_host or new["hosts"] != old["hosts"]
    wait_for_work(job, [0, 1])
    wait_until(lambda: count_allocations() == 2)
    assert not job.events("replica_failed") and not job.events("job_restarted")


def save(job):
    """Returns the step, whose checkpoint must be there by the time that the command returns."""
    found = re.search(r"Step (\d+) is saved in (.+)", command(job, "save"))
    assert Path(found[2], "manifest.json").exists()
    return int(found[1])


def saved_steps(job, subfolder="."):
    paths = job.run_dir.glob(f"checkpoint/{subfolder}/step-*")
    return sorted(int(path.name.split("-")[1]) for path in paths)


def assert_all_agree(job):
    """`status`, `export` and a resume name one step of a stopped run. Returns it."""
    status = json.loads(command(job, "status", "--json"))
    step = status["step"]
    assert status["checkpoint_step"] == step
    assert f"Step {step} is exported" in command(job, "export", job.folder / "model")
    count = len(job.events("restored"))
    job.start()
    assert wait_until(lambda: job.events("restored")[count:], 300)[0]["step"] == step
    return step
