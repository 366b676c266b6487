"""A live job's folder is copied, moved, deleted or given to another job."""

import json
import shutil
import signal
import subprocess

import psutil
import pytest
from jobs import CLI
from operating import ENDLESS_ALONE, command, save, saved_steps, start_lighthouse, wait_for_work


def id_of(run_dir):
    return json.loads((run_dir / "identity.json").read_text())["id"]


def runs_in(run_dir):
    return {json.loads(path.read_text())["run"] for path in run_dir.glob("checkpoint/step-*/manifest.json")}


def test_a_copy_of_a_live_run_is_a_run_of_its_own(new_job):
    original = new_job(**ENDLESS_ALONE).start()
    wait_for_work(original, [0])
    step = save(original)
    copy = new_job(**ENDLESS_ALONE | {"fault_tolerance": {"num_replicas": 1, "outage_timeout_seconds": 30}})
    subprocess.run(["cp", "-a", original.run_dir, copy.run_dir])  # It may miss a file that is being renamed.
    assert json.loads(command(copy, "status", "--json"))["status"] == "copied"
    assert "a copy of" in command(copy, "stop", status=1)

    copy.start().wait_for("restored", step=step)
    command(copy, "stop")
    copy.finish(75)
    assert "still saving" not in copy.output
    assert (
        runs_in(copy.run_dir) == {id_of(original.run_dir), id_of(copy.run_dir)} != runs_in(original.run_dir)
    )
    wait_for_work(original, [0])
    assert not original.events("replica_failed") and not original.events("stop_requested")

    (original.run_dir / "controller.lock").unlink()
    assert original.spawn([*CLI, original.config]).wait() == 2 and "already running" in original.output


@pytest.mark.parametrize("accident", ["moved", "deleted"])
def test_a_job_leaves_a_path_that_another_has_taken(new_job, accident):
    old = new_job(**ENDLESS_ALONE, checkpoint={"enable": True, "interval": 8}).start()
    last = old.wait_for("checkpoint")["step"]
    path, run = old.run_dir, id_of(old.run_dir)
    # The old job is paused until the new one has the path, so that it cannot have left before.
    paused = old.processes()
    for process in paused:
        process.suspend()
    if accident == "moved":
        path.rename(old.folder / "moved")
    else:
        shutil.rmtree(path)
    new = new_job(**ENDLESS_ALONE, dump_folder=str(path))
    new.run_dir = path
    new.start().wait_for("job_started")
    for process in paused:
        process.resume()
    old.finish(1)

    (old.run_dir,) = old.folder.glob("moved" if accident == "moved" else "run.saved-*")
    assert f"--dump_folder {old.run_dir}" in old.output
    end = old.events("job_finished")[-1]["step"]
    assert end >= last and saved_steps(old)[-1] == end and runs_in(old.run_dir) == {run}
    assert sorted(path.name for path in old.folder.iterdir() if path.is_dir()) == sorted(
        ["run", old.run_dir.name]
    )

    wait_for_work(new, [0])
    command(new, "stop")
    new.finish(75)
    (started,) = new.events("job_started")
    assert new.events("restored")[0]["step"] == 0 and len(new.events("job_finished")) == 1
    assert runs_in(path) == {id_of(path)} != {run} and saved_steps(new) == [
        new.events("job_finished")[0]["step"]
    ]
    assert [folder.name for folder in (path / "logs").iterdir()] == [started["job"]]

    assert f"Step {end} is exported" in command(old, "export", old.folder / "model")
    old.start("--dump_folder", old.run_dir).wait_for("restored", step=end)


def test_two_jobs_cannot_save_in_one_checkpoint_folder(new_job, tmp_path):
    settings = {**ENDLESS_ALONE, "checkpoint": {"enable": True, "folder": str(tmp_path / "shared")}}
    first = new_job(**settings).start()
    first.wait_for("job_started")
    second = new_job(**settings).start().finish(2)
    assert "choose another checkpoint.folder" in second.output


def test_under_torchrun_a_job_saves_beside_its_deleted_folder(new_job):
    job = new_job(**ENDLESS_ALONE, monarch={"enable": False})
    _, url = start_lighthouse(job)
    replica = job.spawn([*CLI, job.config], TORCHFT_LIGHTHOUSE=url)
    last = wait_for_work(job, [0])["step"]
    assert job.spawn([*CLI, job.config, "--monarch.enable"]).wait() == 2 and "under torchrun" in job.output

    psutil.Process(replica.pid).send_signal(signal.SIGSTOP)
    shutil.rmtree(job.run_dir)
    psutil.Process(replica.pid).send_signal(signal.SIGCONT)
    assert replica.wait() == 1
    assert not job.run_dir.exists()
    (job.run_dir,) = job.folder.glob("run.saved-*")
    assert saved_steps(job)[-1] >= last and f"--dump_folder {job.run_dir}" in job.output
