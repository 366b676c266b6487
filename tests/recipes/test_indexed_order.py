import json
import random
import subprocess
import sys
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from token_data import indexed, labels_of, rows_of

from torchtitan_monarch.data import files, order
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.recipes.indexed import IndexedLoader, Source

WIDE = {"vocab_size": 10**6}


def counting(path, first, count):
    """Every token is another number, so a label shows where it came from."""
    np.save(path, np.arange(first, first + count, dtype="int32"))
    return str(path)


@pytest.fixture
def folder(tmp_path):
    for name, first, count in (("a", 0, 300), ("b", 300, 3), ("c", 303, 700)):
        counting(tmp_path / f"{name}.npy", first, count)
    return tmp_path


@pytest.mark.parametrize(("ranks", "num_rows"), [(1, 1), (2, 3), (7, 2), (200, 1)])
@pytest.mark.main
def test_every_layout_reads_the_one_order_and_every_token_once(folder, ranks, num_rows):
    one_order = rows_of(indexed(folder, shape=(1, 8), infinite=False, **WIDE))
    loaders = [
        indexed(folder, rank=rank, ranks=ranks, shape=(num_rows, 8), infinite=False, **WIDE)
        for rank in range(ranks)
    ]
    batches = [batch for step in zip(*loaders, strict=True) for batch in step]
    assert rows_of(batches)[: len(one_order)] == one_order != sorted(one_order)
    assert sorted(labels_of(batches)) == list(range(1, 1003))
    assert loaders[0].num_samples == loaders[0].samples_per_epoch == len(one_order) == 126


def test_a_seek_or_a_state_moves_a_live_iterator_in_any_layout(folder):
    one_order = rows_of(islice(indexed(folder, **WIDE), 200))
    loader = indexed(folder, rank=1, ranks=3, **WIDE)
    batches = iter(loader)
    for sample in (301, 0, 125):
        loader.seek_sample(sample)
        assert rows_of([next(batches)]) == one_order[sample + 2 : sample + 4]
    other = indexed(folder, **WIDE)
    other.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert (other.next_sample, other.num_samples) == (131, None)
    assert rows_of([next(other)]) == one_order[131:133]


def test_each_epoch_and_each_seed_has_its_own_order(folder):
    rows = rows_of(islice(indexed(folder, **WIDE), 126))
    seeded = rows_of(islice(indexed(folder, seed=-1, **WIDE), 63))
    assert rows[:126] != rows[126:] != seeded != rows[:126]
    assert sorted(rows[:126]) == sorted(rows[126:]) == sorted(seeded)
    assert labels_of(indexed(folder, shuffle=False, infinite=False, **WIDE)) == list(range(1, 1003))


@pytest.mark.parametrize("length", [1, 2, 2**16 - 1, 2**16, 2**16 + 1])
def test_the_shuffle_is_a_permutation(length):
    assert sorted(order.shuffled(index, length, 3) for index in range(length)) == list(range(length))


def test_the_shuffle_is_the_one_that_stored_runs_rely_on():
    assert [order.shuffled(index, 65538, 3) for index in range(3)] == [42407, 51356, 40198]
    assert [order.shuffled(index, 10, 0) for index in range(4)] == [2, 8, 4, 9]


def test_grain_is_not_imported_before_a_shuffle_needs_it():
    code = "import sys, torchtitan_monarch.data.order; sys.exit('grain' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("seed", range(20))
def test_a_mixture_keeps_its_shares_and_repeats_no_row_early(seed):
    draw = random.Random(seed)
    lengths = [draw.randint(1, 200) for _ in range(draw.randint(1, 9))]
    weights = draw.choice([None, [draw.uniform(0.1, 5) for _ in lengths]])
    quotas = order.quotas(lengths, weights)
    mixture = order.SampleOrder([order.SplitRows(length, "all", 50) for length in lengths], quotas, seed)
    total = mixture.samples_per_epoch
    taken = [[] for _ in lengths]
    for sample in range(3 * total):
        source, row = mixture.locate(sample)
        taken[source].append(row)
        assert abs(len(taken[source]) - (sample + 1) * quotas[source] / total) < 3
    for rows, length, quota, weight in zip(taken, lengths, quotas, weights or lengths, strict=True):
        assert len(rows) == 3 * quota
        assert abs(quota - sum(lengths) * weight / sum(weights or lengths)) <= 1
        passes = [rows[first : first + length] for first in range(0, len(rows), length)]
        assert all(len(set(each)) == len(each) and max(each) < length for each in passes)


def test_weights_set_the_shares_of_the_samples(tmp_path):
    weights = {"a": 3, "b": 1, "c": 0}
    sources = [
        Source(path=counting(tmp_path / f"{name}.npy", 10_000 * number, 801), weight=weight)
        for number, (name, weight) in enumerate(weights.items())
    ]
    rows = rows_of(indexed(sources=sources, infinite=False, **WIDE))
    assert Counter(inputs[0] // 10_000 for inputs, _, _ in rows) == {0: 150, 1: 50}


@pytest.mark.parametrize("num_rows", [4, 5, 127, 128, 1000, 4099])
def test_the_splits_partition_the_rows(num_rows):
    train, held_out = (order.SplitRows(num_rows, split, 4) for split in ("train", "validation"))
    rows = [part.row(index) for part in (train, held_out) for index in range(len(part))]
    assert sorted(rows) == list(range(num_rows))
    assert 0.19 < len(held_out) / num_rows <= 0.25


def test_a_rank_reads_only_its_own_samples(folder, monkeypatch):
    loader, sizes, read_at = indexed(folder, rank=3, ranks=8, **WIDE), [], files.read_at
    monkeypatch.setattr(files, "read_at", lambda *call: sizes.append(call[2]) or read_at(*call))
    assert len(labels_of(islice(loader, 5))) * 4 < sum(sizes) <= 5 * 2 * 9 * 4


def test_a_resume_in_another_order_is_refused_with_the_cause(folder, tmp_path_factory):
    def mixed(weight=1, **settings):
        sources = [
            Source(path=str(folder / "a.npy"), weight=1),
            Source(path=str(folder / "c.npy"), weight=weight),
        ]
        return indexed(sources=sources, **WIDE, **settings)

    state = mixed().state_dict()
    for settings, expected in (
        ({"seed": 1}, "dataloader.seed was 0, and now it is 1"),
        ({"shape": (2, 9)}, "training.seq_len was 8"),
        ({"split": "train"}, "validator.enable"),
        ({"weight": 2}, "weights are not"),
    ):
        with pytest.raises(ConfigError, match=expected):
            mixed(**settings).load_state_dict(state)
    folder = folder.rename(tmp_path_factory.mktemp("moved") / "data")
    mixed(shape=(5, 8), ranks=3).load_state_dict(state)
    np.save(folder / "c.npy", np.load(folder / "c.npy")[::-1])
    with pytest.raises(ConfigError, match=r"c\.npy is not the data that this run was saved with"):
        mixed().load_state_dict(state)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "has no data"),
        ({"dataset_path": " "}, "is empty"),
        ({"dataset_path": "a", "sources": [Source(path="b")]}, "both dataset_path and sources"),
        ({"sources": [Source(path="a", weight=1), Source(path="b")]}, "only some"),
        ({"sources": [Source(path="a", weight=0)]}, "every weight"),
        ({"sources": [Source(path="a", weight=float("nan"))]}, "sources.0.weight is nan"),
    ],
)
def test_bad_settings_are_named(settings, expected):
    with pytest.raises(ConfigError, match=expected):
        IndexedLoader.Config(**settings).check()
