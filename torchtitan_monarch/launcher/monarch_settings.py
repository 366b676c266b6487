"""Monarch's settings. It reads them from the environment as it starts."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator

# Its other time limits stay long, because short ones misfire on a loaded host. Pulses find the
# frozen and the lost sooner.
_DEFAULTS = {
    "HYPERACTOR_MESH_SUPERVISION_POLL_FREQUENCY": "200ms",  # A crash is seen in this time, not in 10 s.
    "MONARCH_FILE_LOG": "error",  # Otherwise it grows without bound in the temporary folder.
}


def apply() -> None:
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)


@contextlib.contextmanager
def quiet_start() -> Iterator[None]:
    """Around the first use of Monarch, which names a log file on the console although little goes there."""
    report_unraisable = sys.unraisablehook

    def unless_from_exit(event: "sys.UnraisableHookArgs") -> None:
        # Each thread that is waiting for Monarch when the process exits would print a traceback.
        if str(event.exc_value) != "Cannot close a running event loop":
            report_unraisable(event)

    sys.unraisablehook = unless_from_exit
    with tempfile.TemporaryFile() as caught, open(os.dup(2), "wb") as stderr:
        os.dup2(caught.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)
            caught.seek(0)
            stderr.writelines(line for line in caught if not line.startswith(b"Monarch internal logs"))
