"""Token files as other tools write them, and our loaders as a test sees them on either TorchTitan."""

import struct

import numpy as np

from torchtitan_monarch.adapters.versions import is_0_4
from torchtitan_monarch.recipes.indexed import IndexedLoader
from torchtitan_monarch.recipes.tokenizer import ByteTokenizer

MEGATRON_CODES = {"uint8": 1, "int16": 3, "int32": 4, "int64": 5, "uint16": 8}


def write_megatron(prefix, sequences, dtype="uint16", first_sequences=None):
    """`first_sequences` has the first sequence of each document. By default each has one."""
    lengths = np.array([len(sequence) for sequence in sequences], "<i4")
    pointers = (lengths.cumsum(dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    firsts = np.array([*(first_sequences or range(len(sequences))), len(sequences)], "<i8")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, MEGATRON_CODES[dtype], len(lengths), len(firsts))
    with open(f"{prefix}.idx", "wb") as index:
        index.write(header + lengths.tobytes() + pointers.tobytes() + firsts.tobytes())
    np.concatenate(sequences).astype(dtype).tofile(f"{prefix}.bin")
    return prefix


class InRows:
    """A loader whose batches are pairs of inputs and labels, in rows. TorchTitan 0.4's own are flat."""

    def __init__(self, loader, shape):
        self._loader, self._shape = loader, shape

    def __getattr__(self, name):
        return getattr(self._loader, name)

    def __iter__(self):
        return map(self._pair, self._loader)

    def __next__(self):
        return self._pair(next(self._loader))

    def _pair(self, batch):
        if not is_0_4():
            return batch
        inputs = {"input": batch.input.view(self._shape), "positions": batch.positions.view(self._shape)}
        return inputs, batch.labels.view(self._shape)

    def state_dict(self):
        return self._loader.state_dict()

    def load_state_dict(self, state):
        self._loader.load_state_dict(state)


def build(config, *, rank=0, ranks=1, shape=(2, 8), tokenizer=None, **arguments):
    num_rows, length = shape
    if is_0_4():
        arguments |= {"num_tokens_per_microbatch": num_rows * length, "max_context_length": length}
    else:
        arguments |= {"local_batch_size": num_rows, "seq_len": length}
    loader = config.build(
        dp_world_size=ranks, dp_rank=rank, tokenizer=tokenizer or ByteTokenizer(), **arguments
    )
    return InRows(loader, shape)


def indexed(path=None, *, rank=0, ranks=1, shape=(2, 8), tokenizer=None, **settings):
    config = IndexedLoader.Config(dataset_path=path and str(path), **settings)
    return build(config, rank=rank, ranks=ranks, shape=shape, tokenizer=tokenizer)


def rows_of(batches):
    """Each row's inputs, positions and labels."""
    return [
        row
        for inputs, labels in batches
        for row in zip(inputs["input"].tolist(), inputs["positions"].tolist(), labels.tolist(), strict=True)
    ]


def labels_of(batches):
    """Those that count in the loss."""
    return [label for _, _, labels in rows_of(batches) for label in labels if label >= 0]
