"""What needs no job: the order of the data, the refusals, and the mixin outside `launch`."""

import importlib
import sys
from pathlib import Path
from types import SimpleNamespace

import own_trainer
import pytest
import torch
from datasets import Dataset
from own_trainer import FaultTolerantTrainer, build
from safetensors.torch import load_file
from torch.utils.data import DataLoader
from transformers import Trainer
from trl import GRPOConfig, GRPOTrainer
from trl.trainer.utils import RepeatSampler

from torchtitan_monarch.adapters.huggingface.batches import StepDataset
from torchtitan_monarch.adapters.huggingface.state import TrainerProgress
from torchtitan_monarch.adapters.pytorch import launched
from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.huggingface import FaultTolerantMixin


@pytest.fixture
def job(monkeypatch):
    """As much of a launch as is needed to be refused."""
    job = SimpleNamespace(settings=FaultToleranceConfig())
    monkeypatch.setattr(launched, "current", lambda: job)
    return job


def rows_of(batches):
    return [batch["labels"].tolist() for batch in batches]


def test_any_step_has_the_batches_that_the_trainer_reads_there(tmp_path):
    trainer = build(Trainer, tmp_path)
    loader = trainer.get_train_dataloader()
    steps, expected = StepDataset(trainer, loader), []
    read = {number: steps[number] for number in (12, 0, 19, 7, 3, *range(20))}
    for epoch in range(4):
        loader.set_epoch(epoch)
        batches = rows_of(loader)
        expected += [batches[start : start + 3] for start in range(0, len(batches), 3)]
    assert [rows_of(read[number].batches) for number in range(20)] == expected
    assert sum(sum(read[n].weights) for n in range(5)) == sum(
        len(row["input_ids"]) for row in trainer.train_dataset
    )


def test_a_sampler_that_draws_from_torch_gives_all_replicas_one_order(tmp_path):
    trainer, orders = build(Trainer, tmp_path, train_sampling_strategy="group_by_length"), []
    loader = trainer.get_train_dataloader()
    for seed in (1, 2):
        steps = StepDataset(trainer, loader)
        state = torch.manual_seed(seed).get_state()
        orders.append([rows_of(steps[number].batches) for number in range(10)])
        assert torch.equal(torch.get_rng_state(), state)
    assert orders[0] == orders[1] and orders[0][:5] != orders[0][5:]


def test_a_step_has_whole_groups_and_an_epoch_has_each_prompt_once(tmp_path):
    prompts = Dataset.from_dict({"prompt": range(12)})
    sampler = RepeatSampler(prompts, mini_repeat_count=4, batch_size=2, repeat_count=3, seed=5)
    loader = DataLoader(
        prompts, batch_size=8, sampler=sampler, collate_fn=lambda rows: [r["prompt"] for r in rows]
    )
    steps = StepDataset(build(Trainer, tmp_path), loader)
    read = {number: steps[number].batches for number in reversed(range(18))}
    assert [batch for number in range(18) for batch in read[number]] == [*loader, *loader, *loader]
    assert all(batches[0] == batches[1] == batches[2] for batches in read.values())
    assert sorted(prompt for number in range(6, 12) for prompt in read[number][0][::4]) == list(range(12))


def test_a_replacement_has_the_best_metric_and_the_callbacks_state(tmp_path):
    old, new = (build(Trainer, tmp_path, patience=3) for _ in range(2))
    stopping = [each.callback_handler.callbacks[2] for each in (old, new)]
    old.state.best_metric, stopping[0].early_stopping_patience_counter = torch.tensor(0.5).numpy()[()], 2
    TrainerProgress(new).load_state_dict(TrainerProgress(old).state_dict())
    assert (new.state.best_metric, stopping[1].early_stopping_patience_counter) == (0.5, 2)


