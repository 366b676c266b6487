"""Real jobs whose checkpoints meet other people's files, rollbacks, new configs and bad storage."""

import json
import os
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
from audit import audit
from checkpoint_files import contents_of, flip_a_bit, read_tensors, write_plain
from jobs import SHORT_ROUNDS

RECIPE = {"module": "checkpoint_recipe", "config": "tiny"}
ALONE = {"num_replicas": 1}


def arm(job, *faults):
    job.run_dir.mkdir(exist_ok=True)
    for fault in faults:
        (job.run_dir / fault).touch()


def notes_of(job):
    """Every start with DiLoCo has one that names its outer rule."""
    return [event["detail"] for event in job.events("note") if not event["detail"].startswith("DiLoCo")]


def steps_of(job, event, **fields):
    return [each["step"] for each in job.events(event, **fields)]


def test_saves_survive_their_faults_and_spare_what_others_wrote(new_job):
    job = new_job(
        base=RECIPE | {"config": "one_kv_head"},
        fault_tolerance=ALONE | SHORT_ROUNDS,  # The stop must come at the step that is poisoned.
        gates=[4],
        training={"steps": 28},
        checkpoint={
            "interval": 4,
            "keep_latest_k": 2,
            "last_save_model_only": True,
            "export_dtype": "bfloat16",
        },
    )
    export = job.run_dir / "checkpoint" / "export"
    theirs = [write_plain(path) for path in (job.checkpoint(4), job.checkpoint(8), export / "step-28")]
    before = contents_of(*theirs)

    # With checkpoints off a stop still saves. Its optimizer is not finite, and is saved cleared.
    arm(job, "poison-8")
    job.start().stop_at_gate(4)
    (saved,) = job.events("checkpoint")
    assert Path(saved["path"]).name == "step-8-ft"
    assert all(tensor.isfinite().all() for tensor in read_tensors(saved["path"]).values())

    arm(job, "fail-to-stage-12", "poison-24", "die-in-export")
    job.start("--checkpoint.enable").finish()
    failures = {event["step"]: event["detail"] for event in job.events("checkpoint_failed")}
    assert list(failures) == [12, 24] and "no room" in failures[12] and "not finite" in failures[24]
    assert [event["cause"] for event in job.events("replica_failed")] == ["signal"]
    assert steps_of(job, "restored") == [0, 8, 28]
    (exported,) = job.events("exported", step=28)
    assert {tensor.dtype for tensor in read_tensors(exported["path"]).values()} == {torch.bfloat16}
    assert sorted(os.listdir(export)) == ["step-28", "step-28-ft"]
    assert sorted(os.listdir(export.parent)) == [
        ".lineage",
        "export",
        "step-20",
        "step-28",
        "step-4",
        "step-8",
    ]
    assert contents_of(*theirs) == before
    audit(job)


def test_a_rollback_happens_once_and_a_resume_takes_its_config(new_job):
    job = new_job(
        base=RECIPE,
        gates=[16],
        training={"steps": 24},
        lr_scheduler={"warmup_steps": 2},
        checkpoint={"enable": True, "interval": 4, "keep_latest_k": 0},
    )
    arm(job, "gate-16")
    job.start().finish()
    abandoned = contents_of(job.checkpoint(24))

    (job.run_dir / "gate-16").unlink()
    decay = "--optimizer.param_groups.0.optimizer_kwargs.weight_decay=0.03"
    flags = ["--checkpoint.load_step=12", "--checkpoint.keep_latest_k=2", decay]
    job.start(*flags)
    job.wait_for("commit", step=16, epoch=job.events("commit")[0]["epoch"] + 1)
    stopped_at = job.stop_at_gate(16).events("job_finished")[-1]["step"]
    aside = {Path(event["path"]).name: Path(event["path"]) for event in job.events("checkpoint_set_aside")}
    assert sorted(aside) == ["step-16", "step-20", "step-24"] and not job.checkpoint(12).exists()
    assert sorted(contents_of(aside["step-24"]).values()) == sorted(abandoned.values())
    assert [(job.run_dir / f"weight-decay-{slot}").read_text() for slot in (0, 1)] == ["0.03"] * 2
    changes = [
        (event["key"].split(".")[-1], event["old"], event["new"]) for event in job.events("config_changed")
    ]
    assert changes == [("keep_latest_k", "0", "2"), ("weight_decay", "0.1", "0.03")]
    assert not notes_of(job)

    job.start(*flags, "--training.steps=44").finish()
    assert steps_of(job, "job_started") == [0, 12, stopped_at]
    assert steps_of(job, "restored") == [0, 0, 12, 12, stopped_at, stopped_at]
    jump, rollback = notes_of(job)
    assert "learning rate jumps" in jump and "made already" in rollback
    audit(job)

    for step in (40, 44):
        flip_a_bit(job.checkpoint(step))
    job.start(*flags).finish(2)
    assert "fails its checksum" in job.output and "choose another dump_folder" in job.output
    assert len(job.events("restored")) == 6 and job.checkpoint(44).is_dir()


