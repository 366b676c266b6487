"""Monarch frees a mesh's memory only when the process that spawned it ends, so that process is replaced."""

import contextlib
import os
import signal
import time

import psutil
from operating import ENDLESS_ALONE

from torchtitan_monarch.launcher.controller.spawners import MODULE

# The first spawner is full after the job's first five meshes, and the second after five more.
SMALL_SPAWNERS = """
from paced_recipe import tiny
from torchtitan_monarch.launcher.controller import spawners
spawners.MESHES_PER_SPAWNER = 1
"""


def spawners_of(job):
    found = []
    for child in psutil.Process(job.process.pid).children():
        with contextlib.suppress(psutil.NoSuchProcess):
            if MODULE in child.cmdline():
                found.append(child)
    return sorted(found, key=psutil.Process.create_time)


def kill_and_await_heal(job, replica):
    killed_at = time.time()
    job.signal_replica(replica)
    back = job.wait_for("replica_rejoined", lambda event: event["time"] > killed_at, replica=replica)
    job.wait_for("commit", lambda event: event["time"] > back["time"], replica=replica)


def test_a_full_spawner_ends_and_replicas_outlive_a_killed_one(new_job):
    job = new_job(
        base={"module": "small_spawners"},
        training={"steps": 10**6},
        step_seconds=0.1,
        monarch={"restart_backoff_seconds": 0},
    )
    (job.folder / "small_spawners.py").write_text(SMALL_SPAWNERS)
    job.start()
    job.wait_for("commit", lambda event: len(event["participants"]) == 2)
    first, _ = spawners_of(job)
    assert not any("monarch/_rust" in file.path for file in psutil.Process(job.process.pid).memory_maps())

    kill_and_await_heal(job, 0)
    kill_and_await_heal(job, 1)
    os.kill(job.events("lighthouse_started")[-1]["pid"], signal.SIGKILL)
    first.wait()
    kill_and_await_heal(job, 0)
    # Each death was seen by an agent of the same hosts, the last by one that the second spawner started.
    assert [event["cause"] for event in job.events("replica_failed")] == ["signal"] * 3

    for spawner in spawners_of(job):
        spawner.kill()
    job.wait_for("lighthouse_started", lambda _: len(job.events("lighthouse_started")) > 2)
    moved = job.events("lighthouse_started")[-1]
    job.wait_for("commit", lambda event: event["time"] > moved["time"] and len(event["participants"]) == 2)
    assert len(job.events("replica_failed")) == 3
    kill_and_await_heal(job, 1)
    assert not job.events("job_restarted")

    job.process.send_signal(signal.SIGTERM)
    job.finish(75)


def agent_of(job):
    """Beside its agent, a host's worker has only its ranks' proxies as children."""
    (worker,) = (
        child for child in psutil.Process(job.process.pid).children() if "--lifeline" in child.cmdline()
    )
    (agent,) = (child for child in worker.children() if "bootstrap_main" in " ".join(child.cmdline()))
    return agent


def test_a_lone_replica_s_copies_outlive_its_agent_and_its_spawners(new_job):
    monarch = {"restart_backoff_seconds": 0, "max_host_failures": 10}
    job = new_job(**ENDLESS_ALONE, base={"module": "small_spawners"}, monarch=monarch)
    (job.folder / "small_spawners.py").write_text(SMALL_SPAWNERS)
    job.start()

    def kill_and_await_restore(attempt):
        job.signal_replica(0)
        restored = job.wait_for("restored", attempt=attempt)
        assert restored["is_from_memory"]
        job.wait_for("commit", lambda commit: commit["tokens"], attempt=attempt)
        return job.events("replica_started", attempt=attempt)[0]["hosts"]

    job.wait_for("memory_copy")
    hosts = job.events("replica_started")[0]["hosts"]
    # The first spawner is full by now, so the host moves to the second.
    first = agent_of(job)
    assert kill_and_await_restore(1) == hosts
    first.wait()

    # Only the agent's successor can see this rank die.
    agent_of(job).kill()
    assert kill_and_await_restore(2) == hosts
    assert [event["cause"] for event in job.events("replica_failed")] == ["signal"] * 2
    (warning,) = job.events("warning")
    assert "has been replaced" in warning["detail"]

    for spawner in spawners_of(job):
        spawner.kill()
    assert kill_and_await_restore(3) != hosts
    assert not job.events("checkpoint")

    job.process.send_signal(signal.SIGTERM)
    job.finish(75)
