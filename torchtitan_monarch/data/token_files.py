"""Reads files of token ids: Megatron's `.bin` and `.idx`, NumPy's `.npy`, llm.c's shards, and bare arrays."""

import bisect
import io
import itertools
import math
import struct
import tokenize
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from torchtitan_monarch.data import files
from torchtitan_monarch.errors import ConfigError

_MEGATRON_MAGIC = b"MMIDIDX\0\0"
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_DTYPES = {1: "<u1", 2: "<i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_NUMPY_MAGIC = b"\x93NUMPY"
_LLM_C_DTYPES = {struct.pack("<2i", 20240520, 1): "<u2", struct.pack("<2i", 20240801, 7): "<u4"}
_LLM_C_HEADER_BYTES = 1024
_NOT_ARRAYS = {
    b"PK\x03\x04": "a zip archive, as torch.save and numpy.savez write",
    b"version https://git-lfs": "a Git LFS pointer",
    b"\x1f\x8b\x08": "compressed",
    b"\x28\xb5\x2f\xfd": "compressed",
}
_CHECKED_TOKENS = 1024
_MIN_TOKENS_TO_JUDGE = 32
_PAGE = 32
# Offsets of documents rise about evenly, so guessing by proportion is nearly always enough.
_MAX_GUESSES = 8


class TokenSpan(NamedTuple):
    """Consecutive tokens of a source, as three arrays of one length."""

    ids: np.ndarray
    starts: np.ndarray
    """True where a document starts."""

    counts: np.ndarray
    """True where the token counts in the loss."""


class Vocabulary(NamedTuple):
    """Every id must be below `size`, and a document ends at `eos_id` if that is known."""

    size: int
    eos_id: int | None


@dataclass(frozen=True)
class SortedNumbers:
    """A sorted array of 64-bit integers in a file, which a few small reads search however long it is."""

    path: Path
    offset: int
    length: int

    def __getitem__(self, index: int) -> int:
        return self._read(index, 1)[0]

    def between(self, least: int, end: int, ceiling: int) -> Iterator[tuple[int, int]]:
        """Yield each number in `range(least, end)` after its index. `ceiling` is about the largest."""
        first, page = self._find(least, ceiling)
        while True:
            for index, number in enumerate(page, first):
                if number >= end:
                    return
                if number < least:
                    raise ConfigError(
                        f"{self.path} is damaged: its offsets are not in order; write it again."
                    )
                yield index, number
            first += len(page)
            if first >= self.length:
                return
            page = self._read(first, _PAGE)

    def _find(self, least: int, ceiling: int) -> tuple[int, tuple[int, ...]]:
        """Return the index of the first number not below `least`, and the numbers read from there on."""
        low = floor = 0
        high = self.length
        attempts = itertools.count()
        while low < high:
            is_guess = next(attempts) < _MAX_GUESSES and floor <= least < ceiling
            share = (least - floor) / (ceiling - floor) if is_guess else 0.5
            middle = low + int((high - low) * share)
            first = max(low, middle - _PAGE // 2)
            page = self._read(first, _PAGE)
            if page[-1] < least:
                low = first + len(page)
                floor = page[-1]
            elif page[0] >= least and first > low:
                high = first
                ceiling = page[0]
            else:
                below = bisect.bisect_left(page, least)
                return first + below, page[below:]
        return low, ()

    def _read(self, first: int, count: int) -> tuple[int, ...]:
        count = min(count, self.length - first)
        return struct.unpack(f"<{count}q", files.read_at(self.path, self.offset + 8 * first, 8 * count))


@dataclass(frozen=True)
class _MegatronIndex:
    """Says where the documents of a `.bin` file start."""

    pointers: SortedNumbers
    """The byte at which each sequence starts."""

    documents: SortedNumbers | None
    """The first sequence of each document. None if each has one sequence."""

    def starts(self, first_byte: int, end_byte: int, num_bytes: int) -> list[int]:
        pointers = dict(self.pointers.between(first_byte, end_byte, num_bytes))
        if self.documents is None or not pointers:
            return list(pointers.values())
        firsts = self.documents.between(min(pointers), max(pointers) + 1, self.pointers.length)
        return [pointers[sequence] for _, sequence in firsts]


@dataclass(frozen=True)
class TokenFile:
    """An array of token ids that lies in a file from `offset` on. Every id is checked as it is read."""

    path: Path
    dtype: np.dtype
    offset: int
    num_tokens: int
    vocabulary: Vocabulary
    index: _MegatronIndex | None = None
    row_length: int | None = None

    def read(self, first: int, count: int) -> TokenSpan:
        width = self.dtype.itemsize
        ids = self._ids(first, count)
        starts = np.zeros(count, bool)
        if self.index is not None:
            pointers = self.index.starts(first * width, (first + count) * width, self.num_tokens * width)
            for pointer in pointers:
                starts[pointer // width - first] = True
        elif self.vocabulary.eos_id is not None:
            starts[1:] = ids[:-1] == self.vocabulary.eos_id
        if self.row_length:
            starts[-first % self.row_length :: self.row_length] = True
        if first == 0:
            starts[0] = True
        return TokenSpan(ids, starts, np.ones(count, bool))

    def _ids(self, first: int, count: int) -> np.ndarray:
        width = self.dtype.itemsize
        data = files.read_at(self.path, self.offset + first * width, count * width)
        ids = np.frombuffer(data, self.dtype)
        if count and self._is_out_of_range(ids):
            at = next(at for at, each in enumerate(ids.tolist()) if not 0 <= each < self.vocabulary.size)
            raise ConfigError(
                f"{self.path}: token {first + at:,} has the id {ids[at]}, outside the vocabulary of "
                f"{self.vocabulary.size:,}; {self._fix}."
            )
        return ids

    def _is_out_of_range(self, ids: np.ndarray) -> bool:
        if int(ids.max()) >= self.vocabulary.size:
            return True
        return self.dtype.kind == "i" and ids.min() < 0

    @property
    def _fix(self) -> str:
        width = f"set token_dtype if the file is not {self.dtype.name}, " if self._is_bare else ""
        return f"{width}use the tokenizer that wrote the file, or set dataloader.vocab_size"

    @property
    def _is_bare(self) -> bool:
        return self.index is None and self.offset == 0

    def check(self, num_windows: int) -> np.ndarray:
        """Look at evenly spaced windows for ids that cannot be right. Return the ids that were seen."""
        # A few special tokens beyond the range are usual, as with bytes.
        if self.vocabulary.size > 1.1 * np.iinfo(self.dtype).max:
            raise ConfigError(
                f"{self.path} is read as {self.dtype.name}, too narrow for the vocabulary of "
                f"{self.vocabulary.size:,}; {self._fix}."
            )
        count = min(_CHECKED_TOKENS, self.num_tokens)
        firsts = sorted(
            {n * (self.num_tokens - count) // (num_windows - 1) // 4 * 4 for n in range(num_windows)}
        )
        windows = [self._ids(first, count) for first in firsts]
        if count >= _MIN_TOKENS_TO_JUDGE:
            self._judge(windows)
        return np.concatenate(windows, dtype=np.int64, casting="unsafe")

    def _judge(self, windows: list[np.ndarray]) -> None:
        """Refuse a file that was not written to its end, or that is read at the wrong width."""
        if not windows[-1].any():
            raise ConfigError(
                f"{self.path} ends in nothing but zeros, as a file does that was not written to its end; "
                "write or copy it again."
            )
        # The upper halves of wider ids are tiny: below 4 for any vocabulary of up to 262,144.
        lower = np.concatenate([window[0::2] for window in windows])
        upper = np.concatenate([window[1::2] for window in windows])
        if self._is_bare and upper.max() < 4 <= lower.max():
            raise ConfigError(
                f"{self.path} is not {self.dtype.name}: read so, every second id is almost zero; "
                "set token_dtype to the wider type that it was written with."
            )


def open_tokens(path: Path, dtype_name: str | None, vocabulary: Vocabulary) -> TokenFile:
    """Work out a file's layout from its index or header, and check its size against that."""
    size = path.stat().st_size
    head = files.read_at(path, 0, min(size, _LLM_C_HEADER_BYTES))
    if size == 0:
        raise ConfigError(f"{path} is empty; copy it again, or leave it out.")
    if files.is_compressed(path):
        raise ConfigError(f"{path} is compressed, so a token cannot be found in it; decompress it.")
    if path.suffix == ".bin" and path.with_suffix(".idx").exists():
        file = _open_megatron(path, path.with_suffix(".idx"), vocabulary)
    elif head.startswith(_NUMPY_MAGIC):
        file = _open_numpy(path, head, vocabulary)
    elif head[:8] in _LLM_C_DTYPES and len(head) == _LLM_C_HEADER_BYTES:
        (num_tokens,) = struct.unpack_from("<i", head, 8)
        file = TokenFile(path, np.dtype(_LLM_C_DTYPES[head[:8]]), _LLM_C_HEADER_BYTES, num_tokens, vocabulary)
    else:
        file = _open_bare(path, head, size, dtype_name, vocabulary)
    if dtype_name not in (None, file.dtype.name):
        raise ConfigError(
            f"{path} says that it is {file.dtype.name}, not {dtype_name}; leave token_dtype unset."
        )
    expected = file.offset + file.num_tokens * file.dtype.itemsize
    if size != expected:
        source = path.with_suffix(".idx").name if file.index else "its header"
        cause = "it is cut short" if size < expected else "they do not belong together"
        raise ConfigError(
            f"{path} has {size:,} bytes and {source} says {expected:,}, so {cause}; copy it again."
        )
    return file


def _open_bare(
    path: Path, head: bytes, size: int, dtype_name: str | None, vocabulary: Vocabulary
) -> TokenFile:
    for magic, what in _NOT_ARRAYS.items():
        if head.startswith(magic):
            raise ConfigError(f"{path} is {what}, not an array of tokens; write the ids with numpy.save.")
    if dtype_name is None:
        raise ConfigError(
            f"{path} has no header and no {path.with_suffix('.idx').name} beside it, so the width of "
            'its ids is unknown; put the index back, or set token_dtype, such as "uint16" or "uint32".'
        )
    dtype = np.dtype(dtype_name).newbyteorder("<")
    if size % dtype.itemsize:
        raise ConfigError(
            f"{path} has {size:,} bytes, which is no whole number of {dtype_name} ids; "
            "if it is cut short copy it again, and otherwise change token_dtype."
        )
    return TokenFile(path, dtype, 0, size // dtype.itemsize, vocabulary)


def _open_numpy(path: Path, head: bytes, vocabulary: Vocabulary) -> TokenFile:
    header = io.BytesIO(head)
    try:
        is_first = np.lib.format.read_magic(header) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if is_first else np.lib.format.read_array_header_2_0
        shape, is_fortran, dtype = read(header)
    except (ValueError, SyntaxError, TypeError, tokenize.TokenError) as error:
        raise ConfigError(f"{path} has a damaged header ({error}); copy it again.") from None
    if dtype.kind not in "iu" or len(shape) not in (1, 2) or is_fortran:
        order = " in Fortran's order" if is_fortran else ""
        raise ConfigError(
            f"{path} holds {dtype.name} of shape {shape}{order}; save integers in one dimension, or in rows."
        )
    row_length = shape[1] if len(shape) == 2 and shape[1] > 1 else None
    return TokenFile(path, dtype, header.tell(), math.prod(shape), vocabulary, row_length=row_length)


def _open_megatron(path: Path, index: Path, vocabulary: Vocabulary) -> TokenFile:
    header = files.read_at(index, 0, _MEGATRON_HEADER.size)
    magic, version, code, num_sequences, num_documents = _MEGATRON_HEADER.unpack(header)
    if magic != _MEGATRON_MAGIC or version != 1 or code not in _MEGATRON_DTYPES:
        raise ConfigError(
            f"{index} is not a Megatron index of integer tokens; write it with preprocess_data.py."
        )
    dtype = np.dtype(_MEGATRON_DTYPES[code])
    pointers_at = _MEGATRON_HEADER.size + 4 * num_sequences
    documents_at = pointers_at + 8 * num_sequences
    size = index.stat().st_size
    expected = documents_at + 8 * num_documents
    if size != expected:
        cause = "it is cut short" if size < expected else "it is damaged, or of multimodal data"
        raise ConfigError(
            f"{index} has {size:,} bytes and its header says {expected:,}, so {cause}; copy it again."
        )
    pointers = SortedNumbers(index, pointers_at, num_sequences)
    num_bytes = 0
    # The first length and the second pointer show the width that the ids were really written with.
    first_and_last = sorted({0, num_sequences - 1}) if num_sequences else []
    for sequence in first_and_last:
        (length,) = struct.unpack("<i", files.read_at(index, _MEGATRON_HEADER.size + 4 * sequence, 4))
        num_bytes = pointers[sequence] + length * dtype.itemsize
        if sequence + 1 < num_sequences and (pointers[0], pointers[1]) != (0, num_bytes):
            raise ConfigError(f"{index} is damaged: its offsets do not fit {dtype.name} ids; write it again.")
    documents = (
        None if num_documents in (0, num_sequences + 1) else SortedNumbers(index, documents_at, num_documents)
    )
    return TokenFile(
        path, dtype, 0, num_bytes // dtype.itemsize, vocabulary, _MegatronIndex(pointers, documents)
    )
