"""The two ends of the `export` command: the checkpoint that it reads, and the folder that it makes.

The run may be live, and the user may name any folder. So the checkpoint is held open while it is read, and
the output replaces only an earlier export that nobody has changed.
"""

import contextlib
import fcntl
import os
import re
import resource
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, Self

import msgspec

from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.store import files, schemas
from torchtitan_monarch.store.folders import Checkpoint, inspect
from torchtitan_monarch.store.schemas import ExportReceipt, SchemaError

_RECEIPT = ".export.json"


class PrunedError(Exception):
    """A job removed a checkpoint before its files were open, or on NFS, which does not keep open files."""


class OpenCheckpoint:
    """A context that holds a checkpoint's files open, so that they stay readable if a live job prunes it."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.path = checkpoint.path
        self.manifest = checkpoint.manifest
        self._checkpoint = checkpoint
        self._checksums = checkpoint.manifest.files if checkpoint.manifest else {}
        self._stack = contextlib.ExitStack()
        self._files: dict[str, BinaryIO] = {}
        self._problem = "" if self.manifest else checkpoint.find_damage()

    def __enter__(self) -> Self:
        # There is a file for each rank of each writer.
        _, limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
        for name in self._checksums:
            try:
                self._files[name] = self._stack.enter_context((self.path / name).open("rb"))
            except FileNotFoundError:
                self._problem = f"{name} is missing"
        if self._is_gone():
            self._stack.close()
            raise self._pruned()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._stack.close()
        if isinstance(error, OSError) and self._is_gone():
            raise self._pruned()

    def find_damage(self) -> str:
        """Read every file, and return what is wrong, or an empty string."""
        if self._problem:
            return self._problem
        for name, checksum in self._checksums.items():
            if files.checksum_of(self._files[name]) != checksum:
                return f"{name} fails its checksum"
        return ""

    def read(self, name: str, offset: int = 0, length: int = -1) -> bytes:
        self._files[name].seek(offset)
        return self._files[name].read(length)

    def _is_gone(self) -> bool:
        return inspect(self.path, self._checkpoint.step).id != self._checkpoint.id

    def _pruned(self) -> PrunedError:
        return PrunedError(f"the job has removed {self.path}")


class ExportFolder:
    """The folder that `export` makes. It is always one whole export, and only our own files are removed."""

    def __init__(self, name: str) -> None:
        """Raises `ConfigError` unless the folder is absent, empty, or an export."""
        if not name.strip():
            raise ConfigError("OUT_DIR is empty; name the folder to make.")
        if re.match(r"[A-Za-z][\w+.-]*:/", name):
            raise ConfigError(
                f"{name} is a URL, and `export` writes only to a file system. Export to a folder, and copy "
                "that to the bucket."
            )
        self._name = name
        self._path = Path(os.path.realpath(name))
        if os.path.lexists(self._path) and not self._path.is_dir():
            raise ConfigError(f"{name} is a file; name a folder that is new or empty.")
        if os.path.ismount(self._path) or self._path == Path.cwd():
            raise ConfigError(f"{name} cannot be replaced in one rename; name a new folder inside it.")
        if self._receipt() is None:
            self._check_replaceable()

    def __str__(self) -> str:
        return self._name

    def holds(self, origin: str) -> bool:
        """Return whether that export is here, unchanged.

        If it is not, raises `ConfigError` unless the folder can be replaced.
        """
        receipt = self._receipt()
        if receipt and receipt.origin == origin and self._intact(receipt) == receipt.files.keys():
            return True
        self._check_replaceable()
        return False

    @contextlib.contextmanager
    def replacing(self, origin: str, step: int) -> Iterator[Path]:
        """Yield a hidden folder, which takes this folder's place unless the block raises."""
        work = self._path.with_name(f".{self._path.name[:200]}.partial")
        try:
            work.mkdir(parents=True, exist_ok=True)
        except (NotADirectoryError, FileExistsError, PermissionError) as error:
            raise ConfigError(f"Cannot make {self} ({error.strerror}); name another folder.") from None
        with _alone_in(work):
            draft = work / "new"
            draft.mkdir()
            yield draft
            checksums = {name: _flushed_checksum(draft / name) for name in _files_in(draft)}
            receipt = ExportReceipt(origin=origin, step=step, files=checksums)
            files.write(draft / _RECEIPT, msgspec.json.encode(receipt))
            files.sync_folder(draft)
            self._check_replaceable()  # The user may have put a file there meanwhile.
            if files.names_in(self._path):
                self._path.rename(work / "old")
            draft.rename(self._path)
            files.sync_folder(self._path.parent)

    def _receipt(self) -> ExportReceipt | None:
        """The user names the folder, so a file that does not fit the schema is another program's."""
        path = self._path / _RECEIPT
        try:
            return schemas.decode(path.read_bytes(), ExportReceipt, path)
        except (FileNotFoundError, NotADirectoryError, msgspec.DecodeError, SchemaError):
            return None

    def _intact(self, receipt: ExportReceipt) -> set[str]:
        names = receipt.files.keys() & set(_files_in(self._path))
        return {name for name in names if files.checksum(self._path / name) == receipt.files[name]}

    def _entries(self, receipt: ExportReceipt | None) -> list[str]:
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
    """Lock the work folder, and remove what an export that was killed has left in it."""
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
