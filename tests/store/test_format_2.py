"""`format2/step-12` is what commit 1b83278 saved of the `per_step` run of tests/jobs/release1."""

import shutil
from pathlib import Path

import torch
from release1_runs import final_weights, prepare, weights_file


def test_it_resumes_to_the_same_weights_also_when_tokens_bound_the_job_in_place_of_steps(new_job):
    job = prepare(new_job(), "per_step")
    shutil.copytree(Path(__file__).parent / "format2", job.run_dir / "checkpoint")
    job.start("--training.steps=5", f"--fault_tolerance.max_tokens={24 * 2 * 2 * 32}").finish()

    assert [event["step"] for event in job.events("restored")] == [12, 12]
    assert [event["data"] for event in job.events("commit", replica=1)] == [
        [[1, n, n + 1]] for n in range(12, 24)
    ]
    expected = torch.load(weights_file("per_step"), weights_only=True)
    torch.testing.assert_close(final_weights(job), expected, rtol=0, atol=1e-5)
