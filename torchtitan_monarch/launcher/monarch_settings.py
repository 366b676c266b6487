"""Monarch's settings. It reads them from the environment as it starts."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator

# Monarch 0.7 leaks about 4 KB of the controller's memory each time that it polls a mesh, so it polls
# rarely, and our agents, pulses and leases find the dead. Its two timeouts count on those polls.
_POLLING = {
    "HYPERACTOR_MESH_SUPERVISION_POLL_FREQUENCY": "10m",
    "HYPERACTOR_MESH_SUPERVISION_WATCHDOG_TIMEOUT": "30m",
    "HYPERACTOR_MESH_ORPHAN_TIMEOUT": "30m",
}


def apply() -> None:
    if not _POLLING.keys() & os.environ.keys():
        os.environ.update(_POLLING)
    os.environ.setdefault("MONARCH_FILE_LOG", "error")  # Otherwise its log grows without bound.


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
