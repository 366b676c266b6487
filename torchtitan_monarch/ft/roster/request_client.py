"""An operator's command leaves a request in the run folder, and prints the job's answer.

The folder is all that every scheduler's hosts share, and only its owner may give commands.
`store/control_folder.py` lists the files, and `request_server.py` is the job's side.
"""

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
from torchtitan_monarch.ft.protocol.roster.requests import (
    Answer,
    Request,
    RequestFile,
    SaveBaseline,
    SaveRequest,
    cannot,
    not_yet,
)
from torchtitan_monarch.observe.events import EVENTS_FILE
from torchtitan_monarch.observe.wording import duration, one_line
from torchtitan_monarch.store import run_folder
from torchtitan_monarch.store.control_folder import SERVER_SUFFIX, STALE_SECONDS, TOUCH_SECONDS, ControlFolder
from torchtitan_monarch.store.files import StorageRunner, note_progress
from torchtitan_monarch.store.folders import SET_ASIDE, Checkpoint, folders_of, inspect
from torchtitan_monarch.store.lineage import Lineage
from torchtitan_monarch.store.settings import CheckpointSettings

TAKE_SECONDS = 15.0
ANSWER_SECONDS = 30.0
FROZEN_SECONDS = 20.0
NOT_YET_SECONDS = 120.0
_POLL_SECONDS = 0.05
_MAX_PAUSE_SECONDS = 2.0
_QUIET_SECONDS = 3.0


class NoJobError(Exception):
    """The run has no job that takes requests."""


class RequestClient:
    """A client serves one run of a command, which may ask the job many times.

    The main thread calls `run`, which does the command's work on another thread. That work calls the rest.
    """

    def __init__(self, run_dir: str) -> None:
        self._run_dir = Path(run_dir)
        self.folder = ControlFolder(run_dir)
        self.has_met_job = False
        """The job has answered a request of this command."""

        self._path = self._new_path()
        self._max_server_age_seconds = STALE_SECONDS
        self._is_over = threading.Event()

    def run(self, work: Callable[[], Answer]) -> int:
        """Print the answer that `work` comes to, and return the exit status."""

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
        if answer.is_accepted:
            print(line)
        else:
            print(f"error: {line}", file=sys.stderr)
        return answer.exit_status

    def ask(self, request: Request, seconds: float = ANSWER_SECONDS) -> Answer:
        """Return the job's answer, or raise `NoJobError`. `seconds` counts from when it takes the request."""
        while True:
            servers = self._live_servers()
            if not servers:
                raise NoJobError(self._why_no_job())
            if self._submit(request, servers):
                break
            # If those servers are gone, others may have come, and the request is made again.
            if not set(servers).isdisjoint(self._live_servers()):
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
        while True:
            answer = ask()
            if not answer.is_pending:
                return answer
            now = time.monotonic()
            if answer.is_accepted:
                accepted_at = now
            elif now - accepted_at > NOT_YET_SECONDS:
                return cannot(answer.detail)
            if answer.detail != said and now - began_at > _QUIET_SECONDS:
                said = answer.detail
                print(f"note: {one_line(said)} Waiting.", file=sys.stderr, flush=True)
            pause = min((now - began_at) / 10 + _POLL_SECONDS, _MAX_PAUSE_SECONDS)
            self._wait_until(lambda: False, pause)

    @contextlib.contextmanager
    def holding_pruning(self) -> Iterator[None]:
        """Keep the job from removing any checkpoint for the length of the `with` block."""
        hold = self._new_path().with_suffix(".hold")
        is_released = threading.Event()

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

    def _submit(self, request: Request, servers: list[str]) -> bool:
        """Write the request, and say whether one of these servers has taken it. If none has, withdraw it."""
        folder = self.folder
        identity = run_folder.identify(self._run_dir)
        self._path = self._new_path()
        folder.write(self._path.name, RequestFile(request, tuple(servers), identity.id if identity else None))

        def have_closed() -> bool:
            return set(servers).isdisjoint(folder.names(SERVER_SUFFIX))

        self._wait_until(
            lambda: have_closed() or self._path.stem not in folder.names(".request"), TAKE_SECONDS
        )
        if not self._withdraw():
            return True
        self._max_server_age_seconds = TAKE_SECONDS  # A server that was silent for all that time is dead.
        return False

    def _unanswered(self, detail: str) -> Answer:
        """A job that has answered before is given time, since a part of it may be starting again."""
        return not_yet(detail) if self.has_met_job else cannot(detail)

    def _why_no_job(self) -> str:
        original = run_folder.original_of(self._run_dir)
        if original is not None:
            return f"No job is running in {self._run_dir}, which is a copy of {original}."
        ages = self._server_ages().values()
        if not ages:
            return f"No job is running in {self._run_dir}."
        return (
            f"No job is running in {self._run_dir}: the last sign of one was {duration(min(ages))} ago. "
            "It has died, or is paused, or has lost its storage."
        )

    def _live_servers(self) -> list[str]:
        if run_folder.original_of(self._run_dir) is not None:
            return []  # The files here are copies of those that the original's servers touch.
        return [name for name, age in self._server_ages().items() if age < self._max_server_age_seconds]

    def _server_ages(self) -> dict[str, float]:
        """Return the seconds since each server touched its file, by the storage's clock."""
        names = self.folder.names(SERVER_SUFFIX) if self.folder.path.exists() else []
        if not names:
            return {}
        probe = self._path.with_suffix(".draft")
        probe.touch()
        now = probe.stat().st_mtime
        probe.unlink()
        ages = {}
        for name in names:
            path = self.folder.path / f"{name}{SERVER_SUFFIX}"
            # Opening a file makes NFS fetch its times, which `stat` alone need not.
            with contextlib.suppress(FileNotFoundError), path.open():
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
        while not condition():
            if time.monotonic() >= deadline:
                return False
            note_progress()
            time.sleep(_POLL_SECONDS)
        return True


def save(client: RequestClient, *, is_for_rollback: bool = False) -> Answer:
    """Wait for the job to save its next commit. Raise `NoJobError` if no job takes the request."""
    after: SaveBaseline | None = None

    def ask() -> Answer:
        nonlocal after
        answer = client.ask(SaveRequest(after=after, is_for_rollback=is_for_rollback))
        after = answer.after or after
        return answer

    try:
        answer = client.repeat(ask)
    except NoJobError:
        if after is None or is_for_rollback:
            raise
        answer = cannot("The job ended before it had saved.")
    if after is None or is_for_rollback:
        return answer
    # A job that has ended or gone back may have saved first, and only the disk knows that.
    checkpoint = _find_checkpoint(client.folder.checkpointing(), after)
    if checkpoint is not None:
        return Answer(detail=f"Step {checkpoint.step} is saved in {checkpoint.path}")
    return answer


def _find_checkpoint(config: CheckpointSettings, after: SaveBaseline) -> Checkpoint | None:
    """Return the first checkpoint after that commit, or else a checkpoint of the commit itself."""
    folders = folders_of(config)
    found = [each for each in Lineage(folders, config).history if each.manifest]
    aside = (inspect(path) for folder in folders for path in folder.root.glob(f"{SET_ASIDE}/*/step-*"))
    found += [each for each in aside if each.epoch >= after.commit_index.epoch]
    covering = [each for each in found if each.step >= after.step]
    return min(covering, key=lambda each: (each.step == after.step, each.step), default=None)
