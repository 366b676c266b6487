"""Tokenizes documents once into a file, so that any token of them can be read at once.

A prepared file is its words, then a `StoredPreparedSummary` as JSON, then the length of that in 8 bytes.
The file is written under another name and renamed, and any two writers produce the same words. So the claim
that keeps hosts from doing the same work need not be exact, and no lock of the file system is relied on.
"""

import contextlib
import functools
import itertools
import os
import time
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np
import xxhash

from torchtitan_monarch.data import chat, documents, files
from torchtitan_monarch.data.documents import BadLine, describe_too_many_bad_lines
from torchtitan_monarch.data.token_files import TokenSpan
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.store.schemas import StoredDocumentCounts, StoredPreparedSummary

VERSION = 1
# A claim that its holder has not touched for this long is taken over.
ABANDONED_SECONDS = 20.0
REPORT_SECONDS = 10.0
_TOUCH_SECONDS = 1.0
_POLL_SECONDS = 0.2
_LENGTH_BYTES = 8

# A word is a token's id, with these two flags.
WORD = np.dtype("<u4")
STARTS = 1 << 31
UNCOUNTED = 1 << 30

_BATCH_CHARS = 2**20

T = TypeVar("T")


# From a file of documents or conversations to words


@dataclass
class DocumentCounts:
    """Says what became of a file's documents."""

    num_documents: int = 0
    num_too_long: int = 0
    num_unanswered: int = 0
    skipped: list[tuple[int, str]] = field(default_factory=list)
    """Each bad line's number among the file's entries, and what is wrong with it."""


@dataclass(frozen=True)
class Tokenization:
    """Says how a source's files become tokens."""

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
        """A prepared file can be shared by all tokenizations that have the same key."""
        row = self.seq_len if self.format == "chat" else None
        return repr((self.format, self.field, row, self.tokenizer_digest))

    def words(
        self, path: Path, counts: DocumentCounts, omitted: Collection[int], on_bad: Callable[[], None]
    ) -> Iterator[np.ndarray]:
        """Yield a file's words. `omitted` entries are skipped, and `on_bad` is called after each bad line."""
        if self.format == "chat":
            convert = functools.partial(
                chat.tokenize, field=self.field, tokenizer=self.tokenizer, day=self.day
            )
            chats = documents.records(path, self.field, convert)
            return self._packed(_without_bad_lines(path, chats, counts, omitted, on_bad), counts)
        entries = documents.entries(path, self.field, format=self.format)
        return self._joined(_without_bad_lines(path, entries, counts, omitted, on_bad), counts)

    def _joined(self, texts: Iterator[str], counts: DocumentCounts) -> Iterator[np.ndarray]:
        for batch in _batches(texts):
            encoded = [ids for ids in self.encode_all(batch) if ids]
            words = np.fromiter(itertools.chain.from_iterable(encoded), WORD)
            lengths = np.array([len(ids) for ids in encoded], int)
            # Nothing in one document predicts the first token of the next.
            words[lengths.cumsum() - lengths] |= STARTS | UNCOUNTED
            counts.num_documents += len(encoded)
            yield words

    def _packed(
        self, chats: Iterator[tuple[list[int], np.ndarray]], counts: DocumentCounts
    ) -> Iterator[np.ndarray]:
        """Yield rows of whole conversations, so that no answer is trained on without its question."""
        room = self.seq_len
        for ids, is_counted in chats:
            if not is_counted[1:].any():
                counts.num_unanswered += 1
            elif len(ids) > self.seq_len:
                counts.num_too_long += 1
                yield _padding(0)  # Lets the writer touch its claim, if all are too long.
            else:
                if len(ids) > room:
                    yield _padding(room)
                    room = self.seq_len
                words = np.array(ids, WORD)
                words[~is_counted] |= UNCOUNTED
                words[0] |= STARTS | UNCOUNTED
                counts.num_documents += 1
                room -= len(ids)
                yield words
        yield _padding(room % self.seq_len)


def _without_bad_lines(
    path: Path,
    entries: Iterator[tuple[int, T | BadLine]],
    counts: DocumentCounts,
    omitted: Collection[int],
    on_bad: Callable[[], None],
) -> Iterator[T]:
    for number, (_, entry) in enumerate(entries):
        if isinstance(entry, BadLine):
            counts.skipped.append((number, entry.detail))
            on_bad()
        elif number in omitted:
            counts.skipped.append(
                (number, f"{path}: document {number + 1:,} was mended after the run began.")
            )
        else:
            yield entry


