"""A checkpoint that stays readable although a live job prunes it."""

import contextlib
import resource
from typing import BinaryIO, Self

from torchtitan_monarch.ft.checkpoint import files
from torchtitan_monarch.ft.checkpoint.folder import Checkpoint, inspect


class PrunedError(Exception):
    """It went before its files were open, or on a file system such as NFS, which does not keep them."""


class Pinned:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.path, self.manifest = checkpoint.path, checkpoint.manifest
        self._checkpoint, self._stack = checkpoint, contextlib.ExitStack()
        self._files: dict[str, BinaryIO] = {}
        self._problem = "" if self.manifest else checkpoint.find_damage()

    def __enter__(self) -> Self:
        # There is a file for each rank of each writer.
        _, limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
        for name in self.manifest.files if self.manifest else ():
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
        checksums = self.manifest.files if self.manifest and not self._problem else {}
        for name, checksum in checksums.items():
            if files.checksum_of(self._files[name]) != checksum:
                return f"{name} fails its checksum"
        return self._problem

    def read(self, name: str, offset: int = 0, length: int = -1) -> bytes:
        self._files[name].seek(offset)
        return self._files[name].read(length)

    def _is_gone(self) -> bool:
        return inspect(self.path, self._checkpoint.step).id != self._checkpoint.id

    def _pruned(self) -> PrunedError:
        return PrunedError(f"the job has removed {self.path}")