def test_outside_launch_the_trainer_is_unchanged(tmp_path):
    for kind in (Trainer, FaultTolerantTrainer):
        own_trainer.train(kind, tmp_path / kind.__name__, max_steps=3)
    plain, ours = (
        tmp_path / name / "checkpoint-3/model.safetensors" for name in ("Trainer", "FaultTolerantTrainer")
    )
    torch.testing.assert_close(load_file(ours), load_file(plain), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"fp16": True}, "`fp16`"),
        ({"auto_find_batch_size": True}, "`auto_find_batch_size`"),
        ({"enable_jit_checkpoint": True}, "`enable_jit_checkpoint`"),
        ({"load_best_model_at_end": True, "save_strategy": "epoch"}, "`load_best_model_at_end`"),
        ({"save_strategy": "best", "metric_for_best_model": "loss"}, "save_strategy"),
        ({"optim": "adalomo"}, "adalomo"),
        ({"lr_scheduler_type": "reduce_lr_on_plateau", "metric_for_best_model": "loss"}, "ReduceLROnPlateau"),
        (
            {"per_device_train_batch_size": 64, "dataloader_drop_last": True, "max_steps": 1},
            "less than one batch",
        ),
    ],
)
def test_arguments_are_refused_by_name(job, tmp_path, arguments, named):
    with pytest.raises(ConfigError, match=named):
        build(FaultTolerantTrainer, tmp_path, **arguments).train()


def test_deepspeed_is_refused_before_it_starts(job, tmp_path):
    args = build(Trainer, tmp_path).args
    args.deepspeed = "zero3.json"  # The arguments' own constructor would import it.
    with pytest.raises(ConfigError, match="`deepspeed`"):
        FaultTolerantTrainer(None, args)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"use_vllm": True}, "`use_vllm`"),
        ({"sync_ref_model": True, "beta": 0.1}, "`sync_ref_model`"),
        ({"num_iterations": 2}, "outlasts an optimizer step"),
        ({"steps_per_generation": 4, "gradient_accumulation_steps": 2}, "outlasts an optimizer step"),
    ],
)
def test_grpo_arguments_are_refused_before_its_model_is_loaded(job, tmp_path, arguments, named):
    args = GRPOConfig(output_dir=str(tmp_path), use_cpu=True, bf16=False, **arguments)
    with pytest.raises(ConfigError, match=named):
        type("Ours", (FaultTolerantMixin, GRPOTrainer), {})(str(tmp_path), args=args)


def test_a_stream_is_refused(job, tmp_path):
    trainer = build(FaultTolerantTrainer, tmp_path, max_steps=3)
    trainer.train_dataset = Dataset.from_dict({"input_ids": [[1, 2]]}).to_iterable_dataset()
    with pytest.raises(ConfigError, match="streaming train_dataset"):
        trainer.train()


def test_a_bound_in_the_jobs_settings_is_refused(job, tmp_path):
    job.settings.max_tokens = 1000
    with pytest.raises(ConfigError, match=r"max_tokens .* max_steps or num_train_epochs"):
        build(FaultTolerantTrainer, tmp_path)


@pytest.mark.parametrize("is_named", [True, False])
def test_a_checkpoint_of_the_trainers_own_is_not_passed_over(job, tmp_path, is_named):
    (checkpoint := Path(tmp_path, "checkpoint-5")).mkdir()
    with pytest.raises(ConfigError, match=r"checkpoint-5.*from_pretrained"):
        build(FaultTolerantTrainer, tmp_path).train(str(checkpoint) if is_named else True)


def test_the_mixin_must_come_first():
    with pytest.raises(TypeError, match="first base of Late"):
        type("Late", (Trainer, FaultTolerantMixin), {})


def test_without_the_extra_the_import_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "accelerate", None)
    monkeypatch.delitem(sys.modules, "torchtitan_monarch.huggingface")
    with pytest.raises(ImportError, match=r"needs accelerate.*torchtitan-monarch\[huggingface\]"):
        importlib.import_module("torchtitan_monarch.huggingface")
