"""A replica is killed from outside, and comes back."""

import signal

import psutil
import pytest
from audit import audit
from jobs import SHORT_ROUNDS, TORCHTITAN, assert_loss_fell


def kill_at_gate(job, replica, step):
    job.wait_for("commit", replica=replica, step=step)
    job.signal_replica(replica)
    job.open_gate(step)


def assert_healed(job, victim, survivor):
    commits = audit(job)
    assert_loss_fell(job)
    (failure,) = job.events("replica_failed")
    assert (failure["replica"], failure["cause"]) == (victim, "signal")
    assert "SIGKILL" in failure["detail"]
    assert len(job.events("replica_started", replica=survivor)) == 1
    assert all(survivor in commit for commit in commits)
    rejoin = job.events("replica_rejoined", replica=victim, attempt=1, donor=survivor)[0]
    assert rejoin["bytes"] > 0
    assert not job.events("restored", attempt=1)
    assert commits[-1].keys() == {0, 1}
    assert job.events()[-1]["status"] == "completed"


@pytest.mark.cold
def test_replica_0_heals_while_the_survivor_goes_on_committing(new_job):
    # The joiner's fetch is held until the survivor has committed three more times.
    # In DiLoCo's own rounds a lone replica commits every 20 steps, which would leave the joiner none.
    job = new_job(gates=[20], commits_during_fetch=3, training={"steps": 100}, fault_tolerance=SHORT_ROUNDS)
    job.start()
    job.wait_for("commit", step=20)
    listening = [
        c.laddr.ip for p in job.processes() for c in p.net_connections() if c.status == psutil.CONN_LISTEN
    ]
    assert set(listening) == {"127.0.0.1"}
    job.wait_for("fault_cost")
    kill_at_gate(job, 0, 20)
    job.finish()

    assert_healed(job, victim=0, survivor=1)
    ready, rejoined = job.events("replica_ready", attempt=1)[0], job.events("replica_rejoined")[0]
    during = [commit for commit in job.events("commit") if ready["time"] < commit["time"] < rejoined["time"]]
    assert len(during) >= 3
    assert all(commit["participants"] == [1] for commit in during)
    assert not (job.run_dir / "checkpoint").exists()
    assert "step: " in (job.run_dir / job.events("replica_started")[-1]["log"]).read_text()
    (said,) = job.events("fault_cost")
    assert (said["killed_rank"], said["all_replicas"], said["lost_host"]) == ("replica", "memory", "nothing")
    assert f"note: {said['detail']}" in job.output and "set checkpoint.enable" in said["detail"]
    assert "replica 0" in job.output and "SIGKILL" in job.output
    assert "completed at step 100" in job.output.splitlines()[-1]


def test_a_standby_takes_replica_1s_slot_under_torchtitans_own_entry_point(new_job):
    job = new_job(
        gates=[20],
        training={"steps": 100},
        monarch={"num_standbys": 1},
        fault_tolerance=SHORT_ROUNDS | {"num_fragments": 2, "delta_dtype": "int8"},
        checkpoint={"enable": True, "interval": 8},
    ).start(command=TORCHTITAN)
    standby = job.wait_for("standby_ready")
    kill_at_gate(job, 1, 20)
    job.finish()

    assert_healed(job, victim=1, survivor=0)
    promoted = job.events("replica_started", attempt=1)[0]
    assert promoted["standby"] and promoted["pids"] == standby["pids"]
    assert sorted(path.name for path in (job.run_dir / "checkpoint").iterdir()) == ["step-100", "step-96"]


def test_a_preempted_replica_commits_first_and_the_job_waits_below_its_minimum(new_job):
    job = new_job(gates=[20], gates_replacements=True, fault_tolerance={"min_replica_size": 2}).start()
    job.wait_for("commit", replica=1, step=20)
    for _ in range(300):  # A scheduler repeats its notice, and none of them may crash the rank.
        job.signal_replica(1, signal.SIGTERM)
    job.open_gate(20)
    assert "1 of the 2 replicas" in job.wait_for("waiting")["detail"]
    job.open_gate("replacement")
    job.finish()

    commits = audit(job)
    assert [failure["cause"] for failure in job.events("replica_failed")] == ["preempted"]
    assert job.events("commit", replica=1, attempt=0)[-1]["step"] > 20
    assert all(commit.keys() == {0, 1} for commit in commits)
