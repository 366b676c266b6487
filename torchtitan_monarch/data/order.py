"""The one order of samples: which row of which source has each number. It is arithmetic, with no state."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

import numpy as np
import xxhash

Split = Literal["all", "train", "validation"]

# Grain permutes at least this many numbers and tries again until one is in range, which takes
# milliseconds for a short range.
_MIN_GRAIN_LENGTH = 2**16
_HELD_OUT_RUNS = 32


def shuffled(index: int, length: int, seed: int) -> int:
    """Where a seeded permutation of `range(length)` takes `index`."""
    if length < _MIN_GRAIN_LENGTH:
        return int(_permutation(length, seed)[index])
    from grain.experimental import index_shuffle  # It takes half a second, which other jobs are spared.

    # Grain's result is no permutation if `max_index` is a power of two. Then one more number is
    # permuted, and passed over.
    max_index = length if (length - 1).bit_count() == 1 else length - 1
    while (index := index_shuffle(index, max_index=max_index, seed=seed, rounds=4)) >= length:
        pass
    return index


@functools.lru_cache(maxsize=512)
def _permutation(length: int, seed: int) -> np.ndarray:
    # NumPy promises that this generator's results never change.
    return np.random.RandomState(seed).permutation(length).astype(np.uint16)


@dataclass(frozen=True)
class SplitRows:
    """The rows of a source that are in a split.

    Rows are held out in a few long runs, spread over the source, so that few documents are on both sides.
    """

    num_rows: int
    split: Split
    holdout_every: int

    @functools.cached_property
    def _run(self) -> int:
        return max(1, self.num_rows // (self.holdout_every * _HELD_OUT_RUNS))

    def __len__(self) -> int:
        if self.split == "all":
            return self.num_rows
        held_out = self.num_rows // (self._run * self.holdout_every) * self._run
        return held_out if self.split == "validation" else self.num_rows - held_out

    def row(self, index: int) -> int:
        kept = self._run * (self.holdout_every - 1)
        if self.split == "validation":
            return index + (index // self._run + 1) * kept
        return index + index // kept * self._run if self.split == "train" else index


def quotas(lengths: Sequence[int], weights: Sequence[float] | None) -> list[int]:
    """Each source's samples in an epoch, which has as many as all the sources together."""
    if weights is None:
        return list(lengths)
    shares = [Fraction(weight) if length else 0 for length, weight in zip(lengths, weights, strict=True)]
    ends = [round(sum(lengths) * Fraction(end) / sum(shares)) for end in itertools.accumulate(shares)]
    counts = [end - start for start, end in itertools.pairwise([0, *ends])]
    return [max(count, 1) if share else 0 for count, share in zip(counts, shares, strict=True)]


class SampleOrder:
    """Sources take even turns by their quotas. Each gives all its rows before it gives any again."""

    def __init__(self, parts: Sequence[SplitRows], quotas: Sequence[int], seed: int | None) -> None:
        self._parts = parts
        self._ends = [0, *itertools.accumulate(quotas)]
        self._seed = seed
        self.samples_per_epoch = self._ends[-1]

    def locate(self, sample: int) -> tuple[int, int]:
        """The source and the row."""
        first, end = 0, len(self._parts)
        while end - first > 1:
            middle = (first + end) // 2
            left, total = self._ends[middle] - self._ends[first], self._ends[end] - self._ends[first]
            before, through = ((number * left + total // 2) // total for number in (sample, sample + 1))
            first, end, sample = (
                (first, middle, before) if through > before else (middle, end, sample - before)
            )
        part = self._parts[first]
        num_passes, index = divmod(sample, length := len(part))
        if self._seed is not None:
            index = shuffled(
                index, length, xxhash.xxh32_intdigest(f"{self._seed} {first} {num_passes}".encode())
            )
        return first, part.row(index)
