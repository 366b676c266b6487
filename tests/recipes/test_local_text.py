import gzip
import json
from collections import Counter
from itertools import islice

import pyarrow
import pyarrow.parquet
import pytest
from token_data import build
from tokenizers import Tokenizer, models, pre_tokenizers

from torchtitan_monarch.config_registry import check_files, load
from torchtitan_monarch.data import documents, files
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.recipes.dataloader import LocalTextLoader
from torchtitan_monarch.recipes.tokenizer import ByteTokenizer

TEXTS = [f"Café number {number}. " + "word " * (number % 7 * 3) for number in range(40)]
JSON_LINES = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS)


def loader(path, *, rank=0, ranks=1, shape=(2, 16), tokenizer=None, **settings):
    config = LocalTextLoader.Config(dataset_path=path and str(path), **settings)
    return build(config, rank=rank, ranks=ranks, shape=shape, tokenizer=tokenizer)


def plain(batch):
    return batch[0]["input"].tolist(), batch[0]["positions"].tolist(), batch[1].tolist()


def texts_of(path, **settings):
    """The documents of one pass, put together again from the labels."""
    labels = [labels.item() for _, labels in loader(path, shape=(1, 1), infinite=False, **settings)]
    ends = [index for index, label in enumerate(labels) if label == ByteTokenizer().eos_id]
    return [ByteTokenizer().decode(labels[start:end]) for start, end in zip([0, *ends], ends, strict=False)]


def read(path):
    chosen = files.choose_documents(str(path)).files
    return [text for file in chosen for _, text in documents.entries(file, "text")]


@pytest.fixture
def corpus(tmp_path):
    """A folder with one file of each format."""
    (tmp_path / "a.jsonl").write_text(JSON_LINES[:-1], encoding="utf-8-sig")
    pyarrow.parquet.write_table(pyarrow.table({"text": TEXTS[:9]}), tmp_path / "b.parquet", row_group_size=4)
    (tmp_path / "c.txt").write_text("".join("é" * 300 + "\n\n" for _ in range(4)), "utf-16", newline="\r\n")
    (tmp_path / "d.jsonl.gz").write_bytes(gzip.compress("".join(JSON_LINES.splitlines(True)[:5]).encode()))
    return tmp_path


@pytest.mark.main
def test_rows_are_packed_with_next_token_labels_and_positions_by_document(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "ab"}\n{"text": "cdef"}\n')
    (batch,) = loader(tmp_path, shape=(2, 4), infinite=False)
    a, b, c, d, e, f = b"abcdef"
    assert plain(batch) == (
        [[256, a, b, 256], [c, d, e, f]],
        [[0, 1, 2, 0], [0, 1, 2, 3]],
        [[a, b, 257, c], [d, e, f, 257]],
    )


def test_a_resume_at_any_batch_continues_exactly(corpus):
    settings = {"rank": 1, "ranks": 2, "shape": (2, 23)}
    source = loader(corpus, **settings)
    states, batches = [source.state_dict()], []
    for batch in islice(source, 120):
        batches.append(plain(batch))
        states.append(json.loads(json.dumps(source.state_dict())))
    assert states[-1]["dp_rank_1"]["epoch"] >= 1
    for index, state in enumerate(states[:-3]):
        resumed = loader(corpus, **settings)
        resumed.load_state_dict(state)
        assert [plain(batch) for batch in islice(resumed, 3)] == batches[index : index + 3]


def test_a_live_iterator_follows_a_loaded_state(corpus):
    source = loader(corpus)
    iterator, start = iter(source), source.state_dict()
    first = plain(next(iterator))
    next(iterator)
    source.load_state_dict(start)
    assert plain(next(iterator)) == first


def test_a_resume_on_other_data_or_shards_is_refused(corpus):
    state = loader(corpus).state_dict()
    with pytest.raises(ConfigError, match="saved as 1 shards and is now 2"):
        loader(corpus, ranks=2).load_state_dict(state)
    with pytest.raises(ConfigError, match="not the data that this run was saved with"):
        loader(corpus / "a.jsonl").load_state_dict(state)


def test_ranks_and_splits_partition_the_documents(corpus):
    settings = {"ranks": 3, "holdout_every": 4}
    shards = {
        split: [texts_of(corpus / "a.jsonl", rank=rank, split=split, **settings) for rank in range(3)]
        for split in ("train", "validation")
    }
    assert [len(shard) for shard in shards["train"]] == [10, 10, 10]
    assert [len(shard) for shard in shards["validation"]] == [4, 3, 3]
    assert Counter(text for split in shards.values() for shard in split for text in shard) == Counter(TEXTS)