def test_a_stuck_replica_is_rescued_and_its_state_moves_to_other_ranks(new_job):
    rounds = ALONE | SHORT_ROUNDS  # The rescue must leave out step 9, which no commit has.
    job = new_job(base=RECIPE, fault_tolerance=rounds, monarch={"procs_per_host": 2}, training={"steps": 12})
    arm(job, "hang-10", "poison-9")
    job.start()
    while not (job.run_dir / "is-hanging").exists():
        assert job.process.poll() is None, job.output
        time.sleep(0.05)
    job.process.send_signal(signal.SIGTERM)
    job.wait_for("stop_requested")
    job.process.send_signal(signal.SIGTERM)
    job.finish(75)
    assert steps_of(job, "checkpoint", is_rescue=True) == [8]
    assert json.loads((job.checkpoint(8) / "manifest.json").read_text())["form"] == "blocks"

    (job.run_dir / "hang-10").unlink()
    job.start().finish()
    assert job.events("restored", step=8)[0]["digest"] == job.events("commit", step=8)[0]["digest"]
    assert not job.events("update_rejected")
    audit(job, dp_degree=2)
    expected = read_tensors(job.checkpoint(12))
    assert all(tensor.any() for key, tensor in expected.items() if key.startswith("outer.momentum."))
    assert {"outer.momentum.norm.weight", "optimizer.state.norm.weight.exp_avg"} < expected.keys()

    # A job that is finished already saves what it has loaded, in its own layout.
    job.start("--monarch.procs_per_host=1").finish()
    assert json.loads((job.checkpoint(12) / "manifest.json").read_text())["layout"]["num_ranks"] == 1
    torch.testing.assert_close(read_tensors(job.checkpoint(12)), expected, rtol=0, atol=0)
    assert "data starts again" in notes_of(job)[0]


@pytest.mark.titan03  # TorchTitan 0.4 splits a model's layers only on a newer torch than the tests' own.
def test_two_ranks_that_split_the_model_go_on_in_the_data_of_one_rank(new_job):
    job = new_job(base=RECIPE, fault_tolerance=ALONE, training={"steps": 12}, checkpoint={"enable": True})
    expected = read_tensors(job.start().finish().checkpoint(12))
    other = new_job(
        fault_tolerance=ALONE,
        monarch={"procs_per_host": 2},
        parallelism={"tensor_parallel_degree": 2},
        training={"steps": 12},
        checkpoint={"enable": True, "initial_load_path": str(job.checkpoint(12))},
    )
    other.start().finish()
    assert steps_of(other, "job_started") == [12] and not notes_of(other)
    torch.testing.assert_close(read_tensors(other.checkpoint(12)), expected, rtol=0, atol=0)


def test_a_stalled_folder_costs_a_warning_and_the_fallback_takes_the_last_save(new_job):
    job = new_job(
        fault_tolerance=ALONE | {"fallback_checkpoint_folder": "spare"},
        gates=[20, 60],
        training={"steps": 100},
        checkpoint={"enable": True, "interval": 40},
    ).start()
    job.wait_for("commit", step=20)
    job.checkpoint(1).mkdir(parents=True)
    os.mkfifo(job.checkpoint(1) / "manifest.json")
    job.open_gate(20)
    stopped_at = job.stop_at_gate(60).events("job_finished")[0]["step"]

    paths = [Path(event["path"]) for event in job.events("checkpoint")]
    assert [(path.parents[1].name, path.name) for path in paths] == [
        ("spare", "step-40"),
        ("spare", f"step-{stopped_at}"),
    ]
    assert any("no progress" in event["detail"] for event in job.events("warning"))
    assert not job.events("replica_failed")

    shutil.rmtree(job.checkpoint(1))
    job.start().finish()
    assert steps_of(job, "job_started") == steps_of(job, "restored") == [0, stopped_at]
    assert job.checkpoint(100).is_dir() and not list(job.checkpoint(100).parent.glob(".partial*"))
    audit(job)


def test_a_plain_run_is_taken_over_and_a_raised_error_is_rescued_in_the_ordinary_form(new_job):
    job = new_job(base=RECIPE, fault_tolerance=ALONE, checkpoint={"enable": True, "keep_latest_k": 2})
    job.start("--monarch.no-enable", "--fault_tolerance.no-enable", "--training.steps=4").finish()
    before = contents_of(job.checkpoint(4))

    decay = "--optimizer.param_groups.0.optimizer_kwargs.weight_decay=0.03"
    job.start(decay, "--crashing_slot=0", "--crash_step=7").finish(1)
    assert steps_of(job, "job_started") == [4] and steps_of(job, "restored") == [4, 6]
    assert (job.run_dir / "weight-decay-0").read_text() == "0.03"
    assert steps_of(job, "checkpoint", is_rescue=True) == [6]
    assert "norm.weight" in read_tensors(job.checkpoint(6))
    assert contents_of(job.checkpoint(4)) == before
