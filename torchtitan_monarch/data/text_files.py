"""The files that the text loader reads in order, and how it tells mended files from other data.

A resume on other data would repeat or lose documents, so it is refused. But a user must be able to mend a bad
line and go on. So a saved state has a fingerprint of the files, and a history of the documents that were
read. If the fingerprint has changed, the history finds the same place in the new files, or shows that more
than bad lines has changed.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import msgspec
import xxhash

from torchtitan_monarch.data import documents, files
from torchtitan_monarch.data.documents import BadLine
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.store import upgrade
from torchtitan_monarch.store.loader_state import TEXT_VERSION, TextFingerprint

# Data up to this size is read through, so that it is known whether there is anything to mend.
_SMALL_BYTES = 4 * 2**20
# Mending can split a line, as when two objects had been written on one.
_MAX_NEW_LINES = 16


class TextPlace(NamedTuple):
    """Where a document starts: the number of its file, and its position in that file."""

    file: int
    position: int


@dataclass(frozen=True)
class TextFiles:
    """The files of a text loader. Nothing is looked at until it is asked for."""

    dataset_path: str | None
    """None stands for the built-in text, which counts as one file and has no path."""

    text_field: str
    format: str
    own_list: tuple[str, ...] | None = None
    """The names of the files, for a run that keeps a list of its own. Otherwise the rule chooses them."""

    def with_list(self, names: tuple[str, ...] | None) -> "TextFiles":
        """Return the same data with this list of files. With None, the rule chooses them."""
        return self if names == self.own_list else dataclasses.replace(self, own_list=names)

    @functools.cached_property
    def selection(self) -> files.FileSelection | None:
        """Raises `ConfigError` if the path has no data, or if its choice of files looks like a mistake."""
        if self.dataset_path is None:
            return None
        if self.own_list is None:
            return files.choose_documents(self.dataset_path)
        return files.from_list(self.dataset_path, self.own_list)

    @property
    def paths(self) -> list[Path]:
        return [] if self.selection is None else self.selection.files

    @property
    def num_files(self) -> int:
        return 1 if self.selection is None else len(self.paths)

    def entries_of(self, file: int, position: int = 0) -> documents.Entries:
        """Yield the documents and bad lines of one file, each with its position."""
        if self.selection is None:
            return documents.read_python_library(position)
        return documents.entries(self.paths[file], self.text_field, position, self.format)

    def entries(self, start: TextPlace) -> Iterator[tuple[TextPlace, str | BadLine]]:
        """Yield every document and bad line from `start` to the end of the last file."""
        for file in range(start.file, self.num_files):
            for position, entry in self.entries_of(file, start.position if file == start.file else 0):
                yield TextPlace(file, position), entry

    @functools.cached_property
    def fingerprint(self) -> TextFingerprint:
        return self._fingerprint(self.paths)

    def matches(self, saved: TextFingerprint) -> bool:
        """Return whether these are the files that `saved` was taken of, under whatever names."""
        return msgspec.structs.replace(saved, files=self.own_list) == self.fingerprint

    def starts_like(self, saved: TextFingerprint) -> bool:
        """Return whether each file has the same first document as when `saved` was taken."""
        return self._fingerprint(self.paths, saved.bad_heads).heads == saved.heads

    def _fingerprint(self, paths: list[Path], known_bad_heads: Iterable[int] = ()) -> TextFingerprint:
        hasher = xxhash.xxh3_64()
        bad_heads = set(known_bad_heads)
        for number, path in enumerate(paths):
            head = self._head_of(path)
            if isinstance(head, BadLine):
                bad_heads.add(number)
            hasher.update(b"\0" if number in bad_heads else f"{_hash(str(head))} ".encode())
        return TextFingerprint(
            is_sound=files.size_of(paths) <= _SMALL_BYTES and self._has_no_bad_line(paths),
            content=files.digest(paths),
            heads=hasher.hexdigest(),
            bad_heads=tuple(sorted(bad_heads)),
            version=TEXT_VERSION,
            files=self.own_list,
        )

    def _head_of(self, path: Path) -> str | BadLine:
        if files.suffix_of(path) == ".parquet":  # It has no lines, and its first row is costly to reach.
            return files.digest([path], num_windows=2)
        _, head = next(documents.entries(path, self.text_field, format=self.format), (0, ""))
        return head

    def _has_no_bad_line(self, paths: list[Path]) -> bool:
        """Read the files through. Give up, with False, if they decompress to much text."""
        num_chars = 0
        readers = (documents.entries(path, self.text_field, format=self.format) for path in paths)
        try:
            for _, entry in itertools.chain.from_iterable(readers):
                if isinstance(entry, BadLine):
                    return False
                num_chars += len(entry)
                if num_chars > 4 * _SMALL_BYTES:
                    return False
        except ConfigError:
            return False
        return True

    # The methods below make the class an `upgrade.TextSource`.

    def listing(self) -> upgrade.TextListing | None:
        if self.dataset_path is None:
            return None
        found = files.find_documents(self.dataset_path)
        try:
            chosen = self.with_list(None).paths
        except ConfigError:
            chosen = []
        return upgrade.TextListing(found.root, found.is_folder, found.files, list(found.left_out), chosen)

    def content_of(self, paths: list[Path]) -> str | None:
        try:
            return files.digest(paths)
        except ConfigError:
            return None

    def fingerprint_of(self, paths: list[Path]) -> upgrade.Fields:
        return msgspec.structs.asdict(self._fingerprint(paths))

    def is_format_guessed(self, path: Path) -> bool:
        if self.format != "auto" or files.suffix_of(path) in (*files.JSON_SUFFIXES, ".parquet"):
            return False
        return documents.format_of(path) != "text"


class ReadHistory(NamedTuple):
    """What a reader has met in this pass, up to and including the document that it is in."""

    since: int = 0
    """The number of the entry at which the history starts. An upgraded state has none of its past."""

    num_documents: int = 0
    """Bad lines do not count."""

    digest: int = 0
    skips: tuple[tuple[int, int], ...] = ()
    """For each bad line, the number of documents before it and the hash of the document after it."""

    had_skips: bool = False
    """An earlier pass met a bad line."""

    def after(self, text: str, num_bad_lines: int = 0) -> "ReadHistory":
        """Return the history with one more document, which came after so many bad lines."""
        skips = self.skips
        if num_bad_lines:
            skips += ((self.num_documents, _hash(text)),) * num_bad_lines
        digest = xxhash.xxh3_64_intdigest(text.encode(), seed=self.digest)
        return ReadHistory(self.since, self.num_documents + 1, digest, skips, self.had_skips)

    def find(self, entries: Iterable[tuple[TextPlace, str | BadLine]]) -> tuple[int, TextPlace] | None:
        """Return the number and place of the last document that was read, if only bad lines have changed."""
        hash_after_skip = dict(self.skips)
        found = ReadHistory()
        num_passed = 0
        for number, (place, entry) in enumerate(entries):
            if number < self.since:
                continue
            if not self.num_documents:
                return number, place
            expected = hash_after_skip.get(found.num_documents)
            if expected is not None and (isinstance(entry, BadLine) or _hash(entry) != expected):
                # A line was skipped here. This entry is that line, or what it was mended to.
                num_passed += 1
                if num_passed > len(self.skips) * _MAX_NEW_LINES:
                    return None
            elif isinstance(entry, BadLine):
                return None
            else:
                found = found.after(entry)
                if found.num_documents == self.num_documents:
                    return (number, place) if found.digest == self.digest else None
        return None


def _hash(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode())
