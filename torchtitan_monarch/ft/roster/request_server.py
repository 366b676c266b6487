"""The job's side: a thread that takes requests from the run folder, and answers them there."""

import contextlib
import logging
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
    RollbackRequest,
    SaveRequest,
    ScaleRequest,
    StopRequest,
    bad_input,
    cannot,
)
from torchtitan_monarch.ft.roster.request_client import Letter
from torchtitan_monarch.observe.trained_data import data_after
from torchtitan_monarch.store import rollback, run_folder
from torchtitan_monarch.store.control_folder import STALE_SECONDS, TOUCH_SECONDS, ControlFolder
from torchtitan_monarch.store.settings import CheckpointSettings

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
_CLOSE_SECONDS = 2.0
_LITTER_SECONDS = 3600.0


class RequestServer:
    """Only its thread touches the storage, so storage that is frozen or full holds up nobody."""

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
        """`name` is never reused. While it has no roster, it leaves the requests to other desks.

        A controller's desk `is_alone`. Under torchrun each replica has one.
        """
        self._is_alone = is_alone
        self._name, self._settings, self._checkpointing = name, settings, checkpointing
        self._ask_roster, self._has_roster = ask_roster, has_roster
        self._folder = ControlFolder(os.path.abspath(checkpointing.run_dir))
        self._held = run_folder.holder_of(Path(checkpointing.run_dir))
        self.has_lost_folder = False
        self._touched_at = float("-inf")
        self._closing = threading.Event()
        self._thread = background.keep_running("desk", self._run)

    def close(self) -> None:
        self._closing.set()
        self._thread.join(_CLOSE_SECONDS)

    @property
    def _sign(self) -> Path:
        return self._folder.path / f"{self._name}.desk"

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
                for id in self._folder.names(".request") if self._has_roster() else ():
                    with contextlib.suppress(OSError):  # Another desk has taken it, or it was withdrawn.
                        self._serve(id)
        with contextlib.suppress(OSError):
            self._sign.unlink()

    def _follow_run_folder(self) -> bool:
        """A job that has lost its folder saves elsewhere and ends. Returns whether the desk has moved."""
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
        """Returns the storage's time."""
        self._folder.create()
        self._sign.touch()
        self._touched_at = time.monotonic()
        return self._sign.stat().st_mtime

    def _tidy(self) -> None:
        now, folder, configured = self._touch(), self._folder, self._settings.num_replicas
        if self._is_alone:  # Commands would wait for the desks that a killed job or a copy has left.
            for name in set(folder.names(".desk")) - {self._name}:
                (folder.path / f"{name}.desk").unlink()
        if folder.size(self._settings) == configured and folder.names(".desk") == [self._name]:
            folder.forget_size()  # Or it would come back if the config were changed back.
        folder.keep_checkpointing(self._checkpointing)
        for path in folder.path.iterdir():
            if path.suffix != ".json" and now - path.stat().st_mtime > _LITTER_SECONDS:
                path.unlink()

    def _serve(self, id: str) -> None:
        path = self._folder.path / f"{id}.request"
        stat = path.lstat()
        if not self._folder.is_from_owner(stat):
            return path.unlink()
        try:
            letter = msgspec.json.decode(path.read_bytes(), type=Letter)
        except msgspec.DecodeError as error:
            letter, answer = None, bad_input(f"The job cannot read the request ({error}); use its version.")
        is_stale = self._touch() - stat.st_mtime > STALE_SECONDS
        if letter is not None and not self._is_addressed(letter) and not is_stale:
            return
        taken = path.rename(path.with_suffix(".taken"))
        if is_stale:
            answer = cannot(f"The request waited for over {STALE_SECONDS:g} s, so the job ignored it.")
        elif letter is not None:
            try:
                answer = self._decide(letter.request)
            except Exception as error:  # The desk must stay open for the next request, such as `stop`.
                answer = cannot(f"The job could not carry it out: {error!r}")
        self._folder.write(f"{id}.answer", answer)
        taken.unlink()

    def _is_addressed(self, letter: Letter) -> bool:
        return self._name in letter.desks and (self._held is None or letter.run == self._held.identity.id)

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
        config, step = self._checkpointing, request.step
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
        if not (answer := self._ask_roster(request)).is_accepted:
            take_back()
        return answer

    def _check(self, request: Request) -> Answer | None:
        """Against the settings that the roster does not know."""
        match request:
            case ScaleRequest(size=size) if self._settings.delta_dtype == "int8" and size > MAX_INT8_REPLICAS:
                return bad_input(f'fault_tolerance.delta_dtype "int8" allows {MAX_INT8_REPLICAS} replicas.')
            case SaveRequest(is_for_rollback=False) if self._checkpointing.is_load_only:
                return cannot("The job has checkpoint.load_only set, so it writes no checkpoints.")
        return None

    def _remember(self, request: Request) -> str:
        """A launch that follows a crash or a signal keeps the size. One that follows `stop` starts afresh."""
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
