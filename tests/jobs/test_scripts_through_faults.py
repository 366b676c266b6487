"""With the default settings, a script ends with its own fault-free weights through kills and a pause."""

import json

import everyday_loop
import growing_loop
import hanging_loop
import own_trainer
import torch
from audit import audit_script
from jobs import fault
from operating import command, wait_for_work
from safetensors.torch import load_file

from torchtitan_monarch.errors import EXIT_STOPPED

FAULTS = [
    fault("kill", 1, everyday_loop.UNFREEZING_STEP),
    fault("pause", 1, 16),
    fault("kill", 0, 28, "reduce"),
]
CHAOS = {"enable": True, "outage_seconds": 3, "faults": FAULTS}


def assert_went_on_short_handed(job, per_pass):
    commits = audit_script(job, per_pass)
    assert len(job.events("fault_injected")) == len(FAULTS)
    assert len({len(commit) for commit in commits}) > 1 and job.events("replica_rejoined")
    assert not job.events("state_corrupt") and not job.events("update_rejected")


def test_a_loop_with_random_numbers_batch_norm_and_a_scaler(new_job):
    """The fault-free job has neither the scaler nor a loader's worker, which must change nothing either."""
    calm = new_job().launch(everyday_loop.__file__).finish()
    struck = new_job(chaos=CHAOS).launch(everyday_loop.__file__, "--scaled", "--workers=1").finish()

    assert_went_on_short_handed(struck, everyday_loop.BATCH_SIZE)
    found, expected = (torch.load(job.folder / "weights.pt") for job in (struck, calm))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)
    assert expected["1.2.num_batches_tracked"] == everyday_loop.STEPS * everyday_loop.ACCUMULATION
    assert max(event["loss"] for event in struck.events("step")) < 100, "the log has the scaled loss"


def test_a_hang_after_the_optimizer_is_a_stall_and_a_resume_keeps_the_counters(new_job):
    job = new_job(
        fault_tolerance={"collective_timeout_seconds": 4, "hang_timeout_seconds": 6},
        checkpoint={"enable": True, "interval": 1000},
    )
    job.launch(hanging_loop.__file__, 6).finish()
    stalls = job.events("replica_excused", replica=1)
    assert any(f"step {hanging_loop.HANGING_STEP} has not finished" in each["detail"] for each in stalls)

    job.launch(hanging_loop.__file__, 8, flags=["--fault_tolerance.num_replicas=1"]).finish()
    assert job.events("restored", step=6)
    assert torch.load(job.folder / "weights.pt")["1.num_batches_tracked"] == 8


def test_a_trainer_with_dropout_and_rows_of_uneven_length(new_job):
    """Two survivors share the three batches of the replica that is away, or the two that end an epoch."""
    three = {"num_replicas": 3}
    arguments = json.dumps({"max_steps": 40, "adam_epsilon": 1e-3, "eval_strategy": "no", "is_paced": True})
    calm = new_job(fault_tolerance=three).launch(own_trainer.__file__, arguments).finish()
    struck = new_job(fault_tolerance=three, chaos=CHAOS).launch(own_trainer.__file__, arguments).finish()

    assert_went_on_short_handed(struck, per_pass=1)
    assert any(event["cut_data"] for event in struck.events("commit"))
    found, expected = (load_file(job.folder / "model/model.safetensors") for job in (struck, calm))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)


def test_a_loop_with_sparse_gradients_and_noise_grows_from_one_replica(new_job):
    job = new_job(fault_tolerance={"num_replicas": 1}).launch(growing_loop.__file__)
    wait_for_work(job, [0])
    command(job, "scale", 3)
    whole = job.wait_for("commit", lambda commit: commit["participants"] == [0, 1, 2])
    job.wait_for("commit", lambda commit: commit["step"] > whole["step"] + 3)
    command(job, "stop")
    job.finish(EXIT_STOPPED)

    assert any(commit[1]["tokens"] for commit in audit_script(job, growing_loop.BATCH_SIZE) if 1 in commit)
    assert not job.events("state_corrupt") and not job.events("replica_failed")
    assert any("shared by 2 replica(s) at most" in note["detail"] for note in job.events("note"))
