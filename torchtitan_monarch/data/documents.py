"""Reads documents from local files, each with a position from which reading can start again."""

import bz2
import codecs
import contextlib
import functools
import gzip
import io
import json
import lzma
import random
import re
import sys
import sysconfig
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NamedTuple, TypeVar

from torchtitan_monarch.data import files
from torchtitan_monarch.data.files import FORMATS
from torchtitan_monarch.errors import ConfigError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

# Plain text is cut into passages, so that one file can be shared among ranks. A passage ends at
# the first blank line after MIN characters, or else at the first line end after MAX.
MIN_PASSAGE_CHARS = 512
MAX_PASSAGE_CHARS = 4096
MAX_RECORD_CHARS = 64 * 2**20

# The window is that of `zstd --long=31`, with which large corpora are often written.
_open_zstd = functools.partial(zstd.open, options={zstd.DecompressionParameter.window_log_max: 31})
_OPENERS: dict[str, Callable] = {
    ".gz": gzip.open, ".zst": _open_zstd, ".zstd": _open_zstd, ".xz": lzma.open, ".bz2": bz2.open,
}  # fmt: skip
_JSON_LINE = re.compile(r'\s*\{ *"[^"\n]*" *:')
# In a file that is not named as text, also an array or an indented object, and after comments or a fence.
_JSON_AT_ALL = re.compile(r'\s*(?:(?://|#|```).*\n\s*)*+(?:\[\s*)?\{\s*"[^"\n]*"\s*:')
_NOT_UTF_8 = "this is not UTF-8; save the file as UTF-8."
# What decoding puts in the place of a byte that is not UTF-8.
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")

START_AGAIN = 'or set checkpoint.exclude_from_loading = ["dataloader"] to start the data again'
"""Both loaders end a refusal of changed data with these words."""

T = TypeVar("T")
Record = dict[str, object]
"""A JSON object or a Parquet row."""


class BadLine(NamedTuple):
    """Stands in for a document that cannot be read, in a file whose other documents can."""

    detail: str


Entries = Iterator[tuple[int, str | BadLine]]
"""An entry is a document or a bad line. Each comes with its position in the file."""


def describe_too_many_bad_lines(detail: str, limit: int) -> str:
    return (
        f"{detail} To skip the line instead, raise dataloader.max_skipped_lines above {limit} "
        "(unset, it is fault_tolerance.max_skipped_batches)."
    )


def entries(path: Path, text_field: str, position: int = 0, format: str = "auto") -> Entries:
    """Yield each document of a file that is not blank, from `position` on, with its own position."""
    format = format_of(path) if format == "auto" else format
    if format == "text":
        return _text(path, position)
    return records(path, text_field, lambda record: _text_of(record, text_field), position, format)


def format_of(path: Path) -> str:
    """Return a file's format by its suffix, or by its first bytes if the suffix names no structure."""
    suffix = files.suffix_of(path)
    if suffix in files.TOKEN_SUFFIXES:
        raise ConfigError(f'{path} is named like a token file; to read it, set dataloader.type = "indexed".')
    if suffix in files.OTHER_SUFFIXES:
        raise ConfigError(f"{path}: {suffix} files are not supported; convert it to {FORMATS}.")
    if suffix in files.JSON_SUFFIXES or suffix == ".parquet":
        return "parquet" if suffix == ".parquet" else "jsonl"
    with _reading(path) as file:
        head = file.read(MAX_PASSAGE_CHARS)
    if head.startswith("version https://git-lfs"):
        raise ConfigError(f"{path} is a Git LFS pointer; fetch the file with `git lfs pull`.")
    if head.startswith("PAR1\x15"):
        return "parquet"
    json_start = _JSON_LINE if suffix in files.TEXT_SUFFIXES else _JSON_AT_ALL
    return "jsonl" if json_start.match(head) else "text"


def records(
    path: Path,
    field: str,
    convert: Callable[[Record], T | None],
    position: int = 0,
    format: str = "auto",
) -> Iterator[tuple[int, T | BadLine]]:
    """Yield what `convert` makes of each JSON object or Parquet row. None from it leaves a record out."""
    if format == "auto":
        format = format_of(path)
    if format == "parquet":
        return _parquet_rows(path, field, convert, position)
    return _json_lines(path, field, convert, position)


def field_of(record: Record, field: str) -> object:
    if field not in record:
        raise ConfigError(_no_field(field, list(record)))
    return record[field]


def without_surrogates(text: str) -> str:
    """Scraped text often has half of a surrogate pair, which no tokenizer accepts."""
    return text.encode(errors="replace").decode()


def _text_of(record: Record, text_field: str) -> str | None:
    text = field_of(record, text_field)
    if not isinstance(text, str | None):
        raise ConfigError(f'"{text_field}" is not a string; set text_field to the field with the text.')
    return without_surrogates(text) if text and text.strip() else None


def _no_field(field: str, names: list[str]) -> str:
    fix = f"set text_field to one of: {', '.join(names[:20]) or '(none)'}"
    if field == "text" and {"messages", "conversations"} & set(names):
        fix += '; for conversations, use dataloader.type = "indexed" with format = "chat"'
    return f'there is no field "{field}"; {fix}.'


@contextlib.contextmanager
def _reading(path: Path, position: int = 0) -> Iterator[IO[str]]:
    opener = _OPENERS.get(path.suffix.lower(), open)
    try:
        with opener(path, "rb") as file:
            is_utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        encoding = "utf-16" if is_utf16 else "utf-8-sig"
        with opener(path, "rt", encoding=encoding, errors="surrogateescape") as file:
            if position:
                file.seek(position)
            yield file
    except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        raise ConfigError(f"{path} cannot be read ({error}); repair it or leave it out.") from None


