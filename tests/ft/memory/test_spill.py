"""Stores write a memory copy to disk together. Here one real part stands for each rank's."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from checkpoint_files import bits_of
from saving_rank import saving_ranks

from torchtitan_monarch.ft.checkpoint import block_form
from torchtitan_monarch.ft.checkpoint.record import RankRecord
from torchtitan_monarch.ft.memory import spill
from torchtitan_monarch.ft.protocol.memory import MemorySource, Spill
from torchtitan_monarch.observe.events import read_events
from torchtitan_monarch.store import folders
from torchtitan_monarch.store.exports import OpenCheckpoint
from torchtitan_monarch.store.lineage import Lineage
from torchtitan_monarch.store.tensors import BlockReader


@pytest.fixture
def new_rank(tmp_path):
    with saving_ranks(tmp_path) as make:
        yield make


def parts_of(rank, step, num_ranks):
    """Copies of the bytes, as each host has its own."""
    rank.commit(step)
    part, description, memory = rank.sealed_part()
    return [
        spill.SealedPart(
            part._replace(rank=number, num_ranks=num_ranks), description, memoryview(bytearray(memory))
        )
        for number in range(num_ranks)
    ]


def order_each(parts, epoch=2):
    """Give each part to a store of its own, all at once."""
    name = parts[0].part.name
    order = Spill(epoch, MemorySource(name.commit_index, name.step, ()))
    with ThreadPoolExecutor(len(parts)) as pool:
        return list(pool.map(lambda part: spill.write_ordered(order, "roster", [part]), parts))


def names_in(folder):
    return sorted(os.listdir(folder)) if folder.is_dir() else []


@pytest.mark.parametrize("method", ["none", "diloco"])
def test_a_spill_is_a_rescue_of_raw_blocks_that_the_next_epoch_keeps(new_rank, tmp_path, method):
    rank = new_rank(method)
    results = order_each(parts_of(rank, 5, num_ranks=3))
    path = rank.folder / "step-5"
    assert {(each.is_published, each.path, each.problem) for each in results} == {(True, str(path), "")}
    assert names_in(rank.folder) == ["step-5"]

    checkpoint = folders.inspect(path, 5)
    assert not checkpoint.find_damage() and checkpoint.manifest.digest == rank.state.ledger.commit.digest
    assert names_in(path) == sorted([*checkpoint.manifest.files, "manifest.json"])
    for number in range(3):
        rescued = block_form.BlockCopy(rank.state, RankRecord(rank.state.ledger), number).write(tmp_path)
        assert len(rescued.checksums) == 3 and rescued.checksums.items() <= checkpoint.manifest.files.items()
    with OpenCheckpoint(checkpoint) as opened, rank.state.global_weights():
        assert bits_of(BlockReader(opened).read("first.weight")) == bits_of(rank.model.first.weight)

    # The job may go on from the same memory copy afterwards.
    found = Lineage(folders.folders_of(rank.config), rank.config)
    assert found.candidates() == [checkpoint] and not found.fork_at(3, 5, parent_epoch=1).abandoned


def test_stores_that_race_publish_once_and_leave_nothing_else(new_rank, monkeypatch):
    monkeypatch.setattr(spill, "_POLL_SECONDS", 0.001)
    rank = new_rank()
    for step in range(1, 5):
        results = order_each(parts_of(rank, step, num_ranks=6), epoch=1 + step)
        assert {(each.path, each.problem) for each in results} == {(str(rank.folder / f"step-{step}"), "")}
        assert not folders.inspect(rank.folder / f"step-{step}", step).find_damage()
        assert len(names_in(rank.folder)) == step


def test_a_flipped_bit_is_never_published_and_leaves_no_draft(new_rank):
    rank = new_rank()
    rank.commit(1)
    sound = rank.sealed_part()
    (result,) = order_each([sound._replace(description=sound.description.replace(b"record", b"recorc"))])
    assert "does not match its digest" in result.problem
    rank.flip_a_bit_in_copy()
    (result,) = order_each([sound])
    assert "does not match its digest" in result.problem and not result.is_published
    assert names_in(rank.folder) == []


def test_a_missing_host_is_given_up_and_a_later_epoch_stops_a_spill(new_rank, monkeypatch):
    rank = new_rank()
    parts = parts_of(rank, 1, num_ranks=2)
    monkeypatch.setattr(spill, "PATIENCE_SECONDS", 0.1)
    assert "another host has written nothing" in order_each(parts[:1])[0].problem
    assert names_in(rank.folder) == []

    folders.open_epoch(folders.folders_of(rank.config), 4, "roster")
    assert all("started again" in result.problem for result in order_each(parts, epoch=3))
    for held in (parts, parts[:1]):  # A host that was cut off has only its own ranks' parts.
        spill.write_unsaved(held, 1, "roster")
        assert names_in(rank.folder) == []


def test_it_is_left_out_if_the_disk_has_the_commit_and_goes_to_the_fallback_if_need_be(new_rank, tmp_path):
    rank = new_rank(fallback_folder=str(tmp_path / "fallback"))
    parts = parts_of(rank, 1, num_ranks=1)
    rank.begin_save()
    rank.await_save()
    (result,) = order_each(parts)
    assert result.is_published and not result.path and names_in(rank.folder) == ["step-1"]

    rank.folder.rename(tmp_path / "elsewhere")
    rank.folder.touch()
    paths = {Path(result.path) for result in order_each(parts_of(rank, 2, num_ranks=2), epoch=3)}
    assert paths == set(tmp_path.glob("fallback/*/step-2")) and paths


def test_with_no_roster_the_newest_copy_that_is_whole_is_saved(new_rank, tmp_path):
    rank = new_rank()
    older, newer = parts_of(rank, 1, num_ranks=2), parts_of(rank, 2, num_ranks=2)
    spill.write_unsaved([older[0], newer[0]], 1, "roster")
    spill.write_unsaved([older[1]], 1, "roster")
    assert [path.name for path in rank.folder.glob("step-*")] == ["step-1"]

    # A partner has both ranks. A store that comes after it finds nothing to do.
    spill.write_unsaved([*older, *newer], 1, "roster")
    spill.write_unsaved([older[1], newer[1]], 1, "roster")
    assert names_in(rank.folder) == ["step-1", "step-2"]
    assert not folders.inspect(rank.folder / "step-2", 2).find_damage()
    assert [(event["step"], event["is_spill"]) for event in read_events(tmp_path)] == [(1, True), (2, True)]

    spill.write_unsaved(parts_of(rank, 3, num_ranks=2)[:1], 1, "roster")
    assert len(names_in(rank.folder)) == 3
    folders.open_epoch(folders.folders_of(rank.config), 2, "another")
    assert names_in(rank.folder) == ["step-1", "step-2"]


def test_a_store_needs_no_torch_to_spill():
    code = "import sys, torchtitan_monarch.ft.memory.spill; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
