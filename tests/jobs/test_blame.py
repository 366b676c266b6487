"""Failures that a plain restart does not cure: a bad host, a bad link, a bad batch and bad code."""

import pytest
from audit import audit, committed_steps
from jobs import SHORT_ROUNDS


def test_a_slot_that_keeps_crashing_is_given_up_and_its_host_retired(new_job):
    job = new_job(
        crashing_slot=1,
        crash_step=10,
        training={"steps": 48},
        monarch={"max_restarts": 1, "max_host_failures": 2},
    )
    job.start().finish()
    failures = job.events("replica_failed")
    assert [failure["replica"] for failure in failures] == [1, 1]
    assert all("ZeroDivisionError: the recipe's own bug" in failure["detail"] for failure in failures)
    assert [event["replica"] for event in job.events("replica_given_up")] == [1]
    assert [event["host"] for event in job.events("host_retired")] == failures[0]["hosts"]
    assert audit(job)[-1].keys() == {0}


def test_a_bug_that_every_replica_meets_gets_one_retry_and_a_save_and_blames_no_host(new_job):
    # The audit wants a digest of the last commit, and every twentieth has one.
    job = new_job(crashing_slot=-2, crash_step=21, is_paced=False, monarch={"max_host_failures": 2})
    job.start().finish(1)

    assert sorted(failure["attempt"] for failure in job.events("replica_failed")) == [0, 0, 1, 1]
    assert not job.events("host_retired")
    # Checkpoints are off, and the newest commit is on disk all the same.
    assert [event["step"] for event in job.events("checkpoint")] == [20] == [audit(job)[-1][0]["step"]]
    assert [event["step"] for event in job.events("restored")] == [0, 0, 20, 20]
    end = job.events()[-1]
    assert end["status"] == "failed" and "in train_step" in end["detail"]
    assert "the recipe's own bug" in end["detail"] and "the recipe's own bug" in job.output


@pytest.mark.main
@pytest.mark.parametrize(
    ("how", "cause", "saved"),
    [
        ("raising", "the recipe's own bug", []),
        ("returning", "should_continue_training()", []),
        ("breaking", "should_continue_training()", [9]),
    ],
)
def test_a_trainer_that_quits_outside_a_step_fails_the_job_by_name(new_job, how, cause, saved):
    job = new_job(base={"module": "quitting_recipe"}, quits_by=how)
    job.start().finish(1 if how == "raising" else 2)

    assert cause in job.events("job_finished")[0]["detail"]
    assert [event["step"] for event in job.events("checkpoint")] == saved


def test_only_the_replica_whose_collectives_raise_is_replaced_and_a_bad_batch_is_skipped(new_job):
    job = new_job(
        broken_attempt=0,
        crash_step=6,
        bad_batch=14,
        fault_tolerance=SHORT_ROUNDS | {"num_replicas": 3, "max_skipped_batches": 1},
    )
    job.start().finish()

    failures = job.events("replica_failed")
    assert [(each["replica"], each["cause"]) for each in failures] == [
        (1, "collective"),
        *[(1, "exception")] * 2,
    ]
    assert "unhandled system error" in failures[0]["detail"]
    assert [(event["replica"], event["batch"]) for event in job.events("bad_batch")] == [(1, 14)]
    assert [(event["replica"], event["batches"]) for event in job.events("batch_skipped")] == [(1, [14, 15])]
    assert not job.events("host_retired")
    commits = audit(job)
    assert all({0, 2} <= commit.keys() for commit in commits) and commits[-1].keys() == {0, 1, 2}
    # The bad batch can come while a sync is under way, which then commits with or without slot 1.
    steps, last = committed_steps(commits), commits[-1][1]
    assert steps[1] == last["batches"][1] - 1
    assert last["total_tokens"] == steps.total() * 4 * 32


def test_data_that_kills_or_poisons_whoever_computes_it_is_skipped_and_no_step_is_lost(new_job):
    job = new_job(
        deadly_batch=4, nan_batch=12, training={"steps": 18}, fault_tolerance={"max_skipped_batches": 2}
    )
    job.start().finish()

    assert [(event["shard"], event["batch"]) for event in job.events("bad_batch")] == [(1, 4), (1, 12)]
    assert all("SIGSEGV" in failure["detail"] for failure in job.events("replica_failed"))
    # Checkpoints are off. The survivor has saved before it took the step that had killed its peer.
    assert job.events("checkpoint")[0]["step"] == 4
    assert {event["step"] for event in job.events("restored")} <= {0, 4}
    assert {event["step"] for event in job.events("update_rejected")} == {13}
    assert [event["batches"] for event in job.events("batch_skipped")] == [[4, 5], [12, 13]]
