"""Which sync method a job gets: by its config, and by what its run has stored."""

import json
import shutil
from pathlib import Path

import pytest
import tomli
from config_files import TINY, write
from release2_runs import unpack

from torchtitan_monarch import cli, config_registry, plugin
from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.launcher.sync_choice import recorded_sync_settings

RELEASE_1 = Path(__file__).parents[1] / "jobs/release1/runs"
AT_THEIR_DEFAULTS = {
    "sync_steps": 20, "num_fragments": 1, "sync_delay_steps": 2, "delta_dtype": "bfloat16",
    "enable_host_offload": False, "enable_uneven_rounds": True, "outer_lr": 0.7, "outer_momentum": 0.9,
    "outer_nesterov": True,
}  # fmt: skip


@pytest.fixture
def dry_run(tmp_path, capsys, monkeypatch):
    """Returns what `launch --dry-run` shows for the folder `run`: the table, and the first comment."""
    monkeypatch.chdir(tmp_path)
    Path("script.py").touch()

    def run(status=0, **keys):
        flags = [f"--fault_tolerance.{key}={value}" for key, value in keys.items()]
        assert cli.main(["launch", "--dry-run", "--dump_folder=run", *flags, "script.py"]) == status
        printed = capsys.readouterr()
        if status:
            return printed.err
        note = next(line for line in printed.out.splitlines() if line.startswith("#"))
        return tomli.loads(printed.out)["fault_tolerance"], note

    return run


def write_events(*events):
    Path("run").mkdir(exist_ok=True)
    Path("run/events.jsonl").write_text("".join(json.dumps({"time": 1, **each}) + "\n" for each in events))


def test_the_default_is_exact_mode(dry_run):
    table, note = dry_run()
    assert (table["semi_sync_method"], note) == ("none", "# Exact mode, which is the default.")
    assert dry_run(**table)[0] == table


@pytest.mark.parametrize("key", AT_THEIR_DEFAULTS)
def test_a_key_of_a_round_means_diloco_even_at_its_default(dry_run, key):
    table, note = dry_run(**{key: AT_THEIR_DEFAULTS[key]})
    assert table["semi_sync_method"] == "diloco" and f"DiLoCo, because the config sets {key} " in note

    assigned = FaultToleranceConfig()
    setattr(assigned, key, AT_THEIR_DEFAULTS[key])
    assert assigned.method == FaultToleranceConfig(**{key: AT_THEIR_DEFAULTS[key]}).method == "diloco"


def test_a_key_that_the_method_cannot_honour_is_refused_by_name(dry_run):
    for key, value in {
        "num_fragments": 2,
        "delta_dtype": "int8",
        "outer_lr": 1.0,
        "sync_delay_steps": 1,
    }.items():
        assert f"cannot honour fault_tolerance.{key}" in dry_run(2, semi_sync_method="none", **{key: value})
    assert "fault_tolerance.outer_lr" in dry_run(2, semi_sync_method="local_sgd", outer_lr=0.5)
    assert dry_run(semi_sync_method="none", sync_steps=5, num_fragments=1)[0]["sync_steps"] == 5


def test_a_recipe_gets_its_method_when_it_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    methods = {name: config_registry.load(name).fault_tolerance.method for name in ("quickstart", "demo")}
    assert methods == {"quickstart": "none", "demo": "diloco"}

    config = config_registry.load(write(tmp_path, TINY), ["--monarch.enable", "--dump_folder=run"])
    assert plugin.with_sync_chosen(config).fault_tolerance.semi_sync_method == "none"
    config.fault_tolerance.outer_lr = 0.5
    assert plugin.with_sync_chosen(config).fault_tolerance.semi_sync_method == "diloco"
    config.fault_tolerance.semi_sync_method = "none"
    with pytest.raises(ConfigError, match="outer_lr"):
        plugin.with_sync_chosen(config)


@pytest.mark.parametrize("has_checkpoint", [True, False])
def test_a_run_of_release_1_keeps_diloco(dry_run, has_checkpoint):
    shutil.copytree(RELEASE_1 / "stored_two_ranks", "run")
    if not has_checkpoint:
        shutil.rmtree("run/checkpoint")

    table, note = dry_run()

    assert (table["semi_sync_method"], table["sync_steps"]) == ("diloco", 8)
    assert "because this run has trained that way" in note and "keeps its sync_steps = 8" in note


def test_a_run_of_release_2_keeps_each_setting_that_the_config_leaves_unset(dry_run, tmp_path):
    unpack("diloco_text", tmp_path)
    stored = {"semi_sync_method": "diloco", "sync_steps": 8, "num_fragments": 2, "sync_delay_steps": 1}
    stored |= {"enable_uneven_rounds": False, "delta_dtype": "float32"}

    assert dry_run()[0].items() >= stored.items()
    assert dry_run(sync_steps=16)[0].items() >= (stored | {"sync_steps": 16}).items()
    assert "sync_delay_steps" not in dry_run(sync_steps=2)[0]
    assert "num_fragments" not in dry_run(semi_sync_method="none")[0]


@pytest.mark.parametrize(("name", "method"), [("diloco_text", "diloco"), ("exact_chat", "none")])
def test_a_run_of_release_2_with_no_checkpoint_keeps_its_method(dry_run, tmp_path, name, method):
    unpack(name, tmp_path)
    shutil.rmtree("run/checkpoint")
    assert dry_run()[0]["semi_sync_method"] == method


def test_a_run_with_no_checkpoint_keeps_the_settings_of_its_last_launch(dry_run):
    def launch(**keys):
        return {"event": "job_started", "sync_settings": recorded_sync_settings(FaultToleranceConfig(**keys))}

    write_events(launch(), launch(outer_lr=0.5, sync_steps=6))
    table, _ = dry_run()
    assert (table["semi_sync_method"], table["outer_lr"], table["sync_steps"]) == ("diloco", 0.5, 6)

    write_events(launch())
    assert dry_run(sync_steps=6)[0]["semi_sync_method"] == "none"
    assert 'keeps its semi_sync_method, "none"' in dry_run(2, outer_lr=0.5)
