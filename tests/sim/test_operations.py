"""Scale, drain and save. Every run is also held to the six rules, so each sample is trained on once."""

import pytest

each_host = pytest.mark.parametrize("host", ["host=controller", "host=torchrun"])


def senders(job, start, end):
    return {tuple(commit["senders"]) for commit in job.commits_between(start, end)}


def has_left_with_its_work(job, slot):
    left = job.events("replica_left", replica=slot)[0]
    last = [c for c in job.commits_between(0, left["time"]) if c["replica"] == slot][-1]
    return slot in last["senders"] and last["step"] == left["step"]


@each_host
@pytest.mark.parametrize(
    "shape", ["sync_steps=4", "sync_steps=1", "sync_steps=8 fragments=2 delay=2 indexed=true"]
)
def test_a_job_goes_from_2_replicas_to_4_and_1_and_3(play, host, shape):
    job = play(host, shape, "scale at=5 number=4", "scale at=28 number=1", "scale at=35 number=3")
    assert senders(job, 25, 28) == {(0, 1, 2, 3)}
    assert senders(job, 31, 35) == {(0,)}
    assert senders(job, 55, 60) == {(0, 1, 2)}
    assert all(has_left_with_its_work(job, slot) for slot in (1, 2, 3))
    assert job.values("replica_left", "reason") == ["scale"] * 3 and job.is_unharmed


@each_host
def test_a_surplus_replica_stays_until_one_that_remains_has_the_model(play, host):
    job = play(host, "save_steps=0", "crash at=10 slot=0", "scale at=10.2 number=1")
    assert job.events("replica_left", replica=1)[0]["time"] > job.events("fetched", replica=0)[0]["time"]
    assert not job.events("job_restarted") and not job.events("checkpoint")


def test_a_restarted_lighthouse_keeps_the_size_and_finishes_a_scale_down(play):
    job = play(
        "host=torchrun", "scale at=5 number=4", "scale at=20 number=3", "kill_roster at=20.03 seconds=3"
    )
    assert senders(job, 40, 60) == {(0, 1, 2)}


@each_host
@pytest.mark.parametrize("least", [1, 3])
def test_a_drain_readies_the_replacement_first(play, host, least):
    job = play(host, f"replicas=3 min_replicas={least}", "drain at=10 slot=1", "drain at=10.5 slot=1")
    assert "already" in job.values("answer", "detail")[1]
    (left,) = job.values("replica_left", "time")
    assert left > 11.2, "a process takes a second or two to build"
    assert job.values("fetched", "time")[0] < left + 1
    assert has_left_with_its_work(job, 1) and job.is_unharmed


@each_host
def test_the_only_replica_is_drained_through_a_checkpoint(play, host):
    job = play(host, "replicas=1 save_steps=0", "drain at=10 slot=0")
    assert job.values("checkpoint", "step") == job.values("replica_left", "step")
    steps = job.values("commit", "step")
    assert steps == sorted(set(steps)) and job.result is None and not job.events("replica_failed")


def test_under_torchrun_a_drain_with_no_replacement_waits_only_while_it_is_needed(play):
    job = play("host=torchrun", "drain at=10 slot=1 number=2")
    assert 40 < job.values("replica_left", "time")[0] < 43
    job = play("host=torchrun min_replicas=2", "drain at=10 slot=1 number=2")
    assert not job.events("replica_left")


@each_host
@pytest.mark.parametrize("fault", ["", "crash slot=0 at=10 phase=committing after=0.03"])
def test_a_save_is_made_once_even_if_its_writer_dies(play, host, fault):
    job = play(host, "save_steps=0", "save at=10", fault)
    assert [10 < time < 20 for time in job.values("checkpoint", "time")] in (
        [True],
        [True] * (1 + bool(fault)),
    )


def test_a_replica_that_stays_slow_is_swapped_for_a_standby_but_not_again_at_once(play):
    job = play(
        "replicas=3 standbys=1 quiet_at=400",
        "slow at=10 slot=1 seconds=100",
        "slow at=120 slot=1 seconds=250",
    )
    ((reason, time),) = job.values("replica_left", "reason", "time")
    assert reason == "slow" and 70 < time < 80
    assert has_left_with_its_work(job, 1) and job.is_unharmed


@pytest.mark.parametrize(("standbys", "seconds"), [(1, 50), (0, 150)])
def test_a_slow_replica_stays_if_it_recovers_or_there_is_no_standby(play, standbys, seconds):
    spells = [f"slow at={start} slot=1 seconds={seconds}" for start in (10, 65)]
    assert not play(f"standbys={standbys} quiet_at=220", *spells).events("replica_draining")
