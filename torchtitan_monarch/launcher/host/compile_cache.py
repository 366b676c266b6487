"""Keeps Triton's and Inductor's caches on the host, because many ranks that fill a cache on NFS race.

A host whose cache has settled leaves a copy in the run folder, and a new host starts from that.
"""

import contextlib
import os
import random
import secrets
import shutil
import stat
import tempfile
import threading
import zipfile
from pathlib import Path

from torchtitan_monarch import background

# Entries name each other by absolute path, so this is the same on all hosts, whatever TMPDIR is.
_ROOT = Path("/tmp")
_VARIABLES = {"TORCHINDUCTOR_CACHE_DIR": "inductor", "TRITON_CACHE_DIR": "triton"}
_SETTLE_SECONDS = 60.0


class CompileCache:
    """Holds a run's caches on this host during a lease. They only save time, so errors are ignored."""

    def __init__(self, name: str, archive: Path) -> None:
        self._folder = _ROOT / f"torchtitan-monarch-{os.getuid()}" / name
        self._archive = archive
        self._closed = threading.Event()

    def open(self) -> dict[str, str]:
        """Return the variables that point the ranks at the caches, except those that the user has set."""
        if not _make_private(self._folder.parent):
            return {}
        if not self._folder.exists():
            self._unpack()
        background.keep_running("compile cache", self._keep_sharing)
        return {name: str(self._folder / sub) for name, sub in _VARIABLES.items() if name not in os.environ}

    def close(self) -> None:
        self._closed.set()

    def _unpack(self) -> None:
        with contextlib.suppress(OSError, zipfile.BadZipFile), contextlib.ExitStack() as stack:
            partial = tempfile.mkdtemp(dir=self._folder.parent)
            stack.callback(shutil.rmtree, partial, ignore_errors=True)
            stack.enter_context(zipfile.ZipFile(self._archive)).extractall(partial)
            os.rename(partial, self._folder)

    def _keep_sharing(self) -> None:
        previous: dict[Path, int] = {}
        # The hosts' caches settle together. With a random wait, most hosts find the copy already written.
        while not self._closed.wait(_SETTLE_SECONDS * random.uniform(1, 2)):
            with contextlib.suppress(OSError):
                sizes = {path: path.stat().st_size for path in self._folder.rglob("*") if path.is_file()}
                shared_bytes = self._archive.stat().st_size if self._archive.exists() else 0
                if sizes == previous and sum(sizes.values()) > shared_bytes:
                    self._pack(list(sizes))
                previous = sizes

    def _pack(self, files: list[Path]) -> None:
        partial = self._archive.with_name(f".{self._archive.name}.{secrets.token_hex(4)}")
        try:
            with zipfile.ZipFile(partial, "w", strict_timestamps=False) as archive:
                for path in files:
                    archive.write(path, path.relative_to(self._folder))
            os.replace(partial, self._archive)
        finally:
            partial.unlink(missing_ok=True)


def _make_private(folder: Path) -> bool:
    """Make the folder, and return whether only this user can use it.

    The ranks run the code in the folder, and on a shared host another user could have made the folder first.
    """
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        found = folder.lstat()
    except OSError:
        return False
    return found.st_uid == os.getuid() and stat.S_ISDIR(found.st_mode) and not found.st_mode & 0o077
