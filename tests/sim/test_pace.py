"""Nobody waits for a replica that is slow or hung, and a healthy job's rounds stay even."""

import itertools

import pytest
from simulator import trainer

from torchtitan_monarch.ft.protocol.replica import effects as fx
from torchtitan_monarch.ft.protocol.watchdog import LastPulse, Pulse, StepTimes, is_late

JOB = "sync_steps=20 delay=2 steps=400 quiet_at=300"
each_host = pytest.mark.parametrize("host", ["host=controller", "host=torchrun"])


def seconds_lost(job):
    """For which replica 0 stood still, from its first commit until the other is long back."""
    idle = [commit["idle_seconds"] for commit in job.commits_between(0, 90) if commit["replica"] == 0]
    return idle[-1] - idle[0]


@each_host
def test_a_slow_replica_sends_short_rounds_and_the_others_keep_their_rate(play, host):
    job = play(JOB, host, "replicas=3", "slow at=12 slot=1 seconds=60")
    assert seconds_lost(job) < 0.05 * 60
    during = [commit["steps"] for commit in job.commits_between(25, 70)]
    assert during and all(first == last == 20 and 1 <= slow <= 6 for first, slow, last in during)
    assert job.commits_between(85, 100)[-1]["steps"] == (20, 20, 20)
    assert job.is_unharmed and not job.events("replica_excused")


@each_host
@pytest.mark.parametrize("kind", ["stick", "pause", "crash"])
@pytest.mark.parametrize("at", [27, 28.5, 30, 31.5, 33])
def test_a_survivor_loses_under_a_second_wherever_in_a_round_its_peer_stops(play, host, kind, at):
    job = play(JOB, host, "step_seconds=0.37", f"{kind} at={at} slot=1 seconds=30")
    assert seconds_lost(job) < 1


def test_a_hiccup_that_the_spare_steps_cover_costs_its_replica_no_work(play):
    job = play(
        "sync_steps=100 steps=300 quiet_at=400", "stick phase=training step=200 after=24 slot=1 seconds=4.5"
    )
    assert min(commit["steps"][1] for commit in job.events("commit")) < 100
    assert not job.events("replica_excused") and not job.events("fetched")
    assert all(commit["senders"] == [0, 1] for commit in job.events("commit"))


def test_a_healthy_job_never_hurries_or_trains_on(play, monkeypatch):
    monkeypatch.delitem(trainer.EFFECT_MODELS, fx.Hurry)
    monkeypatch.delitem(trainer.EFFECT_MODELS, fx.TrainOn)
    job = play(JOB, "replicas=4")
    assert {commit["steps"] for commit in job.commits_between(10, 90)} == {(20,) * 4}


def observe(*paces):
    pace = StepTimes(None)
    for slot, steps in enumerate(paces):
        for seconds in steps:
            pace.observe(slot, Pulse(step_seconds=(seconds,)))
    return pace


@pytest.mark.parametrize(
    ("steps", "is_slow"),
    [
        ([1.0] * 40 + [4.0] * 3, True),
        ([1.3] * 40, True),
        ([1.0] * 40 + [2.0] * 10, False),
        ([4.0, 4.0, 1.0] * 20, False),
        ([1.1] * 40, False),
    ],
)
def test_slowness_must_be_great_or_lasting(steps, is_slow):
    assert observe([1.0] * 40, steps).slow_slots(20) == ({1} if is_slow else set())


def test_slowness_that_costs_nothing_or_strikes_all_is_nobodys():
    assert not observe([0.001] * 40, [0.004] * 40).slow_slots(20)
    assert not observe(*[[1.0] * 40 + [4.0] * 3] * 3).slow_slots(20)


@pytest.mark.parametrize(
    ("pulse", "silence", "expected"),
    [
        (Pulse("compute", 5, 1.3), 0, True),
        (Pulse("wait"), 1.5, True),
        (Pulse("compute", 5, 0.9), 1, False),
        (Pulse("compute", 5, 9, is_compiling=True), 9, False),
        (Pulse("save", 5, 9), 9, False),
        (Pulse("validate", 5, 9), 0, False),
    ],
)
def test_only_a_step_can_be_late(pulse, silence, expected):
    assert is_late([LastPulse(pulse, silence, 0)], 20, 0.5, 0.4) == expected


@each_host
@pytest.mark.parametrize("seed", range(3))
def test_a_joiner_follows_commits_at_every_step_and_nobody_waits_for_its_fetch(play, host, seed):
    job = play(
        host,
        f"sync_steps=1 replicas=3 steps=400 quiet_at=200 seed={seed}",
        *(f"crash at={at} slot=1" for at in (9, 30, 50)),
    )
    assert (
        job.events("followed")
        and len(job.events("fetched")) == 3
        and not job.events("sync_retried", replica=1)
    )
    idle = [commit["idle_seconds"] for commit in job.events("commit", replica=0)]
    assert max(after - before for before, after in itertools.pairwise(idle)) < 1
