import pickle
import sys

import cloudpickle
import pytest
from config_files import TINY, by_release, refusal, write

from torchtitan_monarch.adapters.titan.compat import as_0_4
from torchtitan_monarch.adapters.titan.config import queries
from torchtitan_monarch.adapters.versions import is_0_4
from torchtitan_monarch.config import files
from torchtitan_monarch.config.schema import Fault
from torchtitan_monarch.config_registry import load


def test_flags_beat_the_file_and_the_file_beats_the_recipe(tmp_path):
    path = write(tmp_path, TINY + "[training]\nsteps = 7\nseq_len = 32\n")
    config = load(path, ["--training.steps", "9"])
    assert (config.training.steps, as_0_4(config).training.max_context_length) == (9, 32)
    assert queries.pass_tokens(config) // 32 == queries.pass_tokens(load("quickstart")) // 128


@pytest.mark.parametrize(
    ("flags", "enabled"),
    [
        ("--monarch.enable", True),
        ("--monarch.enable --training.steps 3", True),
        ("--monarch.enable=True", True),
        ("--monarch.enable false", False),
        ("--monarch.enable --monarch.no-enable", False),
        ("--monarch.no_enable activation-checkpoint:full", False),
    ],
)
def test_boolean_flags(flags, enabled):
    assert load("quickstart", flags.split()).monarch.enable is enabled


@pytest.mark.main
def test_flags_take_the_type_of_their_field():
    flags = "--dump-folder 007 --checkpoint.load_step -1 --training.steps 1e3 --debug.seed None"
    flags += " --chaos.kinds kill,hang --optimizer.param-groups.0.optimizer-kwargs.betas [0.8,0.9]"
    config = load("quickstart", [*flags.split(), "--chaos.faults", '[{kind = "nan", step = 3}]'])
    assert (config.dump_folder, as_0_4(config).checkpointer.load_step, config.debug.seed) == ("007", -1, None)
    assert type(config.dump_folder) is str and type(config.training.steps) is int
    assert config.chaos.kinds == ["kill", "hang"]
    assert config.chaos.faults == [Fault(kind="nan", step=3)]
    kwargs = queries.optimizer_groups(config)[0].settings
    assert (kwargs["betas"], kwargs["weight_decay"]) == ((0.8, 0.9), 0.1)


@pytest.mark.main
def test_lists_of_tables_replace_the_recipes(tmp_path):
    text = """
    [[optimizer.param_groups]]
    pattern = "norm"
    optimizer_name = "Adam"
    optimizer_kwargs = { lr = 0.5 }
    [[chaos.faults]]
    kind = "hang"
    replica = 1
    """
    config = load(write(tmp_path, TINY + text))
    (group,) = queries.optimizer_groups(config)
    assert (group.pattern, group.settings["lr"]) == ("norm", 0.5)
    assert not group.settings.get("weight_decay")  # The recipe's group has 0.1.
    assert config.chaos.faults == [Fault(kind="hang", replica=1)]


@pytest.mark.main
def test_type_chooses_a_tables_class(tmp_path):
    text = '[activation_checkpoint]\ntype = "full"\npreserve_rng_state = false\n[loss]\ntype = "chunked"\n'
    path = write(tmp_path, TINY + text)
    config = load(path)
    key = by_release("activation_remat", "activation_checkpoint")
    assert type(getattr(config, key)).__qualname__ == by_release("FullActivationRematConfig", "FullAC.Config")
    assert is_0_4() or config.activation_checkpoint.preserve_rng_state is False
    assert config.loss.loss_fn.global_vocab_size == as_0_4(config).model.vocab_size
    assert getattr(load(path, ["activation-checkpoint:none"]), key) is None
    by_path = load(path, ["--loss.type", "torchtitan.components.loss.CrossEntropyLoss"])
    assert type(by_path.loss).__qualname__ == "CrossEntropyLoss.Config"


def test_a_flag_can_repair_a_file(tmp_path):
    path = write(tmp_path, TINY + "[fault_tolerance]\nmin_replica_size = 3\n")
    assert "min_replica_size is 3" in refusal(path)
    assert load(path, ["--fault_tolerance.num_replicas", "4"]).fault_tolerance.min_replica_size == 3


@pytest.mark.main
def test_flavor_swaps_the_model_and_the_losses_vocabulary(tmp_path):
    config = load(write(tmp_path, '[base]\nmodule = "llama3"\nconfig = "llama3_debugmodel"\nflavor = "1B"\n'))
    assert (len(as_0_4(config).model.layers), as_0_4(config).model.dim) == (16, 2048)
    assert config.loss.loss_fn.global_vocab_size == 128256
    assert load("quickstart", ["--base.flavor", "1B"]).loss.global_vocab_size == 128256


def test_files_build_on_each_other(tmp_path):
    write(tmp_path, '[base]\nconfig = "quickstart"\nflavor = "tiny"\n[training]\nsteps = 5\n', "a/low.toml")
    config = load(
        write(tmp_path, '[base]\nconfig = "../a/low.toml"\n[training]\nseq_len = 16\n', "b/top.toml")
    )
    assert (config.training.steps, as_0_4(config).training.max_context_length) == (5, 16)
    assert as_0_4(config).model.dim == 64  # As in the tiny flavor.
    assert config.monarch.enable


def test_a_users_recipe_in_the_working_directory(tmp_path, monkeypatch):
    recipe = """
from torchtitan_monarch.recipes.quickstart import quickstart
def mine():
    config = quickstart()
    config.training.steps = 11
    return config
"""
    write(tmp_path, recipe, "users_recipes.py")
    write(tmp_path, "import absent_dependency", "broken_recipes.py")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])
    path = write(tmp_path, '[base]\nmodule = "users_recipes"\nconfig = "mine"\n')
    config = load(path)
    assert (config.training.steps, config.recipes) == (11, (("users_recipes", "mine"),))
    assert "absent_dependency" in refusal(path, "--base.module", "broken_recipes")


@pytest.mark.main
def test_a_config_survives_pickling():
    config = load("quickstart", ["--chaos.faults", '[{kind = "kill"}]', "--validator.enable"])
    copy = pickle.loads(cloudpickle.dumps(config))
    assert (copy.chaos, copy.dataloader, copy.training) == (config.chaos, config.dataloader, config.training)
    assert as_0_4(copy).model.vocab_size == as_0_4(config).model.vocab_size


@pytest.mark.parametrize("name", files.shipped())
@pytest.mark.main
def test_every_shipped_file_loads(name):
    config = load(name)
    assert as_0_4(config).model is not None
    assert config.training == load(str(files.shipped()[name])).training
