"""Starts every thread of the package, so that none ends in silence.

An error that escapes a thread is logged with its traceback. What follows depends on how it was started:

- `start`: nothing else depends on the thread, so the job records a warning.
- `keep_running`: the job records a warning, and the thread does its work again.
- `start_vital`: the process cannot go on without the thread. A replica fails as it does after an error in
  training, which keeps its state until that is safe. Any other process exits, and is replaced.
- `in_background`: the caller gets the result or the error from a future, and nothing is logged.

This module needs only the standard library.
"""

import logging
import os
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from torchtitan_monarch.errors import EXIT_FAILED

logger = logging.getLogger(__name__)

T = TypeVar("T")

_START_SECONDS = 10.0
_RETRY_SECONDS = 0.05
_LONGEST_REST_SECONDS = 5.0


def _exit(name: str, error: BaseException) -> None:
    os._exit(EXIT_FAILED)


on_warning: Callable[[str], None] | None = None
"""A process that can reach the job's events sets this to a function that records a warning."""

on_failure: Callable[[str, BaseException], None] = _exit
"""Is called with the name and the error of a vital thread, on that thread. A replica sets its own."""


def start(name: str, work: Callable[[], object]) -> threading.Thread:
    """Run `work` on a thread that does not hold up the process's exit.

    A process that is at its limit of threads waits a few seconds for a free one, and then raises
    `RuntimeError`.
    """

    def run() -> None:
        try:
            work()
        except BaseException as error:
            _warn(f'The thread "{name}" has ended with {error!r}.', error)

    deadline = time.monotonic() + _START_SECONDS
    while True:
        thread = threading.Thread(target=run, name=name, daemon=True)
        try:
            thread.start()
            return thread
        except RuntimeError as error:
            if "can't start new thread" not in str(error) or time.monotonic() > deadline:
                raise
        time.sleep(_RETRY_SECONDS)


def in_background(name: str, call: Callable[[], T]) -> Future[T]:
    """Run `call` on a thread that, unlike an executor's, never holds up the process's exit.

    An error goes only to the future, so the caller must read it. Otherwise use `start`.
    """
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            # TorchTitan turns the garbage collector off, and these frames may hold gigabytes.
            traceback.clear_frames(error.__traceback__)
            future.set_exception(error)

    start(name, run)
    return future


def keep_running(name: str, work: Callable[[], object]) -> threading.Thread:
    """Like `start`, but call `work` again after each error, until it returns.

    An error that repeats is reported once.
    """

    def run() -> None:
        last_error = ""
        rest_seconds = _RETRY_SECONDS
        while True:
            began = time.monotonic()
            try:
                work()
                return
            except BaseException as error:
                if repr(error) != last_error:
                    _warn(f'The thread "{name}" has raised {error!r}, and starts again.', error)
                last_error = repr(error)
            if time.monotonic() - began > _LONGEST_REST_SECONDS:
                rest_seconds = _RETRY_SECONDS
            time.sleep(rest_seconds)
            rest_seconds = min(2 * rest_seconds, _LONGEST_REST_SECONDS)

    return start(name, run)


def start_vital(name: str, work: Callable[[], object]) -> threading.Thread:
    """Like `start`, but an error fails the process."""
    return start(name, lambda: run_vital(name, work))


def run_vital(name: str, work: Callable[[], object]) -> None:
    """Call `work` on this thread. An error fails the process, and is not raised."""
    try:
        work()
    except BaseException as error:
        logger.error('The thread "%s" has failed.', name, exc_info=error)
        try:
            on_failure(name, error)
        except Exception:
            logger.exception("The failure could not be reported, so the process ends.")
            _exit(name, error)


def _warn(message: str, error: BaseException) -> None:
    logger.error("%s", message, exc_info=error)
    if on_warning is not None:
        try:
            on_warning(message)
        except Exception:
            logger.exception("The warning could not be recorded.")
