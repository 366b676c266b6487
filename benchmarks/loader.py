"""What the indexed loader reads, and the CPU time that it takes, beside the text loader.

It needs Linux, and about 1 GB in the temporary folder. One process builds the loader of one rank.

Target: 5M tokens a second.
"""

import argparse
import gzip
import json
import random
import shutil
import statistics
import struct
import tempfile
import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from runs import print_table

from torchtitan_monarch.data.documents import read_python_library
from torchtitan_monarch.recipes.dataloader import LocalTextLoader
from torchtitan_monarch.recipes.indexed import IndexedLoader
from torchtitan_monarch.recipes.tokenizer import ByteTokenizer

VOCAB_SIZE = 50_257
MEAN_DOCUMENT_TOKENS = 600
BATCH_TOKENS = 8 * 2048
RANKS = (2, 16, 256)
PLACES = (0.1, 0.5, 0.99)


def write_tokens(folder: Path, num_tokens: int) -> None:
    """The same random documents as a Megatron pair and as a flat array."""
    draw = np.random.default_rng(0)
    lengths = draw.geometric(1 / MEAN_DOCUMENT_TOKENS, num_tokens // MEAN_DOCUMENT_TOKENS).astype("<i4")
    ends = lengths.cumsum(dtype="<i8")
    ids = draw.integers(0, VOCAB_SIZE - 1, ends[-1], "<u2")
    ids[ends - 1] = VOCAB_SIZE - 1
    ids.tofile(folder / "megatron.bin")
    np.save(folder / "flat.npy", ids)
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, len(lengths), len(lengths) + 1)
    arrays = (lengths, 2 * (ends - lengths), np.arange(len(lengths) + 1, dtype="<i8"))
    (folder / "megatron.idx").write_bytes(header + b"".join(array.tobytes() for array in arrays))


def write_text(folder: Path, num_bytes: int) -> None:
    lines = "".join(json.dumps({"text": text}) + "\n" for _, text in read_python_library()).encode()
    text = lines * (1 + num_bytes // len(lines))
    (folder / "text.jsonl").write_bytes(text)
    (folder / "text.jsonl.gz").write_bytes(gzip.compress(text, 1))


def configs(folder: Path) -> dict[str, Any]:
    def indexed(name: str, **settings: Any) -> Any:
        return IndexedLoader.Config(
            dataset_path=str(folder / name), cache_folder=str(folder / "cache"), **settings
        )

    tokens = {"vocab_size": VOCAB_SIZE, "eos_id": VOCAB_SIZE - 1}
    return {
        "indexed, Megatron": indexed("megatron", **tokens),
        "indexed, flat array": indexed("flat.npy", **tokens),
        "indexed, JSON lines": indexed("text.jsonl"),
        "local_text, JSON lines": LocalTextLoader.Config(dataset_path=str(folder / "text.jsonl")),
        "local_text, gzipped": LocalTextLoader.Config(dataset_path=str(folder / "text.jsonl.gz")),
    }


def build(config: Any, num_ranks: int = 1, seq_len: int = 2048) -> Any:
    return config.build(
        dp_world_size=num_ranks,
        dp_rank=num_ranks // 2,
        tokenizer=ByteTokenizer(),
        seq_len=seq_len,
        local_batch_size=BATCH_TOKENS // seq_len,
    )


def cost(work: Callable[..., Any], *arguments: Any) -> tuple[Any, float, int]:
    """The result, the CPU seconds, and the bytes that the kernel counts as read, cached or not."""
    process = psutil.Process()
    num_bytes, seconds = process.io_counters().read_chars, time.process_time()
    result = work(*arguments)
    return result, time.process_time() - seconds, process.io_counters().read_chars - num_bytes


def train_on(loader: Any, num_batches: int) -> int:
    return sum(int(np.count_nonzero(labels.numpy() >= 0)) for _, labels in islice(loader, num_batches))


def start(config: Any, num_ranks: int) -> Any:
    loader = build(config, num_ranks)
    loader.state_dict()
    return loader


def bytes_read(config: Any) -> dict[str, str]:
    row = {}
    for num_ranks in RANKS:
        loader, _, at_start = cost(start, config, num_ranks)
        num_tokens, _, num_bytes = cost(train_on, loader, 12)
        row[f"Bytes a token, {num_ranks} ranks"] = f"{num_bytes / num_tokens:.2f}"
    return row | {"Read at the start": f"{at_start / 1e6:.2f} MB"}


def speed(config: Any) -> dict[str, str]:
    row = {}
    for seq_len in (2048, 128):
        loader = build(config, seq_len=seq_len)
        train_on(loader, 1)
        num_tokens, seconds, _ = cost(train_on, loader, 100)
        row[f"Tokens a CPU second, rows of {seq_len}"] = f"{num_tokens / seconds / 1e6:.1f}M"
    return row


def seek(config: Any, text_bytes: int) -> dict[str, str]:
    """A seek and the next batch. The text loader cannot go to a sample, so it is given a saved cursor."""
    loader, row = build(config), {}

    def go(place: Any) -> None:
        loader.seek_sample(place) if isinstance(place, int) else loader.load_state_dict(place)
        train_on(loader, 1)

    for part in PLACES:
        if isinstance(loader, IndexedLoader):
            first = int(part * loader.samples_per_epoch)
            places: list[Any] = [first + random.randrange(loader.samples_per_epoch // 200) for _ in range(25)]
        else:
            places = [cursor_at(config, int(part * text_bytes))] * 3
        row[f"Seek to {part:.0%}"] = f"{statistics.median(cost(go, each)[1] for each in places) * 1e3:.2f} ms"
    return row


def cursor_at(config: Any, offset: int) -> dict[str, Any]:
    """The state of a text loader at the first line after `offset`."""
    with Path(config.dataset_path.removesuffix(".gz")).open("rb") as file:
        file.seek(offset)
        file.readline()
        state = build(config).state_dict()
        _, history = json.loads(state["dp_rank_0"]["position"])
        state["dp_rank_0"]["position"] = json.dumps([str(file.tell()), history])
    return state


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=150_000_000, help="in each token file")
    parser.add_argument("--text-bytes", type=int, default=2**26)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    folder = Path(tempfile.mkdtemp())
    try:
        write_tokens(folder, arguments.tokens)
        write_text(folder, arguments.text_bytes)
        cases = configs(folder)
        loader, seconds, _ = cost(build, cases["indexed, JSON lines"])
        rate = loader.samples_per_epoch * 2048 / seconds
        print(f"Preparing the text, once: {rate / 1e6:.1f}M tokens a CPU second")
        train_on(build(cases["indexed, flat array"], seq_len=128), 1)  # Grain's import is in no figure.
        print_table({name: bytes_read(config) for name, config in cases.items()})
        print_table(
            {name: speed(config) | seek(config, arguments.text_bytes) for name, config in cases.items()}
        )
    finally:
        shutil.rmtree(folder)


if __name__ == "__main__":
    main()
