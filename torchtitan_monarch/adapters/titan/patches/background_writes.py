"""This patch moves TorchTitan's writes under `dump_folder` to background threads.

They are its structured log, TensorBoard and W&B, and the folder for traces of collectives. Profiles and
`debug.save_config_file` are still written by the training thread.

Why: a stalled or full disk would block or end a replica that could have trained on.

Remove when TorchTitan lets a caller supply these writers.
"""

import contextlib
import functools
import logging
import os
import tempfile
from pathlib import Path

from torchtitan_monarch import background
from torchtitan_monarch.adapters.titan.patches.tools import override_in
from torchtitan_monarch.observe.background_file import BackgroundFile
from torchtitan_monarch.observe.scalars import BackgroundLogger, ScalarLogger

_MAX_BYTES = 64 * 2**20


def open_structured_log(folder: str, *, is_enabled: bool) -> None:
    """Open the structured log under `folder`. If `torchtitan.train` has opened it, it stays where it is."""
    from torchtitan.observability.structured_logger import structured_logging

    structured = structured_logging._structured_logger
    # TorchTitan opens its file at once, so it is given a local folder.
    with tempfile.TemporaryDirectory() as scratch:
        structured_logging.init_structured_logger(source="training", output_dir=scratch, enable=is_enabled)
        for handler in list(structured.handlers):
            if path := _file_of(handler):
                if path.is_relative_to(scratch):
                    path = Path(folder).absolute() / path.relative_to(scratch)
                structured.removeHandler(handler)
                structured.addHandler(_BackgroundHandler(handler, path))


@functools.cache
def install() -> None:
    """Call this before the trainer is built."""
    from torchtitan.distributed import utils

    from torchtitan_monarch.adapters.titan.upstream import metrics

    open_wandb = metrics.WandBLogger
    metrics.WandBLogger = lambda *args, **kwargs: BackgroundLogger("W&B", lambda: open_wandb(*args, **kwargs))
    metrics.TensorBoardLogger = _open_tensorboard
    # The module makes one folder, for the flight recorder's dump.
    override_in(utils, "os", makedirs=_make_folder_soon)


def _file_of(handler: logging.Handler) -> Path | None:
    """Return the file that a handler writes, if any.

    TorchTitan 0.4 puts a queue before its file handler. That queue has no bound, loses what a full disk
    refuses, and holds up the process's exit while the disk is stalled, so it is replaced too.
    """
    if listener := getattr(handler, "_listener", None):
        handler = listener.handlers[0]
    return Path(handler.baseFilename) if isinstance(handler, logging.FileHandler) else None


def _open_tensorboard(log_dir: str, tag: str | None = None) -> ScalarLogger:
    from torchtitan_monarch.observe.tensorboard_file import TensorBoardFile

    return TensorBoardFile(log_dir, tag)


def _make_folder_soon(path: str, exist_ok: bool = True) -> None:
    def make() -> None:
        with contextlib.suppress(OSError):
            os.makedirs(path, exist_ok=True)

    background.start("make folder", make)


class _BackgroundHandler(logging.Handler):
    """Writes log records to a file from a background thread.

    A record is formatted on the calling thread, because the formatter reads that thread's step.
    """

    def __init__(self, original: logging.Handler, path: Path) -> None:
        super().__init__(original.level)
        self.formatter = original.formatter
        self.filters = original.filters
        self._file = BackgroundFile(path, _MAX_BYTES, has_lines=True)
        with contextlib.suppress(OSError):
            original.close()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._file.write(f"{self.format(record)}\n".encode())
        except Exception:
            self.handleError(record)
