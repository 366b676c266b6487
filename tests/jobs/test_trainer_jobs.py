"""Real jobs of the two examples and of a user's own Trainer."""

import ast
import json
from pathlib import Path

import own_trainer
import pytest
import sft_script
import torch
from audit import audit_script, committed_steps
from jobs import DILOCO, fault
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, Trainer
from trl import SFTTrainer

from torchtitan_monarch.cli import export
from torchtitan_monarch.ft.protocol import spans

EXAMPLES = Path(__file__).parents[2] / "examples"
# A tiny model would finish before a replacement was up, so the survivor is told to wait for it.
BOTH = {"min_replica_size": 2}


def kill_and_heal(job, after_step):
    job.wait_for("commit", lambda event: event["step"] >= after_step, replica=1)
    job.signal_replica(1)
    job.finish()
    [failure] = job.events("replica_failed")
    healed = job.events("replica_rejoined", replica=1, attempt=1)[0]
    assert failure["replica"] == 1 and healed["donor"] == 0 and not job.events("job_restarted")
    assert not job.events("state_corrupt") and not job.events("update_rejected")
    assert any(event["tokens"] for event in job.events("commit", replica=1, attempt=1))
    return healed["step"]


def trained_on(commits):
    done = [spans.Span(*span) for commit in commits for event in commit.values() for span in event["data"]]
    return [tuple(span) for span in spans.joined(sorted(done))]


def assert_all_trained_on(commits, num_steps):
    """Each step takes one number. Only what a killed replica had no time to report may be missing."""
    done = trained_on(commits)
    reported = sum(event["steps"] for commit in commits for event in commit.values())
    assert committed_steps(commits).total() == num_steps
    assert sum(end - start for _, start, end in done) == reported and done[-1][2] == num_steps


def logs_of(job, replica, attempt):
    [path] = job.run_dir.glob(f"logs/*/replica-{replica}-attempt-{attempt}.log")
    lines = [ast.literal_eval(line) for line in path.read_text().splitlines() if line.startswith("{'loss'")]
    return [{key: float(value) for key, value in line.items()} for line in lines]


def weights_in(folder):
    return load_file(folder / "model.safetensors")


def diary_in(folder):
    return [json.loads(line) for line in (folder / "diary.jsonl").read_text().splitlines()]


