import pytest
from config_files import TINY, by_release, refusal, write

from torchtitan_monarch.adapters.titan.compat import as_0_4
from torchtitan_monarch.adapters.versions import is_0_4
from torchtitan_monarch.config_registry import check_files, load
from torchtitan_monarch.errors import ConfigError

# Messages use the installed release's keys.
MAX_NORM = by_release("optim.max_norm", "training.max_norm")
GROUP = by_release("optim.optimizer.optimizers.0", "optimizer.param_groups.0.optimizer_kwargs")


def on_0_3(*values):
    return pytest.param(*values, marks=pytest.mark.titan03)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[training]\nstep = 1", "training.step is not a setting; did you mean training.steps?"),
        ("[checkpoint]\nenable_checkpoint = true", "it is now checkpoint.enable."),
        ("[checkpoint]\nmodel_weights_only = true", "it is now checkpoint.last_save_model_only."),
        ("[lr_scheduler]\nlr_min = 0.1", "it is now lr_scheduler.min_lr_factor."),
        ("[training]\nseed = 1", "it is now debug.seed."),
        ("[fault_tolerence]\nenable = true", "did you mean fault_tolerance?"),
        ("[monarch]\nnum_replicas = 4", "did you mean fault_tolerance.num_replicas?"),
        ("[optimizer]\nlr = 0.1", f"did you mean {GROUP}.lr?"),
        ("[optimizer.param_groups.0.optimizer_kwargs]\nweight_decy = 0.1", "weight_decay?"),
        ("[optimizer.param_groups.0.optimizer_kwargs]\nlr = -1.0", f"{GROUP}.lr is -1.0"),
        ("[optimizer.param_groups.3]\npattern = 'a'", "no item 3"),
        ("[optimizer.param_groups.0]\npattern = '*'", "pattern is not a regular expression"),
        ('[training]\nsteps = "10"', 'training.steps is "10"; set it to an integer, without quotes.'),
        ("[training]\nsteps = true", "set it to an integer."),
        ("[training]\nsteps = 1.5", "set it to an integer."),
        ("[training]\nsteps = 0", "training.steps is 0; set it to 1 or more."),
        ("[training]\nmax_norm = nan", f"{MAX_NORM} is NaN"),
        ("[training]\nmax_norm = 0", f"{MAX_NORM} is 0"),
        on_0_3("[training]\nmax_norm = -1", f"{MAX_NORM} is -1"),
        ("[optimizer.param_groups.0.optimizer_kwargs]\nlr = inf", f"{GROUP}.lr is inf"),
        ("[optimizer.param_groups.0.optimizer_kwargs]\neps = inf", f"{GROUP}.eps is inf"),
        ("[optimizer.param_groups.0.optimizer_kwargs]\nweight_decay = inf", "weight_decay is inf"),
        (
            "[optimizer.param_groups.0.optimizer_kwargs]\nweight_decay = -1",
            f"{GROUP}.weight_decay is -1",
        ),
        (
            "[optimizer.param_groups.0.optimizer_kwargs]\nbetas = [0.9, 1.0]",
            f"{GROUP}.betas is (0.9, 1.0)",
        ),
        (
            "[lr_scheduler]\ntotal_steps = 0",
            by_release("total_steps must be positive", "lr_scheduler.total_steps is 0"),
        ),
        ("[fault_tolerance]\nouter_lr = 0", "outer_lr is 0"),
        ("[fault_tolerance]\nouter_lr = inf", "outer_lr is inf"),
        ("[fault_tolerance]\noutlier_factor = 0.5", "outlier_factor is 0.5"),
        ("[fault_tolerance]\nmax_skipped_batches = -1", "max_skipped_batches is -1"),
        ('[fault_tolerance]\nfallback_checkpoint_folder = " "', "fallback_checkpoint_folder is empty"),
        ("[training]\nsteps = 2024-01-01", 'training.steps is "2024-01-01"'),
        ("[[training]]\nsteps = 1", "set it to a table."),
        ("[monarch]\nenable = 1", "set it to true or false."),
        ('[fault_tolerance]\nsemi_sync_method = "DiLoCo"', '"diloco" or "local_sgd" or "none"'),
        ('[chaos]\nkinds = "kill"', "set it to a list."),
        ('[chaos]\nkinds = ["kill", "kil"]', 'chaos.kinds.1 is "kil"'),
        ("[[chaos.faults]]\nstep = 1", "chaos.faults.0.kind is missing"),
        ("[checkpoint]\nkeep_latest_k = 1", by_release("[checkpointer] ", "[checkpoint] ")),
        on_0_3("[parallelism]\npipeline_parallel_degree = 2", "disable_cuda_graphs"),
        (
            '[activation_checkpoint]\ntype = "ful"',
            by_release('use "selective", "full" or "none"', "did you mean full?"),
        ),
        on_0_3("[activation_checkpoint]\npreserve_rng_state = true", "set activation_checkpoint.type"),
        ('[dataloader]\ntype = "pathlib.Path"', "another kind of class"),
        ('[dataloader]\ndataset = "c4"', 'dataloader.type = "huggingface"'),
        ("[training]\nsteps =\u00a01", r"line 6, is not valid TOML (Invalid value): 'steps =\xa01'"),
    ],
)
@pytest.mark.main
def test_a_bad_setting_is_named_with_its_file(tmp_path, text, expected):
    path = write(tmp_path, TINY + text)
    message = refusal(path)
    assert message.startswith(path)
    assert expected in message


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", "[base] names no recipe"),
        ('base = "llama3"', "base is not a table"),
        ('[base]\nmodul = "llama3"', "did you mean base.module?"),
        ('[base]\nmodule = 3\nconfig = "x"', "base.module is 3"),
        ('[base]\nmodule = "lama3"\nconfig = "x"', "did you mean llama3?"),
        ('[base]\nmodule = "my/recipes.py"\nconfig = "x"', "as for `import`"),
        ('[base]\nmodule = "llama3"\nconfig = "llama3_8B"', "did you mean llama3_8b?"),
        (
            '[base]\nmodule = "torchtitan_monarch.recipes.models"\nconfig = "model_registry"',
            "takes arguments",
        ),
        ('[base]\nmodule = "llama3"\nflavor = "8b"', "did you mean 8B?"),
        ('[base]\nmodule = "os"\nconfig = "getcwd"', "not a Trainer.Config"),
        ('[base]\nconfig = "llama3_debugmodel"', "add base.module"),
    ],
)
@pytest.mark.main
def test_a_bad_base(tmp_path, text, expected):
    path = write(tmp_path, text)
    assert path in refusal(path)
    assert expected in refusal(path)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--training.step 1", "did you mean training.steps?"),
        ("--training.steps", "training.steps is true; set it to an integer."),
        ("--training.steps many", 'training.steps is "many"'),
        ("--monarch.enable maybe", "true or false"),
        ("--chaos.kinds kill hang", "hang follows no flag"),
        ("--training..steps 1", "names no setting"),
        ("--training 1 --training.steps 1", "conflicts"),
    ],
)
def test_a_bad_flag(flags, expected):
    message = refusal("quickstart", *flags.split())
    assert message.startswith("command line: ")
    assert expected in message


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(tmp_path, encoding):
    path = tmp_path / "mes expériences" / "première job.TOML"
    path.parent.mkdir()
    path.write_bytes(('dump_folder = "café"\n' + TINY).replace("\n", "\r\n").encode(encoding))
    assert load(str(path)).dump_folder == "café"


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        pytest.param(b"#" * (2**20 + 1), "over 1 MiB", id="oversized"),
        pytest.param(b"a = " + b"[" * 50_000 + b"]" * 50_000, "levels deep", id="nested lists"),
        pytest.param(b"[" + b"a." * 100 + b"a]", "levels deep", id="nested tables"),
        pytest.param(b"a." * 400_000 + b"a = 1", "levels deep", id="long key"),
        pytest.param(b"a = " + b"9" * 10_000, "not valid TOML", id="long number"),
        pytest.param("\n# café".encode("latin-1"), "line 2: this is not UTF-8", id="latin-1"),
    ],
)
def test_files_that_are_no_config(tmp_path, data, expected):
    (tmp_path / "job.toml").write_bytes(data)
    assert expected in refusal(str(tmp_path / "job.toml"))


