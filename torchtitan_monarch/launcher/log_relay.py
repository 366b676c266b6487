"""This process copies a `LogPipe` to its file. It runs without site-packages, to start fast.

The relay is no thread of the process that prints, so it outlives a crash and needs none of that process's
locks.
"""

import os
import signal
import sys
from pathlib import Path

from torchtitan_monarch import background
from torchtitan_monarch.observe.background_file import BackgroundFile
from torchtitan_monarch.store import run_folder

MAX_BYTES = 16 * 2**20
_READ_BYTES = 2**16


def _describe_gap(number: int) -> bytes:
    return b"\n[Output is missing here: the log could not be written for too long.]\n"


def _follow_renames(control: int, log: BackgroundFile) -> None:
    while path := os.read(control, _READ_BYTES):
        log.rename(Path(os.fsdecode(path)))


def main(path: str, pipe: int, control: int, linger_seconds: float) -> None:
    # A scheduler sends its notices to every process of a job.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    log = BackgroundFile(Path(path), MAX_BYTES, _describe_gap)
    renames = background.start("renames", lambda: _follow_renames(control, log))
    while piece := os.read(pipe, _READ_BYTES):
        log.write(piece)
    renames.join(linger_seconds)
    log.close(linger_seconds)
    os._exit(0)


if __name__ == "__main__":
    run_folder.take_over_hold(sys.argv[5])
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4]))
