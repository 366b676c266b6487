"""Starting the package's threads."""

import threading
import time
from collections.abc import Callable

_START_SECONDS = 10.0
_RETRY_SECONDS = 0.05


def start(name: str, work: Callable[[], object]) -> threading.Thread:
    """Run `work` on a thread that does not hold up the process's exit.

    A process that is at its limit of threads waits a few seconds for a free one, and then raises
    `RuntimeError`.
    """
    deadline = time.monotonic() + _START_SECONDS
    while True:
        thread = threading.Thread(target=work, name=name, daemon=True)
        try:
            thread.start()
            return thread
        except RuntimeError as error:
            if "can't start new thread" not in str(error) or time.monotonic() > deadline:
                raise
        time.sleep(_RETRY_SECONDS)
