"""`save` and `rollback` on real jobs, also while no save can succeed."""

import json
import resource
import signal

import psutil
import pytest
from checkpoint_files import flip_a_bit
from jobs import SHORT_ROUNDS
from lab_network import wait_until
from operating import (
    ENDLESS,
    ENDLESS_ALONE,
    assert_all_agree,
    command,
    save,
    saved_steps,
    start_command,
    wait_for_work,
)

ALONE = {"num_replicas": 1}


def limit_file_size(job, limit):
    """A full quota, for the files that the live replicas write."""
    for replica in json.loads(command(job, "status", "--json"))["replicas"]:
        psutil.Process(replica["pids"][0]).rlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))


def test_a_rollback_keeps_what_was_saved_and_the_newest_state(new_job):
    job = new_job(**ENDLESS, checkpoint={"enable": True, "interval": 10_000, "keep_latest_k": 2}).start()
    wait_for_work(job, [0, 1])
    good, wanted = save(job), save(job)
    newest = wait_for_work(job, [0, 1])["step"]
    # With the rollback's own save there are three, and still neither of the older two is pruned.
    assert f"gone back to step {good}" in command(job, "rollback", "--to", good)
    assert saved_steps(job) == [good]
    aside = saved_steps(job, "set-aside/*")
    assert aside[0] == wanted and aside[-1] >= newest

    # This one is stopped as soon as it is ordered, which is before any replica can start again.
    wait_for_work(job, [0, 1])
    rolling_back = start_command(job, "rollback", "--to", good)
    wait_until(lambda: len(job.events("rollback")) == 2)
    command(job, "stop")
    job.finish(75)
    assert rolling_back.wait() == 0, rolling_back.stdout.read()
    assert len(job.events("rollback")) == 2 and len(saved_steps(job, "set-aside/*")) > len(aside)
    assert assert_all_agree(job) == good


def test_a_job_that_cannot_save_says_so_and_is_not_rolled_back(new_job, tmp_path):
    alerts = tmp_path / "alerts"
    job = new_job(
        **ENDLESS_ALONE,
        checkpoint={"enable": True, "interval": 10_000},
        monarch={"alerts": {"command": ["sh", "-c", 'cat >> "$0"', str(alerts)]}},
    ).start()
    wait_for_work(job, [0])
    good, damaged = save(job), save(job)
    flip_a_bit(job.checkpoint(damaged))
    assert "fails its checksum" in command(job, "rollback", "--to", damaged, status=2)
    command(job, "status", "--check")

    limit_file_size(job, 200_000)
    assert "File too large" in command(job, "save", status=1)
    assert "Traceback" in job.wait_for("checkpoint_failed")["traceback"]
    assert "File too large" in command(job, "status", "--check", status=1)
    assert "File too large" in job.wait_for("alert", kind="unsaved")["detail"]
    wait_for_work(job, [0])
    assert "must save first" in command(job, "rollback", "--to", good, status=1)
    assert saved_steps(job) == [good, damaged] and not job.events("rollback")

    limit_file_size(job, resource.RLIM_INFINITY)
    last = save(job)
    job.wait_for("checkpoint", step=last)
    command(job, "status", "--check")
    job.wait_for("alert", kind="recovered")
    command(job, "stop")
    job.finish(75)
    assert [json.loads(line)["kind"] for line in alerts.read_text().splitlines()] == ["unsaved", "recovered"]
    assert "Traceback" in job.output and not job.events("replica_failed")


def test_a_job_that_cannot_commit_is_rescued_before_a_rollback(new_job):
    job = new_job(**ENDLESS, fault_tolerance={"min_replica_size": 2}, gates_replacements=True).start()
    wait_for_work(job, [0, 1])
    good = save(job)
    job.wait_for("commit", lambda commit: commit["step"] > good + 4, replica=0)
    job.signal_replica(1, signal.SIGKILL)
    job.wait_for("waiting")
    rolling_back = start_command(job, "rollback", "--to", good)
    job.wait_for("rollback")
    newest = max(commit["step"] for commit in job.events("commit", replica=0))
    assert saved_steps(job) == [good, newest]
    job.open_gate("replacement")
    assert rolling_back.wait() == 0, rolling_back.stdout.read()
    assert (saved_steps(job), saved_steps(job, "set-aside/*")) == ([good], [newest])


def test_a_job_does_not_start_on_storage_that_takes_no_checkpoint(new_job):
    job = new_job(checkpoint={"enable": True})
    job.run_dir.mkdir()
    (job.run_dir / "checkpoint").write_text("a file is in the way")
    job.start().finish(2)
    assert "A trial of a save in" in job.output and not job.events("replica_started")


@pytest.mark.titan04
def test_a_recipes_milestones_are_kept(new_job):
    """Commits come every four steps, so none is at a multiple of 10 that is not one of 20."""
    job = new_job(
        base={"module": "milestone_recipe", "config": "keeps_every_tenth"},
        fault_tolerance=ALONE | SHORT_ROUNDS,
        training={"steps": 40},
        checkpoint={"interval": 5, "keep_latest_k": 2},
    )
    job.start().finish()
    written = [event["step"] for event in job.events("checkpoint")]
    milestones = {min(step for step in written if step >= due) for due in (10, 20, 30, 40)}
    assert set(written[:-2]) - milestones, "the test needs a checkpoint to prune"
    assert saved_steps(job) == sorted(milestones | set(written[-2:]))
