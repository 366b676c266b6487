"""Writes scalars in TensorBoard's format."""

import io
import os
import socket
import time
import uuid
from collections.abc import Mapping
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from torchtitan_monarch.observe.background_file import CLOSE_SECONDS, BackgroundFile

_MAX_BYTES = 64 * 2**20
# When memory runs out, scalars are dropped before the records that readers need.
_HEADER_PRIORITY = 1
_SCALARS_PRIORITY = 0


class TensorBoardFile:
    """Replaces TensorBoard's own writer, which blocks on a frozen folder and dies of a full one."""

    def __init__(self, folder: str | os.PathLike[str], tag: str | None = None) -> None:
        """`tag` goes before the name of each scalar."""
        self._prefix = "" if tag is None else f"{tag}/"
        # Readers take a folder's files in the order of their names.
        name = f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}.{uuid.uuid4().hex[:8]}"
        self._file = BackgroundFile(Path(folder, name), _MAX_BYTES)
        self._add(Event(file_version="brain.Event:2"), _HEADER_PRIORITY)

    def log(self, metrics: Mapping[str, float], step: int) -> None:
        values = [Summary.Value(tag=self._prefix + key, simple_value=float(v)) for key, v in metrics.items()]
        self._add(Event(step=step, summary=Summary(value=values)), _SCALARS_PRIORITY)

    def discard_steps_from(self, step: int) -> None:
        """Tell readers that what was logged for this step and later ones has been undone."""
        self._add(Event(step=step, session_log=SessionLog(status=SessionLog.START)), _HEADER_PRIORITY)

    def close(self, seconds: float = CLOSE_SECONDS) -> None:
        self._file.close(seconds)

    def _add(self, event: Event, priority: int) -> None:
        event.wall_time = time.time()
        record = io.BytesIO()
        RecordWriter(record).write(event.SerializeToString())
        self._file.write(record.getvalue(), priority)
