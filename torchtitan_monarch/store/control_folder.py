"""`RUN_DIR/control`, which only the run's owner can enter.

    NAME.desk     A request server of the job is live. It touches the file every few seconds.
    ID.request    A command's request. A server takes the request by renaming it ID.taken, and the command
                  withdraws it by removing it, so exactly one of them succeeds.
    ID.answer     That server's answer.
    ID.hold       A rollback touches this every few seconds. Meanwhile no checkpoint is pruned.
    size.json     The size that `scale` last asked for.
    checkpointing.json    Where the checkpoints are, for a rollback or an export while no job runs.

Ages are differences between files' times, so the hosts' clocks need not agree.
"""

import contextlib
import dataclasses
import os
import secrets
from pathlib import Path

import msgspec

from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.store import schemas
from torchtitan_monarch.store.schemas import StoredCheckpointSettings, StoredSize
from torchtitan_monarch.store.settings import CheckpointSettings

TOUCH_SECONDS = 5.0
STALE_SECONDS = 60.0
"""A file that has not been touched for this long was left by a process that has died or is paused."""

SERVER_SUFFIX = ".desk"
"""Ends the name of the file that a live request server keeps touching."""

_SIZE = "size.json"
_CHECKPOINTING = "checkpointing.json"


class ControlFolder:
    """The folder through which an operator's commands and a job talk. It has no state in memory."""

    def __init__(self, run_dir: str | os.PathLike[str]) -> None:
        self.path = Path(run_dir, "control").absolute()

    def create(self) -> None:
        """Make the folder. A job that runs as root, as in a pod, gives it to the run folder's owner."""
        with contextlib.suppress(FileExistsError):
            self.path.mkdir(mode=0o700)
            self._give_to_owner(self.path)

    def is_from_owner(self, stat: os.stat_result) -> bool:
        """Return whether a file here is to be trusted.

        Not every file system enforces the folder's mode, and a group may be able to replace the folder.
        """
        return stat.st_uid in (0, os.geteuid(), self.path.parent.stat().st_uid)

    def names(self, suffix: str) -> list[str]:
        """List the names with that suffix. NFS may remember for a while that a single name was absent."""
        return sorted(name.removesuffix(suffix) for name in os.listdir(self.path) if name.endswith(suffix))

    def write(self, name: str, value: object) -> None:
        """Write a value as JSON. A reader sees the whole file or none of it."""
        draft = self.path / f"{secrets.token_hex(8)}.draft"
        try:
            with draft.open("xb") as file:
                file.write(msgspec.json.encode(value))
            self._give_to_owner(draft)
            draft.rename(self.path / name)
        finally:
            draft.unlink(missing_ok=True)

    def is_pruning_held(self) -> bool:
        """Return whether a rollback is at work.

        The files that a live job touches tell the storage's time, so the hold of a killed command lapses.
        """
        touched_at: dict[Path, float] = {}
        for path in self.path.glob("*"):
            with contextlib.suppress(FileNotFoundError), path.open():  # Opening it makes NFS look again.
                touched_at[path] = path.stat().st_mtime
        now = max(touched_at.values(), default=0.0)
        return any(path.suffix == ".hold" and now - at < STALE_SECONDS for path, at in touched_at.items())

    def size(self, settings: FaultToleranceConfig) -> int:
        """Return the job's size. A change of `num_replicas` in the config overrides what `scale` asked."""
        configured = settings.num_replicas
        path = self.path / _SIZE
        with contextlib.suppress(OSError, msgspec.DecodeError):
            data = path.read_bytes()
            if self.is_from_owner(path.stat()):
                size = schemas.decode(data, StoredSize, path)
                if size.configured == configured:
                    return max(size.asked, settings.min_replica_size)
        return configured

    def keep_size(self, configured: int, asked: int) -> None:
        self.write(_SIZE, StoredSize(configured=configured, asked=asked))

    def forget_size(self) -> None:
        (self.path / _SIZE).unlink(missing_ok=True)

    def keep_checkpointing(self, config: CheckpointSettings) -> None:
        """Record where the checkpoints are, for commands that get only the run folder."""
        self.write(_CHECKPOINTING, _to_stored(config))

    def checkpointing(self) -> CheckpointSettings:
        """Return the last launch's settings. A run that has recorded none gets TorchTitan's defaults."""
        run_dir = self.path.parent
        path = self.path / _CHECKPOINTING
        try:
            # The values are the recipe's own, and a recipe in Python may say `interval=1e3` or `enable=1`.
            stored = schemas.decode(path.read_bytes(), StoredCheckpointSettings, path, strict=False)
        except (FileNotFoundError, msgspec.DecodeError):
            return CheckpointSettings(
                run_dir=str(run_dir), folder="checkpoint", is_enabled=True, is_load_only=False, interval=1,
                saves_first_commit=False, num_kept=0, load_step=None, excluded=(),
            )  # fmt: skip
        config = _from_stored(stored)
        # The job's own name for the run folder may name its part of the fallback. A copy must not use it.
        is_same = os.path.exists(config.run_dir) and run_dir.samefile(config.run_dir)
        return config if is_same else dataclasses.replace(config, run_dir=str(run_dir))

    def _give_to_owner(self, path: Path) -> None:
        if os.geteuid() == 0:
            with contextlib.suppress(OSError):  # NFS may treat root as nobody.
                os.chown(path, self.path.parent.stat().st_uid, -1, follow_symlinks=False)


def _to_stored(config: CheckpointSettings) -> StoredCheckpointSettings:
    """Paths are made absolute, since a command may run in another folder. No command needs `settings`."""
    return StoredCheckpointSettings(
        run_dir=os.path.abspath(config.run_dir),
        folder=config.folder,
        is_enabled=config.is_enabled,
        is_load_only=config.is_load_only,
        interval=config.interval,
        saves_first_commit=config.saves_first_commit,
        num_kept=config.num_kept,
        load_step=config.load_step,
        excluded=config.excluded,
        fallback_folder=config.fallback_folder and os.path.abspath(config.fallback_folder),
        initial_path=config.initial_path,
        is_initial_model_only=config.is_initial_model_only,
        export_form=config.export_form,
        settings={},
        fixed_keys=config.fixed_keys,
    )


def _from_stored(stored: StoredCheckpointSettings) -> CheckpointSettings:
    return CheckpointSettings(
        run_dir=stored.run_dir,
        folder=stored.folder,
        is_enabled=stored.is_enabled,
        is_load_only=stored.is_load_only,
        interval=stored.interval,
        saves_first_commit=stored.saves_first_commit,
        num_kept=stored.num_kept,
        load_step=stored.load_step,
        excluded=stored.excluded,
        fallback_folder=stored.fallback_folder,
        initial_path=stored.initial_path,
        is_initial_model_only=stored.is_initial_model_only,
        export_form=stored.export_form,
        settings=stored.settings,
        fixed_keys=stored.fixed_keys,
    )
