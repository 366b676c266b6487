"""From an exception to the failure that the roster is told of."""

import errno
import traceback
from pathlib import Path

from torchtitan_monarch.errors import BadDataError, ConfigError, FatalError
from torchtitan_monarch.ft.protocol.messages import Failure
from torchtitan_monarch.ft.protocol.spans import Spans

_STORAGE_ERRORS = (
    errno.EROFS,
    errno.ENOSPC,
    errno.EDQUOT,
    errno.ESTALE,
    errno.EIO,
    errno.EACCES,
    errno.EPERM,
)


def describe(error: BaseException, run_dir: str, step: int | None = None, data: Spans = ()) -> Failure:
    """Classify an error that was raised in this step, while the replica trained on `data`."""
    batch = data[0].start if data else None
    if isinstance(error, BadDataError):  # Unlike after a fatal error, the last commit can still be saved.
        return Failure(cause="data", detail=str(error), step=step, batch=batch, data=data)
    if isinstance(error, ConfigError | FatalError):
        cause = "fatal" if isinstance(error, FatalError) else "config"
        return Failure(cause=cause, detail=str(error), step=step, batch=batch, data=data)
    detail = "".join(traceback.format_exception(error))
    if _is_run_folders_fault(error, run_dir):
        return Failure(cause="storage", detail=detail, step=step)
    return Failure(cause="exception", detail=detail, step=step, batch=batch, data=data)


def _is_run_folders_fault(error: BaseException, run_dir: str) -> bool:
    if not isinstance(error, OSError) or error.errno not in _STORAGE_ERRORS or error.filename is None:
        return False
    return Path(str(error.filename)).absolute().is_relative_to(Path(run_dir).absolute())
