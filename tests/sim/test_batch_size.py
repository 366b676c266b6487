"""When exact mode's batch shrinks, and when a slow replica's rows are shared."""

from collections import Counter

import pytest

EXACT = "sync_steps=1 step_seconds=0.5 replicas=3 parts=4"


def batch_sizes(job):
    """Return the number of batches in each step that has a commit event from all its senders."""
    sizes, reports = Counter(), Counter()
    for commit in job.events("commit"):
        sizes[commit["step"]] += sum(end - start for _, start, end in commit["data"])
        reports[commit["step"]] += (commit["replica"] in commit["senders"]) / len(commit["senders"])
    return {step: size for step, size in sizes.items() if reports[step] > 0.99}


@pytest.mark.parametrize("host", ["controller", "torchrun"])
def test_the_batch_shrinks_during_a_long_absence_and_the_job_says_when(play, host):
    job = play(EXACT, f"host={host} shrink_seconds=20 quiet_at=70", "cut at=10 slot=1 peer=world seconds=55")
    [(shrunk_after, percent)] = job.values("batch_shrunk", "step", "percent")
    [restored_after] = job.values("batch_restored", "step")
    assert percent == 67
    for step, size in batch_sizes(job).items():
        assert size == (2 if shrunk_after < step <= restored_after else 3)


@pytest.mark.parametrize(
    "lines",
    [
        ["shrink_seconds=20", "cut at=10 slot=1 peer=world seconds=12"],
        ["shrink_seconds=5 keeps_batch=true", "cut at=10 slot=1 peer=world seconds=40"],
        ["shrink_seconds=5", "scale at=10 number=1"],
    ],
    ids=["a short absence", "no bound", "scale"],
)
def test_the_batch_stays(play, lines):
    job = play(EXACT, "quiet_at=55", *lines)
    assert min(len(commit["senders"]) for commit in job.events("commit")) < 3
    assert set(batch_sizes(job).values()) == {3} and not job.events("batch_shrunk")


def test_a_slow_replica_gives_up_rows_and_the_batch_stays(play):
    job = play(EXACT, "quiet_at=160", "slow at=5 slot=2 seconds=150")
    assert any(detail.startswith("Replica 2 runs at 25%") for detail in job.values("note", "detail"))
    assert set(batch_sizes(job).values()) == {3}
