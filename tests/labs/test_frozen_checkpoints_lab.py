"""Jobs whose storage is a real frozen mount, as during the failover of a file server."""

import contextlib
import signal
import subprocess
import time
from pathlib import Path

import pytest
from audit import audit
from lab_network import wait_until

pytestmark = pytest.mark.lab

LONG_OUTAGE_SECONDS = 66


@pytest.fixture
def mount(tmp_path):
    """Puts a file system of its own at a path."""
    mounted = []

    def at(folder):
        with (image := tmp_path / "disk.img").open("wb") as disk:
            disk.truncate(256 * 2**20)
        subprocess.run(["mkfs.ext4", "-q", image], check=True)
        folder.mkdir(parents=True)
        subprocess.run(["mount", "-o", "loop", image, folder], check=True)
        mounted.append(folder)
        return folder

    yield at
    for folder in mounted:
        subprocess.run(["umount", "--lazy", folder], check=True)


@contextlib.contextmanager
def frozen(folder):
    subprocess.run(["fsfreeze", "--freeze", folder], check=True)
    try:
        yield
    finally:
        subprocess.run(["fsfreeze", "--unfreeze", folder], check=True)


def endless_job(new_job, **fault_tolerance):
    return new_job(
        step_seconds=0.2,
        training={"steps": 100_000},
        checkpoint={"enable": True, "interval": 20},
        fault_tolerance=fault_tolerance,
    )


def test_training_goes_on_while_the_whole_run_folder_is_frozen(new_job, mount):
    job = endless_job(new_job)
    folder = mount(job.run_dir)
    job.start().wait_for("checkpoint")
    with frozen(folder):
        began_at = time.time()
        time.sleep(LONG_OUTAGE_SECONDS)
        ended_at = time.time()
    job.wait_for("checkpoint", lambda event: event["time"] > ended_at)
    job.process.send_signal(signal.SIGTERM)
    job.finish(75)

    late = [event for event in job.events("commit") if (began_at + ended_at) / 2 < event["time"] < ended_at]
    assert {event["replica"] for event in late} == {0, 1}
    assert job.events("checkpoint_failed") and not job.events("replica_failed")
    audit(job)


def test_a_stop_waits_for_a_frozen_checkpoint_folder_and_says_so(new_job, mount):
    job = endless_job(new_job)
    folder = mount(job.run_dir / "checkpoint")
    job.start().wait_for("checkpoint")
    with frozen(folder):
        failed = job.wait_for("checkpoint_failed")
        job.wait_for("commit", lambda event: event["time"] > failed["time"])
        job.process.send_signal(signal.SIGTERM)
        job.wait_for("waiting", lambda event: "storage" in event["detail"])
    job.finish(75)

    assert job.checkpoint(job.events("commit")[-1]["step"]).is_dir()
    assert not job.events("replica_failed") and not list(folder.glob(".partial*"))
    audit(job)


def test_a_stop_saves_to_the_fallback_while_the_checkpoint_folder_is_frozen(new_job, mount):
    job = endless_job(new_job, fallback_checkpoint_folder="spare")
    folder = mount(job.run_dir / "checkpoint")
    job.start().wait_for("checkpoint")
    with frozen(folder):
        job.process.send_signal(signal.SIGTERM)
        assert job.process.wait(timeout=120) == 75
    # The kernel keeps a killed process until its call to the frozen mount has returned.
    wait_until(lambda: not job.processes())

    last = job.events("checkpoint")[-1]
    assert last["step"] == job.events("commit")[-1]["step"] and Path(last["path"]).parents[1].name == "spare"
    job.start(f"--training.steps={last['step'] + 4}").finish()
    assert job.events("restored")[-1]["path"] == last["path"]
