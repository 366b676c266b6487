"""Which files a path names, which it leaves out, and whether that choice looks like a mistake."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import xxhash

from torchtitan_monarch.errors import ConfigError

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst")
DOCUMENT_SUFFIXES = (*TEXT_SUFFIXES, *JSON_SUFFIXES, ".parquet")
TOKEN_SUFFIXES = (".bin", ".npy")
COMPRESSIONS = (".gz", ".zst", ".zstd", ".xz", ".bz2")
# Read as plain text these would train, and on the wrong thing.
OTHER_SUFFIXES = (
    ".csv", ".tsv", ".arrow", ".pdf", ".docx", ".xlsx", ".zip", ".tar", ".tgz", ".7z", ".lz4", ".npz", ".idx",
)  # fmt: skip
FORMATS = "text (.txt, .md), JSON lines (.jsonl) or Parquet (.parquet)"

_PAPERWORK = re.compile(
    r"(readme|licen[cs]e|copying|notice|changelog|citation|authors|(md5|sha\d*|check)sums?)"
    r"([-_.](\w{2}|mit|apache|data|cc\b.*))?(\.(txt|md|rst))?"
    r"|(dataset_(infos?|dict)|state|meta(data)?|manifest|stats|index|config|vocab|tokenizer(_config)?)\.json"
)
_MEDIA_SUFFIXES = (".png", ".jpg", ".jpeg", ".gif", ".svg", ".pdf", ".pyc", ".so", ".idx", ".prepared")
_HELD_OUT = {"test", "val", "valid", "validation", "dev", "eval"}
# What is read must be at least this part of what is left out and could be data.
_MIN_SHARE = 0.1
_NUM_NAMED = 3
_WINDOW_BYTES = 4096
_MAX_WINDOWS = 256


@dataclass
class FileSelection:
    root: Path
    files: list[Path]
    left_out: dict[Path, str] = field(default_factory=dict)
    """With the reason for each."""

    def leave_out(self, is_unwanted: Callable[[Path], bool], reason: str) -> None:
        self.left_out |= {file: reason for file in self.files if is_unwanted(file)}
        self.files = [file for file in self.files if file not in self.left_out]

    def names(self, files: Iterable[Path]) -> str:
        names = [str(self.relative(file)) for file in files]
        more = f" and {len(names) - _NUM_NAMED:,} more" if len(names) > _NUM_NAMED else ""
        return ", ".join(names[:_NUM_NAMED]) + more

    def relative(self, file: Path) -> Path:
        return file.relative_to(self.root) if file.is_relative_to(self.root) else file

    def describe(self) -> list[str]:
        lines = [
            f"reads {len(self.files):,} file(s), {amount(size_of(self.files))}: {self.names(self.files)}"
        ]
        by_reason = defaultdict(list)
        for file, reason in sorted(self.left_out.items()):
            by_reason[reason].append(file)
        lines += [f"leaves out {self.names(files)} ({reason})" for reason, files in by_reason.items()]
        return [*lines, doubt] if (doubt := _find_doubt(self)) else lines


def suffix_of(path: Path) -> str:
    """The suffix under any compression."""
    name = Path(path.name.lower())
    return Path(name.stem).suffix if name.suffix in COMPRESSIONS else name.suffix


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in COMPRESSIONS


def holds_tokens(path: Path) -> bool:
    return suffix_of(path) in TOKEN_SUFFIXES


def size_of(files: Iterable[Path]) -> int:
    return sum(file.stat().st_size for file in files if file.is_file())


def amount(num_bytes: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if num_bytes < 999.5:
            return f"{num_bytes:.3g} {unit}"
        num_bytes /= 1000
    return f"{num_bytes:.3g} TB"


def choose(dataset_path: str, *, keeps_release_1: bool = False) -> FileSelection:
    """The files that a path, a folder or a glob names, in the same order on every host.

    With `keeps_release_1`, a folder in which release 1 found data gives the files that it gave then.
    """
    path = Path(dataset_path).expanduser()
    if path.is_dir():
        choice = _search(path, keeps_release_1)
    else:
        choice = _match(path, keeps_release_1)
        if not choice.files:
            raise ConfigError(
                f"dataset_path {dataset_path} matches no file from {Path.cwd()}; "
                f"name a file, a folder or a glob of {FORMATS}."
            )
    if not keeps_release_1:
        _keep_one_kind(choice)
    _refuse_scraps(choice)
    if not keeps_release_1 and path.is_dir() and (doubt := _find_doubt(choice)):
        raise ConfigError(f"{dataset_path} {doubt}.")
    return choice


def _match(path: Path, keeps_release_1: bool) -> FileSelection:
    # Megatron names a pair of files by what comes before `.bin` and `.idx`.
    pair = Path(f"{str(path).removesuffix('.idx')}.bin")
    if not keeps_release_1 and pair.is_file() and (path.suffix == ".idx" or not path.exists()):
        return FileSelection(path.parent, [pair])
    if path.is_file():
        return FileSelection(path.parent, [path])
    matches = sorted(Path(match) for match in glob.glob(str(path), recursive=True))
    root = next((parent for parent in path.parents if not glob.has_magic(str(parent))), path.parent)
    choice = FileSelection(root, [match for match in matches if not match.is_dir()])
    choice.leave_out(lambda file: not file.is_file(), "a broken link")
    for folder in () if "**" in str(path) else filter(Path.is_dir, matches):
        choice.left_out |= {file: "in a folder; ** matches at any depth" for file, _ in _walk(folder, {}, ())}
    if not keeps_release_1:
        _refuse_broken_links(choice)
        _drop_indexes(choice)
    return choice


def _search(root: Path, keeps_release_1: bool) -> FileSelection:
    choice = FileSelection(root, [])
    found = dict(_walk(root, choice.left_out, ()))
    choice.files = sorted(found)
    choice.leave_out(lambda file: not file.is_file(), "a broken link")
    _drop_indexes(choice)
    old = {file for file in choice.files if _was_read_by_release_1(file) and not found[file]}
    if keeps_release_1 and not all(map(_is_paperwork, old)):
        choice.leave_out(lambda file: file not in old and _is_paperwork(file), "not training data")
        choice.leave_out(
            lambda file: file not in old and suffix_of(file) in DOCUMENT_SUFFIXES,
            'it would change the order of the rest; a glob or dataloader.type = "indexed" reads it',
        )
        choice.leave_out(lambda file: file not in old, "no suffix of a format; a glob reads any file")
        return choice
    if not keeps_release_1:
        _refuse_broken_links(choice)
    suffixes = DOCUMENT_SUFFIXES if keeps_release_1 else DOCUMENT_SUFFIXES + TOKEN_SUFFIXES
    choice.leave_out(_is_paperwork, "not training data")
    choice.leave_out(
        lambda file: suffix_of(file) not in suffixes and (bool(suffix_of(file)) or not is_compressed(file)),
        "no suffix of a format; a glob reads any file",
    )
    return choice


def _walk(folder: Path, left_out: dict[Path, str], above: tuple[Path, ...]) -> Iterator[tuple[Path, bool]]:
    """Each file, and whether it is behind a link to a folder."""
    above = (*above, folder.resolve())
    try:
        entries = list(os.scandir(folder))
    except OSError as error:
        raise ConfigError(
            f"{folder} cannot be listed ({error.strerror}); mend that, or use a glob."
        ) from None
    for entry in entries:
        path = folder / entry.name
        if entry.name.startswith((".", "_")):
            left_out[path] = "the name starts with . or _"
        elif not entry.is_dir():
            yield path, False
        elif path.resolve() not in above:
            for file, is_linked in _walk(path, left_out, above):
                yield file, is_linked or entry.is_symlink()


def _was_read_by_release_1(file: Path) -> bool:
    suffix = Path(file.name.lower().removesuffix(".gz")).suffix
    return suffix in DOCUMENT_SUFFIXES and file.stem.lower() != "readme"


def _is_paperwork(file: Path) -> bool:
    return bool(_PAPERWORK.fullmatch(file.name.lower()))


def _drop_indexes(choice: FileSelection) -> None:
    """An index is read with its tokens, and so is not left out."""
    choice.files = [
        file for file in choice.files if file.suffix != ".idx" or not file.with_suffix(".bin").is_file()
    ]
    if any(map(holds_tokens, choice.files)):
        for index in (file for file in choice.files if file.suffix == ".idx"):
            raise ConfigError(
                f"{index} has no {index.stem}.bin beside it; copy that too, or remove the index."
            )


def _refuse_broken_links(choice: FileSelection) -> None:
    for file in choice.left_out:
        if suffix_of(file) in DOCUMENT_SUFFIXES + TOKEN_SUFFIXES and not file.exists():
            raise ConfigError(f"{file} is a link to a file that is missing; fetch that, or remove the link.")


def _keep_one_kind(choice: FileSelection) -> None:
    """Token files often lie beside a few notes, and text beside a small array."""
    tokens = [file for file in choice.files if holds_tokens(file)]
    documents = [file for file in choice.files if not holds_tokens(file)]
    if not tokens or not documents:
        return
    lesser, greater = sorted((tokens, documents), key=size_of)
    if size_of(lesser) > _MIN_SHARE * size_of(greater):
        raise ConfigError(
            f"{choice.root} has both token files ({choice.names(tokens)}) and documents "
            f"({choice.names(documents)}), which may be the same text; name one kind with a glob."
        )
    choice.leave_out(
        set(lesser).__contains__, f"the rest are {'token files' if greater is tokens else 'text'}"
    )


def _refuse_scraps(choice: FileSelection) -> None:
    others = [
        file
        for file in choice.left_out
        if file.is_file()
        and not file.name.startswith((".", "_"))
        and not _is_paperwork(file)
        and suffix_of(file) not in _MEDIA_SUFFIXES
    ]
    others.sort(key=lambda file: -file.stat().st_size)
    example = choice.root / "**" / f"*{others[0].suffix if others else '.py'}"
    fix = f"name the files to read with a glob, such as '{example}'"
    if others and holds_tokens(others[0]) and not any(map(holds_tokens, choice.files)):
        fix = f'for token files set dataloader.type = "indexed", or {fix}'
    if not choice.files:
        found = f", only {choice.names(others or choice.left_out)}" if choice.left_out else ""
        raise ConfigError(f"dataset_path {choice.root} has no file of {FORMATS}{found}; {fix}.")
    # Notes on a project's code are a fair thing to train on, so files of unknown kinds weigh less.
    known = ("", *DOCUMENT_SUFFIXES, *TOKEN_SUFFIXES, *OTHER_SUFFIXES)
    likely = [file for file in others if suffix_of(file) in known or is_compressed(file)]
    least = _MIN_SHARE * max(size_of(likely), _MIN_SHARE * size_of(others))
    if size_of(choice.files) < least or (others and all(map(_is_paperwork, choice.files))):
        raise ConfigError(
            f"dataset_path {choice.root} would train on {amount(size_of(choice.files))} "
            f"({choice.names(choice.files)}) and leave out {amount(size_of(others))} "
            f"({choice.names(others)}); {fix}."
        )


def _find_doubt(choice: FileSelection) -> str:
    """What suggests that some of the files were not meant for training."""
    files = set(choice.files)
    if twice := [file for file in choice.files if is_compressed(file) and file.with_suffix("") in files]:
        return f"has {choice.names(twice)} both compressed and not; name one form with a glob"
    words = {file: set(re.findall("[a-z]+", str(choice.relative(file)).lower())) for file in choice.files}
    held_out = [file for file in choice.files if words[file] & _HELD_OUT and "train" not in words[file]]
    if held_out and any("train" in each for each in words.values()):
        return (
            f"has what looks like held-out data beside the training data ({choice.names(held_out)}); "
            "name the files to train on with a glob"
        )
    if len(files) > 1 and (paperwork := list(filter(_is_paperwork, choice.files))):
        return f"trains on {choice.names(paperwork)} too; name the files to train on with a glob"
    return ""


def windows_for_each(num_files: int) -> int:
    return max(2, _MAX_WINDOWS // max(1, num_files))


def digest(files: list[Path], num_windows: int | None = None) -> str:
    """A hash of the sizes, and of evenly spaced windows: 1 MiB in all, or two windows of each file if more.

    It has no names or dates, so that the files can move.
    """
    num_windows = num_windows or windows_for_each(len(files))
    hasher = xxhash.xxh3_64()
    for path in files:
        size = path.stat().st_size
        hasher.update(f"{size} ".encode())
        if size <= num_windows * _WINDOW_BYTES:
            hasher.update(read_at(path, 0, size))
            continue
        for number in range(num_windows):
            hasher.update(read_at(path, number * (size - _WINDOW_BYTES) // (num_windows - 1), _WINDOW_BYTES))
    return hasher.hexdigest()


def read_at(path: Path, offset: int, num_bytes: int) -> bytes:
    """Not through `mmap`, with which a stalled or shortened file would freeze or kill the process."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except (FileNotFoundError, PermissionError) as error:
        raise ConfigError(f"{path} cannot be read ({error.strerror}); put it back, or mend that.") from None
    try:
        data = os.pread(descriptor, num_bytes, offset)
    finally:
        os.close(descriptor)
    if len(data) != num_bytes:
        raise ConfigError(f"{path} is cut short before byte {offset + num_bytes:,}; copy it again.")
    return data
