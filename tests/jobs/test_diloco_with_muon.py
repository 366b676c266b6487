"""DiLoCo's default rule, with TorchTitan's Muon for the inner optimizer."""

import pytest
from audit import lineage
from jobs import assert_loss_fell, fault


@pytest.mark.titan04
def test_it_heals_and_resumes(new_job):
    job = new_job(
        base={"module": "parity_experts", "config": "kimi"},
        training={"steps": 40},
        validator={"enable": False},
        fault_tolerance={"sync_steps": 4, "sync_delay_steps": 1},
        chaos={"enable": True, "faults": [fault("kill", 1, 4, "reduce")]},
        gates=[32],
    )
    job.start().stop_at_gate(32)
    (rejoined,) = job.events("replica_rejoined")
    assert rejoined["bytes"] > 0 and job.events("step", replica=1, attempt=rejoined["attempt"])
    step = job.events("job_finished", status="stopped")[0]["step"]
    assert b".momentum_buffer" in (job.checkpoint(step) / ".metadata").read_bytes()

    job.start("--chaos.no-enable").finish()
    saved = job.events("commit", step=step)[0]["digest"]
    assert [event["digest"] for event in job.events("restored", step=step)] == [saved] * 2
    assert not job.events("state_corrupt") and not job.events("update_rejected")
    assert lineage(job.events())[-1].keys() == {0, 1}
    assert_loss_fell(job)
