"""Checkpoints that were written on TorchTitan 0.3 go on, on 0.4, as they would have there."""

import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from checkpoint_files import contents_of, read_tensors
from msgspec.structs import replace
from recorded_weights import assert_recorded_weights
from release1_runs import FOLDER, final_weights, prepare, prepare_resume, weights_file, write_text
from safetensors.torch import load_file

from torchtitan_monarch.adapters.titan import patches
from torchtitan_monarch.cli import export
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.store.folders import inspect

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
on_0_4 = pytest.mark.titan04

RECIPE = "--base.module=release1_recipe_0_4"
FORMAT_3 = Path(__file__).parents[2] / "store/format3"
TWO_RANKS = FOLDER / "runs/stored_two_ranks/checkpoint/step-8"


def fused(tensors):
    """The stored model has one head, for which `wqkv` is a plain concatenation."""
    tensors = dict(tensors)
    for first, others, name, join in (
        (".wq.", (".wk.", ".wv."), ".wqkv.", torch.cat),
        (".w1.", (".w3.",), ".w13.", torch.stack),
    ):
        for key in [key for key in tensors if first in key]:
            parts = [tensors.pop(key.replace(first, each)) for each in (first, *others)]
            tensors[key.replace(first, name)] = join(parts) if parts[0].ndim else parts[0]
    return tensors


def assert_ends_as_on_release_1(job, name):
    assert_recorded_weights(final_weights(job), fused(torch.load(weights_file(name), weights_only=True)))


@on_0_4
def test_a_diloco_run_of_release_1_ends_with_the_same_weights(new_job):
    job = prepare_resume(new_job(), "stored_defaults")
    before = contents_of(job.checkpoint(40))
    job.start(RECIPE).finish()
    assert_ends_as_on_release_1(job, "stored_defaults")
    assert contents_of(job.checkpoint(40)) == before


@on_0_4
def test_a_run_that_syncs_at_every_step_ends_with_the_same_weights_and_data(new_job):
    job = prepare(new_job(), "per_step")
    shutil.copytree(FORMAT_3 / "per_step", job.run_dir / "checkpoint")
    job.start(RECIPE).finish()
    assert_ends_as_on_release_1(job, "per_step")
    assert [event["data"] for event in job.events("commit", replica=1)] == [
        [[1, n, n + 1]] for n in range(12, 24)
    ]
    assert not [event for event in job.events("config_changed") if "unset" in (event["old"], event["new"])]


@on_0_4
def test_each_ranks_slices_of_release_1_become_its_shards_of_the_fused_weights(new_job):
    """A job that is finished already saves what it has loaded."""
    job = prepare(new_job(), "stored_two_ranks")
    flags = ["--training.steps=8", "--fault_tolerance.num_replicas=1", "--fault_tolerance.min_replica_size=1"]
    job.start(RECIPE, f"--checkpoint.initial_load_path={TWO_RANKS}", *flags).finish()

    def slices(checkpoint, kind):
        stored = dcp.FileSystemReader(checkpoint).read_metadata().state_dict_metadata
        found = {
            key: torch.empty(stored[key].size) for key in stored if f".{kind}." in key and ".rank" in key
        }
        dcp.load(found, checkpoint_id=checkpoint, no_dist=True)
        return found

    expected, momentum = read_tensors(TWO_RANKS), slices(TWO_RANKS, "momentum")
    for name in [name for name in expected if not name.startswith("optimizer.")]:
        halves = [momentum[f"outer.rank{rank}.momentum.{name}.0"] for rank in (0, 1)]
        expected[f"outer.momentum.{name}"] = torch.cat(halves).view_as(expected[name])
    torch.testing.assert_close(read_tensors(job.checkpoint(8)), fused(expected), rtol=0, atol=0)


@on_0_4
def test_a_sharded_qwen3_of_format_3_is_exported_with_the_weights_that_it_reached_on_0_3(new_job, tmp_path):
    job = write_text(new_job())
    shutil.copy(FORMAT_3 / "job.toml", job.config)
    shutil.copytree(FORMAT_3 / "run", job.run_dir)
    job.start().finish()

    assert [event["step"] for event in job.events("restored")] == [8]
    assert export.main(str(job.run_dir), str(tmp_path / "out")) == 0
    found, expected = load_file(tmp_path / "out/model.safetensors"), load_file(FORMAT_3 / "final.safetensors")
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)


def plan(model, keys=(), **changes):
    patches.install()
    from torchtitan_monarch.adapters.titan.compat import checkpoints_0_3

    return checkpoints_0_3.plan(
        TWO_RANKS, replace(inspect(TWO_RANKS).manifest, **changes), keys, model, with_data=True
    )


@on_0_4
def test_what_does_not_migrate_is_refused_by_name():
    patches.install()
    from torchtitan.config import ParallelismConfig
    from torchtitan.models import gpt_oss

    from torchtitan_monarch.recipes.models import model_registry

    with pytest.raises(ConfigError, match=r"not GptOssModel. It is unchanged.*torchtitan<0.4"):
        plan(gpt_oss.build_model_config("debugmodel", parallelism=ParallelismConfig()))
    with pytest.raises(ConfigError, match="raw blocks"):
        plan(model_registry("tiny"), form="blocks")
    with pytest.raises(ConfigError, match=r"0.3's own dataloader.*exclude_from_loading"):
        plan(model_registry("tiny"), ["dataloader.dp_rank_0"])


@on_0_4
def test_a_llama_of_another_size_is_refused_by_the_weight_that_differs():
    patches.install()
    from titan_models import build

    from torchtitan_monarch.ft.checkpoint.dcp_form import stored_keys
    from torchtitan_monarch.ft.checkpoint.fusing import FusingReader
    from torchtitan_monarch.recipes.models import model_registry

    fusing = FusingReader(TWO_RANKS, plan(model := model_registry("tiny"), stored_keys(TWO_RANKS)))
    with pytest.raises(ConfigError, match=r"wqkv.weight is \(48, 16\) there, and \(192, 64\) here"):
        fusing.check({name: weight.shape for name, weight in build(model).state_dict().items()})


@pytest.mark.titan03
def test_0_3_refuses_a_checkpoint_of_0_4():
    with pytest.raises(ConfigError, match=r"written on TorchTitan 0.4.*torchtitan>=0.4"):
        plan(None, settings={"framework.version": "0.4"})