def _batches(texts: Iterator[str]) -> Iterator[list[str]]:
    batch: list[str] = []
    num_chars = 0
    for text in texts:
        batch.append(text)
        num_chars += len(text)
        if num_chars >= _BATCH_CHARS:
            yield batch
            batch = []
            num_chars = 0
    yield batch


def _padding(length: int) -> np.ndarray:
    words = np.full(length, UNCOUNTED, WORD)
    words[:1] |= STARTS
    return words


# Prepared files


@dataclass(frozen=True)
class PreparedSummary:
    """The record at the end of a prepared file. A file whose record does not decode is written again."""

    num_tokens: int
    digest: str
    counts: DocumentCounts

    def encode(self) -> bytes:
        counts = StoredDocumentCounts(
            num_documents=self.counts.num_documents,
            num_too_long=self.counts.num_too_long,
            num_unanswered=self.counts.num_unanswered,
            skipped=self.counts.skipped,
        )
        stored = StoredPreparedSummary(num_tokens=self.num_tokens, digest=self.digest, counts=counts)
        return msgspec.json.encode(stored)

    @classmethod
    def decode(cls, data: bytes) -> "PreparedSummary":
        stored = msgspec.json.decode(data, type=StoredPreparedSummary)
        counts = DocumentCounts(
            num_documents=stored.counts.num_documents,
            num_too_long=stored.counts.num_too_long,
            num_unanswered=stored.counts.num_unanswered,
            skipped=stored.counts.skipped,
        )
        return cls(stored.num_tokens, stored.digest, counts)


@dataclass(frozen=True)
class PreparedFile:
    """A complete file of words, from which any span of tokens can be read."""

    path: Path
    summary: PreparedSummary

    @property
    def num_tokens(self) -> int:
        return self.summary.num_tokens

    def read(self, first: int, count: int) -> TokenSpan:
        words = np.frombuffer(files.read_at(self.path, first * WORD.itemsize, count * WORD.itemsize), WORD)
        return TokenSpan(words & (UNCOUNTED - 1), words >= STARTS, words & UNCOUNTED == 0)