def test_a_missing_file_names_the_nearest(tmp_path):
    path = write(tmp_path, TINY)
    assert f"did you mean {path}?" in refusal(str(tmp_path / "jobs.toml"))
    assert "did you mean quickstart?" in refusal("quickstrat")
    assert "is a folder" in refusal(str(tmp_path))


def test_values_that_turn_something_off_stay_valid():
    config = load("quickstart", ["--training.max_norm", "inf", "--fault_tolerance.outlier_factor", "0"])
    assert (as_0_4(config).optim.max_norm, config.fault_tolerance.outlier_factor) == (float("inf"), 0)


def test_a_cycle_of_bases(tmp_path):
    first = write(tmp_path, '[base]\nconfig = "b.toml"', "a.toml")
    second = write(tmp_path, '[base]\nconfig = "a.toml"', "b.toml")
    assert f"{first} -> {second} -> {first}" in refusal(first)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--tokenizer.type huggingface --hf_assets_path absent", "absent has no usable tokenizer"),
        ("--dataloader.type huggingface --dataloader.dataset c5", "use one of: c4, .*c4_test"),
        ("--dataloader.type huggingface", "only in a checkout of TorchTitan"),
        ("--validator.enable --validator.dataloader.dataset_path absent.txt", "matches no file"),
    ],
)
@pytest.mark.main
def test_missing_inputs_are_found_before_training(tmp_path, monkeypatch, flags, expected):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError, match=expected):
        check_files(load("quickstart", flags.split()))


@pytest.mark.main
def test_all_problems_come_at_once(tmp_path):
    tables = '[training]\nstep = 1\nseq_len = "long"\nsteps = 0\ngc_freq = 0\n[metrics]\nlog_frq = 1\n'
    path = write(tmp_path, TINY + tables + "[fault_tolerance]\nouter_lr = 0\n[[chaos.faults]]\nkind = 'kil'")
    with pytest.raises(ConfigError) as caught:
        load(path, ["--debug.sed", "1", "--chaos.faults", "[]"])
    lines = str(caught.value).splitlines()
    expected = ("step ", "seq_len", "log_frq", "kind", "debug.sed", "outer_lr", "steps is 0", "gc_freq")
    if is_0_4():  # The batch's keys are translated first, and TorchTitan too checks gc_freq.
        expected = ("seq_len", "step ", "log_frq", "kind", "debug.sed", "gc_freq", *expected[5:])
    assert all(key in line for key, line in zip(expected, lines, strict=True))
    assert lines[0].startswith(f"{path}: ") and lines[4].startswith("command line: ")


def test_a_model_that_does_not_know_its_vocabulary_yet(tmp_path):
    from tokenizers import Tokenizer, models

    Tokenizer(models.WordLevel({"a": 0, "b": 1}, "a")).save(str(tmp_path / "tokenizer.json"))
    config = load("quickstart", ["--tokenizer.type", "huggingface", "--hf_assets_path", str(tmp_path)])
    as_0_4(config).model.vocab_size = 1
    with pytest.raises(ConfigError, match="has 2 tokens"):
        check_files(config)
    as_0_4(config).model.vocab_size = None
    check_files(config)
