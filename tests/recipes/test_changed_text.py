"""The text loader on files that are bad, mended or changed."""

import gzip
import json
import random
import zlib
from itertools import islice

import pytest
import torch.distributed.checkpoint as dcp
from token_data import build, labels_of, rows_of

from torchtitan_monarch.data import text_files
from torchtitan_monarch.data.documents import zstd
from torchtitan_monarch.errors import ConfigError, FatalError
from torchtitan_monarch.recipes import dataloader
from torchtitan_monarch.recipes.dataloader import LocalTextLoader
from torchtitan_monarch.recipes.tokenizer import ByteTokenizer

# Each is one batch.
TEXTS = [f"text {number:02}" for number in range(60)]
LINES = [json.dumps({"text": text}) + "\n" for text in TEXTS]
COMPRESS = {".jsonl": bytes, ".gz": gzip.compress, ".zst": zstd.compress}
OTHER_DATA = "is not the data that this run was saved with"


def write(path, lines=LINES, **changed):
    lines = [changed.get(f"at{number}", line) for number, line in enumerate(lines)]
    path.write_bytes(COMPRESS.get(path.suffix, bytes)("".join(lines).encode(errors="surrogateescape")))
    return path


def loader(path, *, rank=0, ranks=1, state=None, on_skip=None, **settings):
    config = LocalTextLoader.Config(dataset_path=str(path), **settings)
    built = build(config, rank=rank, ranks=ranks, shape=(1, 8), on_skip=on_skip)
    built.load_state_dict(state)
    return built


def numbers(batches, count=None):
    return [int(ByteTokenizer().decode(labels_of([batch]))[5:]) for batch in islice(batches, count)]


@pytest.fixture
def is_large(monkeypatch):
    """Too large to be read through before training."""
    monkeypatch.setattr(text_files, "_SMALL_BYTES", 0)
    monkeypatch.setattr(dataloader, "CHECKED_CHARS", 20)


@pytest.mark.parametrize("bad", ["{oops\n", '{"text": 5}\n', '{"body": "a"}\n', '{"text": "\udce9"}\n'])
def test_a_bad_line_is_skipped_and_told_once_within_the_budget(tmp_path, bad):
    path, told = write(tmp_path / "a.jsonl", at20=bad, at21=bad), []
    shards = [loader(path, rank=rank, ranks=3, max_skipped_lines=2, on_skip=told.append) for rank in range(3)]
    assert sorted(numbers(shards[0], 19) + numbers(shards[1], 20) + numbers(shards[2], 19)) == [
        number for number in range(60) if number not in (20, 21)
    ]
    assert sorted(line.split(":")[0] for line in told) == [f"{path}, line 21", f"{path}, line 22"]
    assert numbers(shards[0], 19)[-1] == 57


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.jsonl.zst"])
@pytest.mark.parametrize("mended", [LINES[40], ""], ids=["rewritten", "deleted"])
def test_past_the_budget_it_stops_and_goes_on_once_the_lines_are_mended(tmp_path, name, mended, is_large):
    path = write(tmp_path / name, at10="{oops\n", at40='{"text": "cut\n')
    LocalTextLoader.Config(dataset_path=str(path)).check()
    seen, states = [], []
    for rank, count in enumerate((3, 15)):  # Only the second has passed the line that is skipped.
        shard = loader(path, rank=rank, ranks=2, max_skipped_lines=1)
        seen += numbers(shard, count)
        states.append(shard.state_dict())
        with pytest.raises(FatalError, match=r"line 41: this is not JSON.*max_skipped_lines above 1"):
            numbers(loader(path, rank=rank, ranks=2, state=states[-1], max_skipped_lines=1))
    write(path, at10=LINES[10], at40=mended)
    for rank, state in enumerate(states):
        once = loader(path, rank=rank, ranks=2, state=state).state_dict()
        seen += numbers(loader(path, rank=rank, ranks=2, state=once, infinite=False))
    assert sorted(seen) == [number for number in range(60) if mended or number != 40]


def test_deleting_a_line_that_was_skipped_goes_on_with_a_warning(tmp_path, caplog):
    path = write(tmp_path / "a.jsonl", at0="{oops\n", at10="{oops\n")
    source = loader(path, max_skipped_lines=2)
    numbers(source, 58 + 20)
    state = source.state_dict()
    assert numbers(loader(write(path, at0="", at10=""), state=state), 3) == [22, 23, 24]
    assert "the ranks' turns shift" in caplog.text


