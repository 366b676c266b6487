"""Stalled storage, the pairing of releases, and what a resume may change."""

import copy
import dataclasses
import random
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from checkpoint_files import layout_with, manifest_with
from msgspec.structs import replace

from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.checkpoint import changes
from torchtitan_monarch.ft.checkpoint.block_form import BlockCopy
from torchtitan_monarch.ft.checkpoint.context import SaveError, UnfitError, on_each
from torchtitan_monarch.ft.checkpoint.record import RankRecord
from torchtitan_monarch.ft.checkpoint.releases import Releases
from torchtitan_monarch.ft.methods import fragment
from torchtitan_monarch.ft.methods.shared_state import SharedState
from torchtitan_monarch.ft.protocol.ledger import Commit, CommitIndex
from torchtitan_monarch.ft.state.ledger import Ledger
from torchtitan_monarch.store.exports import OpenCheckpoint
from torchtitan_monarch.store.files import StorageRunner, note_progress
from torchtitan_monarch.store.folders import SupersededError, inspect
from torchtitan_monarch.store.settings import CheckpointSettings
from torchtitan_monarch.store.tensors import BlockReader

LAYOUT = layout_with(num_ranks=2, num_replicas=2, data_ranks=(0, 1), model="m", sharding="s")
SETTINGS = {"model.flavor": "'tiny'", "training.steps": "10", "fault_tolerance.sync_steps": "4"}
STORED = manifest_with(step=8, digest="d", layout=LAYOUT, settings=SETTINGS)
CONFIG = CheckpointSettings(
    run_dir="run", folder="checkpoint", is_enabled=True, is_load_only=False, interval=1, num_kept=0,
    saves_first_commit=False, load_step=None, excluded=(), settings=SETTINGS, fixed_keys=("model.flavor",),
)  # fmt: skip


def test_retries_strand_one_thread_which_stops_once_it_wakes():
    storage, thawed, threads, finished = StorageRunner(0.2), threading.Event(), [], []

    def work():
        threads.append(threading.current_thread())
        thawed.wait()
        note_progress()
        finished.append(True)

    for _ in range(3):
        with pytest.raises(TimeoutError, match="no progress"):
            storage.call(work)
    thawed.set()
    (stranded,) = threads
    stranded.join()
    assert not finished
    storage.set_stall_seconds(60)
    storage.call(work)
    assert finished


def test_slow_work_that_progresses_is_waited_for():
    def work():
        for _ in range(150):
            time.sleep(0.01)
            note_progress()
        return "done"

    assert StorageRunner(1.0).call(work) == "done"


@pytest.mark.parametrize("seed", range(5))
def test_each_snapshot_gets_its_own_release_whichever_comes_first(seed):
    choice, releases, expected = random.Random(seed), Releases(), []
    words = [choice.random() < 0.5 for _ in range(20)]
    unsent = iter(words)
    for is_snapshot in choice.sample([True, False] * 20, 40):
        if is_snapshot:
            expected.append(releases.expect())
        else:
            releases.give(next(unsent))
    assert [release.wait() for release in expected] == words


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
        changes.check(Path("step-8"), stored, layout, config, is_initial=False)


def test_format_1_tells_of_the_few_settings_that_it_has():
    now = SETTINGS | {"training.steps": "20", "fault_tolerance.sync_steps": "8"}
    now |= {f"fault_tolerance.{key}": repr(getattr(LAYOUT, key)) for key in ("num_replicas", "num_fragments")}
    now["fault_tolerance.semi_sync_method"] = "'diloco'"
    stored = replace(STORED, format=1, settings={})
    assert changes.changes(stored, now) == [("fault_tolerance.sync_steps", "4", "8")]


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
    assert changes.exclusions(stored, config, is_initial=is_initial) == applied


@pytest.mark.parametrize("method", ["diloco", "none"])
def test_the_index_of_raw_blocks_gives_the_global_weights(tmp_path, method, monkeypatch):
    monkeypatch.setattr(fragment, "SPAN_ELEMENTS", 512)  # A weight then lies in several spans.
    model = torch.nn.Sequential(torch.nn.Linear(30, 40), torch.nn.BatchNorm1d(40)).bfloat16()
    model[0].bias.requires_grad_(False)
    optimizer = torch.optim.AdamW(weight for weight in model.parameters() if weight.requires_grad)
    model(torch.randn(4, 30).bfloat16()).sum().backward()
    optimizer.step()
    settings = FaultToleranceConfig(semi_sync_method=method)
    state = SharedState([model], [optimizer], torch.device("cpu"), settings)
    expected = copy.deepcopy(model.state_dict())
    if method == "diloco":
        optimizer.step()  # The replica's own weights are now ahead of the global ones.

    checksums, _ = BlockCopy(
        state, RankRecord(Ledger(Commit(commit_index=CommitIndex(1, 1), step=1))), 0
    ).write(tmp_path)
    manifest = manifest_with(form="blocks", layout=layout_with(semi_sync_method=method), files=checksums)
    (tmp_path / "manifest.json").write_bytes(manifest.encode())
    with OpenCheckpoint(inspect(tmp_path, 1)) as pinned:
        stored = BlockReader(pinned)
        torch.testing.assert_close(
            {name: stored.read(name) for name in stored.tensors}, expected, rtol=0, atol=0
        )


@pytest.mark.parametrize(("error", "kind"), [(SupersededError, UnfitError), (OSError, SaveError)])
def test_only_a_save_of_an_epoch_that_is_over_is_not_tried_again(error, kind):
    def publish():
        raise error("refused")

    with pytest.raises(SaveError, match="refused") as raised:
        on_each(SimpleNamespace(gather=lambda value: [value]), publish)
    assert type(raised.value) is kind
