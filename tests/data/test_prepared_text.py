import bz2
import gzip
import json
import lzma
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pyarrow
import pyarrow.parquet
import pytest
from token_data import indexed, labels_of, rows_of
from tokenizers import Tokenizer, models, pre_tokenizers
from torchtitan.components.tokenizer import HuggingFaceTokenizer

from torchtitan_monarch.data import prepared
from torchtitan_monarch.data.documents import zstd
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.recipes.indexed import IndexedLoader
from torchtitan_monarch.recipes.tokenizer import ByteTokenizer

TEXTS = [f"Café number {number}." for number in range(30)]
LINES = [json.dumps({"text": text}) + "\n" for text in TEXTS]
IN_ORDER = {"shuffle": False, "infinite": False}


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
    return folder / "torchtitan-monarch" / "prepared"


@pytest.fixture
def path(tmp_path):
    (tmp_path / "a.jsonl").write_text("".join(LINES))
    return tmp_path / "a.jsonl"


def tokens(texts):
    return [token for text in texts for token in (*text.encode(), 257)]


def described(path, seq_len=8, say=print, **settings):
    config = IndexedLoader.Config(dataset_path=str(path), **settings)
    return "\n".join(config.prepare(ByteTokenizer(), seq_len, say))


class Counting(ByteTokenizer):
    """Records the documents that it is given, and waits at the first until `may_go`."""

    def __init__(self):
        super().__init__()
        self.texts, self.has_begun, self.may_go = [], threading.Event(), threading.Event()
        self.may_go.set()

    def encode(self, text, **special_tokens):
        if text in TEXTS:
            self.texts.append(text)
            self.has_begun.set()
            assert self.may_go.wait(60)
        return super().encode(text, **special_tokens)


def words(folder, vocabulary, template=None):
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(vocabulary)}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    special_tokens = {"bos_token": "<s>", "eos_token": "</s>"} | (
        {"chat_template": template} if template else {}
    )
    (folder / "tokenizer_config.json").write_text(json.dumps(special_tokens))
    return HuggingFaceTokenizer(tokenizer_path=str(folder))


def test_every_format_gives_the_documents_with_positions_that_restart(tmp_path):
    data = "".join(LINES).encode()
    frames = zstd.compress(data[:100]) + zstd.compress(data[100:])
    for name, content in (
        ("a.jsonl.zst", frames),
        ("b.json.xz", lzma.compress(data)),
        ("c.ndjson.bz2", bz2.compress(data)),
        ("part-00000.gz", gzip.compress(data)),
        ("z.txt", b"plain"),
    ):
        (tmp_path / name).write_bytes(content)
    pyarrow.parquet.write_table(pyarrow.table({"text": [*TEXTS, None]}), tmp_path / "d.parquet")
    assert labels_of(indexed(tmp_path, **IN_ORDER)) == tokens([*TEXTS * 5, "plain"])
    inputs, positions, labels = rows_of(indexed(tmp_path, shape=(1, 20), **IN_ORDER))[0]
    assert (inputs[16:], positions[16:], labels[16:]) == (
        [257, 256, 67, 97],
        [16, 0, 1, 2],
        [-100, 67, 97, 102],
    )


def test_text_is_tokenized_once_and_again_when_it_changes(path, cache):
    tokenizer = Counting()
    first = labels_of(indexed(path, tokenizer=tokenizer, **IN_ORDER))
    assert labels_of(indexed(path, tokenizer=tokenizer, shape=(3, 5), **IN_ORDER)) == first
    assert (tokenizer.texts, os.listdir(path.parent)) == (TEXTS, [path.name])

    (kept,) = cache.iterdir()
    kept.write_bytes(kept.read_bytes()[:-20])
    assert labels_of(indexed(path, tokenizer=tokenizer, **IN_ORDER)) == first

    date = path.stat().st_mtime_ns
    path.write_text("".join(reversed(LINES)))
    os.utime(path, ns=(date, date))
    assert labels_of(indexed(path, tokenizer=tokenizer, **IN_ORDER)) == tokens(reversed(TEXTS))


