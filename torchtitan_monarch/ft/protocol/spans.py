"""Ranges of the data, and set arithmetic on lists of them. A list keeps its order."""

from collections.abc import Iterable
from typing import NamedTuple

ENDLESS = 2**62
"""The end of a shard whose length is not known."""


class Span(NamedTuple):
    """A span is a range of one shard: of samples if the loader is indexed, and otherwise of batches."""

    shard: int
    start: int
    end: int


Spans = tuple[Span, ...]


def size(spans: Iterable[Span]) -> int:
    return sum(span.end - span.start for span in spans)


def joined(spans: Iterable[Span]) -> Spans:
    """Merge each span into the span before it, if it begins where that one ends."""
    result: list[Span] = []
    for span in spans:
        if result and result[-1].end == span.start and result[-1].shard == span.shard:
            result[-1] = Span(span.shard, result[-1].start, span.end)
        else:
            result.append(span)
    return tuple(result)


def without(spans: Iterable[Span], removed: Iterable[Span]) -> Spans:
    left = tuple(spans)
    for shard, start, end in removed:
        pieces: list[Span] = []
        for span in left:
            if span.shard != shard or span.end <= start or end <= span.start:
                pieces.append(span)
                continue
            if span.start < start:
                pieces.append(Span(shard, span.start, start))
            if end < span.end:
                pieces.append(Span(shard, end, span.end))
        left = tuple(pieces)
    return left


def overlap(spans: Spans, others: Iterable[Span]) -> Spans:
    return without(spans, without(spans, others))


def first(spans: Iterable[Span], amount: int) -> Spans:
    """Return the first `amount` samples or batches of the spans, or all that there are."""
    taken = []
    for shard, start, end in spans:
        if amount <= 0:
            break
        taken.append(Span(shard, start, min(end, start + amount)))
        amount -= end - start
    return tuple(taken)
