"""TorchTitan 0.3's keys and 0.4's own, on TorchTitan 0.4."""

import dataclasses
import sys
from pathlib import Path

import pytest
import tomli
from config_files import TINY, refusal, write

from torchtitan_monarch import config_registry, plugin
from torchtitan_monarch.adapters.titan import host
from torchtitan_monarch.adapters.titan.config import queries
from torchtitan_monarch.adapters.titan.patches import cpu, older_torch
from torchtitan_monarch.adapters.titan.settings import checkpointing_of
from torchtitan_monarch.cli import main
from torchtitan_monarch.config import files
from torchtitan_monarch.errors import ConfigError

pytestmark = pytest.mark.titan04

LLAMA = '[base]\nmodule = "llama3"\nconfig = "llama3_debugmodel"\n'
TOKENS = "training.num_tokens_per_microbatch_per_dp_rank"
PIPELINE = "--parallelism.pipeline_parallel_degree 2"


@pytest.fixture
def load(tmp_path):
    return lambda flags="", text=TINY: config_registry.load(write(tmp_path, text), flags.split())


@pytest.mark.parametrize("name", files.shipped())
def test_every_shipped_file_passes_a_dry_run(name, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["torchtitan-monarch", "train", name, "--dry-run"])
    assert main(["train", name, "--dry-run"]) == 0
    printed = capsys.readouterr()
    assert tomli.loads(printed.out.partition("\n# ")[0])["checkpointer"]["enable"]
    assert "depend on the GPU" not in printed.err


def test_a_file_with_every_setting_of_0_3_is_the_same_job(load):
    """The file is what `--dry-run` prints on TorchTitan 0.3."""
    everything = Path(__file__).with_name("quickstart_on_0_3.toml").read_text()
    old, new = load(text=everything + '[base]\nconfig = "quickstart"\n'), config_registry.load("quickstart")
    assert old.parallelism.context_parallel_load_balancer is not None
    old.parallelism.context_parallel_load_balancer = None
    assert old.model.local_compile_regions == []
    for field in dataclasses.fields(new):
        if field.name not in ("model", "profiler"):
            assert getattr(old, field.name) == getattr(new, field.name)


def test_what_a_dry_run_prints_is_the_same_job(tmp_path, capsys):
    assert main(["train", write(tmp_path, TINY), "--dry-run", "--activation_checkpoint.type", "full"]) == 0
    printed = capsys.readouterr()
    assert printed.err == ""
    assert main(["train", write(tmp_path, printed.out + TINY, "again.toml"), "--dry-run"]) == 0
    assert capsys.readouterr().out == printed.out


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--training.seq_len 32", (32, 6 * 32, 1, -1)),
        ("--training.max_context_length 32", (32, 6 * 128, 1, -1)),
        ("--training.local_batch_size 2 --training.global_batch_size 8", (128, 256, 1, 1024)),
        ("--training.local_batch_size 2 --training.max_context_length 16", (16, 32, 1, -1)),
        (f"--training.seq_len 16 --{TOKENS} 64 --training.num_tokens_per_train_step 256", (16, 64, 1, 256)),
        (PIPELINE, (128, 128, 6, -1)),
        (f"{PIPELINE} --parallelism.pipeline_parallel_microbatch_size 3", (128, 384, 2, -1)),
        (f"{PIPELINE} --parallelism.num_pp_microbatches 4", (128, 768, 4, -1)),
        (f"{PIPELINE} --parallelism.num_pp_microbatches 4 --training.local_batch_size 8", (128, 256, 4, -1)),
    ],
)
def test_rows_become_tokens(load, flags, expected):
    config = load(flags)
    training = config.training
    assert expected == (
        training.max_context_length,
        training.num_tokens_per_microbatch_per_dp_rank,
        config.parallelism.num_pp_microbatches,
        training.num_tokens_per_train_step,
    )
    assert config.model.layers[0].attention.rope.max_context_length == expected[0]


def test_the_later_layer_wins_in_either_spelling(load):
    old = TINY + "[training]\nlocal_batch_size = 2\nglobal_batch_size = 4\nmax_norm = 2\n"
    config = load("--training.seq_len 8 --optim.max_norm 3", old)
    assert (queries.pass_tokens(config), config.training.num_tokens_per_train_step) == (16, 32)
    assert config.optim.max_norm == 3
    assert queries.pass_tokens(load(f"--{TOKENS} 128", old)) == 128
    assert queries.pass_tokens(load("--training.local_batch_size 3", f"{TOKENS} = 128\n{TINY}")) == 384


