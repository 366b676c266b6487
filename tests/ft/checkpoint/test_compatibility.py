"""What a resume may change."""

import dataclasses
from pathlib import Path

import pytest
from checkpoint_files import layout_with, manifest_with
from msgspec.structs import replace

from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.checkpoint import compatibility
from torchtitan_monarch.store.settings import CheckpointSettings

LAYOUT = layout_with(num_ranks=2, num_replicas=2, data_ranks=(0, 1), model="m", sharding="s")
SETTINGS = {"model.flavor": "'tiny'", "training.steps": "10", "fault_tolerance.sync_steps": "4"}
STORED = manifest_with(step=8, digest="d", layout=LAYOUT, settings=SETTINGS)
CONFIG = CheckpointSettings(
    run_dir="run", folder="checkpoint", is_enabled=True, is_load_only=False, interval=1, num_kept=0,
    saves_first_commit=False, load_step=None, excluded=(), settings=SETTINGS, fixed_keys=("model.flavor",),
)  # fmt: skip


@pytest.mark.parametrize(
    ("stored", "layout", "settings", "message"),
    [
        (STORED, LAYOUT, {"model.flavor": "'small'"}, "model.flavor was 'tiny', and is now 'small'"),
        (STORED, replace(LAYOUT, model="other"), {}, "other names or shapes"),
        (STORED, replace(LAYOUT, is_indexed=True), {}, "saved with a stream, and now it is indexed"),
        (replace(STORED, format=1), replace(LAYOUT, num_ranks=4), {}, "Resume with as many"),
    ],
)
def test_what_cannot_change_is_refused(stored, layout, settings, message):
    config = dataclasses.replace(CONFIG, settings=SETTINGS | settings)
    with pytest.raises(ConfigError, match=message):
        compatibility.check(Path("step-8"), stored, layout, config, is_initial=False)


@pytest.mark.parametrize("name", ["train_state", "optimiser"])
def test_an_exclusion_that_would_be_ignored_is_refused(name):
    config = dataclasses.replace(CONFIG, excluded=("optimizer", "lr_scheduler", name))
    with pytest.raises(ConfigError, match=f'exclude_from_loading has "{name}"'):
        compatibility.check(Path("step-8"), STORED, LAYOUT, config, is_initial=True)


def test_format_1_tells_of_the_few_settings_that_it_has():
    now = SETTINGS | {"training.steps": "20", "fault_tolerance.sync_steps": "8"}
    now |= {f"fault_tolerance.{key}": repr(getattr(LAYOUT, key)) for key in ("num_replicas", "num_fragments")}
    now["fault_tolerance.semi_sync_method"] = "'diloco'"
    stored = replace(STORED, format=1, settings={})
    assert compatibility.changed_settings(stored, now) == [("fault_tolerance.sync_steps", "4", "8")]


@pytest.mark.parametrize(
    ("before", "changed", "is_initial", "applied"),
    [
        ("[]", {}, False, {"dataloader", "optimizer"}),
        ("['dataloader']", {}, False, {"optimizer"}),
        ("['dataloader', 'optimizer']", {"optimizer.optimizer_kwargs.lr": "2"}, False, set()),
        ("['dataloader', 'optimizer']", {"dataloader.dataset_path": "'new'"}, False, {"dataloader"}),
        ("['dataloader', 'optimizer']", {}, True, {"dataloader", "optimizer"}),
    ],
)
def test_an_exclusion_applies_once(before, changed, is_initial, applied):
    settings = {"dataloader.dataset_path": "'old'", "optimizer.optimizer_kwargs.lr": "1"}
    stored = replace(STORED, settings=settings | {"checkpoint.exclude_from_loading": before})
    config = dataclasses.replace(CONFIG, settings=settings | changed, excluded=("dataloader", "optimizer"))
    assert compatibility.exclusions(stored, config, is_initial=is_initial) == applied
