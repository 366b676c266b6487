"""Failures of the code, the data, the hosts and the state. Every run is also held to the six rules."""

import pytest


@pytest.mark.parametrize("replicas", [1, 2, 4])
@pytest.mark.parametrize("seed", range(3))
def test_an_error_that_all_share_gets_one_retry_a_save_and_its_traceback(play, replicas, seed):
    job = play(f"replicas={replicas} save_steps=0 seed={seed}", "bug slot=all number=30")
    assert job.result.exit_status == 1
    assert "Traceback" in job.result.detail and "ValueError: bug 30" in job.result.detail
    assert job.values("restored", "step") == [0] * replicas + [28] * replicas
    assert len(job.events("job_restarted")) == 1
    assert job.saved.commit.step == 28 and not job.events("host_blamed")


@pytest.mark.parametrize("shape", ["sync_steps=4", "sync_steps=8 fragments=2 delay=2", "sync_steps=1"])
def test_bad_batches_are_named_and_skipped_within_the_budget(play, shape):
    faults = ["bad_batch slot=1 number=10", "bad_batch slot=1 number=30"]
    job = play(shape, "max_skipped=2 steps=200 quiet_at=300", *faults)
    assert job.values("bad_batch", "replica", "batch") == [(1, 10), (1, 30)]
    assert job.result.exit_status == 0 and job.saved.commit.num_skipped == 2


@pytest.mark.parametrize("budget", [0, 1])
def test_a_bad_batch_beyond_the_budget_stops_the_job_with_a_save(play, budget):
    job = play(
        f"max_skipped={budget} save_steps=0", "bad_batch slot=1 number=10", "bad_batch slot=1 number=30"
    )
    assert job.result.exit_status == 1
    assert f"at {(10, 30)[budget]} in shard 1" in job.result.detail
    assert "max_skipped_batches" in job.result.detail
    assert job.saved.commit.step == max(job.values("commit", "step"))
    assert job.saved.commit.num_skipped == budget


def test_a_blow_up_that_all_share_is_held_back_and_said(play):
    job = play("replicas=3 steps=40", "huge_update at=5 slot=all")
    assert sorted(job.values("update_rejected", "replica")) == [0, 1, 2]
    assert job.is_unharmed and all(size.norm == 1 for size in job.saved.commit.reference_norms.values())


@pytest.mark.parametrize("host", ["controller", "torchrun"])
def test_a_drain_commits_its_work_and_counts_against_nothing(play, host):
    job = play(f"host={host}", "preempt at=5.2 slot=1 seconds=30")
    assert job.values("replica_failed", "replica", "cause") == [(1, "preempted")]
    assert job.commits_between(5.2, 7)[0]["senders"] == [0, 1]
    assert not job.events("host_blamed") and not job.world.host.machine.slots[1].failures_in_a_row


def test_a_slot_that_keeps_crashing_is_given_up_and_tried_again(play):
    job = play("max_restarts=1", "crash at=5 slot=1", "crash at=5.1 slot=1 phase=fetching")
    [given_up] = job.events("replica_given_up", replica=1)
    assert len(job.events("host_blamed")) == 2
    assert {c["replica"] for c in job.commits_between(given_up["time"], given_up["time"] + 60)} == {0}
    assert job.events("commit")[-1]["senders"] == [0, 1]


def test_redoing_the_steps_since_the_checkpoint_is_no_progress(play):
    job = play(
        "replicas=1 max_restarts=1 save_steps=8",
        *["crash phase=training step=16 after=0.3"] * 1,
        "crash at=7 phase=training step=16 after=0.3",
    )
    assert len(job.events("replica_failed")) == 2
    assert job.result.exit_status == 1 and "it was killed" in job.result.detail


def test_a_dying_donor_is_passed_over(play):
    job = play("replicas=3", "crash at=5 slot=0", "crash slot=1 phase=donating")
    assert job.events("fetched", replica=0)[0]["donor"] == 2 and not job.events("job_restarted")


@pytest.mark.parametrize("host", ["controller", "torchrun"])
def test_a_donor_that_fails_every_joiner_is_named_and_their_hosts_are_not_blamed(play, host):
    job = play(f"host={host}", "refuse_joiners at=4 slot=0 seconds=25", "preempt at=5 slot=1 seconds=30")
    assert job.values("donor_failing", "replica") == [0]
    assert set(job.values("replica_failed", "replica", "cause")) == {(1, "preempted"), (1, "donor")}
    assert not job.events("host_blamed") and job.events("commit")[-1]["senders"] == [0, 1]


def test_a_failing_donor_is_named_although_others_serve_its_joiners(play):
    crashes = [f"crash at={at} slot=2" for at in (5, 15, 25)]
    job = play("replicas=3 steps=200", "refuse_joiners at=4 slot=0 seconds=40", *crashes)
    assert job.values("donor_failing", "replica") == [0] and set(job.values("fetched", "donor")) == {1}


def test_a_joiner_that_is_cut_off_is_blamed_and_its_donor_is_not_named(play):
    job = play("steps=300", "crash at=5 slot=1", "cut slot=1 peer=0 phase=fetching seconds=40")
    assert job.values("replica_failed", "cause") == ["signal", "unreachable"]
    assert len(job.events("host_blamed")) == 2 and not job.events("donor_failing")


def test_two_deaths_at_once_cost_no_restart(play):
    job = play("replicas=3", "crash at=5 slot=0", "crash at=5 slot=2")
    assert len(job.events("replica_failed")) == 2 and not job.events("job_restarted")


@pytest.mark.parametrize("host", ["controller", "torchrun"])
def test_when_all_die_at_once_all_go_back_to_the_checkpoint(play, host):
    job = play(f"host={host} replicas=3 save_steps=20", "crash slot=all phase=reducing step=32")
    assert job.values("restored", "step") == [0] * 3 + [20] * 3 and len(job.events("job_restarted")) == 1


def test_when_all_die_with_checkpoints_off_the_job_fails_and_says_why(play):
    job = play("save_steps=0", "crash at=8 slot=all")
    assert job.result.exit_status == 1 and "checkpoint.enable" in job.result.detail


def test_another_replica_writes_the_last_checkpoint_if_its_writer_dies(play):
    job = play("replicas=3 steps=20", "crash slot=0 phase=saving")
    assert job.result.exit_status == 0 and job.values("checkpoint", "replica", "step") == [(1, 20)]


def test_with_no_majority_the_job_rolls_back_and_publishes_neither_side(play):
    job = play("steps=60 save_steps=20", "corrupt_commit slot=0 phase=reducing step=40")
    assert job.values("replica_failed", "cause") == ["no_majority"] * 2
    assert job.values("restored", "step") == [0, 0, 20, 20] and all(job.values("checkpoint", "is_sound"))


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("corrupt", "corrupt"),
        ("corrupt_commit", "corrupt"),
        ("nan_update", "rejected"),
        ("huge_update", "rejected"),
    ],
)
def test_a_bad_state_or_update_costs_one_fetch_and_no_restart(play, fault, reason):
    job = play("replicas=3 steps=60 save_steps=4", f"{fault} at=5.5 slot=0")
    assert set(job.values("fetched", "replica", "reason")) == {(0, reason)}
    assert job.is_unharmed and all(job.values("checkpoint", "is_sound"))
