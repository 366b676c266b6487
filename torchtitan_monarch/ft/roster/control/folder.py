"""`RUN_DIR/control`, which only the run's owner can enter.

    NAME.desk     A live process of the job takes requests. It touches the file every few seconds.
    ID.request    From a command. A desk takes it by renaming it ID.taken, and a command withdraws it by
                  removing it, so exactly one of them succeeds.
    ID.answer     From that desk.
    ID.hold       From a rollback, which touches it every few seconds. Meanwhile no checkpoint is pruned.
    size.json     The size that `scale` last asked for.
    checkpointing.json    Where the checkpoints are, for a rollback while no job runs.

Ages are differences between files' times, so the hosts' clocks need not agree.
"""

import contextlib
import dataclasses
import os
import secrets
from pathlib import Path

import msgspec
from msgspec import Struct

from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.ft.protocol.roster.requests import Request
from torchtitan_monarch.ft.settings import Checkpointing

TOUCH_SECONDS = 5.0
STALE_SECONDS = 60.0
"""A desk or a request that is this old was left by a process that has died or is paused."""


class Letter(Struct, frozen=True):
    request: Request
    desks: tuple[str, ...]
    """Those that were open when it was written. A later launch must not act on it."""

    run: str | None = None
    """The id of the run that the folder held then."""


class _Size(Struct, frozen=True):
    configured: int
    asked: int


class ControlFolder:
    def __init__(self, run_dir: str | os.PathLike[str]) -> None:
        self.path = Path(run_dir, "control").absolute()

    def create(self) -> None:
        """A job that runs as root, as in a pod, gives the folder to the run folder's owner."""
        with contextlib.suppress(FileExistsError):
            self.path.mkdir(mode=0o700)
            self._give_to_owner(self.path)

    def is_from_owner(self, stat: os.stat_result) -> bool:
        """Not every file system enforces the folder's mode, and a group may be able to replace the folder."""
        return stat.st_uid in (0, os.geteuid(), self.path.parent.stat().st_uid)

    def names(self, suffix: str) -> list[str]:
        """From a listing, because NFS may remember for a while that a single name was absent."""
        return sorted(name.removesuffix(suffix) for name in os.listdir(self.path) if name.endswith(suffix))

    def write(self, name: str, value: object) -> None:
        """Whole or not at all."""
        draft = self.path / f"{secrets.token_hex(8)}.draft"
        try:
            with draft.open("xb") as file:
                file.write(msgspec.json.encode(value))
            self._give_to_owner(draft)
            draft.rename(self.path / name)
        finally:
            draft.unlink(missing_ok=True)

    def is_pruning_held(self) -> bool:
        """A live job's desks tell the storage's time, so the hold of a killed command lapses."""
        touched_at: dict[Path, float] = {}
        for path in self.path.glob("*"):
            with contextlib.suppress(FileNotFoundError), path.open():  # Opening it makes NFS look again.
                touched_at[path] = path.stat().st_mtime
        now = max(touched_at.values(), default=0.0)
        return any(path.suffix == ".hold" and now - at < STALE_SECONDS for path, at in touched_at.items())

    def size(self, settings: FaultToleranceConfig) -> int:
        """The job's size. A change of `num_replicas` in its config overrides what `scale` asked for."""
        configured = settings.num_replicas
        with contextlib.suppress(OSError, msgspec.DecodeError):
            path = self.path / "size.json"
            size = msgspec.json.decode(path.read_bytes(), type=_Size)
            if size.configured == configured and self.is_from_owner(path.stat()):
                return max(size.asked, settings.min_replica_size)
        return configured

    def keep_size(self, configured: int, asked: int) -> None:
        self.write("size.json", _Size(configured, asked))

    def forget_size(self) -> None:
        (self.path / "size.json").unlink(missing_ok=True)

    def keep_checkpointing(self, config: Checkpointing) -> None:
        fallback = config.fallback_folder and os.path.abspath(config.fallback_folder)
        run_dir = os.path.abspath(config.run_dir)
        self.write(
            "checkpointing.json",
            dataclasses.replace(config, run_dir=run_dir, fallback_folder=fallback, settings={}),
        )

    def checkpointing(self) -> Checkpointing:
        """As of the last launch. A run that has recorded none gets TorchTitan's defaults."""
        run_dir = self.path.parent
        try:
            config = msgspec.json.decode((self.path / "checkpointing.json").read_bytes(), type=Checkpointing)
        except (FileNotFoundError, msgspec.DecodeError):
            return Checkpointing(
                run_dir=str(run_dir), folder="checkpoint", is_enabled=True, is_load_only=False, interval=1,
                saves_first_commit=False, num_kept=0, load_step=None, excluded=(),
            )  # fmt: skip
        # The job's own name for the run folder may name its part of the fallback. A copy must not use it.
        is_same = os.path.exists(config.run_dir) and run_dir.samefile(config.run_dir)
        return config if is_same else dataclasses.replace(config, run_dir=str(run_dir))

    def _give_to_owner(self, path: Path) -> None:
        if os.geteuid() == 0:
            with contextlib.suppress(OSError):  # NFS may treat root as nobody.
                os.chown(path, self.path.parent.stat().st_uid, -1, follow_symlinks=False)