def test_a_table_that_is_off_keeps_its_settings(load):
    off = LLAMA + '[checkpoint]\nfolder = "saves"\ninterval = 7\n[validator]\nfreq = 3\n'
    config = load("", off)
    saving = checkpointing_of(config, config.fault_tolerance)
    assert (saving.is_enabled, saving.folder, queries.validator_of(config)) == (False, "saves", None)
    config = load("--checkpoint.enable --validator.enable", off)
    assert (queries.is_checkpointing(config), config.checkpointer.interval) == (True, 7)
    assert queries.validator_of(config).freq == 3
    assert queries.is_checkpointing(load("--checkpointer.interval 5", LLAMA))
    assert load("--checkpointer none", off).checkpointer is None


def test_groups_of_parameters_become_optimizers(load):
    (edited,) = load(
        "--optimizer.param_groups.0.optimizer_name Adam --optimizer.param_groups.0.optimizer_kwargs.eps 1e-6"
    ).optim.optimizer.optimizers
    assert (type(edited).__qualname__, edited.lr, edited.eps) == ("Adam.Config", 3e-3, 1e-6)

    groups = '[[optimizer.param_groups]]\npattern = "norm"\noptimizer_name = "AdamW"\n'
    (new,) = load("--optimizer.implementation foreach", TINY + groups).optim.optimizer.optimizers
    # Torch's defaults, as in TorchTitan 0.3.
    assert (new.pattern, new.lr, new.betas, new.weight_decay) == ("norm", 1e-3, (0.9, 0.999), 0.01)
    assert (new.foreach, new.fused) == (True, False)

    own = '[[optim.optimizer.optimizers]]\ntype = "AdamW"\npattern = ".*"\n'
    (new,) = load("--optim.optimizer.optimizers.0.lr 0.5", TINY + own).optim.optimizer.optimizers
    assert (new.lr, new.betas) == (0.5, (0.9, 0.95))


def test_compiling_and_recomputing(load):
    assert load("", LLAMA).model.local_compile_regions
    assert load("--compile.no-enable", LLAMA).model.local_compile_regions == []
    assert load("--compile.enable --compile.components loss").model.local_compile_regions == ["loss"]
    assert load("--model.local_compile_regions rope", LLAMA).model.local_compile_regions == ["rope"]
    assert load("activation-checkpoint:none", LLAMA).activation_remat is None
    assert load("--activation_checkpoint.type selective").activation_remat.save_regions == ["*"]


def test_a_dataset_is_named_as_in_0_3_or_built_as_in_0_4(load, tmp_path):
    source = load(
        "--dataloader.dataset c4 --dataloader.dataset_path here", LLAMA
    ).dataloader.dataset.dataset.source
    assert (source.path, source.name) == ("here", "en")
    loader = load("--dataloader.type huggingface --dataloader.no-infinite").dataloader
    assert (type(loader).__qualname__, loader.repeat) == ("GrainDataLoader.Config", False)
    assert not load("--dataloader.no-repeat").dataloader.infinite

    own = '[dataloader.dataset.dataset.source]\ntype = "torchtitan.components.data.IndexedJsonlSource"\n'
    source = load("", f'{LLAMA}{own}patterns = ["*.jsonl"]').dataloader.dataset.dataset.source
    assert source.patterns == ("*.jsonl",)
    with pytest.raises(ConfigError, match='"c4_test" is only in a checkout'):
        config_registry.check_files(load("--tokenizer.type bytes", LLAMA))


def test_a_file_of_torchtitan_0_2_loads(load):
    old = '[model]\nname = "llama3"\nflavor = "debugmodel"\n[training]\nseq_len = 64\n[optimizer]\nlr = 0.5\n'
    config = load("", old)
    assert (queries.pass_tokens(config), config.optim.optimizer.optimizers[0].lr) == (8 * 64, 0.5)
    assert queries.model_identity(config) == {"model.name": "llama3", "model.size": "6 x 256"}