class BadLineBudget:
    """Counts the bad lines of all sources, and refuses the data once there are too many."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._counts: dict[Path, int] = {}
        self._total = 0

    def spend(self, path: Path, counts: DocumentCounts) -> None:
        self._total += len(counts.skipped) - self._counts.get(path, 0)
        self._counts[path] = len(counts.skipped)
        if self._total > self._limit:
            raise ConfigError(describe_too_many_bad_lines(counts.skipped[-1][1], self._limit))


class Preparer:
    """Prepares the files of one source, sharing the work with any other process that needs them."""

    def __init__(
        self,
        tokenization: Tokenization,
        folder: Path,
        budget: BadLineBudget,
        report_progress: Callable[[str], None],
    ) -> None:
        self._tokenization = tokenization
        self._folder = folder
        self._budget = budget
        self._report_progress = report_progress
        self._done: dict[Path, PreparedFile] = {}
        self._num_files = 0
        self._reported_at: float | None = None
        self._claims_seen: dict[Path, tuple[int, float]] = {}

    def prepare(self, paths: list[Path], omitted: Mapping[Path, Collection[int]]) -> list[PreparedFile]:
        """Return once every file is prepared, here or elsewhere. `omitted` has entries to skip in each."""
        self._num_files = len(paths)
        targets = {path: self._target(path, omitted.get(path, ())) for path in paths}
        try:
            while True:
                for path, target in targets.items():
                    if path not in self._done:
                        self._open_or_write(path, target, omitted.get(path, ()))
                if len(self._done) == len(targets):
                    return [self._done[path] for path in paths]
                self._report(
                    f"waiting for another process to tokenize {next(iter(targets.keys() - self._done))}"
                )
                time.sleep(_POLL_SECONDS)
        except OSError as error:
            raise ConfigError(
                f"Tokens cannot be written to {self._folder} ({error.strerror}); set dataloader.cache_folder "
                "to a folder that every host can write, with 4 bytes of room for each token."
            ) from None

    def _target(self, path: Path, omitted: Collection[int]) -> Path:
        stat = path.stat()
        # A copy can keep a file's date, so the ends of its content are in the name too.
        ends = files.digest([path], num_windows=2)
        key = repr(
            (VERSION, str(path.resolve()), stat.st_mtime_ns, ends, self._tokenization.key, sorted(omitted))
        )
        return self._folder / f"{xxhash.xxh3_128_hexdigest(key.encode(errors='replace'))}.prepared"

    def _open_or_write(self, path: Path, target: Path, omitted: Collection[int]) -> None:
        prepared = _open(target)
        if prepared is None and self._claim(target.with_suffix(".claim")):
            try:
                if _open(target) is None:  # Another writer may have finished just before our claim.
                    self._write(path, target, omitted)
            finally:
                target.with_suffix(".claim").unlink(missing_ok=True)
            prepared = _open(target)
        if prepared is not None:
            self._budget.spend(path, prepared.summary.counts)
            self._done[path] = prepared

    def _claim(self, claim: Path) -> bool:
        """Return whether this process is to write the file: nobody else is, or the holder has stalled."""
        self._folder.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            claim.touch(exist_ok=False)
            return True
        try:
            # Opening makes NFS ask the server. Hosts' clocks differ, so only a change of the date counts.
            with claim.open() as file:
                stamp = os.fstat(file.fileno()).st_mtime_ns
        except FileNotFoundError:
            return False
        seen, since = self._claims_seen.get(claim, (None, 0.0))
        if seen != stamp:
            self._claims_seen[claim] = (stamp, time.monotonic())
        elif time.monotonic() - since > ABANDONED_SECONDS:
            claim.touch()
            return True
        return False

    def _write(self, path: Path, target: Path, omitted: Collection[int]) -> None:
        draft = target.with_suffix(f".{uuid.uuid4().hex}.draft")
        try:
            with draft.open("wb") as file:
                file.writelines(self._content(path, target, omitted))
                file.flush()
                os.fsync(file.fileno())
            if self._target(path, omitted) != target:
                raise ConfigError(f"{path} changed while it was tokenized; start again once it is complete.")
            # The draft is gone if another writer has finished first.
            with contextlib.suppress(FileNotFoundError):
                draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
        if self._claims_seen:
            for abandoned in self._folder.glob(f"{target.stem}.*.draft"):
                abandoned.unlink(missing_ok=True)

    def _content(self, path: Path, target: Path, omitted: Collection[int]) -> Iterator[bytes]:
        counts = DocumentCounts()
        hasher = xxhash.xxh3_64()
        num_tokens = 0
        touched_at = time.monotonic()
        self._report(f"tokenizing {path} into {self._folder}, which is done once")
        for words in self._tokenization.words(
            path, counts, omitted, lambda: self._budget.spend(path, counts)
        ):
            data = words.tobytes()
            hasher.update(data)
            num_tokens += len(words)
            yield data
            if time.monotonic() - touched_at > _TOUCH_SECONDS:
                touched_at = time.monotonic()
                target.with_suffix(".claim").touch()
                self._report(f"tokenizing {path}, {num_tokens:,} tokens so far")
        summary = PreparedSummary(num_tokens, hasher.hexdigest(), counts).encode()
        yield summary + len(summary).to_bytes(_LENGTH_BYTES, "little")

    def _report(self, activity: str) -> None:
        if self._reported_at is None or time.monotonic() - self._reported_at >= REPORT_SECONDS:
            self._reported_at = time.monotonic()
            self._report_progress(f"{len(self._done):,} of {self._num_files:,} file(s) are ready; {activity}")


def _open(path: Path) -> PreparedFile | None:
    """Return None if the file is missing or damaged, and so has to be written."""
    try:
        end = path.stat().st_size - _LENGTH_BYTES
    except FileNotFoundError:
        return None
    length = int.from_bytes(files.read_at(path, end, _LENGTH_BYTES), "little") if end > 0 else 0
    if not 0 < length <= end:
        return None
    try:
        summary = PreparedSummary.decode(files.read_at(path, end - length, length))
    except (msgspec.DecodeError, UnicodeError):
        return None
    return PreparedFile(path, summary) if summary.num_tokens * WORD.itemsize == end - length else None
