"""Sends alerts to a webhook and to a command."""

import contextlib
import http.client
import os
import queue
import shutil
import signal
import subprocess
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Mapping
from pathlib import Path

from torchtitan_monarch import background
from torchtitan_monarch.config.alerts import AlertsConfig
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.observe.events import to_json

TIMEOUT_SECONDS = 30.0
RETRY_SECONDS = (2.0, 30.0)
CLOSE_SECONDS = 10.0


def is_save_overdue(step: int, saved_step: int, interval: int) -> bool:
    """Return whether two saves have fallen due and are missing. A save may kill its writer unreported."""
    return interval > 0 and step // interval - saved_step // interval >= 2


class Notifier:
    """Delivers each alert on a thread of its own, so that no target can hold up the job or raise in it.

    One thread calls the methods. The delivering threads only report their problems and their processes.
    """

    def __init__(self, config: AlertsConfig) -> None:
        """Refuse at once a target that could never work. Otherwise only a failed job would show that."""
        self._url = config.webhook_file and _read_url(config.webhook_file)
        self._command = config.command
        if self._command and shutil.which(self._command[0]) is None:
            raise ConfigError(
                "The alert command's first word names no program on PATH; give the program and each of its "
                "arguments as a word of its own."
            )
        self._threads: list[threading.Thread] = []
        self._children: set[subprocess.Popen[bytes]] = set()
        self._problems: queue.SimpleQueue[str] = queue.SimpleQueue()

    @property
    def has_targets(self) -> bool:
        return bool(self._url or self._command)

    def send(self, alert: Mapping[str, object]) -> None:
        body = to_json(dict(alert)).encode() + b"\n"
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        if self._url:
            self._start("the webhook", lambda: self._post(body))
        if self._command:
            self._start("the alert command", lambda: self._run(body))

    def take_problems(self) -> list[str]:
        """Return why deliveries have failed. No text quotes the URL or the command, which may be secret."""
        return [self._problems.get() for _ in range(self._problems.qsize())]

    def close(self) -> None:
        deadline = time.monotonic() + CLOSE_SECONDS
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))
            if thread.is_alive():
                self._problems.put(f"{thread.name} had not taken it after {CLOSE_SECONDS:g} s")
        self._threads = []
        for child in self._children.copy():
            _kill(child)

    def _start(self, target: str, deliver: Callable[[], str | None]) -> None:
        def run() -> None:
            try:
                problem = deliver()
            except Exception as error:  # Its text may quote the URL or the command.
                problem = f"could not be used ({type(error).__name__})"
            if problem:
                self._problems.put(f"{target} {problem}")

        self._threads.append(background.start(target, run))

    def _post(self, body: bytes) -> str | None:
        assert self._url
        headers = {"Content-Type": "application/json", "User-Agent": "torchtitan-monarch"}
        for seconds in (0.0, *RETRY_SECONDS):
            time.sleep(seconds)
            try:
                urllib.request.urlopen(
                    urllib.request.Request(self._url, body, headers), None, TIMEOUT_SECONDS
                )
            except urllib.error.HTTPError as error:
                problem = f"answered with status {error.code}"
                if error.code < http.client.TOO_MANY_REQUESTS:
                    break
            except (OSError, ValueError, http.client.HTTPException) as error:
                problem = f"could not be reached ({type(getattr(error, 'reason', error)).__name__})"
            else:
                return None
        return problem

    def _run(self, body: bytes) -> str | None:
        null = subprocess.DEVNULL
        try:
            child = subprocess.Popen(
                self._command, stdin=subprocess.PIPE, stdout=null, stderr=null, start_new_session=True
            )
        except OSError as error:
            return f"could not be started ({error.strerror})"
        self._children.add(child)
        try:
            child.communicate(body, TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            _kill(child)
            return f"was killed after {TIMEOUT_SECONDS:g} s"
        finally:
            self._children.discard(child)
        return f"exited with status {child.returncode}" if child.returncode else None


def _kill(child: subprocess.Popen[bytes]) -> None:
    if child.poll() is None:
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(child.pid, signal.SIGKILL)
            child.wait(1.0)


def _read_url(path: str) -> str:
    try:
        words = Path(path).expanduser().read_text(encoding="utf-8-sig", errors="replace").split()
    except OSError as error:
        raise ConfigError(f"Cannot read the webhook's file {path} ({error.strerror}).") from None
    if len(words) != 1 or not words[0].startswith(("https://", "http://")):
        raise ConfigError(f"{path} must hold the webhook's URL, from https:// on, and nothing else.")
    return words[0]
