"""The folder that `export` makes. It is always one whole export, and only our own files are ever removed."""

import contextlib
import fcntl
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec import Struct

from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.checkpoint import files

_RECEIPT = ".export.json"


class _Receipt(Struct, frozen=True):
    origin: str
    step: int
    files: dict[str, str]
    """Each one's checksum."""


class OutFolder:
    def __init__(self, name: str) -> None:
        """Raises `ConfigError` unless it is absent, empty, or an export."""
        if not name.strip():
            raise ConfigError("OUT_DIR is empty; name the folder to make.")
        if re.match(r"[A-Za-z][\w+.-]*:/", name):
            raise ConfigError(
                f"{name} is a URL, and `export` writes only to a file system. Export to a folder, and copy "
                "that to the bucket."
            )
        self._name, self._path = name, Path(os.path.realpath(name))
        if os.path.lexists(self._path) and not self._path.is_dir():
            raise ConfigError(f"{name} is a file; name a folder that is new or empty.")
        if os.path.ismount(self._path) or self._path == Path.cwd():
            raise ConfigError(f"{name} cannot be replaced in one rename; name a new folder inside it.")
        if self._receipt() is None:
            self._check_replaceable()

    def __str__(self) -> str:
        return self._name

    def holds(self, origin: str) -> bool:
        """Whether that export is there, unchanged. If not, raises `ConfigError` unless it can be."""
        receipt = self._receipt()
        if receipt and receipt.origin == origin and self._intact(receipt) == receipt.files.keys():
            return True
        self._check_replaceable()
        return False

    @contextlib.contextmanager
    def replacing(self, origin: str, step: int) -> Iterator[Path]:
        """Yields a hidden folder beside this one, which takes its place unless there is an error."""
        work = self._path.with_name(f".{self._path.name[:200]}.partial")
        try:
            work.mkdir(parents=True, exist_ok=True)
        except (NotADirectoryError, FileExistsError, PermissionError) as error:
            raise ConfigError(f"Cannot make {self} ({error.strerror}); name another folder.") from None
        with _alone_in(work):
            (draft := work / "new").mkdir()
            yield draft
            checksums = {name: _flushed_checksum(draft / name) for name in _files_in(draft)}
            files.write(draft / _RECEIPT, msgspec.json.encode(_Receipt(origin, step, checksums)))
            files.sync_folder(draft)
            self._check_replaceable()  # The user may have put a file there meanwhile.
            if files.names_in(self._path):
                self._path.rename(work / "old")
            draft.rename(self._path)
            files.sync_folder(self._path.parent)

    def _receipt(self) -> _Receipt | None:
        try:
            return msgspec.json.decode((self._path / _RECEIPT).read_bytes(), type=_Receipt)
        except (FileNotFoundError, NotADirectoryError, msgspec.DecodeError):
            return None

    def _intact(self, receipt: _Receipt) -> set[str]:
        names = receipt.files.keys() & set(_files_in(self._path))
        return {name for name in names if files.checksum(self._path / name) == receipt.files[name]}

    def _entries(self, receipt: _Receipt | None) -> list[str]:
        """A folder that is not an export may be of any size, so it is not searched."""
        return _files_in(self._path) if receipt else files.names_in(self._path)

    def _check_replaceable(self) -> None:
        receipt = self._receipt()
        ours = self._intact(receipt) | {_RECEIPT} if receipt else set()
        if others := [name for name in self._entries(receipt) if name not in ours]:
            what = "added or changed since its export" if receipt else "not from an export"
            raise ConfigError(
                f"{self} has files that are {what} ({', '.join(others[:3])}), and is left as it is. "
                "Name a folder that is new or empty."
            )


@contextlib.contextmanager
def _alone_in(work: Path) -> Iterator[None]:
    """Also removes what an export that was killed has left."""
    descriptor = os.open(work, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OSError(f"another export is writing in {work}; wait for it") from None
        except OSError:
            pass  # Some file systems have no locks.
        try:
            _clear(work)
            yield
        finally:
            _clear(work)
            with contextlib.suppress(OSError):
                work.rmdir()
    finally:
        os.close(descriptor)


def _files_in(folder: Path) -> list[str]:
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(str(path.relative_to(folder)) for path in paths)


def _clear(work: Path) -> None:
    for name in ("new", "old"):
        shutil.rmtree(work / name, ignore_errors=True)


def _flushed_checksum(path: Path) -> str:
    with path.open("rb") as file:
        os.fsync(file.fileno())
        return files.checksum_of(file)
