import random
import struct

import numpy as np
import pytest
import torch
from token_data import indexed, labels_of, rows_of, write_megatron

from torchtitan_monarch.data.token_files import SortedNumbers
from torchtitan_monarch.errors import ConfigError

DOCUMENTS = [[*range(5 + number, 5 + number + number % 11), 257] for number in range(200)]
IDS = np.concatenate(DOCUMENTS)
IN_ORDER = {"shuffle": False, "infinite": False}


def bare(folder, dtype="uint16", name="a.bin", ids=IDS):
    ids.astype(dtype).tofile(folder / name)
    return folder / name


def saved(folder, ids):
    np.save(folder / "a.npy", ids)
    return folder / "a.npy"


def llm_c(folder):
    header = struct.pack("<3i", 20240520, 1, len(IDS)).ljust(1024, b"\0")
    (folder / "a.bin").write_bytes(header + IDS.astype("<u2").tobytes())
    return folder / "a.bin"


def megatron(folder, dtype="uint16"):
    return write_megatron(folder / "a.v1_text", DOCUMENTS, dtype)


def sentences(folder):
    """As `--split-sentences` writes them: each document is two sequences, and the first may be empty."""
    halves = [half for ids in DOCUMENTS for half in (ids[: len(ids) // 2], ids[len(ids) // 2 :])]
    return write_megatron(folder / "a", halves, first_sequences=range(0, len(halves), 2))


def cut(path, num_bytes):
    path.write_bytes(path.read_bytes()[:-num_bytes])
    return path


@pytest.mark.parametrize(
    ("write", "dtype"),
    [
        (megatron, None),
        (lambda folder: f"{megatron(folder, 'int32')}.idx", None),
        (lambda folder: f"{megatron(folder)}.bin", "uint16"),
        (lambda folder: f"{megatron(folder)}*", None),
        (lambda folder: megatron(folder).parent, None),
        (sentences, None),
        (llm_c, None),
        (lambda folder: saved(folder, IDS), None),
        (lambda folder: saved(folder, IDS.astype(">u2")), None),
        (bare, "uint16"),
        (lambda folder: bare(folder, "uint32", "no-header.npy"), "uint32"),
    ],
)
def test_every_format_gives_the_same_rows(tmp_path, write, dtype):
    rows = rows_of(indexed(write(tmp_path), token_dtype=dtype, shape=(1, 16), **IN_ORDER))
    assert [label for _, _, labels in rows for label in labels if label >= 0] == IDS[1:].tolist()
    in_document = [position for ids in DOCUMENTS for position in range(len(ids))]
    for number, (inputs, positions, _) in enumerate(rows[:-1]):
        assert inputs == IDS[16 * number :][:16].tolist()
        assert positions == [min(column, in_document[16 * number + column]) for column in range(16)]


def test_documents_end_where_the_index_the_rows_or_eos_id_say(tmp_path):
    def positions(path, **settings):
        return rows_of(indexed(path, shape=(1, 6), **IN_ORDER, **settings))[0][1]

    assert positions(write_megatron(tmp_path / "m", [[1, 257, 3], [4, 5, 6, 7]])) == [0, 1, 2, 0, 1, 2]
    assert positions(saved(tmp_path, np.arange(8).reshape(2, 4))) == [0, 1, 2, 3, 0, 1]
    path = saved(tmp_path, np.array([1, 257, 3, 9, 5, 6, 7]))
    assert positions(path, eos_id=9) == [0, 1, 2, 3, 0, 1]
    assert positions(path, vocab_size=50_000) == [0, 1, 2, 3, 4, 5]


def zipped(folder):
    torch.save(torch.tensor(IDS), folder / "a.bin")
    return folder / "a.bin"


def other_index(folder):
    write_megatron(folder / "a", DOCUMENTS[:-1])
    return bare(folder)


def lost(folder, suffix):
    write_megatron(folder / "b", DOCUMENTS)
    write_megatron(folder / "a", DOCUMENTS).with_suffix(suffix).unlink()
    return folder


@pytest.mark.parametrize(
    ("write", "settings", "expected"),
    [
        (
            lambda d: cut(write_megatron(d / "a", DOCUMENTS).with_suffix(".bin"), 2),
            {},
            "a.bin has .* cut short",
        ),
        (
            lambda d: cut(write_megatron(d / "a", DOCUMENTS).with_suffix(".idx"), 8),
            {},
            "a.idx has .* cut short",
        ),
        (other_index, {}, "a.bin has .* a.idx says .* do not belong together"),
        (lambda d: lost(d, ".bin"), {}, "a.idx has no a.bin"),
        (lambda d: lost(d, ".idx"), {}, "a.bin has no header and no a.idx"),
        (megatron, {"token_dtype": "int32"}, "text.bin says that it is uint16"),
        (megatron, {"vocab_size": 128_256}, "text.bin is read as uint16, too narrow"),
        (megatron, {"vocab_size": 200}, "text.bin: token 0 has the id 257, outside the vocabulary of 200"),
        (lambda d: cut(saved(d, IDS), 8), {}, "a.npy has .* cut short"),
        (lambda d: cut(llm_c(d), 2), {}, "a.bin has .* cut short"),
        (lambda d: saved(d, IDS.astype(float)), {}, "a.npy holds float64"),
        (lambda d: saved(d, np.asfortranarray(IDS[:20].reshape(4, 5))), {}, "a.npy holds .* Fortran"),
        (lambda d: saved(d, np.array([1, -100, 2])), {}, "a.npy: token 1 has the id -100"),
        (lambda d: saved(d, np.append(IDS, [0] * 2000)), {}, "a.npy ends in nothing but zeros"),
        (lambda d: cut(bare(d), 1), {"token_dtype": "uint16"}, "a.bin has .* no whole number"),
        (lambda d: bare(d, "uint32"), {"token_dtype": "uint16"}, "a.bin is not uint16"),
        (lambda d: bare(d, "int64"), {"token_dtype": "int32"}, "a.bin is not int32"),
        (lambda d: bare(d, ids=IDS[:100]), {"token_dtype": "uint32"}, "a.bin: token 0 .* set token_dtype"),
        (lambda d: bare(d, ids=IDS[:0]), {"token_dtype": "uint16"}, "a.bin is empty"),
        (lambda d: bare(d, name="a.bin.zst"), {}, "a.bin.zst is compressed"),
        (zipped, {"token_dtype": "uint8"}, "a.bin is a zip archive"),
    ],
)
def test_a_damaged_or_mismatched_file_is_refused_by_name(tmp_path, write, settings, expected):
    with pytest.raises(ConfigError, match=expected):
        indexed(write(tmp_path), **settings)


def test_a_fault_that_the_start_does_not_see_is_named_when_it_is_read(tmp_path):
    ids = np.tile(IDS, 200)
    ids[3000] = 999
    loader = indexed(saved(tmp_path, ids), shape=(1, 100), **IN_ORDER)
    loader.seek_sample(30)
    with pytest.raises(ConfigError, match=r"a\.npy: token 3,000 has the id 999"):
        next(loader)
    cut(tmp_path / "a.npy", 10_000)
    loader.seek_sample(loader.num_samples - 1)
    with pytest.raises(ConfigError, match=r"a\.npy is cut short"):
        next(loader)


@pytest.mark.parametrize("name", ["a.npy", "m.idx"])
def test_a_damaged_header_is_refused_or_changes_no_token(tmp_path, name):
    saved(tmp_path, IDS.astype("uint16"))
    write_megatron(tmp_path / "m", DOCUMENTS)
    path, draw = tmp_path / name, random.Random(0)
    sound = path.read_bytes()
    for at in range(80):
        path.write_bytes(sound[:at] + bytes([draw.randrange(256)]) + sound[at + 1 :])
        try:
            assert labels_of(indexed(path, shape=(1, 2048), **IN_ORDER)) == IDS[1:].tolist()
        except ConfigError as error:
            assert str(path.with_suffix("")) in str(error)


@pytest.mark.parametrize("seed", range(10))
def test_an_index_is_searched_rightly_however_uneven_its_documents(tmp_path, seed):
    draw = random.Random(seed)
    numbers = np.cumsum(
        [int(draw.paretovariate(0.6)) - 1 for _ in range(draw.choice([1, 33, 5000]))]
    ).tolist()
    np.array([-1, *numbers], "<i8").tofile(tmp_path / "a")
    stored = SortedNumbers(tmp_path / "a", 8, len(numbers))
    for _ in range(50):
        least = draw.choice(numbers) + draw.randint(-1, 1)
        found = stored.between(least, end := least + draw.randint(1, 3000), numbers[-1])
        assert list(found) == [pair for pair in enumerate(numbers) if least <= pair[1] < end]
