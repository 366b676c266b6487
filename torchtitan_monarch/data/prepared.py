"""Documents that were tokenized once into a file, so that any token of them can be read at once.

A prepared file is its words, then its `PreparedSummary` as JSON, then the length of that in 8 bytes. It is
written under another name and renamed, and any two writers produce the same words. So the claim that
keeps hosts from doing the same work need not be exact, and no lock of the file system is relied on.
"""

import contextlib
import os
import time
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
import xxhash

from torchtitan_monarch.data import files
from torchtitan_monarch.data.faults import over_budget
from torchtitan_monarch.data.token_files import TokenSpan
from torchtitan_monarch.data.tokenizing import STARTS, UNCOUNTED, WORD, DocumentCounts, Tokenization
from torchtitan_monarch.errors import ConfigError

VERSION = 1
# A claim that its holder has not touched for this long is taken over.
ABANDONED_SECONDS = 20.0
REPORT_SECONDS = 10.0
_TOUCH_SECONDS = 1.0
_POLL_SECONDS = 0.2
_LENGTH_BYTES = 8


class PreparedSummary(msgspec.Struct):
    num_tokens: int
    digest: str
    tally: DocumentCounts


@dataclass(frozen=True)
class PreparedFile:
    path: Path
    summary: PreparedSummary

    @property
    def num_tokens(self) -> int:
        return self.summary.num_tokens

    def read(self, first: int, count: int) -> TokenSpan:
        words = np.frombuffer(files.read_at(self.path, first * WORD.itemsize, count * WORD.itemsize), WORD)
        return TokenSpan(words & (UNCOUNTED - 1), words >= STARTS, words & UNCOUNTED == 0)


class BadLineBudget:
    """Bad lines that may be skipped, over all sources."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._counts: dict[Path, int] = {}
        self._total = 0

    def spend(self, path: Path, tally: DocumentCounts) -> None:
        self._total += len(tally.skipped) - self._counts.get(path, 0)
        self._counts[path] = len(tally.skipped)
        if self._total > self._limit:
            raise ConfigError(over_budget(tally.skipped[-1][1], self._limit))


class Preparer:
    """Prepares the files of one source, sharing the work with any other process that needs them."""

    def __init__(
        self, recipe: Tokenization, folder: Path, budget: BadLineBudget, say: Callable[[str], None]
    ) -> None:
        self._recipe, self._folder, self._budget, self._say = recipe, folder, budget, say
        self._done: dict[Path, PreparedFile] = {}
        self._num_files = 0
        self._said_at: float | None = None
        self._claims_seen: dict[Path, tuple[int, float]] = {}

    def prepare(self, paths: list[Path], omitted: Mapping[Path, Collection[int]]) -> list[PreparedFile]:
        self._num_files = len(paths)
        targets = {path: self._target(path, omitted.get(path, ())) for path in paths}
        try:
            while True:
                for path, target in targets.items():
                    if path not in self._done:
                        self._attend(path, target, omitted.get(path, ()))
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
        key = repr((VERSION, str(path.resolve()), stat.st_mtime_ns, ends, self._recipe.key, sorted(omitted)))
        return self._folder / f"{xxhash.xxh3_128_hexdigest(key.encode(errors='replace'))}.prepared"

    def _attend(self, path: Path, target: Path, omitted: Collection[int]) -> None:
        prepared = _open(target)
        if prepared is None and self._claim(target.with_suffix(".claim")):
            try:
                if _open(target) is None:  # Its holder may have finished just before our claim.
                    self._write(path, target, omitted)
            finally:
                target.with_suffix(".claim").unlink(missing_ok=True)
            prepared = _open(target)
        if prepared is not None:
            self._budget.spend(path, prepared.summary.tally)
            self._done[path] = prepared

    def _claim(self, claim: Path) -> bool:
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
        for abandoned in self._folder.glob(f"{target.stem}.*.draft") if self._claims_seen else ():
            abandoned.unlink(missing_ok=True)

    def _content(self, path: Path, target: Path, omitted: Collection[int]) -> Iterator[bytes]:
        tally, hasher, num_tokens = DocumentCounts(), xxhash.xxh3_64(), 0
        touched_at = time.monotonic()
        self._report(f"tokenizing {path} into {self._folder}, which is done once")
        for words in self._recipe.words(path, tally, omitted, lambda: self._budget.spend(path, tally)):
            hasher.update(data := words.tobytes())
            num_tokens += len(words)
            yield data
            if time.monotonic() - touched_at > _TOUCH_SECONDS:
                touched_at = time.monotonic()
                target.with_suffix(".claim").touch()
                self._report(f"tokenizing {path}, {num_tokens:,} tokens so far")
        summary = msgspec.json.encode(PreparedSummary(num_tokens, hasher.hexdigest(), tally))
        yield summary + len(summary).to_bytes(_LENGTH_BYTES, "little")

    def _report(self, activity: str) -> None:
        if self._said_at is None or time.monotonic() - self._said_at >= REPORT_SECONDS:
            self._said_at = time.monotonic()
            self._say(f"{len(self._done):,} of {self._num_files:,} file(s) are ready; {activity}")


def _open(path: Path) -> PreparedFile | None:
    """None if it is missing or damaged, and so has to be written."""
    try:
        end = path.stat().st_size - _LENGTH_BYTES
    except FileNotFoundError:
        return None
    length = int.from_bytes(files.read_at(path, end, _LENGTH_BYTES), "little") if end > 0 else 0
    if not 0 < length <= end:
        return None
    try:
        summary = msgspec.json.decode(files.read_at(path, end - length, length), type=PreparedSummary)
    except (msgspec.DecodeError, UnicodeError):
        return None
    return PreparedFile(path, summary) if summary.num_tokens * WORD.itemsize == end - length else None
