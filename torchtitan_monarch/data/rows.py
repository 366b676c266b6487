"""The files of a source as one stream of tokens, cut into rows."""

import bisect
import itertools
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from torchtitan_monarch.data.token_files import TokenSpan


class Tokens(Protocol):
    @property
    def num_tokens(self) -> int: ...

    def read(self, first: int, count: int) -> TokenSpan: ...


class Rows:
    """A row has one token more than `seq_len`, for its last label. The next row starts with that token."""

    def __init__(self, files: Sequence[Tokens], seq_len: int) -> None:
        self._files = files
        self._seq_len = seq_len
        self._starts = [0, *itertools.accumulate(file.num_tokens for file in files)]
        self.num_tokens = self._starts[-1]

    def __len__(self) -> int:
        return (max(0, self.num_tokens - 1) + self._seq_len - 1) // self._seq_len

    def read(self, row: int) -> TokenSpan:
        """Only the last row can be short."""
        first = row * self._seq_len
        end = min(first + self._seq_len + 1, self.num_tokens)
        runs = []
        while first < end:
            file = bisect.bisect_right(self._starts, first) - 1
            count = min(end, self._starts[file + 1]) - first
            runs.append(self._files[file].read(first - self._starts[file], count))
            first += count
        return runs[0] if len(runs) == 1 else TokenSpan(*map(np.concatenate, zip(*runs, strict=True)))