def test_a_file_that_was_cut_short_can_be_copied_again(tmp_path):
    lines = [
        json.dumps({"text": text, "id": random.Random(text).randbytes(500).hex()}) + "\n" for text in TEXTS
    ]
    path = write(tmp_path / "a.jsonl.gz", lines)
    path.write_bytes(path.read_bytes()[:-100])
    source = loader(path)
    with pytest.raises(FatalError, match="cannot be read"):
        numbers(source)
    rest = numbers(loader(write(path, lines), state=source.state_dict(), infinite=False))
    assert rest == list(range(source.state_dict()["dp_rank_0"]["document"] + 1, 60))


def test_a_bad_passage_of_text_is_named_by_its_line(tmp_path):
    passages = [f"{number}" * 600 + "\n\n" for number in range(5)]
    path, told = write(tmp_path / "a.txt", passages, at3="fine\n" + "\udce9" * 600 + "\n\n"), []
    source = loader(path)
    list(islice(source, 100))
    rest = loader(path, state=source.state_dict(), max_skipped_lines=1, infinite=False, on_skip=told.append)
    assert set(ByteTokenizer().decode(labels_of(rest))) == set("124\n")
    assert told == [f"{path}, line 8: this is not UTF-8; save the file as UTF-8."]


CHANGES = {
    "shuffled": lambda a, b: write(a, random.Random(0).sample(LINES, 60)),
    "a later file is shuffled": lambda a, b: write(b, random.Random(0).sample(LINES, 60)),
    "files are swapped": lambda a, b: (write(a, LINES[::-1]), write(b)),
    "a word that was read": lambda a, b: write(a, at3=LINES[3].replace("03", "xx")),
    "a line that was read is gone": lambda a, b: write(a, at3=""),
    "a file is added": lambda a, b: write(a.with_name("c.jsonl")),
}


@pytest.mark.parametrize("change", CHANGES)
def test_other_data_of_any_size_is_refused(tmp_path, change, is_large):
    paths = write(tmp_path / "a.jsonl"), write(tmp_path / "b.jsonl", LINES[::-1])
    source = loader(tmp_path)
    numbers(source, 10)
    state = source.state_dict()
    CHANGES[change](*paths)
    with pytest.raises(ConfigError, match=OTHER_DATA):
        loader(tmp_path, state=state)


@pytest.mark.parametrize("num_read", [10, 70])
def test_data_that_is_known_to_have_no_bad_line_may_not_change_anywhere(tmp_path, num_read, request):
    if num_read > len(LINES):
        request.getfixturevalue("is_large")
    source = loader(path := write(tmp_path / "a.jsonl"))
    numbers(source, num_read)
    state = source.state_dict()
    with pytest.raises(ConfigError, match=OTHER_DATA):
        loader(write(path, at50=LINES[51]), state=state)


def release_1_state(path, document):
    position = len("".join(LINES[:document]))
    return {
        "dp_rank_0": {"epoch": 0, "file": 0, "position": position, "document": document, "token": 8},
        "world_size": 1,
        "fingerprint": zlib.crc32(str([path.stat().st_size]).encode()),
    }


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_plain_checkpoint_of_release_1_loads_and_is_saved_in_the_new_form(tmp_path):
    path = write(tmp_path / "a.jsonl", at40="{oops\n")
    dcp.save({"dataloader": release_1_state(path, 7)}, checkpoint_id=tmp_path / "old")
    dcp.load({"dataloader": (source := loader(path))}, checkpoint_id=tmp_path / "old")
    assert numbers(source, 2) == [8, 9]
    dcp.save({"dataloader": source}, checkpoint_id=tmp_path / "new")
    dcp.load({"dataloader": (source := loader(write(path)))}, checkpoint_id=tmp_path / "new")
    assert numbers(source, 40) == list(range(10, 50))


def test_a_run_of_release_1_that_read_json_as_text_goes_on_only_if_told_to(tmp_path):
    path = write(tmp_path / "part-00000")
    with pytest.raises(ConfigError, match=r'set dataloader\.format = "text"'):
        loader(path, state=release_1_state(path, 0))
    rows = rows_of(islice(loader(path, state=release_1_state(path, 0), format="text"), 1))
    assert bytes(rows[0][2]).decode() == LINES[0][8:16]
