"""With the default settings, a script ends with its own fault-free weights through kills and a pause."""

import json

import everyday_loop
import own_trainer
import torch
from audit import audit_script
from jobs import fault
from safetensors.torch import load_file

FAULTS = [
    fault("kill", 1, everyday_loop.UNFREEZING_STEP),
    fault("pause", 1, 16),
    fault("kill", 0, 28, "reduce"),
]
CHAOS = {"enable": True, "outage_seconds": 3, "faults": FAULTS}


def assert_went_on_short_handed(job, per_pass):
    commits = audit_script(job, per_pass)
    assert len(job.events("fault_injected")) == len(FAULTS)
    assert any(len(commit) == 1 for commit in commits) and job.events("replica_rejoined")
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


def test_a_trainer_with_dropout_and_rows_of_uneven_length(new_job):
    arguments = json.dumps({"max_steps": 40, "adam_epsilon": 1e-3, "eval_strategy": "no", "is_paced": True})
    calm = new_job().launch(own_trainer.__file__, arguments).finish()
    struck = new_job(chaos=CHAOS).launch(own_trainer.__file__, arguments).finish()

    assert_went_on_short_handed(struck, per_pass=1)
    found, expected = (load_file(job.folder / "model/model.safetensors") for job in (struck, calm))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)
