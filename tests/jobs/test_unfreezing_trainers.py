"""Hugging Face's Trainer and TorchTitan's, with weights that are frozen and unfrozen in mid-run."""

import pytest
import torch
import unfreezing_trainer
from audit import audit, lineage
from checkpoint_files import read_tensors
from jobs import DILOCO, assert_same_weights, fault, read_weights
from safetensors.torch import load_file
from transformers import Trainer

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

RECIPE = {"module": "unfreezing_recipe", "config": "recipe"}
NEVER, HELD, ADDED, RETIRED = "attention_norm", "tok_embeddings", "feed_forward.w2", "attention.wo"


def test_a_trainers_callback_trains_as_it_does_without_us_through_a_heal(new_job, tmp_path):
    """Every row is the same, so the weights do not depend on how many replicas take a step."""
    kill = {"enable": True, "faults": [fault("kill", 1, unfreezing_trainer.LAST_CHANGE + 2)]}
    job = new_job(fault_tolerance={"min_replica_size": 2}, chaos=kill)
    job.launch(unfreezing_trainer.__file__)
    unfreezing_trainer.train(Trainer, tmp_path / "plain")
    job.finish()

    assert len(job.events("replica_failed")) == len(job.events("replica_rejoined")) == 1
    assert lineage(job.events())[-1].keys() == {0, 1} and not job.events("state_corrupt")
    ours, plain = (
        load_file(each / "model.safetensors") for each in (job.folder / "model", tmp_path / "plain")
    )
    torch.testing.assert_close(ours, plain, rtol=0, atol=1e-5)


@pytest.mark.main
def test_a_recipe_in_exact_mode_resumes_to_the_weights_of_plain_torchtitan(new_job):
    common = {"base": RECIPE, "training": {"steps": 12}, "checkpoint": {"enable": True, "interval": 8}}
    stock = new_job(**common, monarch={"enable": False}, fault_tolerance={"enable": False})
    stock.start_stock()
    chaos = {"enable": True, "faults": [fault("exception", 0, 10)]}
    ours = new_job(**common, fault_tolerance={"num_replicas": 1}, chaos=chaos).start()
    stock.finish(), ours.finish()

    assert [event["step"] for event in ours.events("restored")] == [0, 9]
    assert_same_weights(ours.checkpoint(12), stock.checkpoint(12))


def test_a_recipe_under_diloco_heals_and_syncs_what_it_has_unfrozen(new_job):
    job = new_job(
        base=RECIPE,
        training={"steps": 24},
        checkpoint={"enable": True, "interval": 4, "keep_latest_k": 0},
        fault_tolerance=DILOCO | {"min_replica_size": 2},
        chaos={"enable": True, "faults": [fault("kill", 1, 10)]},
    )
    commits = audit(job.start().finish())
    assert len(job.events("replica_failed")) == 1 and commits[-1].keys() == {0, 1}
    assert not job.events("state_corrupt") and not job.events("update_rejected")

    saved = sorted(event["step"] for event in job.events("checkpoint"))
    first, late, last = (read_weights(job.checkpoint(step)) for step in (saved[0], saved[-2], saved[-1]))
    stored = read_tensors(job.checkpoint(24))
    for name in last:
        assert torch.equal(first[name], last[name]) == (NEVER in name), name
        assert torch.equal(late[name], last[name]) == (NEVER in name or RETIRED in name), name
        if any(part in name for part in (NEVER, HELD, ADDED)):
            assert (f"outer.momentum.{name}" in stored) == (NEVER not in name), name
    assert all(any(part in name for name in last) for part in (NEVER, HELD, ADDED, RETIRED))
