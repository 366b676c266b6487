"""Chooses the files that a path names, and refuses a choice that looks like a mistake.

Both loaders find files in the same way. The indexed loader calls `choose`, and the text loader calls
`choose_documents`.
"""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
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
    """The files that a path names, in the order of reading, and those that it leaves out."""

    root: Path
    files: list[Path]
    left_out: dict[Path, str] = field(default_factory=dict)
    """Each file that is left out, with the reason."""

    is_folder: bool = False
    """The path names a folder, and not a file or a glob."""

    def leave_out(self, is_unwanted: Callable[[Path], bool], reason: str) -> None:
        self.left_out |= {file: reason for file in self.files if is_unwanted(file)}
        self.files = [file for file in self.files if file not in self.left_out]

    def names(self, files: Iterable[Path]) -> str:
        """Name the first few of these files, for a message."""
        names = [str(self.relative(file)) for file in files]
        more = f" and {len(names) - _NUM_NAMED:,} more" if len(names) > _NUM_NAMED else ""
        return ", ".join(names[:_NUM_NAMED]) + more

    def relative(self, file: Path) -> Path:
        return file.relative_to(self.root) if file.is_relative_to(self.root) else file

    def describe(self) -> list[str]:
        """Return the lines that a job prints as it starts."""
        lines = [
            f"reads {len(self.files):,} file(s), {format_size(size_of(self.files))}: {self.names(self.files)}"
        ]
        by_reason = defaultdict(list)
        for file, reason in sorted(self.left_out.items()):
            by_reason[reason].append(file)
        lines += [f"leaves out {self.names(files)} ({reason})" for reason, files in by_reason.items()]
        if doubt := _find_doubt(self):
            lines.append(doubt)
        return lines


def suffix_of(path: Path) -> str:
    """Return the suffix that lies under any compression's."""
    name = Path(path.name.lower())
    return Path(name.stem).suffix if name.suffix in COMPRESSIONS else name.suffix


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in COMPRESSIONS


def holds_tokens(path: Path) -> bool:
    return suffix_of(path) in TOKEN_SUFFIXES


def size_of(files: Iterable[Path]) -> int:
    return sum(file.stat().st_size for file in files if file.is_file())


