"""The operator's side: leaves a request in the run folder, and prints the job's answer."""

import contextlib
import os
import secrets
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from torchtitan_monarch import background
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.protocol.roster.requests import Answer, Request, cannot, not_yet
from torchtitan_monarch.observe.events import EVENTS_FILE
from torchtitan_monarch.observe.wording import duration, one_line
from torchtitan_monarch.store import run_folder
from torchtitan_monarch.store.control_folder import STALE_SECONDS, TOUCH_SECONDS, ControlFolder
from torchtitan_monarch.store.files import StorageRunner, note_progress

TAKE_SECONDS = 15.0
ANSWER_SECONDS = 30.0
FROZEN_SECONDS = 20.0
NOT_YET_SECONDS = 120.0
_POLL_SECONDS = 0.05
_QUIET_SECONDS = 3.0


class Letter(msgspec.Struct, frozen=True):
    request: Request
    desks: tuple[str, ...]
    """Those that were open when it was written. A later launch must not act on it."""

    run: str | None = None
    """The id of the run that the folder held then."""


class NoJobError(Exception):
    """The run has no job that takes requests."""


class RequestClient:
    """One run of a command, which may ask the job many times."""

    def __init__(self, run_dir: str) -> None:
        self._run_dir, self.folder = Path(run_dir), ControlFolder(run_dir)
        self.has_met_job = False
        self._path = self._new_path()
        self._max_desk_age_seconds = STALE_SECONDS
        self._is_over = threading.Event()

    def run(self, work: Callable[[], Answer]) -> int:
        """Prints the answer that `work` comes to, and returns the exit status."""

        def checked_work() -> Answer:
            self._check_folder()
            return work()

        try:
            # A call on frozen storage cannot be interrupted, so it runs on a thread that can be left behind.
            answer = StorageRunner(FROZEN_SECONDS).call(checked_work, self._is_over.is_set)
        except NoJobError as error:
            answer = cannot(str(error))
        except TimeoutError:
            answer = cannot(
                f"The storage of {self._run_dir} has not answered for {FROZEN_SECONDS:g} s. When it is "
                "back, `status` shows whether the job got the request."
            )
        except PermissionError:
            answer = cannot(f"Only the owner of the run in {self._run_dir} can give it commands.")
        except OSError as error:
            answer = cannot(f"Cannot write in {self._run_dir}: {error.strerror or error}.")
        except KeyboardInterrupt:
            self._is_over.set()
            background.start("withdraw", self._withdraw).join(1.0)
            raise
        finally:
            self._is_over.set()
        line = one_line(answer.detail)
        print(line) if answer.is_accepted else print(f"error: {line}", file=sys.stderr)
        return answer.exit_status

    def ask(self, request: Request, seconds: float = ANSWER_SECONDS) -> Answer:
        """Raises `NoJobError`. `seconds` is for the answer, once the job has taken the request."""
        while True:
            if not (desks := self._desks()):
                raise NoJobError(self._why_no_job())
            if self._hand_over(request, desks):
                break
            if not set(desks).isdisjoint(self._desks()):  # Otherwise they are gone, and others may have come.
                return self._unanswered(
                    f"The job did not take the request in {TAKE_SECONDS:g} s, so it is withdrawn. Under "
                    "torchrun, check that the lighthouse is up."
                )
        if not self._wait_until(lambda: self._path.stem in self.folder.names(".answer"), seconds):
            return self._unanswered(
                "The job took the request and gave no answer; `status` shows what it did."
            )
        path = self._path.with_suffix(".answer")
        answer = msgspec.json.decode(path.read_bytes(), type=Answer)
        path.unlink()
        self.has_met_job = True
        return answer

    def repeat(self, ask: Callable[[], Answer]) -> Answer:
        """Ask until the answer is final. The job says when work that it has accepted is stuck."""
        began_at = accepted_at = time.monotonic()
        said = ""
        while (answer := ask()).is_pending:
            now = time.monotonic()
            if answer.is_accepted:
                accepted_at = now
            elif now - accepted_at > NOT_YET_SECONDS:
                return cannot(answer.detail)
            if answer.detail != said and now - began_at > _QUIET_SECONDS:
                said = answer.detail
                print(f"note: {one_line(said)} Waiting.", file=sys.stderr, flush=True)
            self._wait_until(lambda: False, min((now - began_at) / 10 + _POLL_SECONDS, 2.0))
        return answer

    @contextlib.contextmanager
    def holding_pruning(self) -> Iterator[None]:
        """Meanwhile the job removes no checkpoint."""
        hold, is_released = self._new_path().with_suffix(".hold"), threading.Event()

        def renew() -> None:
            while not is_released.wait(TOUCH_SECONDS):
                with contextlib.suppress(OSError):
                    os.utime(hold)

        self.folder.create()
        hold.touch()
        background.start("hold", renew)
        try:
            yield
        finally:
            is_released.set()
            hold.unlink(missing_ok=True)

    def _check_folder(self) -> None:
        has_control = self.folder.path.exists()
        if not (self._run_dir.is_dir() and (has_control or (self._run_dir / EVENTS_FILE).exists())):
            raise ConfigError(f"{self._run_dir} holds no run; give a run's dump_folder.")
        if not has_control and os.geteuid() not in (0, self._run_dir.stat().st_uid):
            raise PermissionError

    def _hand_over(self, request: Request, desks: list[str]) -> bool:
        """Whether one of these desks has taken the request."""
        folder, identity = self.folder, run_folder.identify(self._run_dir)
        self._path = self._new_path()
        folder.write(self._path.name, Letter(request, tuple(desks), identity.id if identity else None))

        def have_closed() -> bool:
            return set(desks).isdisjoint(folder.names(".desk"))

        self._wait_until(
            lambda: have_closed() or self._path.stem not in folder.names(".request"), TAKE_SECONDS
        )
        if not self._withdraw():
            return True
        self._max_desk_age_seconds = TAKE_SECONDS  # A desk that was silent for all that time is dead.
        return False

    def _unanswered(self, detail: str) -> Answer:
        """A job that has answered before is given time, since a part of it may be starting again."""
        return not_yet(detail) if self.has_met_job else cannot(detail)

    def _why_no_job(self) -> str:
        if (original := run_folder.original_of(self._run_dir)) is not None:
            return f"No job is running in {self._run_dir}, which is a copy of {original}."
        if not (ages := self._desk_ages().values()):
            return f"No job is running in {self._run_dir}."
        return (
            f"No job is running in {self._run_dir}: the last sign of one was {duration(min(ages))} ago. "
            "It has died, or is paused, or has lost its storage."
        )

    def _desks(self) -> list[str]:
        if run_folder.original_of(self._run_dir) is not None:
            return []  # They are copies of the original's.
        return [name for name, age in self._desk_ages().items() if age < self._max_desk_age_seconds]

    def _desk_ages(self) -> dict[str, float]:
        if not self.folder.path.exists() or not (names := self.folder.names(".desk")):
            return {}
        (probe := self._path.with_suffix(".draft")).touch()
        now, ages = probe.stat().st_mtime, {}
        probe.unlink()
        for name in names:
            # Opening a file makes NFS look at the server's times, which `stat` alone need not.
            with contextlib.suppress(FileNotFoundError), (path := self.folder.path / f"{name}.desk").open():
                ages[name] = now - path.stat().st_mtime
        return ages

    def _new_path(self) -> Path:
        return self.folder.path / f"{time.time_ns()}-{secrets.token_hex(4)}.request"

    def _withdraw(self) -> bool:
        with contextlib.suppress(FileNotFoundError):
            self._path.unlink()
            return True
        return False

    def _wait_until(self, condition: Callable[[], bool], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not (is_met := condition()) and time.monotonic() < deadline:
            note_progress()
            time.sleep(_POLL_SECONDS)
        return is_met
