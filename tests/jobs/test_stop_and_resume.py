"""Signals to the controller, its death, and the checkpoints that a resume starts from."""

import json
import resource
import shutil
import signal

import psutil
from audit import audit
from checkpoint_files import flip_a_bit
from jobs import CLI, SHORT_ROUNDS, assert_same_weights


def test_ctrl_c_and_a_resume_change_no_bit_with_one_replica(new_job):
    # With two fragments, the stop finds one of them with work that has not been synced.
    settings = SHORT_ROUNDS | {"num_replicas": 1, "sync_steps": 8, "num_fragments": 2}
    whole = new_job(fault_tolerance=settings, checkpoint={"enable": True, "interval": 1000}).start().finish()

    job = new_job(fault_tolerance=settings, gates=[20]).start()
    job.wait_for("commit", step=20)
    assert job.spawn([*CLI, job.config]).wait() == 2
    assert "is already running" in job.output
    job.stop_at_gate(20, signal.SIGINT)
    stopped = job.events("job_finished")[0]
    assert stopped["status"] == "stopped" and job.checkpoint(stopped["step"]).is_dir()

    job.server = None  # A cold start hashes strings differently, and no result may depend on that.
    job.start().finish()
    assert [event["step"] for event in job.events("job_started")] == [0, stopped["step"]]
    audit(job)
    assert_same_weights(job.checkpoint(60), whole.checkpoint(60))


def test_a_killed_controllers_replicas_save_and_end_and_damaged_checkpoints_are_passed_over(new_job):
    # A standing quorum needs no controller, so a short job could end before it noticed.
    saves = {"enable": True, "interval": 20, "keep_latest_k": 0}
    job = new_job(gates=[24], training={"steps": 100_000}, checkpoint=saves).start()
    for replica in (0, 1):
        job.wait_for("commit", step=24, replica=replica)
    orphans = [process for process in job.processes() if process.pid != job.process.pid]
    job.process.kill()
    job.process.wait()
    job.open_gate(24)
    while job.processes():
        psutil.wait_procs(orphans, timeout=0.1)
    newest = max(event["step"] for event in job.events("commit"))
    assert newest >= 24 and job.checkpoint(newest).is_dir()
    assert job.events("job_finished")[0]["step"] == newest

    flipped, torn = job.checkpoint(newest + 2), job.checkpoint(newest + 1)
    for copy in (flipped, torn):
        shutil.copytree(job.checkpoint(20), copy)
    (torn / "manifest.json").unlink()
    manifest = json.loads((flipped / "manifest.json").read_text())
    (flipped / "manifest.json").write_text(json.dumps(manifest | {"step": newest + 2}))
    flip_a_bit(flipped)
    job.start(f"--training.steps={newest + 8}").finish()

    assert {event["path"] for event in job.events("checkpoint_skipped")} == {str(flipped), str(torn)}
    assert len(job.events("checkpoint_set_aside")) == 2
    assert job.events("job_started")[-1]["step"] == newest
    saved = job.events("commit", step=newest)[0]["digest"]
    assert [event["digest"] for event in job.events("restored", step=newest)] == [saved] * 2
    audit(job)


def test_a_full_disk_costs_checkpoints_and_the_end_of_the_data_ends_the_job(new_job, tmp_path):
    text = tmp_path / "text.jsonl"
    text.write_text("".join(f'{{"text": "line {n} of {"x" * (n % 50)}"}}\n' for n in range(500)))
    job = new_job(
        gates=[4, 32],
        training={"steps": 1000},
        dataloader={"dataset_path": str(text), "infinite": False},
        checkpoint={"enable": True, "interval": 12},
    ).start()

    def limit_file_size(limit):
        for event in job.events("replica_started"):
            psutil.Process(event["pids"][0]).rlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))

    job.wait_for("commit", step=4)
    limit_file_size(200_000)
    job.open_gate(4)
    job.wait_for("checkpoint_failed", step=24)
    limit_file_size(resource.RLIM_INFINITY)
    job.open_gate(32)
    job.finish()

    assert [event["step"] for event in job.events("checkpoint_failed")] == [12, 24]
    assert not job.events("replica_failed")
    last = audit(job)[-1]
    end = job.events("job_finished")[0]
    assert end["status"] == "completed" and 36 < end["step"] == last[0]["step"] < 100
    assert job.checkpoint(end["step"]).is_dir()
    assert not list(job.checkpoint(0).parent.glob(".partial*"))
