"""Sharded replicas cut a round short and train on, with all their ranks in step."""

from audit import audit
from jobs import assert_loss_fell, fault


def test_the_others_go_on_beside_a_slow_replica_and_past_a_frozen_one(new_job):
    faults = [fault("slow", 1, 2), fault("freeze", 1, 41)]
    job = new_job(
        is_paced=False,
        step_seconds=0.05,
        training={"steps": 80},
        monarch={"procs_per_host": 2},
        fault_tolerance={"outer_lr": 0.7},  # A fixed rule has rounds of full length from the start.
        chaos={"enable": True, "faults": faults, "slow_seconds": 600},
    )
    commits = audit(job.start().finish(), dp_degree=2)
    assert_loss_fell(job)
    short = [commit for commit in commits if 1 in commit and 0 < commit[1]["steps"] < 15]
    assert short and all(
        commit[0]["participant_steps"] == [commit[n]["steps"] for n in (0, 1)] for commit in short
    )
    assert sum(commit[0]["steps"] for commit in commits) == 80
    assert 0 < max(commit[0]["spare_steps"] for commit in commits) <= 5
    ends = [event for event in job.events() if event["event"] in ("replica_excused", "replica_failed")]
    assert ends[0]["event"] == "replica_excused" and {event["replica"] for event in ends} == {1}