def format_size(num_bytes: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if num_bytes < 999.5:
            return f"{num_bytes:.3g} {unit}"
        num_bytes /= 1000
    return f"{num_bytes:.3g} TB"


def choose(dataset_path: str) -> FileSelection:
    """Return the token files or documents that a path names, in the same order on every host.

    Raises `ConfigError` if there are none, or if the choice looks like a mistake.
    """
    selection = _find(dataset_path, reads_tokens=True)
    _refuse_broken_links(selection)
    _refuse_no_match(selection, dataset_path)
    _keep_one_kind(selection)
    _refuse_scraps(selection)
    if selection.is_folder and (doubt := _find_doubt(selection)):
        raise ConfigError(f"{dataset_path} {doubt}.")
    return selection


def choose_documents(dataset_path: str) -> FileSelection:
    """Return the documents that a path names, in the same order on every host.

    Broken links are left out, and so are a folder's token files and second copies. Raises `ConfigError` if
    nothing is left, or only scraps. Whether held-out data is a mistake is for the caller to say.
    """
    selection = find_documents(dataset_path)
    _refuse_no_match(selection, dataset_path)
    if selection.is_folder:
        _keep_one_compression(selection)
    _refuse_scraps(selection)
    if selection.is_folder:
        _keep_one_way_to_each_folder(selection)
    return selection


def find_documents(dataset_path: str) -> FileSelection:
    """Return the files that `choose_documents` starts from, before it judges them."""
    return _find(dataset_path, reads_tokens=False)


def from_list(dataset_path: str, names: Iterable[str]) -> FileSelection:
    """Return the documents that a run lists by their relative names, whatever else the path has."""
    selection = find_documents(dataset_path)
    listed = [selection.root / name for name in names]
    is_listed = set(listed).__contains__
    selection.leave_out(lambda file: not is_listed(file), "this run keeps the files that it began with")
    selection.left_out = {file: reason for file, reason in selection.left_out.items() if not is_listed(file)}
    selection.files = listed
    return selection


def held_out_splits(selection: FileSelection) -> list[Path]:
    """Return the files that are named as the held-out splits of other files in the selection.

    Two such names are equal up to the split's word, as `wiki.train.txt` and `wiki.valid.txt` are, or
    `train/0.jsonl` and `test/0.jsonl`. So `dev-setup.md` is no split of `how-to-train.md`.
    """

    def prefixes(file: Path, splits: Collection[str]) -> set[str]:
        name = str(selection.relative(file)).lower()
        return {name[: word.start()] for word in re.finditer("[a-z]+", name) if word[0] in splits}

    training = {file: prefixes(file, ["train"]) for file in selection.files}
    before_train = set().union(*training.values())
    others = [file for file in selection.files if not training[file]]
    return [file for file in others if prefixes(file, _HELD_OUT) & before_train]


def _find(dataset_path: str, *, reads_tokens: bool) -> FileSelection:
    path = Path(dataset_path).expanduser()
    return _search_folder(path, reads_tokens) if path.is_dir() else _match(path, reads_tokens)


def _match(path: Path, reads_tokens: bool) -> FileSelection:
    # Megatron names a pair of files by what comes before `.bin` and `.idx`.
    pair = Path(f"{str(path).removesuffix('.idx')}.bin")
    if reads_tokens and pair.is_file() and (path.suffix == ".idx" or not path.exists()):
        return FileSelection(path.parent, [pair])
    if path.is_file():
        return FileSelection(path.parent, [path])
    matches = sorted(Path(match) for match in glob.glob(str(path), recursive=True))
    root = next((parent for parent in path.parents if not glob.has_magic(str(parent))), path.parent)
    selection = FileSelection(root, [match for match in matches if not match.is_dir()])
    selection.leave_out(lambda file: not file.is_file(), "a broken link")
    if "**" not in str(path):
        for folder in filter(Path.is_dir, matches):
            selection.left_out |= dict.fromkeys(_walk(folder, {}, ()), "in a folder; ** matches at any depth")
    if reads_tokens:
        _drop_indexes(selection)
    return selection


def _search_folder(root: Path, reads_tokens: bool) -> FileSelection:
    suffixes = DOCUMENT_SUFFIXES + TOKEN_SUFFIXES if reads_tokens else DOCUMENT_SUFFIXES

    def is_readable(file: Path) -> bool:
        suffix = suffix_of(file)
        return suffix in suffixes if suffix else is_compressed(file)

    selection = FileSelection(root, [], is_folder=True)
    selection.files = sorted(_walk(root, selection.left_out, ()))
    selection.leave_out(lambda file: not file.is_file(), "a broken link")
    if reads_tokens:
        _drop_indexes(selection)
    selection.leave_out(_is_paperwork, "not training data")
    selection.leave_out(lambda file: not is_readable(file), "no suffix of a format; a glob reads any file")
    return selection


def _walk(folder: Path, left_out: dict[Path, str], above: tuple[Path, ...]) -> Iterator[Path]:
    """Yield the files at any depth. Links to folders are followed, unless they lead in a circle."""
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
        elif not _is_folder(entry):
            yield path
        elif path.resolve() not in above:
            yield from _walk(path, left_out, above)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    """`entry.is_dir` raises for a link that leads to itself, which is only a broken link."""
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()


def _is_paperwork(file: Path) -> bool:
    return bool(_PAPERWORK.fullmatch(file.name.lower()))


def _drop_indexes(selection: FileSelection) -> None:
    """An index is read with its tokens, and so is not left out."""
    selection.files = [
        file for file in selection.files if file.suffix != ".idx" or not file.with_suffix(".bin").is_file()
    ]
    if any(map(holds_tokens, selection.files)):
        for index in (file for file in selection.files if file.suffix == ".idx"):
            raise ConfigError(
                f"{index} has no {index.stem}.bin beside it; copy that too, or remove the index."
            )


def _refuse_no_match(selection: FileSelection, dataset_path: str) -> None:
    if not selection.files and not selection.is_folder:
        raise ConfigError(
            f"dataset_path {dataset_path} matches no file from {Path.cwd()}; "
            f"name a file, a folder or a glob of {FORMATS}."
        )


def _refuse_broken_links(selection: FileSelection) -> None:
    for file in selection.left_out:
        if suffix_of(file) in DOCUMENT_SUFFIXES + TOKEN_SUFFIXES and not file.exists():
            raise ConfigError(f"{file} is a link to a file that is missing; fetch that, or remove the link.")


def _keep_one_kind(selection: FileSelection) -> None:
    """Token files often lie beside a few notes, and text beside a small array."""
    tokens = [file for file in selection.files if holds_tokens(file)]
    documents = [file for file in selection.files if not holds_tokens(file)]
    if not tokens or not documents:
        return
    lesser, greater = sorted((tokens, documents), key=size_of)
    if size_of(lesser) > _MIN_SHARE * size_of(greater):
        raise ConfigError(
            f"{selection.root} has both token files ({selection.names(tokens)}) and documents "
            f"({selection.names(documents)}), which may be the same text; name one kind with a glob."
        )
    selection.leave_out(
        set(lesser).__contains__, f"the rest are {'token files' if greater is tokens else 'text'}"
    )


def _keep_one_compression(selection: FileSelection) -> None:
    """Keep the plain form of a file that is there in several, or else the first form in `COMPRESSIONS`."""

    def preference(file: Path) -> int:
        return COMPRESSIONS.index(file.suffix.lower()) if is_compressed(file) else -1

    by_plain_name: dict[Path, Path] = {}
    for file in sorted(selection.files, key=preference):
        by_plain_name.setdefault(file.with_suffix("") if is_compressed(file) else file, file)
    kept = set(by_plain_name.values())
    selection.leave_out(lambda file: file not in kept, "another form of it is read; a glob reads both")


def _keep_one_way_to_each_folder(selection: FileSelection) -> None:
    """Keep a link such as `latest -> v2` from having a folder read twice. A way with no link is preferred."""
    real_root = selection.root.resolve()
    ways: dict[Path, Path] = {}
    for folder in dict.fromkeys(file.parent for file in selection.files):
        real = folder.resolve()
        if real not in ways or real == real_root / selection.relative(folder):
            ways[real] = folder
    kept = set(ways.values())
    selection.leave_out(lambda file: file.parent not in kept, "its folder is read under another name")


def _refuse_scraps(selection: FileSelection) -> None:
    """Refuse to train on a few stray files while the real data, in a form that is not read, is left out."""
    others = [
        file
        for file in selection.left_out
        if file.is_file()
        and not file.name.startswith((".", "_"))
        and not _is_paperwork(file)
        and suffix_of(file) not in _MEDIA_SUFFIXES
    ]
    others.sort(key=lambda file: -file.stat().st_size)
    example = selection.root / "**" / f"*{others[0].suffix if others else '.py'}"
    fix = f"name the files to read with a glob, such as '{example}'"
    if others and holds_tokens(others[0]) and not any(map(holds_tokens, selection.files)):
        fix = f'for token files set dataloader.type = "indexed", or {fix}'
    if not selection.files:
        found = f", only {selection.names(others or selection.left_out)}" if selection.left_out else ""
        raise ConfigError(f"dataset_path {selection.root} has no file of {FORMATS}{found}; {fix}.")
    # Notes on a project's code are a fair thing to train on, so files of unknown kinds weigh less.
    known = ("", *DOCUMENT_SUFFIXES, *TOKEN_SUFFIXES, *OTHER_SUFFIXES)
    likely = [file for file in others if suffix_of(file) in known or is_compressed(file)]
    least = _MIN_SHARE * max(size_of(likely), _MIN_SHARE * size_of(others))
    if size_of(selection.files) < least or (others and all(map(_is_paperwork, selection.files))):
        raise ConfigError(
            f"dataset_path {selection.root} would train on {format_size(size_of(selection.files))} "
            f"({selection.names(selection.files)}) and leave out {format_size(size_of(others))} "
            f"({selection.names(others)}); {fix}."
        )


def _find_doubt(selection: FileSelection) -> str:
    """Return what suggests that some files were not meant for training, or an empty string."""
    files = set(selection.files)
    if twice := [file for file in selection.files if is_compressed(file) and file.with_suffix("") in files]:
        return f"has {selection.names(twice)} both compressed and not; name one form with a glob"
    words = {
        file: set(re.findall("[a-z]+", str(selection.relative(file)).lower())) for file in selection.files
    }
    held_out = [file for file in selection.files if words[file] & _HELD_OUT and "train" not in words[file]]
    if held_out and any("train" in each for each in words.values()):
        return (
            f"has what looks like held-out data beside the training data ({selection.names(held_out)}); "
            "name the files to train on with a glob"
        )
    if len(files) > 1 and (paperwork := list(filter(_is_paperwork, selection.files))):
        return f"trains on {selection.names(paperwork)} too; name the files to train on with a glob"
    return ""


def windows_for_each(num_files: int) -> int:
    """Return how many windows to sample in each file, so that many files cost little more than one."""
    return max(2, _MAX_WINDOWS // max(1, num_files))


def digest(files: list[Path], num_windows: int | None = None) -> str:
    """Hash the sizes and evenly spaced windows: 1 MiB in all, or two windows of each file if that is more.

    The hash covers no names or dates, so that the files can move.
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
    """Read exactly these bytes. With `mmap`, a stalled or shortened file would freeze or kill the process."""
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
