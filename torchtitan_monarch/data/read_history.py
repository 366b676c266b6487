"""Tells data that was mended from other data, for a reader that goes through files in order."""

from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

import msgspec
import xxhash

from torchtitan_monarch.data import documents, files
from torchtitan_monarch.data.documents import BadLine
from torchtitan_monarch.errors import ConfigError

# Data up to this size is read through, so that it is known whether there is anything to mend.
_SMALL_BYTES = 4 * 2**20
# Mending can split a line, as when two objects had been written on one.
_MAX_NEW_LINES = 16

Place = TypeVar("Place")


class Fingerprint(msgspec.Struct, frozen=True):
    content: str
    """Of the files' sizes and of a sample of their bytes."""

    heads: str
    """Of each file's first document, which mending a later line leaves as it is."""

    bad_heads: tuple[int, ...]
    """Files that start with a bad line, and so are not in `heads`."""

    is_sound: bool
    """Known to have no bad line."""

    version: int = 2


def fingerprint(
    paths: list[Path], text_field: str, format: str, bad_heads: Iterable[int] = ()
) -> Fingerprint:
    hasher, bad = xxhash.xxh3_64(), set(bad_heads)
    for number, path in enumerate(paths):
        if files.suffix_of(path) == ".parquet":  # It has no lines, and its first row is costly to reach.
            head: str | BadLine = files.digest([path], num_windows=2)
        else:
            head = next(documents.entries(path, text_field, format=format), (0, ""))[1]
        if isinstance(head, BadLine):
            bad.add(number)
        hasher.update(b"\0" if number in bad else f"{hash_of(str(head))} ".encode())
    is_sound = files.size_of(paths) <= _SMALL_BYTES and _is_sound(paths, text_field, format)
    return Fingerprint(files.digest(paths), hasher.hexdigest(), tuple(sorted(bad)), is_sound)


def _is_sound(paths: list[Path], text_field: str, format: str) -> bool:
    num_chars = 0
    try:
        for path in paths:
            for _, entry in documents.entries(path, text_field, format=format):
                if isinstance(entry, BadLine) or (num_chars := num_chars + len(entry)) > 4 * _SMALL_BYTES:
                    return False
    except ConfigError:
        return False
    return True


def hash_of(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode())


class ReadHistory(msgspec.Struct, frozen=True, array_like=True):
    """What a reader has met in this pass, up to and with the document that it is in."""

    since: int = 0
    """The entry at which the trail starts. A cursor of release 1 has none of its past."""

    count: int = 0
    """Documents, without the bad lines."""

    digest: int = 0
    skips: tuple[tuple[int, int], ...] = ()
    """For each bad line, the count of documents before it and the hash of the one after it."""

    had_skips: bool = False
    """In an earlier pass."""

    def after(self, text: str, num_bad_lines: int = 0) -> "ReadHistory":
        skips = self.skips + ((self.count, hash_of(text)),) * num_bad_lines if num_bad_lines else self.skips
        digest = xxhash.xxh3_64_intdigest(text.encode(), seed=self.digest)
        return ReadHistory(self.since, self.count + 1, digest, skips, self.had_skips)

    def find(self, entries: Iterable[tuple[Place, str | BadLine]]) -> tuple[int, Place] | None:
        """The number and place of the trail's last document, if only its bad lines have changed."""
        followers = dict(self.skips)
        found, num_passed = ReadHistory(), 0
        for number, (place, entry) in enumerate(entries):
            if number < self.since:
                continue
            if not self.count:
                return number, place
            is_bad = isinstance(entry, BadLine)
            if found.count in followers and (is_bad or hash_of(str(entry)) != followers[found.count]):
                num_passed += 1
                if num_passed > len(self.skips) * _MAX_NEW_LINES:
                    return None
            elif is_bad:
                return None
            elif (found := found.after(str(entry))).count == self.count:
                return (number, place) if found.digest == self.digest else None
        return None
