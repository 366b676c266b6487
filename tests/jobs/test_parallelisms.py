"""Replicas of two ranks heal after one rank is killed, in each sync mode and each parallelism."""

import pytest
from audit import audit
from jobs import DILOCO, SHORT_LOCAL_SGD_ROUNDS, SHORT_ROUNDS, assert_loss_fell, fault

FSDP = {"data_parallel_shard_degree": 2}
CASES = {
    "fsdp-local_sgd-tied": ("tiny_tied", FSDP, SHORT_LOCAL_SGD_ROUNDS, 2),
    "fsdp-per_step": ("two_layers", FSDP, {}, 2),
    "replicated-diloco": ("tiny", {"data_parallel_replicate_degree": 2}, DILOCO, 2),
    "tp-tied": ("tiny_tied", {"tensor_parallel_degree": 2}, {}, 1),
    "pp-per_step": (
        "two_layers",
        {"pipeline_parallel_degree": 2, "pipeline_parallel_microbatch_size": 2},
        {},
        1,
    ),
    "fsdp-diloco-ep-moe": (
        "tiny_moe",
        {**FSDP, "expert_parallel_degree": 2},
        SHORT_ROUNDS | {"num_fragments": 2},
        2,
    ),
}


# TorchTitan 0.4 splits a model in these ways only on a newer torch than the tests' own.
MARKS = {
    "tp-tied": pytest.mark.titan03,
    "pp-per_step": pytest.mark.titan03,
    "fsdp-diloco-ep-moe": pytest.mark.titan03,
}


@pytest.mark.parametrize("case", [pytest.param(name, marks=MARKS.get(name, ())) for name in CASES])
def test_kill_and_heal(new_job, case):
    recipe, parallelism, settings, dp_degree = CASES[case]
    job = new_job(
        base={"config": recipe},
        monarch={"procs_per_host": 2},
        parallelism=parallelism,
        fault_tolerance=settings,
        # Two steps of gradient accumulation.
        training={"steps": 24, "global_batch_size": 4 * dp_degree * 2 * 2},
        metrics={"log_freq": 4},
        validator={"enable": True, "freq": 12, "steps": 2},
        checkpoint={"enable": True, "interval": 20},
        # Faults take turns at the ranks, so the kill strikes rank 1.
        chaos={"enable": True, "faults": [fault("comm_abort", 1, 4, "reduce"), fault("kill", 0, 6)]},
    )
    job.start().finish()

    commits = audit(job, dp_degree=dp_degree)
    assert_loss_fell(job)
    assert [(event["replica"], event["cause"]) for event in job.events("replica_failed")] == [(0, "signal")]
    assert job.events("replica_rejoined", replica=0, donor=1)
    assert all(1 in commit for commit in commits)
    assert commits[-1].keys() == {0, 1} and commits[-1][0]["tokens"] > 0
    assert [event["step"] for event in job.events("checkpoint")] == [20, 24]
    first, second = job.events("validation", step=24)
    assert first["loss"] == pytest.approx(second["loss"], rel=1e-6), "validation must score global weights"
