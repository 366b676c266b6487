"""Under torchrun a replica prints to its own console, so `logs` needs a copy in the run folder."""

import logging
from pathlib import Path

from torchtitan_monarch.observe.background_file import BackgroundFile

_MAX_BYTES = 16 * 2**20
_CLOSE_SECONDS = 2.0


class LogCopy(logging.Handler):
    """The handler copies all that goes through `logging` to a file, and never waits for the storage."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._file = BackgroundFile(path, _MAX_BYTES)
        self.setFormatter(logging.Formatter("%(asctime)s - %(name)s - %(levelname)s - %(message)s"))
        logging.getLogger().addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        # The file logs its own troubles, and must not be given those.
        if record.name != BackgroundFile.__module__:
            try:
                self.write(self.format(record))
            except Exception:
                self.handleError(record)

    def write(self, text: str) -> None:
        self._file.write(f"{text}\n".encode(errors="replace"))

    def close(self) -> None:
        logging.getLogger().removeHandler(self)
        self._file.close(_CLOSE_SECONDS)
        super().close()
