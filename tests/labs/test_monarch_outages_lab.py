"""Monarch gives up on a silent peer after 30 s unless told otherwise, and takes its meshes down."""

import contextlib
import time

import psutil
import pytest

from torchtitan_monarch.launcher.controller.spawners import MODULE

pytestmark = pytest.mark.lab

PAUSE_SECONDS = 65
"""Longer than each of Monarch's default timeouts for a message or a poll."""


def children(job, word):
    return [child for child in psutil.Process(job.process.pid).children() if word in child.cmdline()]


def test_polls_that_go_unanswered_cost_nothing(new_job):
    """One job loses its controller's whole machine for a while, and the other its Monarch workers."""
    jobs = [new_job(training={"steps": 10**6}, step_seconds=1.0) for _ in range(2)]
    for job in jobs:
        job.environment["HYPERACTOR_MESH_SUPERVISION_POLL_FREQUENCY"] = "2s"
        job.start()
    for job in jobs:
        job.wait_for("commit", lambda event: len(event["participants"]) == 2)
    paused = [
        psutil.Process(jobs[0].process.pid),
        *children(jobs[0], MODULE),
        *children(jobs[1], "--lifeline"),
    ]
    assert len(paused) == 4
    with contextlib.ExitStack() as stack:
        for process in paused:
            process.suspend()
            stack.callback(process.resume)
        paused_at = time.time()
        time.sleep(PAUSE_SECONDS)
    resumed_at = time.time()

    for job in jobs:
        job.wait_for("commit", lambda event: event["time"] > resumed_at)
        assert any(paused_at + 30 < event["time"] < resumed_at for event in job.events("step"))
        assert not job.events("replica_failed")
        job.signal_replica(1)
    for job in jobs:
        job.wait_for("replica_rejoined", lambda event: event["time"] > resumed_at, replica=1)
        assert [event["cause"] for event in job.events("replica_failed")] == ["signal"]
        assert not job.events("lighthouse_failed")
    assert all(process.is_running() for process in paused)
