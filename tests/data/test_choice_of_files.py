import contextlib
import gzip
import json

import numpy as np
import pytest
from token_data import indexed, labels_of

from torchtitan_monarch import plugin
from torchtitan_monarch.config_registry import check_files, load
from torchtitan_monarch.data import documents, files
from torchtitan_monarch.data.documents import zstd
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.recipes import startup

TEXTS = [f"number {number}" for number in range(50)]
LINES = "".join(json.dumps({"text": text}) + "\n" for text in TEXTS).encode()
INDEXED = ["--dataloader.type", "indexed"]
either_loader = pytest.mark.parametrize("reads_tokens", [False, True], ids=["local_text", "indexed"])


def fill(folder, contents):
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def chosen(path, reads_tokens):
    selection = files.choose(str(path)) if reads_tokens else files.choose_documents(str(path))
    return [str(selection.relative(file)) for file in selection.files], "\n".join(selection.describe())


@either_loader
def test_compressed_data_is_read_and_its_paperwork_is_not(tmp_path, reads_tokens):
    paperwork = {"LICENSE.txt": b"MIT", "README.md": b"hi", "dataset_info.json": b"{\n}", "_SUCCESS": b""}
    fill(tmp_path, {"train/0.jsonl.zst": zstd.compress(LINES), **paperwork})
    names, text = chosen(tmp_path, reads_tokens)
    assert names == ["train/0.jsonl.zst"]
    assert "leaves out LICENSE.txt, README.md, dataset_info.json (not training data)" in text


@either_loader
def test_linked_folders_and_every_compression_are_read_beside_other_data(tmp_path, reads_tokens):
    fill(
        tmp_path,
        {"in/a.jsonl": LINES, "in/LICENSE.txt": b"MIT", "in/b.jsonl.zst": LINES, "out/c.jsonl": LINES},
    )
    (tmp_path / "in/link").symlink_to(tmp_path / "out")
    (tmp_path / "out/loop").symlink_to(tmp_path / "in")
    names, text = chosen(tmp_path / "in", reads_tokens)
    assert names == ["a.jsonl", "b.jsonl.zst", "link/c.jsonl"]
    assert "leaves out LICENSE.txt (not training data)" in text


@either_loader
def test_a_small_file_beside_a_large_linked_folder_is_not_taken_for_scraps(tmp_path, reads_tokens):
    fill(tmp_path, {"in/a.txt": b"hi", "out/c.jsonl": LINES})
    (tmp_path / "in/link").symlink_to(tmp_path / "out")
    assert chosen(tmp_path / "in", reads_tokens)[0] == ["a.txt", "link/c.jsonl"]


@pytest.mark.parametrize("target", ["absent", "b.jsonl"])
@pytest.mark.parametrize("pattern", ["", "*"])
def test_a_broken_link_is_refused_by_the_indexed_loader_and_left_out_by_the_other(tmp_path, pattern, target):
    (fill(tmp_path, {"a.jsonl": LINES}) / "b.jsonl").symlink_to(target)
    with pytest.raises(ConfigError, match=r"b\.jsonl is a link to a file that is missing"):
        chosen(tmp_path / pattern, True)
    names, text = chosen(tmp_path / pattern, False)
    assert names == ["a.jsonl"] and "leaves out b.jsonl (a broken link)" in text


def test_the_text_loader_reads_a_folder_once_however_many_links_lead_to_it(tmp_path):
    fill(tmp_path, {"in/v2/deep/a.jsonl": LINES, "out/c.jsonl": LINES})
    for link, target in {"latest": "v2", "x": "../out", "y": "x", "z.jsonl": "x/c.jsonl"}.items():
        (tmp_path / "in" / link).symlink_to(target)
    names, text = chosen(tmp_path / "in", False)
    assert names == ["v2/deep/a.jsonl", "x/c.jsonl", "z.jsonl"]
    assert "leaves out latest/deep/a.jsonl, y/c.jsonl (its folder is read under another name)" in text


def test_the_text_loader_reads_one_form_of_a_file(tmp_path):
    fill(tmp_path, dict.fromkeys(["a.jsonl", "a.jsonl.gz", "a.jsonl.zst", "b.txt.bz2", "b.txt.gz"], LINES))
    names, text = chosen(tmp_path, False)
    assert names == ["a.jsonl", "b.txt.gz"]
    assert "leaves out a.jsonl.gz, a.jsonl.zst, b.txt.bz2 (another form of it is read" in text


@pytest.mark.parametrize(
    ("names", "is_refused"),
    [
        (["train.jsonl", "val.jsonl"], True),
        (["en/c4-train.00000-of-01024.json", "en/c4-validation.00000-of-00008.json"], True),
        (["train/a.jsonl", "test/b.jsonl"], True),
        (["how-to-train.jsonl", "dev-setup.jsonl"], False),
    ],
)
def test_only_a_new_run_that_would_train_on_a_folders_held_out_split_is_refused(tmp_path, names, is_refused):
    folder = fill(tmp_path / "data", dict.fromkeys(names, LINES))

    def config(*flags):
        return load("quickstart", [f"--dump_folder={tmp_path / 'run'}", *flags])

    refusal = pytest.raises(ConfigError, match="held-out data beside the training data")
    with refusal if is_refused else contextlib.nullcontext():
        plugin.validate(config(f"--dataloader.dataset_path={folder}"))
    plugin.validate(config(f"--dataloader.dataset_path={folder}/**/*.json*"))
    validating = config("--validator.enable", f"--validator.dataloader.dataset_path={folder}")
    plugin.validate(validating)
    check_files(validating)