def test_validation_holds_out_part_of_the_training_data(corpus):
    flags = ["--dataloader.dataset_path", str(corpus)]
    assert load("quickstart", flags).dataloader.split == "all"
    config = load("quickstart", [*flags, "--validator.enable"])
    assert (config.dataloader.split, config.validator.dataloader.split) == ("train", "validation")
    assert config.validator.dataloader.dataset_path == str(corpus)
    own = load("quickstart", [*flags, "--validator.enable", "--validator.dataloader.dataset_path", "x.txt"])
    assert (own.dataloader.split, own.validator.dataloader.split) == ("all", "all")


def test_the_built_in_text_is_sharded_and_resumable():
    source = loader(None, ranks=2)
    first = plain(next(iter(source)))
    assert first != plain(next(iter(loader(None, rank=1, ranks=2))))
    resumed = loader(None, ranks=2)
    resumed.load_state_dict(source.state_dict())
    assert plain(next(iter(resumed))) == plain(next(iter(source))) != first
    assert sum(len(text) for _, text in documents.read_python_library()) > 2_000_000


def test_a_hugging_face_tokenizer_works_and_must_fit_the_model(tmp_path):
    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(300)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "a.txt").write_text("w5 w6 w7 w8")
    config = load("quickstart", ["--tokenizer.type", "huggingface", "--hf_assets_path", str(tmp_path)])
    tokenizer = config.tokenizer.build(tokenizer_path=str(tmp_path))
    batch = next(iter(loader(tmp_path / "a.txt", shape=(1, 3), tokenizer=tokenizer)))
    assert plain(batch) == ([[5, 6, 7]], [[0, 1, 2]], [[6, 7, 8]])
    with pytest.raises(ConfigError, match="has 300 tokens and the model only 272"):
        check_files(config)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends_do_not_change_the_text(tmp_path, encoding, newline):
    prose = "\n\n".join(TEXTS * 3)
    (tmp_path / "mes données [1].JSONL").write_text("\n" + JSON_LINES, encoding, newline=newline)
    (tmp_path / "prose.txt").write_text(prose, encoding, newline=newline)
    assert read(tmp_path / "mes données [1].JSONL") == TEXTS
    assert "".join(read(tmp_path / "prose.txt")) == prose


def test_one_long_line_is_cut_so_that_ranks_can_share_it(tmp_path):
    (tmp_path / "a.txt").write_text("é" * 10_000, "utf-8")
    assert [len(text) for text in read(tmp_path)] == [4096, 4096, 1808]


def test_a_folder_is_read_in_order_without_its_clutter(tmp_path):
    for name in ("b.txt", "a/z.md", "README.md", ".git/c.txt", "._b.txt", "d.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    assert read(tmp_path) == ["a/z.md", "b.txt"]
    assert read(tmp_path / "**" / "*.md") == ["README.md", "a/z.md"]


@pytest.mark.parametrize(
    ("name", "data", "expected"),
    [
        ("a.txt", b"", "has no text"),
        ("a.txt", b" \n\n", "has no text"),
        ("a.txt", b"one passage", "1 document(s), too few for 2 shard(s)"),
        ("a.txt", b"fine\ncaf\xe9\n", "line 2: this is not UTF-8"),
        ("a.txt", b"a\0b", "NUL bytes"),
        ("a.txt.gz", gzip.compress(b"cut short")[:-9], "cannot be read"),
        ("a.csv", b"id,text\n", ".csv files are not supported"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": \n', "line 3: this is not JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}\n', 'line 2: there is no field "text"; set text_field'),
        ("a.jsonl", b'{"text": ["a"]}\n', 'line 1: "text" is not a string'),
        ("a.jsonl", b'{"text": null}\n', "has no text"),
        ("a.jsonl", b'{"a":' * 100_000, "line 1: this is not JSON"),
        ("a.json", b'[\n{"text": "a"}\n]', "line 1: this is a JSON array"),
        ("a.parquet", b"version https://git-lfs", "is not valid Parquet"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_check_names_the_file_and_the_fault(tmp_path, name, data, expected):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ConfigError) as caught:
        LocalTextLoader.Config(dataset_path=str(tmp_path / name)).check(num_shards=2)
    assert name in str(caught.value)
    assert expected in str(caught.value)


def test_check_refuses_a_missing_path_and_a_wrong_column(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"id": [1], "body": ["a"]}), tmp_path / "a.parquet")
    for settings, expected in (
        ({"dataset_path": str(tmp_path / "absent*")}, "matches no file"),
        ({"dataset_path": str(tmp_path)}, "one of: id, body"),
        ({"dataset_path": str(tmp_path), "text_field": "id"}, 'row 1: "id" is not a string'),
    ):
        with pytest.raises(ConfigError, match=expected):
            LocalTextLoader.Config(**settings).check()


def test_an_empty_shard_is_an_error_and_not_an_endless_loop(tmp_path):
    (tmp_path / "a.txt").write_text("one passage")
    with pytest.raises(ConfigError, match="too few for 2 shard"):
        next(iter(loader(tmp_path, rank=1, ranks=2)))
