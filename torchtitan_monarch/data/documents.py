"""Documents from local files, each with a position from which reading can start again."""

import codecs
import functools
import glob
import gzip
import io
import json
import random
import sysconfig
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from torchtitan_monarch.errors import ConfigError

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst")
SUFFIXES = (*TEXT_SUFFIXES, *JSON_SUFFIXES, ".parquet")
FORMATS = "text (.txt, .md), JSON lines (.jsonl) or Parquet (.parquet)"
# Read as plain text these would train, and on the wrong thing.
OTHER_SUFFIXES = (".csv", ".tsv", ".arrow", ".pdf", ".docx", ".xlsx", ".zip", ".tar", ".zst", ".xz", ".bz2")

# Plain text is cut into passages, so that one file can be shared among ranks. A passage ends at
# the first blank line after MIN characters, or else at the first line end after MAX.
MIN_PASSAGE_CHARS = 512
MAX_PASSAGE_CHARS = 4096
MAX_RECORD_CHARS = 64 * 2**20

Documents = Iterator[tuple[int, str]]


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def find_files(dataset_path: str) -> list[Path]:
    """The files that a path, a folder or a glob names, in the same order on every host."""
    path = Path(dataset_path).expanduser()
    if path.is_file():
        return [path]
    if path.is_dir():
        files = [
            file
            for file in path.rglob("*")
            if _suffix(file) in SUFFIXES
            and file.stem.lower() != "readme"
            and not any(part.startswith((".", "_")) for part in file.relative_to(path).parts)
        ]
        problem = f"has no file of {FORMATS}; for other suffixes use a glob such as {path / '*.py'}"
    else:
        files = [Path(match) for match in glob.glob(str(path), recursive=True)]
        problem = f"matches no file from {Path.cwd()}; name a file, a folder or a glob of {FORMATS}"
    files = sorted(file for file in files if file.is_file())
    if not files:
        raise ConfigError(f"dataset_path {dataset_path} {problem}.")
    return files


def read(path: Path, text_field: str, position: int = 0) -> Documents:
    """Yield each document of a file that is not blank, from `position` on, with its own position."""
    suffix = _suffix(path)
    if suffix in OTHER_SUFFIXES:
        raise ConfigError(f"{path}: {suffix} files are not supported; convert it to {FORMATS}.")
    try:
        if suffix == ".parquet":
            yield from _parquet_rows(path, text_field, position)
            return
        with _open_text(path) as file:
            if position:
                file.seek(position)
            yield from _json_lines(path, file, text_field) if suffix in JSON_SUFFIXES else _text(path, file)
    except UnicodeError:
        line = _first_undecodable_line(path)
        raise ConfigError(f"{path}, line {line}: this is not UTF-8; save the file as UTF-8.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise ConfigError(f"{path} cannot be read ({error}); repair it or leave it out.") from None


def _open_text(path: Path, errors: str = "strict") -> IO[str]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rb") as file:
        is_utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    return opener(path, "rt", encoding="utf-16" if is_utf16 else "utf-8-sig", errors=errors)


def _first_undecodable_line(path: Path) -> int:
    with _open_text(path, errors="replace") as file:
        return next((number for number, line in enumerate(file, 1) if "\ufffd" in line), 1)


def _line_at(path: Path, position: int) -> int:
    """The number of the line that starts at `position`. It reads the file again, so only errors ask."""
    with _open_text(path, errors="replace") as file:
        number = 1
        while file.tell() != position and file.readline(MAX_RECORD_CHARS):
            number += 1
        return number


def _passages(file: IO[str]) -> Documents:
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
            yield position, passage


def _text(path: Path, file: IO[str]) -> Documents:
    for position, passage in _passages(file):
        if "\0" in passage:
            raise ConfigError(f"{path} has NUL bytes, so it is not UTF-8 text; convert it to {FORMATS}.")
        yield position, passage


def _json_lines(path: Path, file: IO[str], text_field: str) -> Documents:
    while True:
        position = file.tell()
        line = file.readline(MAX_RECORD_CHARS)
        if not line:
            return
        if line.isspace():
            continue
        try:
            text = _record_text(line, text_field)
        except ConfigError as error:
            raise ConfigError(f"{path}, line {_line_at(path, position)}: {error}") from None
        if text.strip():
            yield position, text


def _record_text(line: str, text_field: str) -> str:
    expected = f'write one object on each line, as in {{"{text_field}": "..."}}'
    if len(line) >= MAX_RECORD_CHARS:
        raise ConfigError(f"the line is over {MAX_RECORD_CHARS >> 20} MiB; {expected}.")
    if line.lstrip().startswith("["):
        raise ConfigError(f"this is a JSON array; {expected}, which `jq -c '.[]'` does.")
    try:
        # Files joined with `cat` have a byte order mark at each seam.
        record = json.loads(line.lstrip("\ufeff"))
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"this is not JSON ({getattr(error, 'msg', error)}); {expected}.") from None
    if not isinstance(record, dict):
        raise ConfigError(f"this is not a JSON object; {expected}.")
    if text_field not in record:
        raise ConfigError(_no_field(text_field, list(record)))
    text = record[text_field]
    if text is None:
        return ""
    if not isinstance(text, str):
        raise ConfigError(f'"{text_field}" is not a string; set text_field to the field with the text.')
    # Scraped text often has half of a surrogate pair, which no tokenizer accepts.
    return text.encode(errors="replace").decode()


def _no_field(text_field: str, names: list[str]) -> str:
    return f'there is no field "{text_field}"; set text_field to one of: {", ".join(names[:20]) or "(none)"}.'


def _parquet_rows(path: Path, text_field: str, position: int) -> Documents:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            if text_field not in file.schema_arrow.names:
                raise ConfigError(f"{path}: {_no_field(text_field, file.schema_arrow.names)}")
            end = 0
            for group in range(file.num_row_groups):
                row, end = end, end + file.metadata.row_group(group).num_rows
                if end <= position:
                    continue
                for batch in file.iter_batches(1024, [group], [text_field], use_threads=False):
                    for text in batch.column(0).to_pylist():
                        if not isinstance(text, str | None):
                            raise ConfigError(
                                f'{path}, row {row + 1}: "{text_field}" is not a string; '
                                "set text_field to the column with the text."
                            )
                        if row >= position and text and text.strip():
                            yield row, text
                        row += 1
    except pyarrow.ArrowException as error:
        raise ConfigError(f"{path} is not valid Parquet ({error}); write it again or leave it out.") from None


@functools.cache
def _python_passages() -> list[str]:
    library = Path(sysconfig.get_path("stdlib"))
    passages = [
        passage
        for file in sorted(library.glob("[a-z]*.py"))
        if file.name != "sitecustomize.py"  # It differs from host to host.
        for _, passage in _passages(io.StringIO(file.read_text("utf-8", errors="replace")))
    ]
    if not passages:
        raise ConfigError(f"{library} has no Python sources to train on; set dataloader.dataset_path.")
    random.Random(0).shuffle(passages)
    return passages


def read_python_library(position: int = 0) -> Documents:
    """Passages of the standard library's sources and docstrings, shuffled the same way each time."""
    yield from enumerate(_python_passages()[position:], position)
