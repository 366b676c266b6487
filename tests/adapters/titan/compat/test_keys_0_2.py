import pytest
import tomli
from config_files import by_release, refusal, write

from torchtitan_monarch.adapters.titan.compat import as_0_4, keys_0_2
from torchtitan_monarch.adapters.titan.config import loading, queries
from torchtitan_monarch.adapters.versions import is_0_4
from torchtitan_monarch.cli import main
from torchtitan_monarch.config_registry import load

pytestmark = pytest.mark.main

MODEL = '[model]\nname = "llama3"\nflavor = "debugmodel"\n'
OLD = f"""{MODEL}hf_assets_path = "assets/mine"
[job]
dump_folder = "runs/old"
description = "an old job"
[profiling]
profile_freq = 40
[optimizer]
lr = 2e-4
beta2 = 0.99
implementation = "foreach"
[training]
steps = 60
dataset = "c4"
dataloader = {{ num_workers = {by_release(0, 3)} }}
[parallelism]
disable_loss_parallel = true
[activation_checkpoint]
mode = "full"
early_stop = true
[quantize.linear.float8]
emulate = true
[validation]
enable = true
seq_len = 64
freq = 30
dataset_path = "held"
[fault_tolerance]
enable = true
group_size = 4
process_group_timeout_ms = 2500
"""


def test_an_old_file_loads_as_it_is(tmp_path):
    config = load(write(tmp_path, OLD))
    assert (config.dump_folder, config.hf_assets_path) == ("runs/old", "assets/mine")
    assert tuple(queries.model_identity(config).values()) == ("llama3", by_release("6 x 256", "debugmodel"))
    assert config.loss.global_vocab_size == as_0_4(config).model.vocab_size
    (group,) = queries.optimizer_groups(config)
    numbers = {"lr": 2e-4, "betas": by_release((0.9, 0.99), [0.9, 0.99]), "eps": 1e-8, "weight_decay": 0.1}
    assert config.validator.freq == 30
    if is_0_4():
        assert group.settings.items() >= (numbers | {"foreach": True}).items()
        assert config.dataloader.dataset.dataset.source.path == "allenai/c4"
        assert config.validator.dataloader.dataset.dataset.source.path == "held"
        assert type(config.activation_remat).__qualname__ == "FullActivationRematConfig"
    else:
        assert (group.settings, config.optimizer.implementation) == (numbers, "foreach")
        assert (config.dataloader.dataset, config.dataloader.num_workers) == ("c4", 3)
        assert config.validator.dataloader.dataset_path == "held"
        assert type(config.activation_checkpoint).__qualname__ == "FullAC.Config"
    assert config.profiler.profile_freq == 40
    assert config.training.disable_cuda_graphs
    ft = config.fault_tolerance
    assert (ft.num_replicas, ft.collective_timeout_seconds, ft.semi_sync_method) == (4, 2.5, "none")


def test_unset_keys_have_the_old_defaults_and_not_a_recipes(tmp_path):
    config = load(write(tmp_path, MODEL))
    assert (config.training.steps, as_0_4(config).optim.lr_scheduler.warmup_steps) == (10000, 200)
    assert (queries.checkpointer_of(config).interval, config.metrics.log_freq) == (500, 10)
    assert config.profiler.save_traces_folder == "profile_traces"
    assert not config.fault_tolerance.enable


def test_every_dropped_or_changed_key_is_named(tmp_path, caplog):
    load(write(tmp_path, OLD))
    for key in (
        "job.description",
        "model.flavor",
        "parallelism.disable_loss_parallel",
        "activation_checkpoint.early_stop",
        "quantize.linear.float8.emulate",
        "validation.seq_len",
    ):
        assert key in caplog.text
    assert "selective_ac_option" in " ".join(keys_0_2.translate(tomli.loads(MODEL))[1])


def test_old_and_new_flags_both_apply(tmp_path):
    flags = "--optimizer.lr 0.01 --model.flavor 1B --job.dump_folder here --fault_tolerance.group_size 3"
    flags += " --validation.no-enable --activation_checkpoint.mode none --training.steps 4 --monarch.enable"
    config = load(write(tmp_path, OLD), flags.split())
    assert queries.optimizer_groups(config)[0].settings["lr"] == 0.01
    assert (as_0_4(config).model.dim, config.dump_folder, config.training.steps) == (2048, "here", 4)
    assert (config.fault_tolerance.num_replicas, config.monarch.enable) == (3, True)
    assert (
        config.validator.enable,
        getattr(config, by_release("activation_remat", "activation_checkpoint")),
    ) == (False, None)


