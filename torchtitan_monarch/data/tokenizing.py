"""From a file of documents or conversations to the words of a prepared file."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np

from torchtitan_monarch.data import chat, documents
from torchtitan_monarch.data.documents import BadLine

# A word is a token's id, with these two flags.
WORD = np.dtype("<u4")
STARTS = 1 << 31
UNCOUNTED = 1 << 30

_BATCH_CHARS = 2**20


@dataclass
class DocumentCounts:
    num_documents: int = 0
    num_too_long: int = 0
    num_unanswered: int = 0
    skipped: list[tuple[int, str]] = field(default_factory=list)
    """Each bad line's number among the file's entries, and what is wrong with it."""


@dataclass(frozen=True)
class Tokenization:
    """How files become tokens."""

    format: str
    field: str
    seq_len: int
    tokenizer: chat.Tokenizer
    tokenizer_digest: str
    encode_all: Callable[[list[str]], list[list[int]]]
    day: date | None = None
    """The date that the chat template writes, if it writes one. `tokenizer_digest` covers it."""

    @property
    def key(self) -> str:
        row = self.seq_len if self.format == "chat" else None
        return repr((self.format, self.field, row, self.tokenizer_digest))

    def words(
        self, path: Path, tally: DocumentCounts, omitted: Collection[int], on_bad: Callable[[], None]
    ) -> Iterator[np.ndarray]:
        """`omitted` entries are skipped as bad lines are. `on_bad` is called once `tally` has each."""
        if self.format == "chat":
            convert = functools.partial(
                chat.tokenize, field=self.field, tokenizer=self.tokenizer, day=self.day
            )
            entries: Any = documents.records(path, self.field, convert)
            return self._packed(_sound(path, entries, tally, omitted, on_bad), tally)
        entries = documents.entries(path, self.field, format=self.format)
        return self._joined(_sound(path, entries, tally, omitted, on_bad), tally)

    def _joined(self, texts: Iterator[str], tally: DocumentCounts) -> Iterator[np.ndarray]:
        for batch in _batches(texts):
            encoded = [ids for ids in self.encode_all(batch) if ids]
            words = np.fromiter(itertools.chain.from_iterable(encoded), WORD)
            lengths = np.array([len(ids) for ids in encoded], int)
            # Nothing in one document predicts the first token of the next.
            words[lengths.cumsum() - lengths] |= STARTS | UNCOUNTED
            tally.num_documents += len(encoded)
            yield words

    def _packed(
        self, chats: Iterator[tuple[list[int], np.ndarray]], tally: DocumentCounts
    ) -> Iterator[np.ndarray]:
        """Rows of whole conversations, so that no answer is trained on without its question."""
        room = self.seq_len
        for ids, counts in chats:
            if not counts[1:].any():
                tally.num_unanswered += 1
            elif len(ids) > self.seq_len:
                tally.num_too_long += 1
                yield _padding(0)  # A sign of life, for a file with nothing else.
            else:
                if len(ids) > room:
                    yield _padding(room)
                    room = self.seq_len
                words = np.array(ids, WORD)
                words[~counts] |= UNCOUNTED
                words[0] |= STARTS | UNCOUNTED
                tally.num_documents += 1
                room -= len(ids)
                yield words
        yield _padding(room % self.seq_len)


def _sound(
    path: Path,
    entries: Iterator[Any],
    tally: DocumentCounts,
    omitted: Collection[int],
    on_bad: Callable[[], None],
) -> Iterator[Any]:
    for number, (_, entry) in enumerate(entries):
        if isinstance(entry, BadLine):
            tally.skipped.append((number, entry.detail))
            on_bad()
        elif number in omitted:
            tally.skipped.append((number, f"{path}: document {number + 1:,} was mended after the run began."))
        else:
            yield entry


def _batches(texts: Iterator[str]) -> Iterator[list[str]]:
    batch, num_chars = [], 0
    for text in texts:
        batch.append(text)
        if (num_chars := num_chars + len(text)) >= _BATCH_CHARS:
            yield batch
            batch, num_chars = [], 0
    yield batch


def _padding(length: int) -> np.ndarray:
    words = np.full(length, UNCOUNTED, WORD)
    words[:1] |= STARTS
    return words
