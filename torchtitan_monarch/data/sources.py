"""Opens one source of the indexed loader, as numbered rows of tokens."""

import bisect
import contextlib
import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

import numpy as np
import xxhash

from torchtitan_monarch.data import documents, files
from torchtitan_monarch.data.prepared import PreparedFile, Preparer
from torchtitan_monarch.data.token_files import TokenSpan, Vocabulary, open_tokens
from torchtitan_monarch.errors import ConfigError

Format = Literal["auto", "text", "jsonl", "parquet", "chat", "tokens"]
TokenDtype = Literal["uint8", "uint16", "int16", "uint32", "int32", "int64"]

_NUM_NAMED_LINES = 20


@dataclass(kw_only=True, slots=True)
class Source:
    """One source of a mixture."""

    path: str
    """A file, a folder, a glob, or what comes before Megatron's `.bin` and `.idx`."""

    weight: float | None = None
    """Its share of the samples, against the other weights. Set it for every source, or for none."""

    format: Format | None = None
    """Unset, it is the dataloader's."""

    text_field: str | None = None
    """Unset, it is the dataloader's."""

    token_dtype: TokenDtype | None = None
    """Unset, it is the dataloader's."""


class _Tokens(Protocol):
    """A token file or a prepared file."""

    @property
    def num_tokens(self) -> int: ...

    def read(self, first: int, count: int) -> TokenSpan: ...


class TokenRows:
    """The files of a source as one stream of tokens, cut into rows.

    A row has one token more than `seq_len`, for its last label. The next row starts with that token.
    """

    def __init__(self, files: Sequence[_Tokens], seq_len: int) -> None:
        self._files = files
        self._seq_len = seq_len
        self._starts = [0, *itertools.accumulate(file.num_tokens for file in files)]
        self.num_tokens = self._starts[-1]

    def __len__(self) -> int:
        return (max(0, self.num_tokens - 1) + self._seq_len - 1) // self._seq_len

    def read(self, row: int) -> TokenSpan:
        """Return a row. Only the last row can be short."""
        first = row * self._seq_len
        end = min(first + self._seq_len + 1, self.num_tokens)
        spans = []
        while first < end:
            file = bisect.bisect_right(self._starts, first) - 1
            count = min(end, self._starts[file + 1]) - first
            spans.append(self._files[file].read(first - self._starts[file], count))
            first += count
        return spans[0] if len(spans) == 1 else TokenSpan(*map(np.concatenate, zip(*spans, strict=True)))


@dataclass
class OpenSource:
    """A source that is ready to be read."""

    rows: TokenRows
    digest: str
    lines: list[str]
    """The lines that tell the user what is read and what is left out."""

    prepared: list[PreparedFile] = field(default_factory=list)


def holds_tokens(source: Source, selection: files.FileSelection) -> bool:
    return source.format == "tokens" or (source.format == "auto" and files.holds_tokens(selection.files[0]))


def field_of(source: Source, selection: files.FileSelection) -> str:
    """Return the JSON field or Parquet column to read."""
    if source.text_field is not None or source.format != "chat":
        return source.text_field or "text"
    # ShareGPT's files say "conversations".
    with contextlib.suppress(ConfigError):
        for _, record in itertools.islice(documents.records(selection.files[0], "conversations", dict), 1):
            if isinstance(record, dict) and "conversations" in record and "messages" not in record:
                return "conversations"
    return "messages"


def check_source(source: Source) -> None:
    """Refuse whatever can be found wrong without a tokenizer."""
    selection = files.choose(source.path)
    if holds_tokens(source, selection):
        for path in selection.files:
            open_tokens(path, source.token_dtype, Vocabulary(size=0, eos_id=None))


def open_token_files(
    source: Source, selection: files.FileSelection, vocabulary: Vocabulary, seq_len: int
) -> OpenSource:
    opened = [open_tokens(path, source.token_dtype, vocabulary) for path in selection.files]
    num_windows = max(2, files.windows_for_each(len(opened)) // 8)
    has_eos = [vocabulary.eos_id in file.check(num_windows) for file in opened]
    lines = selection.describe()
    if any(file.index is None for file in opened):
        if vocabulary.eos_id is None:
            lines.append("knows no ends of documents, so attention spans each row; set dataloader.eos_id")
        else:
            doubt = "" if any(has_eos) else ", which a sample of the tokens does not have"
            lines.append(f"ends a document at the id {vocabulary.eos_id} (dataloader.eos_id){doubt}")
    layout = str([(file.dtype.str, file.num_tokens) for file in opened])
    digest = xxhash.xxh3_64_hexdigest((files.digest(selection.files) + layout).encode())
    return OpenSource(TokenRows(opened, seq_len), digest, lines)


def open_documents(
    selection: files.FileSelection, preparer: Preparer, seq_len: int, omitted: Mapping[Path, Collection[int]]
) -> OpenSource:
    prepared = preparer.prepare(selection.files, omitted)
    lines = selection.describe()
    all_counts = [file.summary.counts for file in prepared]
    if num_too_long := sum(counts.num_too_long for counts in all_counts):
        what = f"{num_too_long:,} conversation(s) of more than {seq_len:,} tokens"
        if num_too_long > sum(counts.num_documents for counts in all_counts):
            raise ConfigError(
                f"{selection.names(selection.files)}: {what} would be left out, which is most of them; "
                "raise training.seq_len."
            )
        lines.append(f"leaves out {what} (training.seq_len)")
    if num_unanswered := sum(counts.num_unanswered for counts in all_counts):
        lines.append(f"leaves out {num_unanswered:,} conversation(s) with no answer of the assistant")
    if empty := [path for path, file in zip(selection.files, prepared, strict=True) if not file.num_tokens]:
        lines.append(f"finds nothing in {selection.names(empty)}")
    skipped = [f"skips {detail}" for counts in all_counts for _, detail in counts.skipped]
    lines += skipped[:_NUM_NAMED_LINES]
    if len(skipped) > _NUM_NAMED_LINES:
        lines.append(f"skips {len(skipped) - _NUM_NAMED_LINES:,} more bad lines")
    digest = xxhash.xxh3_64_hexdigest("".join(file.summary.digest for file in prepared).encode())
    return OpenSource(TokenRows(prepared, seq_len), digest, lines, prepared)