def test_migrate_prints_the_same_job(tmp_path, capsys):
    old = write(tmp_path, OLD)
    assert main(["migrate", old]) == 0
    printed = capsys.readouterr()
    assert "job.description is dropped" in printed.err
    assert not keys_0_2.is_legacy(tomli.loads(printed.out))
    new = write(tmp_path, printed.out, "new.toml")
    assert loading.resolved_job(load(new)) == loading.resolved_job(load(old))
    assert main(["migrate", new]) == 2


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('[model]\nname = "llama4"', "llama4, which TorchTitan 0.3 no longer has"),
        (MODEL + 'converters = ["float8"]', "model.converters"),
        (MODEL + "[parallelism]\nexpert_tensor_parallel_degree = 2", "expert_tensor_parallel_degree"),
        (MODEL + "[optimizer]\nbeta = 0.9", "did you mean optimizer.beta"),
        (MODEL + '[optimizer]\nlr = "fast"', 'optimizer.lr is "fast"'),
        (MODEL + "[trainig]\nsteps = 1", "did you mean training?"),
        (MODEL + "[training]\nstep = 1", "did you mean training.steps?"),
        (MODEL + '[activation_checkpoint]\nmode = "ful"', "did you mean full?"),
    ],
)
def test_what_cannot_be_translated_is_refused(tmp_path, text, expected):
    path = write(tmp_path, text)
    assert path in refusal(path)
    assert expected in refusal(path)


OLDER = f"""{MODEL}tokenizer_path = "./assets/llama/original/tokenizer.model"
[job]
use_for_integration_test = false
[lr_scheduler]
lr_min = 0.25
[training]
compile = true
[parallelism]
pipeline_parallel_split_points = []
[checkpoint]
enable_checkpoint = true
initial_load_model_weights_only = false
[float8]
emulate = false
[mx]
recipe_name = "mxfp8"
[memory_estimation]
enabled = false
"""


def compiles(config):
    return bool(config.model.local_compile_regions) if is_0_4() else config.compile.enable


def test_a_file_of_0_1_keeps_its_meaning(tmp_path, caplog, capsys):
    path = write(tmp_path, OLDER)
    config = load(path)
    checkpoint = queries.checkpointer_of(config)
    assert checkpoint.enable and not checkpoint.initial_load_model_only
    assert (compiles(config), as_0_4(config).optim.lr_scheduler.min_lr_factor) == (True, 0.25)
    assert (config.dump_folder, checkpoint.last_save_model_only) == ("./torchtitan/outputs", False)
    assert config.hf_assets_path == "assets/llama"
    for key in ("float8.emulate", "mx.recipe_name", "tokenizer_path", "split_points", "integration_test"):
        assert key in caplog.text
    assert main(["migrate", path]) == 0
    new = write(tmp_path, capsys.readouterr().out, "new.toml")
    assert loading.resolved_job(load(new)) == loading.resolved_job(config)

    for flags in ("--checkpoint.no-enable_checkpoint --training.no-compile", "--checkpoint.no-enable"):
        config = load(path, flags.split())
        assert (queries.is_checkpointing(config), compiles(config)) == (False, "compile" not in flags)


@pytest.mark.titan03  # On 0.4, context parallelism needs a recipe.
def test_a_file_from_before_0_1(tmp_path):
    tables = "norm_type = 'fused_rmsnorm'\n[optimizer]\nfused = false\n"
    tables += "[checkpoint]\ninterval_type = 'steps'\n[metrics]\nenable_color_printing = false\n"
    tables += "[training]\nbatch_size = 3\nwarmup_steps = 9\n[experimental]\ncontext_parallel_degree = 2"
    config = load(write(tmp_path, MODEL + tables))
    assert (config.training.local_batch_size, as_0_4(config).optim.lr_scheduler.warmup_steps) == (3, 9)
    assert (config.parallelism.context_parallel_degree, config.optimizer.implementation) == (2, "foreach")
    assert config.metrics.disable_color_printing


@pytest.mark.parametrize("command", ["train", "migrate"])
def test_all_of_an_old_files_problems_come_at_once(tmp_path, capsys, command):
    text = """[model]\nname = "llama4"\nconverters = "float8"\nnorm_type = "layernorm"
[optimizer]\nlr = "fast"\nname = "SGD"
[training]\nstep = 1\nseq_len = 0
[activation_checkpoint]\nmode = "ful"
[checkpoint]\nenable = true\nenable_checkpoint = false\nintervall = 5
[fault_tolerance]\ngroup_size = "two"
"""
    path = write(tmp_path, text)
    # The test's process has imported torch, so `train` forks no template.
    load("quickstart")
    assert main([command, path]) == 2
    printed = capsys.readouterr()
    lines = [line for line in printed.err.splitlines() if not line.startswith("note: ")]
    expected = (
        "llama4", "converters", "norm_type", "optimizer.lr", "optimizer.name", "training.step ", "seq_len",
        "checkpoint.mode", "enable_checkpoint", "intervall", "group_size",
    )  # fmt: skip
    if is_0_4():  # The translation to 0.4 refuses the optimizer too.
        expected += ("optimizer_name",)
    assert len(lines) == len(expected) and not printed.out
    assert all(any(key in line and path in line for line in lines) for key in expected)