@pytest.mark.parametrize(
    ("module", "recipe", "flavor"),
    [("qwen3", "qwen3_moe_debug", "debugmodel_moe"), ("deepseek_v3", "deepseek_v3_debugmodel", "debugmodel")],
)
def test_a_model_is_sharded_as_if_its_recipe_had_the_files_parallelism(load, module, recipe, flavor):
    flags = "--parallelism.expert_parallel_degree 2 --parallelism.no-enable_sequence_parallel"
    config = load(
        f"{flags} --training.disable_cuda_graphs", f'[base]\nmodule = "{module}"\nconfig = "{recipe}"'
    )
    from torchtitan.models.base.module import Module

    def sharding(model):
        nodes = model.traverse(Module.Config, recurse=True)
        return [(name, "attention" in name or type(node), node.sharding_config) for name, node, _, _ in nodes]

    build = sys.modules[f"torchtitan.models.{module}"].build_model_config
    assert sharding(config.model) == sharding(build(flavor, parallelism=config.parallelism))
    assert sharding(config.model) != sharding(build(flavor, parallelism=type(config.parallelism)()))


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (
            "--parallelism.spmd_backend partial_dtensor",
            "parallelism.spmd_backend has no meaning in TorchTitan 0.4",
        ),
        ("--activation_checkpoint.type memory-budget", '"memory-budget" has no meaning in TorchTitan 0.4'),
        ("--compile.enable_async_tensor_parallel", "compile.enable_async_tensor_parallel has no meaning"),
        ("--dataloader.num_workers 2", "dataloader.num_workers has no meaning"),
        ("--comm.mode local_tensor", 'comm.mode = "local_tensor" has no meaning'),
        ("--training.seq_len 8 --training.max_context_length 8", "are one setting; remove one"),
        (
            "--checkpoint.interval 8 --checkpointer.interval 8",
            "checkpoint.interval and checkpointer.interval are",
        ),
        ("--training.seq_len 0", "training.seq_len is 0"),
        ("--training.max_context_length 0", "max_context_length must be greater than 0"),
        ("--training.local_batch_size many", 'training.local_batch_size is "many"; set it to an integer'),
        (
            f"{PIPELINE} --parallelism.pipeline_parallel_microbatch_size 4",
            "local_batch_size is not a multiple",
        ),
        ("--optimizer.lr 1", "did you mean optim.optimizer.optimizers.0.lr?"),
        ("--optimizer.param_groups.0.optimizer_kwargs.lr -1", "lr is -1.0; use a finite number"),
        ("--optimizer.param_groups.3.pattern a", "with no item 3"),
        ("--training.max_norm 0", "optim.max_norm is 0"),
        ("--model.dim 3", "model.dim can be set only in a recipe"),
        ("--base.flavor tinny", "did you mean tiny?"),
        ("--dataloader.max_num_documents 4", "has no such bound"),
        ("--dataloader.type huggingface --dataloader.dataset c5", "use one of: c4, "),
    ],
)
def test_mistakes_are_refused_by_name(tmp_path, flags, expected):
    assert expected in refusal(write(tmp_path, TINY), *flags.split())


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--comm.mode fake_backend", "comm.backend = 'fake' does not work"),
        (f"--{TOKENS} 100", "reads whole rows"),
        (
            "--training.global_batch_size 18 --fault_tolerance.enable_constant_global_batch false",
            r"num_tokens_per_train_step \(2304\) is shared by all 2 replicas",
        ),
    ],
)
def test_what_a_replica_cannot_run_is_refused_before_it_starts(load, flags, expected):
    with pytest.raises(ConfigError, match=expected):
        plugin.validate(load(f"--monarch.enable {flags}"))


@pytest.mark.parametrize(("name", "oldest"), [("tensor", 14), ("pipeline", 15)])
def test_a_parallelism_that_this_torch_lacks_is_refused_by_name(load, monkeypatch, name, oldest):
    config = load(f"--parallelism.{name}_parallel_degree 2")
    monkeypatch.setattr(older_torch, "RELEASE", (2, oldest))
    host.check(config)
    monkeypatch.setattr(older_torch, "RELEASE", (2, oldest - 1))
    with pytest.raises(ConfigError, match=f"{name}_parallel_degree above 1 .* install torch 2.{oldest} or"):
        host.check(config)


def test_varlen_attention_stays_only_where_it_can_run(load, monkeypatch):
    def kind(config):
        return type(config.model.layers[0].attention.inner_attention).__qualname__

    assert kind(load("", LLAMA)) == "VarlenInnerAttention.Config"
    monkeypatch.setattr(cpu, "is_selected", lambda: True)
    assert kind(host.adapt(load("", LLAMA))) == "FlexInnerAttention.Config"

    # A controller with no GPU makes each config, and a rank adapts it to a fake GPU.
    on_amd = [config_registry.load(name) for name in ("llama3_8b_mi300_slurm", "llama3_8b_mi355_kubernetes")]
    on_nvidia = config_registry.load("llama3_8b_mi300_slurm")
    monkeypatch.setattr(cpu, "is_selected", lambda: False)
    monkeypatch.setattr("torchtitan.tools.utils.device_type", "cuda")
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    assert kind(host.adapt(on_nvidia)) == "FlexInnerAttention.Config"
    monkeypatch.setattr("torch.version.hip", "7.2")
    assert [kind(host.adapt(config)) for config in on_amd] == ["VarlenInnerAttention.Config"] * 2


def test_a_checkpoint_records_settings_under_the_names_of_0_3(load):
    config = load("--checkpoint.exclude_from_loading dataloader --checkpoint.enable", LLAMA)
    recorded = checkpointing_of(config, config.fault_tolerance).settings
    assert recorded["checkpoint.exclude_from_loading"] == "['dataloader']"
    assert recorded["optimizer.param_groups.0.optimizer_kwargs.lr"] == "0.0008"
    assert {"training.seq_len", "training.max_norm", "lr_scheduler.warmup_steps"} <= recorded.keys()
    assert not any(" at 0x" in text for text in recorded.values())
