"""`validator.steps = -1` scores all held-out data, however it falls among the ranks and the replicas."""

import json

import pytest


def test_ranks_with_unequal_held_out_data(new_job, tmp_path):
    def loss(*lengths, num_replicas=1):
        """Rank 0 gets a text of the first length, and rank 1 of the second. A batch is 128 bytes."""
        text = " ".join(map(str, range(300)))
        held_out = tmp_path / "held_out.jsonl"
        held_out.write_text("\n".join(json.dumps({"text": text[:length]}) for length in lengths))
        job = new_job(
            monarch={"procs_per_host": 2, "max_restarts": 0},
            fault_tolerance={"num_replicas": num_replicas},
            training={"steps": 4},
            # With a rate of 0, jobs of any size score the same weights.
            optimizer={"param_groups": {"0": {"optimizer_kwargs": {"lr": 0.0}}}},
            validator={"enable": True, "freq": 4, "steps": -1, "dataloader": {"dataset_path": str(held_out)}},
        )
        job.start().finish()
        assert not job.events("replica_failed")
        return job.events("validation", step=4)[0]["loss"]

    # A rank with no whole batch changes nothing, and one with fewer batches counts for those.
    whole = loss(700, 700)
    assert loss(20, 700, num_replicas=2) == pytest.approx(whole, rel=1e-5)
    assert loss(700, 200) != pytest.approx(whole, rel=1e-5)
