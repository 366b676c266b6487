"""A stored run keeps its files in a folder where a new run would read more."""

import itertools

import pytest
import torch
from jobs import to_toml
from release2_runs import outcome, outcome_file, prepare_resume, put_text_beside_a_linked_folder


@pytest.mark.titan03
def test_it_keeps_them_through_a_checkpoint_a_second_resume_and_a_heal(new_job):
    expected = torch.load(outcome_file("diloco_text", "resumed"), weights_only=True)
    job = prepare_resume(new_job(), "diloco_text")
    put_text_beside_a_linked_folder(job)
    num_stored = len(job.events("commit"))

    job.start("--dataloader.dataset_path=corpus").finish()
    assert outcome(job)["data"] == expected["data"]

    fault = {"kind": "kill", "replica": 1, "step": 54, "phase": "compute"}
    chaos = to_toml({"enable": True, "faults": [fault]})
    job.config.write_text(f"chaos = {chaos}\n{job.config.read_text()}")
    job.start("--dataloader.dataset_path=corpus", "--training.steps=64").finish()

    assert job.events("restored")[-1]["step"] == 48
    assert job.events("replica_rejoined", replica=1)
    assert job.output.count("link/bad.jsonl (this run keeps the files that it began with)") == 2
    assert not [event for event in job.events("config_changed") if event["key"].startswith("dataloader._")]
    ranges = {tuple(each) for commit in job.events("commit")[num_stored:] for each in commit["data"]}
    for _, of_shard in itertools.groupby(sorted(ranges), key=lambda each: each[0]):
        assert all(earlier[2] == later[1] for earlier, later in itertools.pairwise(of_shard))