def _lines_before(path: Path, position: int, max_chars: int) -> int:
    """Count the lines before a position. This reads the file again, so it is called only for an error."""
    with _reading(path) as file:
        count = 0
        while position and file.tell() != position and (line := file.readline(max_chars)):
            if line.endswith("\n"):
                count += 1
        return count


def _passages(file: IO[str]) -> Iterator[tuple[int, int, str]]:
    """Yield each passage after its position and the number of lines that were read before it."""
    num_lines = 0
    while True:
        position = file.tell()
        passage = ""
        while line := file.readline(MAX_PASSAGE_CHARS):
            passage += line
            if len(passage) >= (MIN_PASSAGE_CHARS if line.isspace() else MAX_PASSAGE_CHARS):
                break
        if not passage:
            return
        if not passage.isspace():
            yield position, num_lines, passage
        num_lines += passage.count("\n")


def _text(path: Path, start: int) -> Entries:
    lines_before = functools.cache(lambda: _lines_before(path, start, MAX_PASSAGE_CHARS))
    with _reading(path, start) as file:
        for position, num_lines, passage in _passages(file):
            if "\0" in passage:
                at = passage.index("\0")
                fault = f"it has NUL bytes, so it is not text; convert it to {FORMATS}."
            elif not passage.isascii() and (byte := _ESCAPED_BYTE.search(passage)):
                at = byte.start()
                fault = _NOT_UTF_8
            else:
                yield position, passage
                continue
            line = lines_before() + num_lines + passage.count("\n", 0, at) + 1
            yield position, BadLine(f"{path}, line {line}: {fault}")


def _json_lines(
    path: Path, field: str, convert: Callable[[Record], T | None], start: int
) -> Iterator[tuple[int, T | BadLine]]:
    lines_before = functools.cache(lambda: _lines_before(path, start, MAX_RECORD_CHARS))
    is_guess = files.suffix_of(path) not in files.JSON_SUFFIXES
    hint = ' If the file is plain text, set format = "text".' if is_guess else ""
    with _reading(path, start) as file:
        num_lines = 0
        while True:
            position = file.tell()
            line = rest = file.readline(MAX_RECORD_CHARS)
            if not line:
                return
            num_lines += 1
            while len(rest) == MAX_RECORD_CHARS and not rest.endswith("\n"):
                rest = file.readline(MAX_RECORD_CHARS)
            try:
                entry: T | BadLine | None = None if line.isspace() else convert(_parse(line, field))
            except ConfigError as error:
                entry = BadLine(f"{path}, line {lines_before() + num_lines}: {error}{hint}")
            if entry is not None:
                yield position, entry


def _parse(line: str, field: str) -> Record:
    expected = f'write one object on each line, as in {{"{field}": ...}}'
    if len(line) >= MAX_RECORD_CHARS:
        raise ConfigError(f"the line is over {MAX_RECORD_CHARS >> 20} MiB; {expected}.")
    if not line.isascii() and _ESCAPED_BYTE.search(line):
        raise ConfigError(_NOT_UTF_8)
    if line.lstrip().startswith("["):
        raise ConfigError(f"this is a JSON array; {expected}, which `jq -c '.[]'` does.")
    try:
        # Files joined with `cat` have a byte order mark at each seam.
        record = json.loads(line.lstrip("\ufeff"))
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"this is not JSON ({getattr(error, 'msg', error)}); {expected}.") from None
    if not isinstance(record, dict):
        raise ConfigError(f"this is not a JSON object; {expected}.")
    return record


def _parquet_rows(
    path: Path, field: str, convert: Callable[[Record], T | None], start: int
) -> Iterator[tuple[int, T | BadLine]]:
    for row, record in _parquet_records(path, field, start):
        try:
            entry: T | BadLine | None = convert(record)
        except ConfigError as error:
            entry = BadLine(f"{path}, row {row + 1}: {error}")
        if entry is not None:
            yield row, entry


def _parquet_records(path: Path, field: str, start: int) -> Iterator[tuple[int, Record]]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            names = file.schema_arrow.names
            if field not in names:
                raise ConfigError(f"{path}: {_no_field(field, names)}")
            # A conversation's tools are in a column of their own.
            columns = [name for name in names if name in (field, "tools")]
            end = 0
            for group in range(file.num_row_groups):
                first = end
                end += file.metadata.row_group(group).num_rows
                if end <= start:
                    continue
                batches = file.iter_batches(1024, [group], columns, use_threads=False)
                rows = enumerate((record for batch in batches for record in batch.to_pylist()), first)
                yield from ((row, record) for row, record in rows if row >= start)
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise ConfigError(f"{path} is not valid Parquet ({error}); write it again or leave it out.") from None


@functools.cache
def _python_passages() -> list[str]:
    library = Path(sysconfig.get_path("stdlib"))
    passages = [
        passage
        for file in sorted(library.glob("[a-z]*.py"))
        if file.name != "sitecustomize.py"  # It differs from host to host.
        for _, _, passage in _passages(io.StringIO(file.read_text("utf-8", errors="replace")))
    ]
    if not passages:
        raise ConfigError(f"{library} has no Python sources to train on; set dataloader.dataset_path.")
    random.Random(0).shuffle(passages)
    return passages


def read_python_library(position: int = 0) -> Iterator[tuple[int, str]]:
    """Yield passages of the standard library's sources and docstrings, shuffled the same way each time."""
    yield from enumerate(_python_passages()[position:], position)
