"""Failures that a restart does not cure."""

from audit import audit


def test_a_slot_that_keeps_crashing_is_given_up_and_its_host_retired(new_job):
    job = new_job(
        crashing_slot=1,
        crash_step=10,
        training={"steps": 120},
        monarch={"max_restarts": 1, "max_host_failures": 2},
    )
    job.start().finish()
    failures = job.events("replica_failed")
    assert [failure["replica"] for failure in failures] == [1, 1]
    assert all("ZeroDivisionError: the recipe's own bug" in failure["detail"] for failure in failures)
    assert [event["replica"] for event in job.events("replica_given_up")] == [1]
    assert [event["host"] for event in job.events("host_retired")] == failures[0]["hosts"]
    assert audit(job)[-1].keys() == {0}


def test_a_job_that_can_make_no_progress_stops_and_says_why(new_job):
    job = new_job(
        crashing_slot=-2,
        crash_step=14,
        monarch={"max_restarts": 1},
        fault_tolerance={"num_replicas": 1},
        checkpoint={"enable": True, "interval": 4},
    )
    job.start().finish(1)
    # Redoing the steps since the checkpoint is no progress.
    assert len(job.events("replica_failed")) == 2
    end = job.events()[-1]
    assert end["status"] == "failed" and "the recipe's own bug" in end["detail"]
    assert "the recipe's own bug" in job.output
