"""Pauses, partitions, and a roster or storage that is away. Every run is also held to the six rules."""

import pytest

each_host = pytest.mark.parametrize("host", ["host=controller", "host=torchrun"])


@each_host
def test_replicas_that_are_paused_in_turn_keep_one_history(play, host):
    job = play(host, "pause at=5 slot=1 seconds=13", "pause at=18 slot=0 seconds=9")
    assert {commit["replica"] for commit in job.commits_between(12, 18)} == {0}
    assert not job.commits_between(18.1, 27)
    assert job.is_unharmed


@each_host
@pytest.mark.parametrize("fault", ["phase=committing", "phase=confirming", "phase=committing after=0.02"])
@pytest.mark.parametrize("seed", range(4))
def test_a_death_as_a_sync_ends_costs_the_survivors_no_round(play, host, fault, seed):
    job = play(host, f"replicas=3 steps=40 seed={seed}", f"crash slot=1 step=12 {fault}")
    for slot in (0, 2):
        commits = [c["step"] for c in job.events("commit", replica=slot) if slot in c["senders"]]
        assert commits == list(range(4, 41, 4))
    assert not job.events("fetched", replica=0) and not job.events("fetched", replica=2)


@each_host
def test_a_commit_that_only_the_dead_applied_is_adopted(play, host):
    job = play(
        host,
        "steps=24",
        "half_commit slot=0 phase=reducing step=12",
        "crash slot=1 phase=committing step=12 after=0.011",
    )
    assert [c["senders"] for c in job.events("commit", step=12)] == [[0, 1], [0, 1]]


@each_host
@pytest.mark.parametrize("fault", ["pause_roster", "cut slot=all peer=controller"])
def test_training_goes_on_without_the_roster(play, host, fault):
    job = play(host, "quiet_at=610", f"{fault} at=8 seconds=600")
    assert len(job.commits_between(20, 600)) > 1000
    assert job.is_unharmed and not job.events("replica_excused")


@pytest.mark.parametrize("fault", ["stall_storage", "fill_storage"])
def test_training_goes_on_without_storage(play, fault):
    job = play("save_steps=8 quiet_at=80", f"{fault} at=5 seconds=66")
    assert len(job.commits_between(5, 71)) > 100
    assert job.is_unharmed and job.values("checkpoint", "time")[-1] > 71


def test_a_stop_waits_for_storage_and_says_so(play):
    job = play("stall_storage at=5 seconds=40", "stop at=8")
    assert job.says("storage") and job.result.exit_status == 75
    assert job.saved.commit.step == job.values("commit", "step")[-1]


@each_host
@pytest.mark.parametrize("slot", range(3))
def test_the_replica_whose_collectives_always_fail_is_replaced_alone(play, host, slot):
    job = play(host, "replicas=3", f"break_always at=5 slot={slot}")
    assert job.values("replica_failed", "replica", "cause") == [(slot, "collective")]
    assert not job.events("replica_excused") and job.commits_between(8, 12)


@each_host
def test_one_side_of_a_partition_goes_on(play, host):
    job = play(host, "cut at=5 slot=0 peer=1")
    assert len(job.commits_between(25, 60)) > 20
    assert len(set(job.values("replica_failed", "replica"))) <= 1 and not job.events("job_restarted")


def test_a_joiner_that_cannot_reach_its_donor_takes_another(play):
    job = play("replicas=3", "crash at=5 slot=0", "cut slot=0 peer=1 phase=fetching seconds=4")
    assert job.values("fetched", "replica", "donor")[0] == (0, 2)


def test_a_joiner_that_can_reach_no_donor_is_replaced(play):
    job = play("crash at=5 slot=0", "cut slot=0 peer=1 phase=fetching")
    assert job.values("replica_failed", "replica", "cause") == [(0, "signal"), (0, "unreachable")]
    assert job.commits_between(50, 60)[-1]["senders"] == [0, 1]


def test_a_replica_that_cannot_reach_the_lighthouse_is_replaced(play):
    job = play("quiet_at=90", "cut at=5 slot=1 peer=lighthouse")
    assert job.values("replica_failed", "replica", "cause") == [(1, "unreachable")]
    assert job.commits_between(80, 90)[-1]["senders"] == [0, 1]


@each_host
def test_a_stall_of_every_replica_is_waited_for_and_named(play, host):
    job = play(host, "stick at=5 slot=all seconds=30")
    assert job.says("stuck in a step") and job.is_unharmed and not job.events("replica_excused")


@pytest.mark.parametrize("save_steps", [0, 40])
def test_without_their_controller_the_replicas_save_and_end(play, save_steps):
    job = play(f"replicas=3 save_steps={save_steps}", "kill_roster at=8")
    assert not job.world.processes
    assert job.saved.commit.step == max(job.values("commit", "step")) > 0


def test_a_restarted_roster_carries_on_in_the_same_epoch(play):
    job = play("host=torchrun replicas=3", "kill_roster at=8 seconds=20")
    assert job.commits_between(18, 28) and set(job.values("commit", "epoch")) == {1} and job.is_unharmed


def test_a_slot_comes_back_after_the_run_folder_was_read_only(play):
    job = play("quiet_at=80", "read_only at=5 seconds=65", "crash at=6 slot=1")
    assert len(job.events("host_blamed")) == 1 and not job.events("replica_given_up")
    assert job.events("replica_failed", cause="storage") and job.events("commit")[-1]["senders"] == [0, 1]


def test_a_slow_seek_is_waited_for_and_named(play):
    job = play("seek at=5 slot=1 seconds=50")
    assert job.says("replica 1 to find its place in the data")
    assert job.is_unharmed and not job.events("replica_excused")


def test_a_second_signal_saves_the_last_commit_at_once(play):
    job = play("sync_steps=100", "stop at=30", "stop at=32")
    assert job.result.exit_status == 75 and job.saved.commit.step == 100 and job.world.now < 40


def test_a_third_signal_ends_the_job_and_says_what_is_lost(play):
    job = play("stall_storage at=4", "stop at=8", "stop at=10", "stop at=12")
    assert job.result.exit_status == 1 and "is not saved" in job.result.detail and job.world.now < 13


def test_a_second_signal_does_not_make_the_scheduler_restart_idle_replicas(play):
    job = play("replicas=3 host=torchrun", "pause at=0.5 slot=0 seconds=15", "stop at=1.2", "stop at=1.3")
    assert job.values("replica_started", "attempt") == [0, 0, 0]
    assert job.result.exit_status == 75
