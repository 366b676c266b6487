"""One source of the indexed loader, from its settings to its rows."""

import contextlib
import itertools
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import xxhash

from torchtitan_monarch.data import documents, files
from torchtitan_monarch.data.prepared import PreparedFile, Preparer
from torchtitan_monarch.data.rows import Rows
from torchtitan_monarch.data.token_files import Vocabulary, open_tokens
from torchtitan_monarch.errors import ConfigError

Format = Literal["auto", "text", "jsonl", "parquet", "chat", "tokens"]
TokenDtype = Literal["uint8", "uint16", "int16", "uint32", "int32", "int64"]

_NUM_NAMED_LINES = 20


@dataclass(kw_only=True, slots=True)
class Source:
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


@dataclass
class OpenSource:
    rows: Rows
    digest: str
    lines: list[str]
    """What it reads and leaves out."""

    prepared: list[PreparedFile] = field(default_factory=list)


def holds_tokens(source: Source, choice: files.FileSelection) -> bool:
    return source.format == "tokens" or (source.format == "auto" and files.holds_tokens(choice.files[0]))


def field_of(source: Source, choice: files.FileSelection) -> str:
    if source.text_field is not None or source.format != "chat":
        return source.text_field or "text"
    # ShareGPT's files say "conversations".
    with contextlib.suppress(ConfigError):
        for _, record in itertools.islice(documents.records(choice.files[0], "conversations", dict), 1):
            if isinstance(record, dict) and "conversations" in record and "messages" not in record:
                return "conversations"
    return "messages"


def check_source(source: Source) -> None:
    """What can be refused without a tokenizer."""
    choice = files.choose(source.path)
    for path in choice.files if holds_tokens(source, choice) else ():
        open_tokens(path, source.token_dtype, Vocabulary(size=0, eos_id=None))


def open_token_files(
    source: Source, choice: files.FileSelection, vocabulary: Vocabulary, seq_len: int
) -> OpenSource:
    opened = [open_tokens(path, source.token_dtype, vocabulary) for path in choice.files]
    num_windows = max(2, files.windows_for_each(len(opened)) // 8)
    has_eos = [vocabulary.eos_id in file.check(num_windows) for file in opened]
    lines = choice.describe()
    if any(file.index is None for file in opened):
        if vocabulary.eos_id is None:
            lines.append("knows no ends of documents, so attention spans each row; set dataloader.eos_id")
        else:
            doubt = "" if any(has_eos) else ", which a sample of the tokens does not have"
            lines.append(f"ends a document at the id {vocabulary.eos_id} (dataloader.eos_id){doubt}")
    layout = str([(file.dtype.str, file.num_tokens) for file in opened])
    digest = xxhash.xxh3_64_hexdigest((files.digest(choice.files) + layout).encode())
    return OpenSource(Rows(opened, seq_len), digest, lines)


def open_documents(
    choice: files.FileSelection, preparer: Preparer, seq_len: int, omitted: Mapping[Path, Collection[int]]
) -> OpenSource:
    prepared = preparer.prepare(choice.files, omitted)
    lines = choice.describe()
    tallies = [file.summary.tally for file in prepared]
    if num_too_long := sum(tally.num_too_long for tally in tallies):
        what = f"{num_too_long:,} conversation(s) of more than {seq_len:,} tokens"
        if num_too_long > sum(tally.num_documents for tally in tallies):
            raise ConfigError(
                f"{choice.names(choice.files)}: {what} would be left out, which is most of them; "
                "raise training.seq_len."
            )
        lines.append(f"leaves out {what} (training.seq_len)")
    if num_unanswered := sum(tally.num_unanswered for tally in tallies):
        lines.append(f"leaves out {num_unanswered:,} conversation(s) with no answer of the assistant")
    if empty := [path for path, file in zip(choice.files, prepared, strict=True) if not file.num_tokens]:
        lines.append(f"finds nothing in {choice.names(empty)}")
    skipped = [f"skips {detail}" for tally in tallies for _, detail in tally.skipped]
    lines += skipped[:_NUM_NAMED_LINES]
    if len(skipped) > _NUM_NAMED_LINES:
        lines.append(f"skips {len(skipped) - _NUM_NAMED_LINES:,} more bad lines")
    digest = xxhash.xxh3_64_hexdigest("".join(file.summary.digest for file in prepared).encode())
    return OpenSource(Rows(prepared, seq_len), digest, lines, prepared)
