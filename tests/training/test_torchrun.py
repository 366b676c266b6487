"""Each torchrun is a replica, and there is no controller."""

import re
import sys
import time

from audit import audit
from jobs import TORCHTITAN, assert_loss_fell, torchrun


def test_two_torchrun_jobs_survive_a_kill_of_either(new_job):
    job = new_job(
        gates=[12, 52],
        training={"steps": 100},
        monarch={"enable": False},
        checkpoint={"enable": True, "interval": 40},
    )
    lighthouse = job.spawn(
        [sys.executable, "-m", "torchtitan_monarch", "lighthouse", "--bind", "127.0.0.1:0"]
    )
    while not (found := re.search(r"TORCHFT_LIGHTHOUSE=(\S+)\n", job.output)):
        assert lighthouse.poll() is None, job.output
        time.sleep(0.05)
    command = [*torchrun(1, "--max-restarts=1"), *TORCHTITAN[1:], job.config]
    replicas = [
        job.spawn([*command, f"--fault_tolerance.replica_id={slot}"], TORCHFT_LIGHTHOUSE=found[1])
        for slot in (0, 1)
    ]

    for victim, step in enumerate((12, 52)):
        job.wait_for("commit", replica=victim, step=step)
        job.signal_replica(victim)
        job.open_gate(step)
    assert [replica.wait() for replica in replicas] == [0, 0], job.output
    lighthouse.terminate()
    assert lighthouse.wait() == 0

    assert audit(job)[-1].keys() == {0, 1}
    assert_loss_fell(job)
    assert [(event["replica"], event["donor"]) for event in job.events("replica_rejoined", attempt=1)] == [
        (0, 1),
        (1, 0),
    ]
    assert not job.events("restored", attempt=1)
    assert [event["step"] for event in job.events("checkpoint")] == [40, 80, 100]
    assert len(job.events("job_started")) == len(job.events("job_finished", status="completed")) == 1


def test_with_monarch_on_one_process_is_the_controller_and_more_are_refused(new_job):
    job = new_job(training={"steps": 8}, fault_tolerance={"num_replicas": 1})
    job.start(command=[*torchrun(2), *TORCHTITAN[1:]]).finish(1)
    assert "--nproc-per-node 1" in job.output and "--monarch.no-enable" in job.output
    assert not job.events()

    job.start(command=[*torchrun(1), *TORCHTITAN[1:]]).finish()
    assert audit(job)[-1][0]["step"] == 8
