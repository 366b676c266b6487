"""The operator's side: leaves a request in the run folder, and prints the job's answer."""

import contextlib
import os
import secrets
import sys
import time
from collections.abc import Callable
from concurrent.futures import wait
from pathlib import Path

import msgspec

from torchtitan_monarch import background
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.protocol.roster.requests import Answer, Request, Rollback, cannot
from torchtitan_monarch.ft.runtime.control.folder import STALE_SECONDS, ControlFolder, Letter
from torchtitan_monarch.ft.runtime.threads import in_background
from torchtitan_monarch.observe.events import EVENTS_FILE
from torchtitan_monarch.observe.wording import duration, one_line

TAKE_SECONDS = 15.0
ANSWER_SECONDS = 30.0
FROZEN_SECONDS = 20.0
# A rollback checks its checkpoint, and may read all the run's events.
_READ_SECONDS = 300.0
_POLL_SECONDS = 0.05


class Command:
    def __init__(self, run_dir: str, when_stopped: Callable[[ControlFolder], Answer] | None = None) -> None:
        """`when_stopped` does the work itself if the run has no live job."""
        self._when_stopped = when_stopped
        self._run_dir, self._folder = Path(run_dir), ControlFolder(run_dir)
        self._path = self._folder.path / f"{time.time_ns()}-{secrets.token_hex(4)}.request"
        self._moved_at = time.monotonic()

    def run(self, request: Request) -> int:
        """Returns the exit status."""
        answer = self.answer_to(request)
        line = one_line(answer.detail)
        print(line) if answer.is_accepted else print(f"error: {line}", file=sys.stderr)
        return answer.exit_status

    def answer_to(self, request: Request) -> Answer:
        try:
            return self._unless_frozen(lambda: self._ask(request))
        except PermissionError:
            return cannot(f"Only the owner of the run in {self._run_dir} can give it commands.")
        except OSError as error:
            return cannot(f"Cannot write in {self._run_dir}: {error.strerror or error}.")
        except KeyboardInterrupt:
            background.start("withdraw", self._withdraw).join(1.0)
            raise

    def _unless_frozen(self, work: Callable[[], Answer]) -> Answer:
        """A call on frozen storage cannot be interrupted, so it runs on a thread that can be left behind."""
        future = in_background("command", work)
        while not wait([future], _POLL_SECONDS).done:
            if time.monotonic() - self._moved_at > FROZEN_SECONDS:
                return cannot(
                    f"The storage of {self._run_dir} has not answered for {FROZEN_SECONDS:g} s. When it is "
                    "back, `status` shows whether the job got the request."
                )
        return future.result()

    def _ask(self, request: Request) -> Answer:
        folder = self._folder
        if not (self._run_dir.is_dir() and (folder.path.exists() or (self._run_dir / EVENTS_FILE).exists())):
            raise ConfigError(f"{self._run_dir} holds no run; give a run's dump_folder.")
        if not folder.path.exists() and os.geteuid() not in (0, self._run_dir.stat().st_uid):
            raise PermissionError
        if not (desks := self._desks(STALE_SECONDS)):
            return self._without_job()
        folder.write(self._path.name, Letter(request, tuple(desks)))
        self._wait_until(lambda: self._path.stem not in folder.names(".request"), TAKE_SECONDS)
        if self._withdraw():
            if not self._desks(TAKE_SECONDS):
                return self._without_job()
            return cannot(
                f"The job did not take the request in {TAKE_SECONDS:g} s, so it is withdrawn. Under "
                "torchrun, check that the lighthouse is up."
            )
        seconds = _READ_SECONDS if isinstance(request, Rollback) else ANSWER_SECONDS
        if not self._wait_until(lambda: self._path.stem in folder.names(".answer"), seconds):
            return cannot("The job took the request and gave no answer; `status` shows what it has done.")
        path = self._path.with_suffix(".answer")
        answer = msgspec.json.decode(path.read_bytes(), type=Answer)
        path.unlink()
        return answer

    def _without_job(self) -> Answer:
        if self._when_stopped is not None:
            self._moved_at = time.monotonic() + _READ_SECONDS
            return self._when_stopped(self._folder)
        if not (ages := self._desk_ages().values()):
            return cannot(f"No job is running in {self._run_dir}.")
        return cannot(
            f"No job is running in {self._run_dir}: the last sign of one was {duration(min(ages))} ago. "
            "It has died, or is paused, or has lost its storage."
        )

    def _desks(self, max_age_seconds: float) -> list[str]:
        return [name for name, age in self._desk_ages().items() if age < max_age_seconds]

    def _desk_ages(self) -> dict[str, float]:
        if not self._folder.path.exists() or not (names := self._folder.names(".desk")):
            return {}
        (probe := self._path.with_suffix(".draft")).touch()
        now, ages = probe.stat().st_mtime, {}
        probe.unlink()
        for name in names:
            # Opening a file makes NFS look at the server's times, which `stat` alone need not.
            with contextlib.suppress(FileNotFoundError), (path := self._folder.path / f"{name}.desk").open():
                ages[name] = now - path.stat().st_mtime
        return ages

    def _withdraw(self) -> bool:
        with contextlib.suppress(FileNotFoundError):
            self._path.unlink()
            return True
        return False

    def _wait_until(self, condition: Callable[[], bool], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not (is_met := condition()) and time.monotonic() < deadline:
            self._moved_at = time.monotonic()
            time.sleep(_POLL_SECONDS)
        return is_met