@either_loader
@pytest.mark.parametrize(
    ("contents", "pattern", "expected"),
    [
        ({"LICENSE.txt": b"MIT", "train/a.csv": LINES}, "", "has no file of .*, only train/a.csv"),
        ({"notes.txt": b"hi", "a.arrow": LINES}, "", r"would train on 2 bytes \(notes.txt\) and leave out"),
        ({"notes.txt": b"hi", "part-00000": LINES}, "", r"leave out .* \(part-00000\); name the files"),
        ({"LICENSE.txt": LINES, "train/a.jsonl": LINES}, "*", r"leave out .* \(train/a.jsonl\)"),
    ],
)
def test_training_on_scraps_is_refused(tmp_path, contents, pattern, expected, reads_tokens):
    with pytest.raises(ConfigError, match=expected):
        chosen(fill(tmp_path, contents) / pattern, reads_tokens)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["train.jsonl", "val.jsonl"], r"held-out data .* \(val.jsonl\)"),
        (["a.jsonl", "a.jsonl.gz"], "a.jsonl.gz both compressed and not"),
    ],
)
def test_a_doubtful_folder_is_refused_and_a_glob_is_warned(tmp_path, names, expected):
    fill(tmp_path, dict.fromkeys(names, LINES))
    with pytest.raises(ConfigError, match=expected) as caught:
        chosen(tmp_path, True)
    for found, text in (chosen(tmp_path / "*", True), chosen(tmp_path / "*", False)):
        assert found == names and text.splitlines()[-1] in str(caught.value)


def test_tokens_are_not_mixed_with_text_and_a_missing_file_is_not_passed_over(tmp_path):
    assert chosen(fill(tmp_path, {"a.bin": LINES, "notes.txt": b"hi"}), True)[0] == ["a.bin"]
    with pytest.raises(ConfigError, match=r'set dataloader\.type = "indexed"'):
        chosen(tmp_path, False)
    with pytest.raises(ConfigError, match="both token files"):
        chosen(fill(tmp_path, {"a.jsonl": LINES}), True)
    assert chosen(tmp_path, False)[0] == ["a.jsonl", "notes.txt"]
    (tmp_path / "b.bin").symlink_to("absent")
    with pytest.raises(ConfigError, match=r"b\.bin is a link to a file that is missing"):
        chosen(tmp_path / "*.bin", True)


@pytest.mark.parametrize("name", ["part-00000.gz", "part-00000", "a.jsonl.1", "a.jl.gz", "a.txt"])
def test_json_lines_are_known_without_their_suffix(tmp_path, name):
    path = fill(tmp_path, {name: gzip.compress(LINES) if name.endswith("gz") else LINES}) / name
    assert [text for _, text in documents.entries(path, "text")] == TEXTS
    assert "".join(text for _, text in documents.entries(path, "text", format="text")) == LINES.decode()
    assert 'set format = "text"' in next(documents.entries(path, "body"))[1].detail


@pytest.mark.parametrize("preamble", [b"// exported\n", b"```jsonl\n", b"["])
def test_json_after_a_preamble_is_not_taken_for_text_unless_it_is_named_so(tmp_path, preamble):
    fill(tmp_path, dict.fromkeys(["part-0", "a.md"], preamble + LINES))
    assert "line 1: this is" in next(documents.entries(tmp_path / "part-0", "text"))[1].detail
    assert documents.format_of(tmp_path / "a.md") == "text"


def started(capsys, *flags):
    config = startup.with_job_defaults(load("quickstart", [str(flag) for flag in flags]))
    startup.prepare_data(config)
    return config, capsys.readouterr().err


def test_a_job_prepares_in_its_own_folder_and_validates_on_what_it_holds_out(tmp_path, capsys):
    fill(tmp_path, {"data/a.jsonl": LINES + b"{oops\n", "data/LICENSE": b"MIT"})
    config, text = started(
        capsys, *INDEXED, "--dataloader.dataset_path", tmp_path / "data", "--dump_folder", tmp_path / "run",
        "--validator.enable", "--dataloader.holdout_every", 5, "--training.seq_len", 8,
        "--fault_tolerance.max_skipped_batches", 1,
    )  # fmt: skip
    for expected in ("reads 1 file(s)", "leaves out LICENSE", "line 51: this is not JSON", '"train" split'):
        assert text.count(expected) == 1
    assert len(list((tmp_path / "run/prepared").iterdir())) == 1
    settings = {"infinite": False, "cache_folder": config.dataloader.cache_folder, "max_skipped_lines": 1}
    parts = [
        labels_of(indexed(each.dataset_path, split=each.split, holdout_every=each.holdout_every, **settings))
        for each in (config.dataloader, config.validator.dataloader)
    ]
    assert all(parts) and sorted(parts[0] + parts[1]) == sorted(
        labels_of(indexed(tmp_path / "data", **settings))
    )


def test_only_one_process_of_a_job_speaks_and_a_large_job_hears_of_the_indexed_loader(
    tmp_path, capsys, monkeypatch
):
    flags = ["--dataloader.dataset_path", fill(tmp_path, {"a.jsonl": LINES}), "--monarch.no-enable"]
    flags += ["--fault_tolerance.enable", "--fault_tolerance.num_replicas"]
    assert "indexed" not in started(capsys, *flags, 2)[1]
    assert "each of the 8 data-parallel ranks reads all of this" in started(capsys, *flags, 8)[1]
    assert started(capsys, *flags, 2, "--fault_tolerance.replica_id", 1)[1] == ""
    monkeypatch.setenv("RANK", "1")
    assert started(capsys, *flags, 2)[1] == ""


def test_tokens_for_a_larger_model_are_refused(tmp_path, capsys):
    np.save(tmp_path / "a.npy", np.arange(5000))
    with pytest.raises(ConfigError, match="the model has only 272 tokens"):
        started(capsys, *INDEXED, "--dataloader.dataset_path", tmp_path, "--dataloader.vocab_size", 5000)
