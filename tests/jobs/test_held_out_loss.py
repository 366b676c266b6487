"""The default must give plain TorchTitan's held-out loss, and DiLoCo's options must keep DiLoCo's."""

import re
import signal

import pytest
from audit import audit

STEPS = 300
# Short sequences, a large batch and a low rate. With the recipe's own, rounding alone moves the loss by 0.5%.
CALM = {
    "training": {"steps": STEPS, "local_batch_size": 32, "seq_len": 8},
    "optimizer": {"param_groups": {"0": {"optimizer_kwargs": {"lr": 1e-3}}}},
}
PLAIN = {"outer_lr": 0.7, "sync_steps": 10, "sync_delay_steps": 0, "delta_dtype": "float32"}
STREAMING = PLAIN | {"sync_delay_steps": 1, "delta_dtype": "int8", "num_fragments": 2}


def test_two_replicas_with_every_default_end_at_the_loss_of_plain_torchtitan(new_job):
    steps = 100
    common = {"training": {"steps": steps}, "validator": {"enable": True, "freq": steps, "steps": 16}}
    off = {"monarch": {"enable": False}, "fault_tolerance": {"enable": False}}
    plain = new_job(**common, **off, parallelism={"data_parallel_replicate_degree": 2})
    plain.start_stock(num_ranks=2).finish()
    ours = new_job(**common).start().finish()

    expected = float(re.findall(rf"validate step: +{steps}\D.*?loss: +([\d.]+)", plain.output)[0])
    assert expected < ours.events("step", step=1)[0]["loss"] - 2
    assert ours.events("validation", step=steps)[0]["loss"] == pytest.approx(expected, rel=0.003)


def test_streaming_compression_and_a_resume_of_several_replicas(new_job):
    def start(settings, **tables):
        return new_job(
            validator={"enable": True, "freq": STEPS, "steps": 64},
            fault_tolerance=settings,
            **CALM,
            **tables,
        ).start()

    def loss(job):
        audit(job)
        return job.events("validation", step=STEPS)[0]["loss"]

    plain = loss(start(PLAIN).finish())
    assert loss(start(STREAMING).finish()) == pytest.approx(plain, rel=0.01)

    job = start(PLAIN, gates=[150]).stop_at_gate(150, signal.SIGUSR1).start().finish()
    step = job.events("job_finished", status="stopped")[0]["step"]
    saved = job.events("commit", step=step)[0]["digest"]
    assert [event["digest"] for event in job.events("restored", step=step)] == [saved] * 2
    assert loss(job) == pytest.approx(plain, rel=0.01)
