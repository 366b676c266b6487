"""Ends a rank that is frozen while its controller is dead, once its commit is on disk.

Such a rank cannot end itself, and would keep its GPU and hold up a resume until the outage timeout. It also
cannot be asked what it holds. So each rank keeps a record in its file of the host's pid folder: a heartbeat,
and the newest commit that it may hold. The record is mapped into memory, so a full disk cannot outdate it.
"""

import contextlib
import json
import mmap
import os
import struct
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

from torchtitan_monarch import background
from torchtitan_monarch.launcher import processes
from torchtitan_monarch.launcher.processes import ProcessId

if TYPE_CHECKING:
    from torchtitan_monarch.ft.protocol.ledger import Commit
    from torchtitan_monarch.store.settings import CheckpointSettings

FROZEN_SECONDS = 10.0
_BEAT_SECONDS = 1.0

# The record has these two, and then the job's id and its checkpoint folders as JSON.
_BEAT = struct.Struct("d")
_EPOCH_AND_STEP = struct.Struct("qq")
_JSON_OFFSET = _BEAT.size + _EPOCH_AND_STEP.size
_RECORD_BYTES = 1 << 16

_record: mmap.mmap | None = None
"""This rank's record. The `beat` thread writes only its first field, and `record_commit` only the rest."""


def begin_record(path: Path) -> None:
    """Begin the calling rank's record. A rank whose file has no record is never ended early."""
    global _record
    with contextlib.suppress(OSError), path.open("r+b", buffering=0) as file:
        if file.write(_BEAT.pack(time.monotonic()).ljust(_RECORD_BYTES, b"\0")) == _RECORD_BYTES:
            _record = mmap.mmap(file.fileno(), _RECORD_BYTES)


def begin_beating() -> None:
    """Start the heartbeat. Call this once the rank can notice that its controller has died.

    Until then, the rank counts as frozen.
    """
    if (record := _record) is not None:
        background.keep_running("beat", lambda: _keep_beating(record))


def _keep_beating(record: mmap.mmap) -> None:
    while True:
        record[: _BEAT.size] = _BEAT.pack(time.monotonic())
        time.sleep(_BEAT_SECONDS)


def record_commit(job: str, commit: "Commit", checkpointing: "CheckpointSettings") -> None:
    """Note a commit that the calling rank is about to hold."""
    if _record is None:
        return
    if not _record[_JSON_OFFSET]:
        folder = os.path.abspath(Path(checkpointing.run_dir, checkpointing.folder))
        fallback = checkpointing.fallback_folder and os.path.abspath(checkpointing.fallback_folder)
        text = json.dumps({"job": job, "folder": folder, "fallback": fallback}).encode()
        _record[_JSON_OFFSET : _JSON_OFFSET + len(text)] = text
    _record[_BEAT.size : _JSON_OFFSET] = _EPOCH_AND_STEP.pack(commit.commit_index.epoch, commit.step)


def end_if_saved(rank: ProcessId, path: Path) -> None:
    """Kill the rank if its record, at `path`, shows that it is frozen and holds nothing unsaved."""
    with contextlib.suppress(OSError):
        record = path.read_bytes()
        if len(record) != _RECORD_BYTES or time.monotonic() - _BEAT.unpack_from(record)[0] < FROZEN_SECONDS:
            return
        # It may have woken while the storage was being read.
        if _is_saved(record) and path.read_bytes() == record:
            processes.kill_tree(rank)
            print(f"note: ended the frozen rank {rank.pid}, which held nothing unsaved", file=sys.stderr)


def _is_saved(record: bytes) -> bool:
    """Return whether a checkpoint has the record's commit or a later commit.

    Only this launch's checkpoints count, since the folder may have passed to another run.
    """
    # Every rank imports this module as it starts, and few need these.
    from torchtitan_monarch.store.folders import inspect

    held = _EPOCH_AND_STEP.unpack_from(record, _BEAT.size)
    if held == (0, 0):
        return True
    where = json.loads(record[_JSON_OFFSET:].rstrip(b"\0"))
    paths = list(Path(where["folder"]).glob("step-*"))
    if where["fallback"]:
        paths += Path(where["fallback"]).glob("*/step-*")
    manifests = [inspect(path).manifest for path in paths]
    return any(each and each.job == where["job"] and (each.epoch, each.step) >= held for each in manifests)
