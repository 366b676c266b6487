"""SmolLM2-135M from the Hub, through a SIGKILL, and back into transformers. It needs 12 GB of memory."""

import pytest
from audit import lineage
from hf_models import first_row_loss, tables_for
from jobs import CLI

pytestmark = [pytest.mark.lab, pytest.mark.timeout(1800)]

MODEL = "HuggingFaceTB/SmolLM2-135M"
TEXT = (
    "The ferry left the harbour an hour late, because the morning fog had not yet lifted from the strait. "
    "Most of the passengers stayed below with their coffee, but a few stood at the rail and watched the "
    "gulls, the green buoys, and the lighthouse that marked the end of the breakwater. "
) * 4
SEQ_LEN, STEPS = 32, 16


def test_it_starts_at_the_loss_of_transformers_and_ends_at_the_exports(new_job, tmp_path):
    job = new_job(
        **tables_for(tmp_path, MODEL, TEXT, SEQ_LEN, STEPS),
        optimizer={"param_groups": {"0": {"optimizer_kwargs": {"lr": 2e-5}}}},
        checkpoint={"enable": True},
        gates=[4],
    ).start()
    job.wait_for("commit", step=4, replica=1)
    job.signal_replica(1)
    job.open_gate(4)
    job.finish()
    assert job.events("replica_failed", replica=1) and job.events("replica_rejoined", replica=1)
    assert len(lineage(job.events())[-1]) == 2

    export = job.spawn([*CLI[:-1], "export", job.run_dir, tmp_path / "out"], HF_HUB_OFFLINE="1")
    assert export.wait() == 0, job.output
    ours = [job.events("step", step=1)[0]["loss"], job.events("validation", step=STEPS)[0]["loss"]]
    theirs = [first_row_loss(each, TEXT, SEQ_LEN) for each in (MODEL, tmp_path / "out")]
    print(f"first and last loss: {ours} here, and {theirs} in transformers")
    assert ours == pytest.approx(theirs, abs=1e-4)
    assert ours[1] < ours[0] - 0.1