def test_another_tokenizer_prepares_again_and_cannot_resume(tmp_path):
    (path := tmp_path / "a.txt").write_text("x y x")
    state = None
    for vocabulary, expected in (("? <s> </s> x y", [3, 4, 3, 2]), ("? <s> </s> y x", [4, 3, 4, 2])):
        tokenizer = words(tmp_path / "assets", vocabulary.split())
        loader = indexed(path, tokenizer=tokenizer, **IN_ORDER)
        state = state or loader.state_dict()
        assert labels_of(loader) == expected == tokenizer.encode("x y x", add_bos=True, add_eos=True)[1:]
    with pytest.raises(ConfigError, match="or the tokenizer differs"):
        loader.load_state_dict(state)


def test_ranks_that_start_together_share_the_work(tmp_path, cache):
    for number, line in enumerate(LINES):
        (tmp_path / f"{number:02}.jsonl").write_text(line)
    tokenizer = Counting()
    with ThreadPoolExecutor(6) as pool:
        loaders = list(pool.map(lambda _: indexed(tmp_path, tokenizer=tokenizer, **IN_ORDER), range(6)))
    assert all(labels_of(loader) == tokens(TEXTS) for loader in loaders)
    assert sorted(tokenizer.texts) == sorted(TEXTS)
    assert {file.suffix for file in cache.iterdir()} == {".prepared"}


def test_the_work_of_a_stalled_process_is_taken_over_and_the_wait_is_said(path, cache, monkeypatch):
    monkeypatch.setattr(prepared, "ABANDONED_SECONDS", 0.3)
    stalled, said = Counting(), []
    stalled.may_go.clear()
    with ThreadPoolExecutor(1) as pool:
        late = pool.submit(indexed, path, tokenizer=stalled, **IN_ORDER)
        assert stalled.has_begun.wait(60)
        IndexedLoader.Config(dataset_path=str(path)).prepare(Counting(), 8, said.append)
        assert [file.suffix for file in cache.iterdir()] == [".prepared"]
        stalled.may_go.set()
        assert labels_of(late.result()) == tokens(TEXTS)
    assert f"waiting for another process to tokenize {path}" in said[0]


def test_a_cache_that_cannot_be_written_names_the_setting(path):
    with pytest.raises(ConfigError, match=r"cannot be written to .* set dataloader\.cache_folder"):
        indexed(path, cache_folder=str(path / "below-a-file"))


def test_bad_lines_are_named_and_skipped_only_within_the_budget(path, cache):
    path.write_bytes(b"".join([*map(str.encode, LINES[:3]), b"{oops\n", b'{"text": "caf\xe9"}\n']))
    with pytest.raises(ConfigError, match=r"line 5: this is not UTF-8.*max_skipped_lines above 1"):
        indexed(path, max_skipped_lines=1)
    assert not list(cache.iterdir())
    assert labels_of(indexed(path, max_skipped_lines=2, **IN_ORDER)) == tokens(TEXTS[:3])
    assert f"skips {path}, line 4: this is not JSON" in described(path, max_skipped_lines=2)
    with pytest.raises(ConfigError, match="line 5"):
        indexed(path)


@pytest.mark.parametrize("mended", [LINES[9], ""], ids=["rewritten", "deleted"])
def test_a_run_goes_on_in_its_order_after_a_skipped_line_is_mended(path, mended):
    path.write_text("".join([*LINES[:9], "{oops\n", *LINES[10:]]))
    loader = indexed(path, max_skipped_lines=1)
    next(loader)
    state, expected = loader.state_dict(), rows_of(islice(loader, 50))
    path.write_text("".join([*LINES[:9], mended, *LINES[10:]]))
    for _ in range(2):
        resumed = indexed(path)
        resumed.load_state_dict(state)
        state = resumed.state_dict()
        assert rows_of(islice(resumed, 50)) == expected


def test_a_compressed_file_that_is_cut_short_is_refused(tmp_path):
    (tmp_path / "a.jsonl.zst").write_bytes(zstd.compress("".join(LINES).encode())[:-5])
    with pytest.raises(ConfigError, match=r"a\.jsonl\.zst cannot be read"):
        indexed(tmp_path, max_skipped_lines=9)


