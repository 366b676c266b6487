"""Data that passes from one replica to another. Every run is also held to rule 4, each sample once."""

import pytest

from torchtitan_monarch.ft.protocol.spans import Span

SHAPES = ["sync_steps=4 delay=1", "sync_steps=8 fragments=2 delay=2", "sync_steps=1"]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("data", ["", "shards=1", "shards=7", "indexed=true keeps_batch=true"])
def test_a_survivor_finishes_the_data_of_replicas_that_never_come_back(play, shape, data):
    lost = ["crash at=4 slot=1", "crash at=5 slot=2"] + ["crash at=4 slot=any phase=fetching"] * 2
    job = play(shape, data, "replicas=3 batches=90 max_restarts=0 quiet_at=300", *lost)
    lengths = [90 + 3 * shard for shard in range(job.world.rules.data_spec.num_shards)]
    assert job.result.exit_status == 0
    assert job.saved.done == tuple(Span(shard, 0, length) for shard, length in enumerate(lengths))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("replicas", [2, 3])
def test_a_bad_batch_is_skipped_after_two_crashes_whoever_is_assigned_it(play, shape, replicas):
    settings = f"replicas={replicas} indexed=true batches=200 max_skipped=1 quiet_at=300"
    job = play(shape, settings, "bad_batch slot=0 number=41")
    assert job.values("bad_batch", "shard", "batch") == [(0, 41)]
    assert len(job.events("replica_failed")) == 2
    # A shared step cannot be put off, so of two replicas both crash. The job goes on from the rescued copy.
    restored_steps = set(job.values("restored", "step"))
    assert restored_steps == ({0, 20} if (shape, replicas) == ("sync_steps=1", 2) else {0})
    assert job.result.exit_status == 0 and job.saved.commit.total_tokens == 199


def test_a_batch_that_crashes_two_slots_is_named_and_not_taken_for_a_bug_in_the_code(play):
    job = play("replicas=3 indexed=true save_steps=0 quiet_at=300", "bad_batch slot=0 number=41")
    assert len(set(job.values("replica_failed", "replica"))) == 2
    assert job.result.exit_status == 1 and "at 41 in shard 0" in job.result.detail
    assert job.saved.commit.step == max(job.values("commit", "step"))


@pytest.mark.parametrize("fault", ["stop at=5.2", "preempt at=5.2 slot=1 seconds=30"])
def test_a_replica_goes_only_after_a_sync_of_every_fragment(play, fault):
    job = play("sync_steps=12 fragments=3 delay=1", fault)
    steps = [commit["step"] for commit in job.commits_between(0, 7) if commit["replica"] == 1]
    assert steps[-1] == steps[-2] + 1 and steps[-2] % 4 == 0
