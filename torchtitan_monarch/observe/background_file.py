"""Appends to a file whose storage may be frozen, read-only or full. It needs only the standard library."""

import atexit
import contextlib
import itertools
import logging
import os
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from pathlib import Path

from torchtitan_monarch import background
from torchtitan_monarch.store import run_folder

CLOSE_SECONDS = 10.0
_RETRY_SECONDS = 0.25
_BATCH_BYTES = 2**18

logger = logging.getLogger(__name__)


class BackgroundFile:
    """A file that takes writes while its storage is down, so that logging never stops training.

    Any thread may call any method, and `write` never raises or waits. The object's own thread does all the
    I/O: it writes the pieces in order, whenever it can.

    Beyond `max_bytes` of unwritten pieces, the oldest of the lowest priority are dropped, and what
    `describe_gap` makes of their number is written in their place. With `has_lines` each piece is a line,
    other processes may append lines too, and a line that was torn is written again whole.
    """

    def __init__(
        self,
        path: Path,
        max_bytes: int,
        describe_gap: Callable[[int], bytes] = lambda number: b"",
        *,
        has_lines: bool = False,
    ) -> None:
        self._path = self._wanted_path = path.absolute()
        self._max_bytes = max_bytes
        self._describe_gap = describe_gap
        self._has_lines = has_lines
        # Re-entrant, because a signal handler may write while its own thread holds the lock.
        self._changed = threading.Condition(threading.RLock())
        self._queues: defaultdict[int, deque[tuple[int, bytes]]] = defaultdict(deque)
        self._serials = itertools.count()
        self._num_bytes = self._num_dropped = 0
        self._batch: list[bytes] = []
        self._problem = ""
        self._is_closed = False
        self._stopped = threading.Event()
        self._pid = os.getpid()
        background.keep_running(f"write {path.name}", self._run)
        atexit.register(self.close)

    def write(self, piece: bytes, priority: int = 0) -> None:
        # A forked child has no writing thread, and may have been forked with the lock held.
        if self._is_closed or os.getpid() != self._pid:
            return
        with self._changed:
            self._queues[priority].append((next(self._serials), piece))
            self._num_bytes += len(piece)
            while self._num_bytes > self._max_bytes:
                lowest = min(level for level, queue in self._queues.items() if queue)
                self._num_bytes -= len(self._queues[lowest].popleft()[1])
                self._num_dropped += 1
            self._changed.notify_all()

    def rename(self, path: Path) -> None:
        """Have the file moved before anything more is written."""
        with self._changed:
            self._wanted_path = path.absolute()
            self._changed.notify_all()

    def flush(self, seconds: float) -> int:
        """Wait that long at most for everything to be written. Return the number of pieces that are not."""
        with self._changed:
            self._changed.wait_for(lambda: not self._has_work(), seconds)
            return len(self._batch) + self._num_dropped + sum(map(len, self._queues.values()))

    def close(self, seconds: float = CLOSE_SECONDS) -> int:
        """Flush and stop. What is not written by then is given up, with a warning."""
        if self._is_closed or os.getpid() != self._pid:
            return 0
        self._is_closed = True
        atexit.unregister(self.close)
        num_lost = self.flush(seconds)
        with self._changed:
            self._stopped.set()
            self._changed.notify_all()
        if num_lost:
            why = self._problem or "the storage does not answer"
            logger.warning("The last %d record(s) could not be written to %s: %s.", num_lost, self._path, why)
        return num_lost

    def _has_work(self) -> bool:
        return bool(self._batch or self._num_bytes or self._num_dropped) or self._path != self._wanted_path

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._has_work() or self._stopped.is_set())
                if self._stopped.is_set():
                    return
                num_dropped = 0 if self._batch else self._fill_batch()
            if num_dropped:
                logger.warning("%d record(s) for %s did not fit in memory.", num_dropped, self._path)
            try:
                self._move()
                if self._batch:
                    self._append()
                self._problem = ""
            except OSError as error:
                if not self._problem:
                    logger.warning(
                        "Cannot write %s (%s); it is kept until it can.", self._path, error.strerror
                    )
                self._problem = error.strerror or repr(error)
                self._stopped.wait(_RETRY_SECONDS)

    def _fill_batch(self) -> int:
        """Move the oldest pieces to the batch. Return the number that were dropped before them."""
        num_dropped = self._num_dropped
        self._num_dropped = 0
        if num_dropped:
            self._batch.append(self._describe_gap(num_dropped))
        least_left = max(self._num_bytes - _BATCH_BYTES, 0)
        while self._num_bytes > least_left:
            piece = min(filter(None, self._queues.values()), key=lambda queue: queue[0][0]).popleft()[1]
            self._batch.append(piece)
            self._num_bytes -= len(piece)
        return num_dropped

    def _move(self) -> None:
        if (wanted := self._wanted_path) != self._path:
            target = run_folder.locate(wanted)
            target.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileNotFoundError):
                run_folder.locate(self._path).rename(target)
            self._path = wanted

    def _append(self) -> None:
        """Open the file anew each time: NFS reports a full disk on close, and a failover voids a handle."""
        flags = os.O_RDWR | os.O_APPEND | os.O_CREAT
        try:
            file = os.open(run_folder.locate(self._path), flags, 0o666)
        except FileNotFoundError:
            path = run_folder.locate(self._path)  # The run folder may have gone just now.
            path.parent.mkdir(parents=True, exist_ok=True)
            file = os.open(path, flags, 0o666)
        try:
            # A full disk or another writer's death can tear a line at any time.
            size = os.fstat(file).st_size if self._has_lines else 0
            start = b"\n" if size and os.pread(file, 1, size - 1) != b"\n" else b""
            num_written = os.write(file, start + b"".join(self._batch)) - len(start)
        finally:
            os.close(file)
        self._batch = self._unwritten(max(num_written, 0))

    def _unwritten(self, num_written: int) -> list[bytes]:
        for index, piece in enumerate(self._batch):
            # A line that lacks only its end is whole once the next line starts.
            num_needed = len(piece) - 1 if self._has_lines else len(piece)
            if num_written < num_needed:
                return [piece if self._has_lines else piece[num_written:], *self._batch[index + 1 :]]
            num_written -= len(piece)
        return []
