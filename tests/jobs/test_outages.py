"""Pauses and outages that pass. They must cost no replica, no event and no second history."""

import os
import signal
import time

from audit import audit
from jobs import fault


def test_replicas_paused_in_turn_and_then_the_controller_keep_one_history(new_job):
    job = new_job(
        gates=[8, 20],
        training={"steps": 10_000},
        checkpoint={"enable": True, "interval": 8, "keep_latest_k": 0},
        step_seconds=0.1,
    ).start()
    job.wait_for("commit", replica=0, step=8), job.wait_for("commit", replica=1, step=8)

    # Replica 0 goes on without replica 1, and is then paused in its turn. Replica 1 must not go on alone.
    job.signal_replica(1, signal.SIGSTOP)
    job.open_gate(8)
    job.wait_for("commit", step=20, participants=[0])
    job.signal_replica(0, signal.SIGSTOP)
    job.signal_replica(1, signal.SIGCONT)
    job.wait_for("replica_readmitted", replica=1)
    assert "paused or frozen" in job.wait_for("waiting")["detail"]
    assert max(commit["step"] for commit in job.events("commit")) == 20
    job.signal_replica(0, signal.SIGCONT)
    job.open_gate(20)
    job.wait_for("commit", lambda commit: commit["step"] > 20, participants=[0, 1])

    # The terminal closes. Then the controller and its Lighthouse stand still, and the replicas do not.
    os.killpg(job.process.pid, signal.SIGHUP)
    absent = [job.process.pid, job.events("lighthouse_started")[-1]["pid"]]
    for pid in absent:
        os.kill(pid, signal.SIGSTOP)
    paused_at, saved = time.time(), len(list(job.run_dir.glob("checkpoint/step-*")))
    while len(list(job.run_dir.glob("checkpoint/step-*"))) < saved + 3:
        time.sleep(0.1)
    resumed_at = time.time()
    for pid in absent:
        os.kill(pid, signal.SIGCONT)
    job.wait_for("commit", lambda commit: commit["time"] > resumed_at + 1)
    job.process.terminate()
    job.finish(75)

    commits = audit(job)
    assert not job.events("replica_failed") and not job.events("job_restarted")
    assert [commit[0]["index"] for commit in commits] == list(range(1, len(commits) + 1))
    unsupervised = [commit for commit in commits if paused_at < commit[0]["time"] < resumed_at]
    assert len(unsupervised) >= 4 and all(commit.keys() == {0, 1} for commit in unsupervised)


def test_each_outage_of_chaos_passes(new_job):
    kinds = ["full_disk", "storage_stall", "pause", "controller_loss", "partition"]
    faults = [fault(kind, 0, 4 * number) for number, kind in enumerate(kinds, 1)]
    job = new_job(
        training={"steps": 24},
        checkpoint={"enable": True, "interval": 4},
        fault_tolerance={"min_replica_size": 2},
        chaos={"enable": True, "outage_seconds": 2, "faults": faults},
    )
    job.start().finish()

    assert [event["kind"] for event in job.events("fault_injected")] == kinds
    assert not job.events("replica_failed") and not job.events("job_restarted")
    assert [commit[1]["steps"] for commit in audit(job)] == [1] * 24
    assert "note: Exact mode, which is the default." in job.output
    assert job.checkpoint(24).is_dir()
