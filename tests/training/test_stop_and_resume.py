"""Signals to the controller, its death, and the checkpoints that a resume starts from."""

import resource
import signal

import psutil
from audit import audit
from jobs import CLI, assert_same_weights


def test_ctrl_c_and_a_resume_change_no_bit_with_one_replica(new_job):
    # With two fragments, the stop finds one of them with work that has not been synced.
    settings = {"num_replicas": 1, "sync_steps": 8, "num_fragments": 2, "sync_delay_steps": 1}
    whole = new_job(fault_tolerance=settings, checkpoint={"enable": True, "interval": 1000}).start().finish()

    job = new_job(fault_tolerance=settings, gates=[20]).start()
    job.wait_for("commit", step=20)
    assert job.spawn([*CLI, job.config]).wait() == 2
    assert "is already running" in job.output
    job.stop_at_gate(20, signal.SIGINT)
    stopped = job.events("job_finished")[0]
    assert stopped["status"] == "stopped" and job.checkpoint(stopped["step"]).is_dir()

    job.start().finish()
    assert [event["step"] for event in job.events("job_started")] == [0, stopped["step"]]
    audit(job)
    assert_same_weights(job.checkpoint(60), whole.checkpoint(60))


def test_a_killed_controller_leaves_nothing_and_its_successor_skips_damaged_checkpoints(new_job):
    job = new_job(gates=[44], checkpoint={"enable": True, "interval": 12, "keep_latest_k": 3})
    job.start("--fault_tolerance.outage_timeout_seconds=1")
    job.wait_for("checkpoint", step=36)
    job.wait_for("commit", step=44)
    orphans = [process for process in job.processes() if process.pid != job.process.pid]
    job.process.kill()
    job.process.wait()
    while job.processes():
        psutil.wait_procs(orphans, timeout=0.1)

    data = next(job.checkpoint(36).glob("*.distcp"))
    contents = bytearray(data.read_bytes())
    contents[len(contents) // 2] ^= 1
    data.write_bytes(contents)
    (job.checkpoint(24) / "manifest.json").unlink()
    job.open_gate(44)
    job.start().finish()

    assert {event["path"] for event in job.events("checkpoint_skipped")} == {
        str(job.checkpoint(step)) for step in (24, 36)
    }
    saved = job.events("commit", step=12)[0]["digest"]
    assert [event["digest"] for event in job.events("restored", step=12)] == [saved] * 2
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
