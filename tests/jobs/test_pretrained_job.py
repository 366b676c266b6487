"""Real jobs that start from a Hugging Face model, and end as one."""

import shutil

import hf_models
import pytest
from audit import lineage
from hf_models import TEXT, first_row_loss, tables_for
from jobs import SHORT_ROUNDS, fault

from torchtitan_monarch.cli import export

SEQ_LEN, STEPS = 32, 24


@pytest.mark.main
def test_it_starts_at_the_models_loss_and_heals_and_is_exported_at_its_own(new_job, tmp_path):
    model = hf_models.make(tmp_path / "model", "qwen3", tie_word_embeddings=True, num_hidden_layers=1)
    first_loss = first_row_loss(model, TEXT, SEQ_LEN)
    job = new_job(
        **tables_for(tmp_path, model, TEXT, SEQ_LEN, STEPS),
        checkpoint={"enable": True, "interval": 4, "keep_latest_k": 0},
        chaos={"enable": True, "faults": [fault("kill", 1, 10)]},
        fault_tolerance=SHORT_ROUNDS,  # The first validation must come before the first commit.
        gates=[8],
    ).start()
    job.wait_for("checkpoint", step=4)
    assert export.main(str(job.run_dir), str(tmp_path / "out"), 4) == 0
    assert first_loss - first_row_loss(tmp_path / "out", TEXT, SEQ_LEN) > 0.1
    shutil.rmtree(model)  # The replacement must get by with what the run folder has.
    job.open_gate(8)
    job.finish()

    # The first validation scores the outer state, since nothing is committed yet.
    for event in job.events("step", step=1) + job.events("validation", step=1):
        assert event["loss"] == pytest.approx(first_loss, abs=1e-5)
    assert job.events("validation", step=1) and job.events("replica_rejoined", replica=1)
    assert len(lineage(job.events())[-1]) == 2
    assert export.main(str(job.run_dir), str(tmp_path / "out")) == 0
    last_loss = job.events("validation", step=STEPS)[0]["loss"]
    assert first_row_loss(tmp_path / "out", TEXT, SEQ_LEN) == pytest.approx(last_loss, abs=1e-5)

    job.start(
        f"--training.steps={STEPS + 1}", "--fault_tolerance.num_replicas=1", "--chaos.no-enable"
    ).finish()
    assert job.events("restored")[-1]["digest"] == job.events("commit", step=STEPS)[0]["digest"]


def test_without_fault_tolerance_it_starts_from_the_model_too(new_job, tmp_path):
    model = hf_models.make(tmp_path / "model", num_hidden_layers=1)
    tables = tables_for(tmp_path, model, TEXT, SEQ_LEN, 1)
    job = new_job(**tables, monarch={"enable": False}, fault_tolerance={"enable": False}).start().finish()
    assert f"{first_row_loss(model, TEXT, SEQ_LEN):.4f}"[:-1] in job.output
