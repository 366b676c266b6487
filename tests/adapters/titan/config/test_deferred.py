"""Recipes that ask about the GPU, on a controller that has none. The nodes' GPUs are fakes."""

import pickle
import sys
from types import SimpleNamespace

import pytest
import tomli
import torch
from config_files import TINY, refusal, write

from torchtitan_monarch import plugin
from torchtitan_monarch.adapters.titan.compat import as_0_4
from torchtitan_monarch.adapters.titan.config import queries
from torchtitan_monarch.adapters.titan.config.deferred import DeferredRecipe
from torchtitan_monarch.adapters.versions import is_0_4
from torchtitan_monarch.cli import main
from torchtitan_monarch.config import files
from torchtitan_monarch.config_registry import load
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.recipes.startup import with_job_defaults

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the controller must have no GPU")

CLUSTER = '[monarch]\nenable = true\nscheduler = "slurm"\n'
FLASH = '[base]\nmodule = "qwen3"\nconfig = "qwen3_debugmodel_flex_flash"\n'
RECIPE = """
import os, time, torch
from torch.cuda import get_device_name
from torchtitan_monarch.recipes.quickstart import quickstart
{on_import}
def recipe():
    config = quickstart()
    config.dump_folder = f"outputs/{{time.time_ns()}}"
    {body}
    return config
"""


@pytest.fixture(autouse=True)
def login_node(monkeypatch, tmp_path):
    monkeypatch.delenv("GPU_PLATFORM", raising=False)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])


@pytest.fixture
def job_file(tmp_path):
    def job_file(body, on_import="", tables=CLUSTER):
        module = f"recipe_{abs(hash(tmp_path))}"
        write(tmp_path, RECIPE.format(body=body, on_import=on_import), f"{module}.py")
        return write(tmp_path, f'[base]\nmodule = "{module}"\nconfig = "recipe"\n{tables}')

    return job_file


@pytest.fixture
def on_node(monkeypatch):
    """What a rank makes of the job that a controller sends for `config`."""

    def on_node(config, capability=(9, 0), hip=None):
        sent = pickle.dumps(plugin._job(with_job_defaults(config)))
        with monkeypatch.context() as node:
            for name in [name for name in sys.modules if name.startswith("recipe_")]:
                node.delitem(sys.modules, name)
            properties = SimpleNamespace(total_memory=24 * 2**30)
            node.setattr(torch.cuda, "is_available", lambda: True)
            node.setattr(torch.cuda, "device_count", lambda: 3)
            node.setattr(torch.cuda, "get_device_name", lambda: "Three")
            node.setattr(torch.cuda, "get_device_capability", lambda: capability)
            node.setattr(torch.cuda, "get_device_properties", lambda index: properties)
            node.setattr(torch.version, "hip", hip)
            node.setenv("NODES_OWN_ANSWER", "3")
            return pickle.loads(sent).workload.load_config()

    return on_node


@pytest.mark.parametrize("platform", ["", "rocm", "cuda", "cpu"])
@pytest.mark.parametrize(
    "text", [FLASH, TINY + "[parallelism]\nenable_fsdp_symm_mem = true\n"], ids=["recipe", "table"]
)
def test_it_renders_with_no_gpu(tmp_path, monkeypatch, capsys, platform, text):
    monkeypatch.setenv("GPU_PLATFORM", platform)
    assert main(["train", write(tmp_path, text + CLUSTER), "--dry-run"]) == 0
    printed = capsys.readouterr()
    assert tomli.loads(printed.out)["monarch"]["scheduler"] == "slurm"
    assert "sbatch" in printed.out
    assert "each rank will build them again" in printed.err
    assert not torch.cuda.is_available()


@pytest.mark.main
def test_the_node_has_the_last_word(tmp_path, on_node):
    config = load(write(tmp_path, FLASH + CLUSTER))
    attention = as_0_4(on_node(config)).model.layers[0].attention.inner_attention
    assert attention.kernel_options == {"BACKEND": "FLASH"}
    with pytest.raises(ConfigError, match=r"this node's GPU.*Hopper"):
        on_node(config, (9, 4), hip="7.0")


