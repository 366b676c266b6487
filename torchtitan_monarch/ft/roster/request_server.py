"""The job takes operators' requests from the run folder, asks the roster, and answers in the folder."""

import contextlib
import logging
import math
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path

import msgspec
from msgspec.structs import replace

from torchtitan_monarch import background
from torchtitan_monarch.config.schema import MAX_INT8_REPLICAS, FaultToleranceConfig
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.protocol.roster.requests import (
    AbandonRequest,
    Answer,
    Request,
    RequestFile,
    RollbackRequest,
    SaveRequest,
    ScaleRequest,
    StopRequest,
    bad_input,
    cannot,
)
from torchtitan_monarch.observe.trained_data import data_after
from torchtitan_monarch.store import rollback, run_folder
from torchtitan_monarch.store.control_folder import SERVER_SUFFIX, STALE_SECONDS, TOUCH_SECONDS, ControlFolder
from torchtitan_monarch.store.settings import CheckpointSettings

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
_CLOSE_SECONDS = 2.0
_LEFTOVER_SECONDS = 3600.0


class RequestServer:
    """The server polls the run folder for operators' requests, and writes the roster's answers there.

    Storage that is frozen or full must hold up nobody, so only the server's own thread touches the folder.
    That thread, `requests`, calls `ask_roster` and `has_roster`, and alone sets `has_lost_folder`. Other
    threads only read that field and call `close`.
    """

    def __init__(
        self,
        name: str,
        settings: FaultToleranceConfig,
        checkpointing: CheckpointSettings,
        ask_roster: Callable[[Request], Answer],
        has_roster: Callable[[], bool] = lambda: True,
        *,
        is_alone: bool = False,
    ) -> None:
        """`name` is never reused. While the server has no roster, it leaves the requests to other servers.

        The controller's server `is_alone`. Under torchrun each replica has a server.
        """
        self._name = name
        self._settings = settings
        self._checkpointing = checkpointing
        self._ask_roster = ask_roster
        self._has_roster = has_roster
        self._is_alone = is_alone
        self._folder = ControlFolder(os.path.abspath(checkpointing.run_dir))
        self._held = run_folder.holder_of(Path(checkpointing.run_dir))
        self.has_lost_folder = False
        """The run folder was moved or deleted, and the roster has agreed to end the job for that."""

        self._touched_at = -math.inf
        self._closing = threading.Event()
        self._thread = background.keep_running("requests", self._run)

    def close(self) -> None:
        """Stop taking requests. This waits only a moment for storage that is frozen."""
        self._closing.set()
        self._thread.join(_CLOSE_SECONDS)

    @property
    def _heartbeat_file(self) -> Path:
        return self._folder.path / f"{self._name}{SERVER_SUFFIX}"

    def _run(self) -> None:
        is_tidy = False
        while not self._closing.wait(_POLL_SECONDS):
            with contextlib.suppress(OSError):
                if self._follow_run_folder():
                    is_tidy = False
                if not is_tidy:
                    self._tidy()
                    is_tidy = True
                if time.monotonic() - self._touched_at > TOUCH_SECONDS:
                    self._touch()
                if self._has_roster():
                    self._serve_all()
        with contextlib.suppress(OSError):
            self._heartbeat_file.unlink()

    def _follow_run_folder(self) -> bool:
        """Have a job that has lost its folder save elsewhere and end. Say whether the server has moved."""
        if self._held is None:
            return False
        place = self._held.find()
        if place != self._held.path and not self.has_lost_folder and self._has_roster():
            detail = self._held.explain(place)
            self.has_lost_folder = self._ask_roster(AbandonRequest(detail=detail)).is_accepted
        if ControlFolder(place).path == self._folder.path:
            return False
        if not self._is_alone:  # Under torchrun no console shows the job's events.
            logger.error("%s", self._held.explain(place))
        self._folder = ControlFolder(place)
        return True

    def _touch(self) -> float:
        """Show the commands that this server is live, and return the storage's time."""
        self._folder.create()
        self._heartbeat_file.touch()
        self._touched_at = time.monotonic()
        return self._heartbeat_file.stat().st_mtime

    def _tidy(self) -> None:
        """Clear up after earlier launches, and record this launch's checkpoint settings."""
        now = self._touch()
        folder = self._folder
        if self._is_alone:  # Commands would wait for the servers that a killed job or a copy has left.
            for name in set(folder.names(SERVER_SUFFIX)) - {self._name}:
                (folder.path / f"{name}{SERVER_SUFFIX}").unlink()
        has_configured_size = folder.size(self._settings) == self._settings.num_replicas
        if has_configured_size and folder.names(SERVER_SUFFIX) == [self._name]:
            folder.forget_size()  # Or a stored size would come back if the config were changed back.
        folder.keep_checkpointing(self._checkpointing)
        for path in folder.path.iterdir():
            if path.suffix != ".json" and now - path.stat().st_mtime > _LEFTOVER_SECONDS:
                path.unlink()

    def _serve_all(self) -> None:
        for id in self._folder.names(".request"):
            with contextlib.suppress(OSError):  # Another server has taken the request, or it was withdrawn.
                self._serve(id)

    def _serve(self, id: str) -> None:
        """Take one request and answer it, unless it is fresh and meant for other servers."""
        path = self._folder.path / f"{id}.request"
        stat = path.lstat()
        if not self._folder.is_from_owner(stat):
            path.unlink()
            return
        file = None
        try:
            file = msgspec.json.decode(path.read_bytes(), type=RequestFile)
        except msgspec.DecodeError as error:
            answer = bad_input(f"The job cannot read the request ({error}); use its version.")
        is_stale = self._touch() - stat.st_mtime > STALE_SECONDS
        if file is not None and not self._is_addressee(file) and not is_stale:
            return
        taken = path.rename(path.with_suffix(".taken"))
        if is_stale:
            answer = cannot(f"The request waited for over {STALE_SECONDS:g} s, so the job ignored it.")
        elif file is not None:
            try:
                answer = self._decide(file.request)
            except Exception as error:  # The server must live on for the next request, such as `stop`.
                answer = cannot(f"The job could not carry it out: {error!r}")
        self._folder.write(f"{id}.answer", answer)
        taken.unlink()

    def _is_addressee(self, file: RequestFile) -> bool:
        return self._name in file.servers and (self._held is None or file.run == self._held.identity.id)

    def _decide(self, request: Request) -> Answer:
        if isinstance(request, RollbackRequest):
            return self._roll_back(request)
        answer = self._check(request) or self._ask_roster(request)
        if not answer.is_accepted:
            return answer
        try:
            return replace(answer, detail=answer.detail + self._remember(request))
        except OSError as error:
            return Answer(detail=f"{answer.detail} The run folder did not record that ({error.strerror}).")

    def _roll_back(self, request: RollbackRequest) -> Answer:
        """The order is on disk before any replica is ended, so whoever starts next finds it.

        The command has checked the target's files, and repeats its request until the order is carried out.
        """
        config = self._checkpointing
        step = request.step
        try:
            match rollback.state_of(config, request.id):
                case "carried out":
                    return Answer(detail=_describe_rollback(request))
                case "ordered":
                    return self._ask_roster(request)
                case "absent" if request.was_accepted:
                    return cannot(rollback.REPLACED)
            rollback.checkpoints_at(config, step)
            skipped = data_after(config.run_dir, step) if request.skips_data else ()
            take_back = rollback.order(config, step, skipped, request.id)
        except ConfigError as error:
            return bad_input(str(error))
        except OSError as error:
            return cannot(f"The job cannot use its checkpoint folder ({error}), so it is not rolled back.")
        answer = self._ask_roster(request)
        if not answer.is_accepted:
            take_back()
        return answer

    def _check(self, request: Request) -> Answer | None:
        """Refuse a request that goes against a setting which the roster does not know."""
        match request:
            case ScaleRequest(size=size) if self._settings.delta_dtype == "int8" and size > MAX_INT8_REPLICAS:
                return bad_input(f'fault_tolerance.delta_dtype "int8" allows {MAX_INT8_REPLICAS} replicas.')
            case SaveRequest(is_for_rollback=False) if self._checkpointing.is_load_only:
                return cannot("The job has checkpoint.load_only set, so it writes no checkpoints.")
        return None

    def _remember(self, request: Request) -> str:
        """Store the job's size for the next launch, and return what to add to the answer.

        A launch that follows a crash or a signal keeps the size. A launch that follows `stop` starts afresh.
        """
        configured = self._settings.num_replicas
        if isinstance(request, ScaleRequest):
            self._folder.keep_size(configured, request.size)
        elif isinstance(request, StopRequest) and self._folder.size(self._settings) != configured:
            self._folder.forget_size()
            return " Its size will then be fault_tolerance.num_replicas again."
        return ""


def _describe_rollback(request: RollbackRequest) -> str:
    skip = ", and leaves out the data that it had read since" if request.skips_data else ""
    return f"The job has gone back to step {request.step}{skip}. Any later checkpoints are set aside."