def chat(*contents):
    return [{"role": ("user", "assistant")[n % 2], "content": content} for n, content in enumerate(contents)]


def write_chats(path, chats, field="messages"):
    path.write_text("".join(json.dumps({field: messages}) + "\n" for messages in chats))
    return path


def test_only_answers_count_and_no_conversation_is_split(tmp_path):
    chats = [[{"role": "system", "content": "s"}, *chat("q", "A", "r", "B")], chat("q", "C"), chat("q", "D")]
    path = write_chats(tmp_path / "a.jsonl", [*chats, chat("q"), chat("q", "long" * 50)])
    rows = rows_of(indexed(path, format="chat", shape=(1, 120), **IN_ORDER))
    answers = [ByteTokenizer().decode(label for label in labels if label >= 0) for _, _, labels in rows]
    assert answers == ["A</assistant>B</assistant>", "C</assistant>D</assistant>"]
    assert ByteTokenizer().decode(rows[1][0]).startswith("<user>q</user><assistant>C</assistant><user>")
    assert (rows[1][1][39:42], rows[1][2].count(257)) == ([39, 0, 1], 2)
    text = described(path, 120, format="chat")
    assert "1 conversation(s) of more than 120 tokens" in text and "1 conversation(s) with no answer" in text
    with pytest.raises(ConfigError, match=r"most of them; raise training\.seq_len"):
        indexed(path, format="chat", shape=(1, 20))


def test_sharegpt_and_parquet_conversations_are_the_same(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"messages": [chat("q", "A")]}), tmp_path / "a.parquet")
    turns = [{"from": "human", "value": "q"}, {"from": "gpt", "value": "A"}]
    write_chats(tmp_path / "b.jsonl", [turns], "conversations")
    for path in tmp_path.iterdir():
        assert labels_of(indexed(path, format="chat", shape=(1, 64), **IN_ORDER)) == tokens(["A</assistant>"])


@pytest.mark.parametrize("last_only", ["", "think "], ids=["plain", "reasoning"])
def test_the_tokenizers_own_template_decides_what_counts(tmp_path, last_only):
    template = (
        "{{ bos_token }} {% for m in messages %}{{ m.role }} "
        f"{{% if loop.last and m.role == 'assistant' %}}{last_only}{{% endif %}}"
        "{{ m.content }} {{ eos_token }} {% endfor %}{% if add_generation_prompt %}assistant {% endif %}"
    )
    vocabulary = ["?", "<s>", "</s>", "user", "assistant", "think", "q", "A", "B"]
    path = write_chats(tmp_path / "a.jsonl", [chat("A", "A", "q", "B")])
    tokenizer = words(tmp_path / "assets", vocabulary, template)
    ((inputs, _, labels),) = rows_of(
        indexed(path, format="chat", tokenizer=tokenizer, shape=(1, 32), **IN_ORDER)
    )
    assert " ".join(vocabulary[label] for label in labels if label >= 0) == f"A </s> {last_only}B </s>"
    assert (inputs[:2], labels[:4]) == ([1, 3], [-100] * 4)
    with pytest.raises(ConfigError, match="needs a chat template"):
        indexed(path, format="chat", tokenizer=words(tmp_path / "bare", vocabulary))


@pytest.mark.parametrize(
    ("messages", "format", "expected"),
    [
        (chat("q", "A"), "auto", 'format = "chat"'),
        ("hello", "chat", "not a list of messages"),
        ([{"role": "bot", "content": "a"}], "chat", 'the role "bot"'),
        ([{"role": "user", "text": "a"}], "chat", 'no "content"'),
        ([{"role": "user", "content": [{"type": "image"}]}], "chat", "not text"),
    ],
)
def test_a_bad_conversation_is_named(tmp_path, messages, format, expected):
    with pytest.raises(ConfigError, match=rf"a\.jsonl, line 1: .*{expected}"):
        indexed(write_chats(tmp_path / "a.jsonl", [messages]), format=format)
