import json

from torchtitan_monarch.recipes.dataloader import CHECKED_CHARS


def test_a_job_skips_one_bad_line_saves_at_the_next_and_resumes_once_both_are_mended(new_job, tmp_path):
    # A document is one step. The fifth is held out, and so long that the check at the start ends with it.
    lines = [json.dumps({"text": f"{number:03}".ljust(127, ".")}) + "\n" for number in range(80)]
    lines[4] = json.dumps({"text": "." * CHECKED_CHARS}) + "\n"
    path = tmp_path / "data" / "a.jsonl"
    path.parent.mkdir()
    path.write_text("".join([*lines[:7], "{oops\n", *lines[8:36], '{"text": "cut\n', *lines[37:]]))
    (path.parent / "README.md").write_text("About the data")
    job = new_job(
        training={"steps": 20},
        dataloader={"dataset_path": str(path.parent), "split": "train", "holdout_every": 5},
        fault_tolerance={"max_skipped_batches": 1},
        checkpoint={"enable": True, "interval": 1000},
    )

    job.start().finish(1)
    assert job.output.count("leaves out README.md") == 1
    assert {event["detail"].split(":")[0] for event in job.events("line_skipped")} == {f"{path}, line 8"}
    assert f"{path}, line 37: this is not JSON" in job.events("job_finished")[0]["detail"]
    last = job.events("commit")[-1]["step"]
    assert last >= 8 and job.checkpoint(last).is_dir()
    assert len(job.events("replica_started")) == 2

    path.write_text("".join(lines))
    job.start().finish()
    assert job.events("restored")[-1]["step"] == last
    assert job.events("commit")[-1]["step"] == 20