def test_the_trainer_example_heals_under_diloco_and_is_exported(new_job):
    job = new_job(fault_tolerance=DILOCO | BOTH, metrics={"log_freq": 1})
    job.launch(EXAMPLES / "hf_trainer.py", "--epochs", "1", "--output_dir", "model")
    kill_and_heal(job, after_step=8)

    assert_all_trained_on(audit_script(job, per_pass=1), 125)
    # The Trainer's own log averages the steps that the new process took, and not those that it jumped.
    logged, steps = logs_of(job, 1, 1)[0], job.events("step", replica=1, attempt=1)
    losses = [event["loss"] for event in steps if event["step"] <= -(-steps[0]["step"] // 10) * 10]
    assert logged["loss"] == pytest.approx(sum(losses) / len(losses), rel=1e-3)
    [validation] = job.events("validation")
    assert validation["step"] == job.events("job_finished")[0]["step"]
    assert validation["loss"] < job.events("step")[0]["loss"] - 1

    assert not list(job.folder.glob("model/checkpoint-*"))
    assert export.main(str(job.run_dir), str(job.folder / "export")) == 0
    saved, exported = (
        AutoModelForCausalLM.from_pretrained(job.folder / name) for name in ("model", "export")
    )
    torch.testing.assert_close(exported.state_dict(), saved.state_dict(), rtol=0, atol=0)


def test_the_grpo_example_heals_and_its_reward_rises(new_job):
    job = new_job(fault_tolerance=BOTH)
    job.launch(EXAMPLES / "grpo.py", "--steps", "50", "--output_dir", "model")
    kill_and_heal(job, after_step=10)

    last = audit_script(job, per_pass=1)[-1][0]
    assert last["total_tokens"] == 50 * 2 * 64, "a step lacked a replica's prompts"
    survivor, healed = ([line["reward"] for line in logs_of(job, *each)] for each in ((0, 0), (1, 1)))
    assert min(survivor[-1], healed[-1]) > 2 * survivor[0]


def test_an_epoch_of_sft_gives_the_held_out_loss_of_the_plain_trainer_at_the_same_batch(new_job, tmp_path):
    job = new_job().launch(sft_script.__file__)
    before, plain = sft_script.train(SFTTrainer, tmp_path / "plain", gradient_accumulation_steps=2)
    _, ours = json.loads((job.finish().folder / "losses.json").read_text())

    assert plain < before - 1 and ours == pytest.approx(plain, rel=1e-4)


def test_one_replica_ends_as_the_trainer_does_without_us(new_job, tmp_path):
    """Even through a kill, after which it goes back to a checkpoint."""
    job = new_job(
        fault_tolerance={"num_replicas": 1, "enable_memory_copies": False},
        checkpoint={"interval": 2},
        chaos={"enable": True, "faults": [fault("kill", 0, 9)]},
    )
    job.launch(own_trainer.__file__, "{}")
    own_trainer.train(Trainer, plain := tmp_path / "plain")
    job.finish()

    assert len(job.events("replica_failed")) == 1
    (said,) = job.events("fault_cost")
    assert said["killed_rank"] == "checkpoint" and "enable_memory_copies" in said["detail"]
    ours = job.folder / "model"
    torch.testing.assert_close(weights_in(ours), weights_in(plain), rtol=0, atol=0)
    # Steps after the checkpoint are told twice.
    assert list({json.dumps(line): line for line in diary_in(ours)}.values()) == diary_in(plain)
    results = [json.loads((folder / "result.json").read_text()) for folder in (ours, plain)]
    assert results[0] == pytest.approx(results[1])


def test_two_ranks_stop_early_where_one_process_with_their_batch_does(new_job, tmp_path):
    arguments = {
        "dropout": 0.0,
        "patience": 2,
        "metric_for_best_model": "loss",
        "max_steps": 100,
        "eval_strategy": "steps",
        "eval_steps": 3,
        "dataloader_drop_last": True,
        "save_steps": 7,
    }
    # Every commit has a digest, since the audit wants one of the last, and a callback chooses which that is.
    digests = {"semi_sync_method": "none", "sync_steps": 1}
    job = new_job(fault_tolerance={"num_replicas": 1, **digests}, monarch={"procs_per_host": 2})
    job.launch(own_trainer.__file__, json.dumps(arguments | {"dataloader_num_workers": 1}))
    own_trainer.train(Trainer, plain := tmp_path / "plain", **arguments, per_device_train_batch_size=8)
    job.finish()

    assert trained_on(audit_script(job, per_pass=1)) == [(0, 0, 9)]
    torch.testing.assert_close(weights_in(job.folder / "model"), weights_in(plain), rtol=0, atol=1e-4)
    assert any("save_steps are not used" in event["detail"] for event in job.events("note"))


def test_a_step_that_is_not_finite_is_dropped_and_left_out_of_the_log(new_job):
    job = new_job(fault_tolerance=BOTH, chaos={"enable": True, "faults": [fault("nan", 1, 4)]})
    job.launch(
        own_trainer.__file__, json.dumps({"num_train_epochs": 4, "logging_nan_inf_filter": False})
    ).finish()

    assert job.events("update_rejected", replica=1) and not job.events("replica_failed")
    assert trained_on(audit_script(job, per_pass=1)) == [(0, 0, 20)]
    assert all(2 < line["loss"] < 4 for line in logs_of(job, 1, 0))
    assert all(weight.isfinite().all() for weight in weights_in(job.folder / "model").values())