@pytest.mark.parametrize(
    ("on_import", "size"),
    [
        ("", "3 if torch.cuda.is_available() and torch.cuda.get_device_capability() == (8, 6) else 1"),
        ("", "torch.cuda.get_device_properties(0).total_memory // 2**33"),
        ("", "3 if torch.version.hip == '6.4' else 1"),
        ("", "3 if get_device_name() == 'Three' else 1"),
        ("SIZE = max(1, torch.cuda.device_count())", "SIZE"),
    ],
)
def test_a_rank_trains_with_its_own_gpus_answers(job_file, on_node, on_import, size):
    path = job_file(f"config.metrics.log_freq = {size}", on_import)
    for config in (load(path), load(path)):
        assert config.metrics.log_freq != 3
        assert on_node(config, (8, 6), hip="6.4").metrics.log_freq == 3


def test_only_a_recipe_that_asks_is_built_again(job_file, on_node):
    path = job_file("config.metrics.log_freq = int(os.environ.get('NODES_OWN_ANSWER', 1))")
    assert on_node(load(path)).metrics.log_freq == 1
    assert on_node(load(path, ["--base.asks_about_gpu"])).metrics.log_freq == 3


@pytest.mark.parametrize("name", files.shipped())
def test_no_shipped_config_asks(name):
    assert not any(isinstance(recipe, DeferredRecipe) for recipe in load(name).recipes)


@pytest.mark.main
def test_the_file_the_flags_and_later_edits_reach_the_rank(tmp_path, job_file, on_node):
    body = "config.metrics.log_freq = config.profiler.profile_freq = torch.cuda.device_count()"
    # 8 is also what the recipe gives on the controller.
    config = load(job_file(body, tables=f"{CLUSTER}[profiler]\nprofile_freq = 8"), ["--training.steps", "7"])
    write(tmp_path, "edited while the job runs")
    config.training.dtype = "bfloat16"
    if is_0_4():
        config.optim.optimizer.optimizers[0].lr = 0.5
    else:
        config.optimizer.param_groups[0].optimizer_kwargs["lr"] = 0.5
    config.fault_tolerance.max_skipped_batches = 6
    own = on_node(config)
    assert (own.metrics.log_freq, own.profiler.profile_freq) == (3, 8)
    assert (own.training.steps, own.training.dtype) == (7, "bfloat16")
    assert queries.optimizer_groups(own)[0].settings["lr"] == 0.5
    assert (own.dump_folder, own.dataloader.max_skipped_lines) == (config.dump_folder, 6)
    assert type(own) is config.recipe_type


def test_what_the_controller_acted_on_cannot_differ(job_file, on_node):
    path = job_file("config.training.steps = 240 // torch.cuda.device_count()")
    with pytest.raises(ConfigError, match=r"training\.steps 80 on this node and 30 on the controller's"):
        on_node(load(path))
    assert on_node(load(path, ["--training.steps", "80"])).training.steps == 80


def test_the_ranks_config_is_checked_too(job_file, on_node):
    table = "config" if is_0_4() else "config.checkpoint"
    config = load(job_file(f"{table}.create_seed_checkpoint = torch.cuda.device_count() < 4"))
    with pytest.raises(ConfigError, match="create_seed_checkpoint does not work with fault tolerance"):
        on_node(config)


def test_a_job_that_trains_here_gets_no_stand_in(tmp_path, job_file):
    message = refusal(write(tmp_path, FLASH + "[monarch]\nenable = true"))
    assert "needs a GPU that this host lacks" in message and "Hopper" in message
    path = job_file("config.profiler.profile_freq = 1 + torch.cuda.device_count()")
    assert load(path, ["--monarch.no-enable"]).profiler.profile_freq == 1


def test_mistakes_are_not_blamed_on_the_gpu(tmp_path, job_file):
    assert "did you mean training.steps?" in refusal(
        write(tmp_path, FLASH + CLUSTER + "[training]\nstep = 1")
    )
    assert "must not use one" in refusal(
        job_file("torch.cuda.is_available() and torch.ones(1).cuda(); 1 / 0")
    )
