"""With no faults, the plugin changes no result of TorchTitan's own trainer."""

import pytest
from audit import audit
from jobs import assert_same_weights

OFF = {"monarch": {"enable": False}, "fault_tolerance": {"enable": False}}
SHARDED = {"config": "sharded"}
SAVED = {"enable": True, "interval": 1000}


@pytest.mark.main
def test_one_replica_matches_bit_for_bit_and_torchtitan_reads_our_checkpoint(new_job):
    common = {"base": SHARDED, "training": {"steps": 20}, "checkpoint": SAVED}
    stock = new_job(**common, **OFF).start_stock().finish()
    off = new_job(**common, **OFF).start().finish()
    assert not off.events()
    assert_same_weights(off.checkpoint(20), stock.checkpoint(20))

    per_step = {"num_replicas": 1, "semi_sync_method": "none"}
    ours = new_job(
        base=SHARDED, training={"steps": 20}, checkpoint={**SAVED, "interval": 10}, fault_tolerance=per_step
    )
    ours.start().finish()
    assert_same_weights(ours.checkpoint(20), stock.checkpoint(20))

    # The stock trainer takes over from our checkpoint: model, optimizer, schedule and data.
    halfway = {**SAVED, "initial_load_path": str(ours.checkpoint(10))}
    resumed = new_job(base=SHARDED, training={"steps": 20}, checkpoint=halfway, **OFF).start_stock().finish()
    assert "Training starts at step 11" in resumed.output
    assert_same_weights(resumed.checkpoint(20), stock.checkpoint(20))


def test_per_step_sync_follows_data_parallel_training_and_resumes_bit_for_bit(new_job):
    common = {"base": SHARDED, "training": {"steps": 30}, "checkpoint": SAVED}
    # Replicated, because a sharded model draws other initial weights from the same seed.
    stock = new_job(**common, **OFF, parallelism={"data_parallel_replicate_degree": 2})
    stock.start_stock(num_ranks=2).finish()
    per_step = {"semi_sync_method": "none"}
    ours = new_job(**common, fault_tolerance=per_step).start().finish()
    audit(ours)
    assert_same_weights(ours.checkpoint(30), stock.checkpoint(30), tolerance=1e-4)

    interrupted = new_job(**common, fault_tolerance=per_step, gates=[10]).start().stop_at_gate(10)
    interrupted.start().finish()
    assert 10 <= interrupted.events("restored")[-1]["step"] < 30
    audit(interrupted)
    assert_same_weights(interrupted.checkpoint(30), ours.checkpoint(30))
