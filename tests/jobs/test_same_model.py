"""In exact mode a job ends with its fault-free weights, to rounding, whoever was present at each step."""

import json
import random
from collections import Counter

import pytest
from audit import lineage
from jobs import assert_same_weights, fault

STEPS = 16
SAVED = {"enable": True, "interval": 1000}


def write_text(folder):
    """The documents have any length up to two rows, so their starts fall anywhere in a packed batch."""
    r = random.Random(0)
    texts = (" ".join(str(r.randrange(100)) for _ in range(r.randint(1, 20))) for _ in range(2000))
    (folder / "text.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def new_sharing_job(new_job, config, training=(), **tables):
    base = {"module": "sharing_recipe", "config": config}
    job = new_job(base=base, training={"steps": STEPS, **dict(training)}, checkpoint=SAVED, **tables)
    write_text(job.folder)
    return job


def test_a_stream_gives_plain_torchtitans_weights_through_kills_and_a_pause(new_job):
    off = {"monarch": {"enable": False}, "fault_tolerance": {"enable": False}}
    plain = new_sharing_job(new_job, "packed", **off, parallelism={"data_parallel_replicate_degree": 3})
    plain.start_stock(num_ranks=3).finish()
    faults = [fault("kill", 1, 3), fault("pause", 2, 7), fault("kill", 0, 10, "reduce")]
    chaos = {"enable": True, "faults": faults, "outage_seconds": 1}
    job = new_sharing_job(new_job, "packed", fault_tolerance={"num_replicas": 3}, chaos=chaos)
    job.start().finish()

    assert Counter(event["kind"] for event in job.events("fault_injected")) == {"kill": 2, "pause": 1}
    commits = lineage(job.events())
    cut_shards = {span[0] for commit in commits for event in commit.values() for span in event["cut_data"]}
    assert {0, 1} <= cut_shards and not job.events("batch_shrunk")
    assert_same_weights(job.checkpoint(STEPS), plain.checkpoint(STEPS), tolerance=1e-4)


@pytest.mark.main
def test_random_numbers_follow_the_data_through_a_kill_and_at_another_size(new_job):
    training = {"global_batch_size": 12}
    alone = new_sharing_job(new_job, "noisy", training, fault_tolerance={"num_replicas": 1}).start().finish()
    job = new_sharing_job(new_job, "noisy", training, chaos={"enable": True, "faults": [fault("kill", 0, 5)]})
    job.start().finish()

    assert len(job.events("replica_failed")) == 1
    assert not any(event["cut_data"] for event in job.events("commit"))
    assert_same_weights(job.checkpoint(STEPS), alone.checkpoint(STEPS), tolerance=1e-4)
