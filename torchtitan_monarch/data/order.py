"""Says which row of which source each sample's number stands for. This is arithmetic, with no state."""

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
    """Return where a seeded permutation of `range(length)` takes `index`."""
    if length < _MIN_GRAIN_LENGTH:
        return int(_permutation(length, seed)[index])
    from grain.experimental import index_shuffle  # It takes half a second, which other jobs are spared.

    # Grain's result is no permutation if `max_index` is a power of two. Then one more number is
    # permuted, and passed over.
    max_index = length if (length - 1).bit_count() == 1 else length - 1
    while True:
        index = index_shuffle(index, max_index=max_index, seed=seed, rounds=4)
        if index < length:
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
    def _run_length(self) -> int:
        return max(1, self.num_rows // (self.holdout_every * _HELD_OUT_RUNS))

    def __len__(self) -> int:
        if self.split == "all":
            return self.num_rows
        held_out = self.num_rows // (self._run_length * self.holdout_every) * self._run_length
        return held_out if self.split == "validation" else self.num_rows - held_out

    def row(self, index: int) -> int:
        """Return the source's row for an index into this split."""
        kept = self._run_length * (self.holdout_every - 1)
        if self.split == "validation":
            return index + (index // self._run_length + 1) * kept
        if self.split == "train":
            return index + index // kept * self._run_length
        return index


def quotas(lengths: Sequence[int], weights: Sequence[float] | None) -> list[int]:
    """Return each source's samples in an epoch. An epoch has as many samples as all the sources together."""
    if weights is None:
        return list(lengths)
    shares = [Fraction(weight) if length else 0 for length, weight in zip(lengths, weights, strict=True)]
    ends = [round(sum(lengths) * Fraction(end) / sum(shares)) for end in itertools.accumulate(shares)]
    counts = [end - start for start, end in itertools.pairwise([0, *ends])]
    return [max(count, 1) if share else 0 for count, share in zip(counts, shares, strict=True)]


class SampleOrder:
    """Sources take even turns by their quotas. A source gives all its rows before it repeats any."""

    def __init__(self, splits: Sequence[SplitRows], quotas: Sequence[int], seed: int | None) -> None:
        self._splits = splits
        self._ends = [0, *itertools.accumulate(quotas)]
        self._seed = seed
        self.samples_per_epoch = self._ends[-1]

    def locate(self, sample: int) -> tuple[int, int]:
        """Return the source and the row of a sample."""
        source, turn = self._source_of(sample)
        split = self._splits[source]
        num_passes, index = divmod(turn, len(split))
        if self._seed is not None:
            seed = xxhash.xxh32_intdigest(f"{self._seed} {source} {num_passes}".encode())
            index = shuffled(index, len(split), seed)
        return source, split.row(index)

    def _source_of(self, sample: int) -> tuple[int, int]:
        """Return a sample's source, and the number of samples that this source has given before it.

        The sources are halved until one is left. The two halves take even turns by their quotas.
        """
        first = 0
        end = len(self._splits)
        while end - first > 1:
            middle = (first + end) // 2
            left_quota = self._ends[middle] - self._ends[first]
            total = self._ends[end] - self._ends[first]
            left_before = (sample * left_quota + total // 2) // total
            left_through = ((sample + 1) * left_quota + total // 2) // total
            if left_through > left_before:
                end = middle
                sample = left_before
            else:
                first = middle
                sample -= left_before
        return first, sample
