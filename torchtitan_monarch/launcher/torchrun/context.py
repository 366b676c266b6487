"""A rank under torchrun: it applies to the roster, and writes the job's events itself."""

import itertools
import logging
import os
import secrets
import signal
import socket
import sys
import threading
import time
from concurrent.futures import Future, wait
from pathlib import Path
from urllib.parse import urlsplit

from msgspec.structs import replace

from torchtitan_monarch import net, rocm
from torchtitan_monarch.access.handshake import HandshakeError, sign
from torchtitan_monarch.access.secret_files import user_secret, user_secret_path
from torchtitan_monarch.background import in_background
from torchtitan_monarch.config.schema import FaultPhase, FaultToleranceConfig
from torchtitan_monarch.errors import EXIT_COMPLETED, EXIT_FAILED, EXIT_STOPPED, ConfigError
from torchtitan_monarch.ft.patches import signed_pickles
from torchtitan_monarch.ft.protocol.ledger import Commit, Member
from torchtitan_monarch.ft.protocol.messages import Failure, Orders
from torchtitan_monarch.ft.protocol.replica.effects import End
from torchtitan_monarch.ft.protocol.roster.requests import Answer, Request, cannot
from torchtitan_monarch.ft.ranks import Ranks
from torchtitan_monarch.ft.roster.link.rank import RankLink
from torchtitan_monarch.ft.roster.link.wire import (
    DoNotRestart,
    Downward,
    EventMessage,
    Hello,
    JoinRequest,
    LinkRefusal,
    Peer,
    RelayedAnswer,
    RelayedRequest,
    WrongProtocolError,
)
from torchtitan_monarch.ft.roster.request_server import RequestServer
from torchtitan_monarch.ft.settings import rules_of
from torchtitan_monarch.launcher.torchrun.log import LogCopy
from torchtitan_monarch.launcher.torchrun.peers import ProcessRegistry, has_live_replicas, open_beacon
from torchtitan_monarch.observe.events import EventLog
from torchtitan_monarch.observe.wording import closing_line
from torchtitan_monarch.store import events, run_folder
from torchtitan_monarch.store.control_folder import ControlFolder
from torchtitan_monarch.store.folders import EpochClaims, try_storage
from torchtitan_monarch.store.lineage import step_to_restore
from torchtitan_monarch.store.settings import CheckpointSettings
from torchtitan_monarch.version import __version__

logger = logging.getLogger(__name__)

_HOW_TO_START = "Start `torchtitan-monarch lighthouse` and export what it prints"
_WARN_SECONDS = 10.0
# Another version's lighthouse hangs up without a word. So may a dying one, but not for this long.
_HANG_UP_SECONDS = 5.0
_LAST_WORD_SECONDS = 5.0
_SIGN_OFF_SECONDS = 5.0
_REPLY_SECONDS = 15.0


class _Link(RankLink):
    def __init__(self, log: EventLog) -> None:
        super().__init__()
        self._log = log
        self.refusal: str | None = None
        self.has_last_word = threading.Event()
        self.is_unwanted = False
        self._numbers = itertools.count()
        self._replies: dict[int, Future[Answer]] = {}

    def ask_roster(self, request: Request) -> Answer:
        number = next(self._numbers)
        reply = self._replies[number] = Future()
        self.client.send(RelayedRequest(number=number, request=request))
        if not wait([reply], _REPLY_SECONDS).done:
            return cannot("The lighthouse gave no answer; `status` shows whether it got the request.")
        return reply.result()

    def _record(self, record: EventMessage) -> None:
        self._log.append(record.event)

    def _on_message(self, message: Downward) -> None:
        if isinstance(message, EventMessage):
            self._record(message)
        elif isinstance(message, RelayedAnswer):
            self._replies.pop(message.number).set_result(message.answer)
        elif isinstance(message, DoNotRestart):
            self.is_unwanted = True
        elif isinstance(message, LinkRefusal):
            self.refusal = message.detail
            message = Orders(roster="refusal", serial=0, quit=Failure(cause="refused", detail=message.detail))
        super()._on_message(message)
        if isinstance(message, Orders) and (message.quit or message.view.ending):
            self.has_last_word.set()

    def on_signal(self, *_: object) -> None:
        self.has_notice = True


class TorchrunRankContext:
    logs_metrics = False

    def __init__(
        self,
        settings: FaultToleranceConfig,
        checkpointing: CheckpointSettings,
        total_steps: int,
        shared_settings: dict[str, str],
    ) -> None:
        self._url = os.environ.get("TORCHFT_LIGHTHOUSE", "")
        try:
            parts = urlsplit(self._url)
            self._address = f"{parts.hostname or ''}:{parts.port or ''}"
        except ValueError:
            self._address = ":"
        if not all(self._address.rpartition(":")):
            raise ConfigError(
                f"A replica needs TORCHFT_LIGHTHOUSE=http://HOST:PORT. {_HOW_TO_START}, or set "
                "monarch.enable = true to have everything started for you."
            )
        self._settings, self._checkpointing, self._shared_settings = settings, checkpointing, shared_settings
        self._control = ControlFolder(checkpointing.run_dir)
        self._attempt = 0
        self._request_server: RequestServer | None = None
        self._log_copy: LogCopy | None = None
        run_dir = Path(checkpointing.run_dir)
        if run_folder.has_controller(run_dir):
            raise ConfigError(f"A controller is running in {run_dir}; stop it or choose another dump_folder.")
        identity = run_folder.claim(run_dir)
        self._register = ProcessRegistry(checkpointing.run_dir, identity.id)
        self._log = EventLog(checkpointing.run_dir)
        self._training_thread = threading.current_thread()
        self.name = f"replica-{settings.replica_id}"
        self.token = self._register.token()
        self._user_secret = user_secret()
        signed_pickles.install(self.token)
        self.host = net.choose_address(settings.interface, self._url)
        self.backend = rocm.prepare_worker(None, settings.process_group, None)
        self.link = _Link(self._log)
        job = sign(self.token, "job").hex()[:8]
        run_folder.hold(run_dir, identity, job)
        self._run = identity.id
        self.rules = rules_of(job, settings, checkpointing, total_steps=total_steps, monarch=None)

    def on_ranks_met(self) -> None:
        """Apply before the model is built, so that the others wait and a refusal comes early."""
        ranks = Ranks()
        name = ranks.from_first(lambda: f"{self.name}-{secrets.token_hex(4)}")
        processes = ranks.gather((os.getpid(), socket.gethostname()))
        if problem := ranks.from_first(lambda: self._apply(name, processes)):
            self._log.close()
            raise ConfigError(problem)
        if ranks.rank == 0:
            link = self.link
            self._request_server = RequestServer(
                name, self._settings, self._checkpointing, link.ask_roster, lambda: bool(link.client.roster)
            )
        else:
            hello = Hello(job=self.rules.job, name=name, rank=ranks.rank)
            self.link.open(self._address, self._user_secret, lambda: hello, self.rules.pulse_seconds)

    def on_ready(self, replica: object) -> None:
        signal.signal(signal.SIGTERM, self.link.on_signal)
        signal.signal(signal.SIGUSR1, self.link.on_signal)

    def on_taking(self, commit: Commit, checkpointing: CheckpointSettings) -> None:
        """Nothing of ours ends a frozen process under torchrun."""

    def fault_point(self, phase: FaultPhase, step: int) -> None:
        """[chaos] needs the controller."""

    def on_end(self, end: End, step: int) -> None:
        if int(os.environ["RANK"]) == 0:
            has_roster = not end.is_alone and self.link.has_last_word.wait(_LAST_WORD_SECONDS)
            if end.speaks_for_job and not has_roster:
                self._log.emit(events.JobFinishedEvent(status=end.ending, step=step))
            self._sign_off(end)
        if self._request_server is not None:
            self._request_server.close()
        if self._log_copy is not None:
            self._log_copy.write(end.failure.detail if end.failure else closing_line(end.ending))
            self._log_copy.close()
        self._log.close()
        # After any other status torchrun would start the replica again.
        stopped = EXIT_COMPLETED if self.link.is_unwanted else EXIT_STOPPED
        if self._request_server is not None and self._request_server.has_lost_folder:
            stopped = EXIT_FAILED  # The same command would not resume the run.
        if threading.current_thread() is not self._training_thread:
            print(f"error: {end.failure.detail if end.failure else end.ending}", file=sys.stderr, flush=True)
            os._exit(stopped if end.ending == "stopped" else EXIT_FAILED)
        if end.ending == "stopped":
            raise SystemExit(stopped)

    def _sign_off(self, end: End) -> None:
        """Spare the next launch a wait for this host, unless the storage is down."""
        signing = in_background(
            "sign-off",
            lambda: self._register.sign_off(self._settings.replica_id, self._attempt, end.closes_epoch),
        )
        wait([signing], _SIGN_OFF_SECONDS)

    def _try_storage(self) -> str | None:
        """Returns why the job should not start. One that is under way is joined whatever the trial finds."""
        try:
            warnings = try_storage(self._checkpointing)
        except ConfigError as error:
            if not has_live_replicas(Path(self._checkpointing.run_dir)):
                return str(error)
            warnings = [str(error)]
        for warning in warnings:
            logger.warning("%s", warning)
        return None

    def _apply(self, name: str, processes: list[tuple[int, str]]) -> str | None:
        """Returns why it cannot join, if it cannot."""
        settings, client = self._settings, self.link.client
        is_restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
        if not is_restart and (refusal := self._try_storage()):
            return refusal
        beacon = open_beacon(self.host, name, self._user_secret, lambda: client.roster)
        attempt = self._attempt = self._register.sign(
            Peer(name=name, slot=settings.replica_id, beacon=beacon)
        )
        log = f"logs/{self.rules.job}/replica-{settings.replica_id}-attempt-{attempt}.log"
        self._log_copy = LogCopy(Path(self._checkpointing.run_dir, log))
        saved_step = step_to_restore(self._checkpointing)
        application = JoinRequest(
            version=__version__,
            member=Member(settings.replica_id, attempt),
            rules=self.rules,
            settings=self._shared_settings | {"the number of ranks (--nproc-per-node)": str(len(processes))},
            beacon=beacon,
            num_ranks=len(processes),
            location={
                "pids": [pid for pid, _ in processes],
                "hosts": list(dict.fromkeys(host for _, host in processes)),
                "log": log,
            },
            job_started=events.JobStartedEvent(
                format=events.EVENTS_FORMAT,
                version=__version__,
                step=saved_step or 0,
                num_replicas=self._control.size(settings),
                platform=rocm.detect_platform(),
                total_steps=None if settings.is_bounded_by_data else self.rules.total_steps,
                sync_steps=settings.sync_steps,
                save_steps=self.rules.save_steps,
                job=self.rules.job,
                run=self._run,
            ),
            saved_step=saved_step,
            run_dir=os.path.abspath(self._checkpointing.run_dir),
            is_restart=is_restart,
        )

        def hello() -> Hello:
            last_epoch = EpochClaims(Path(self._checkpointing.run_dir)).last
            current = replace(
                application,
                peers=self._register.peers(last_epoch),
                last_epoch=last_epoch,
                was_admitted=self.link.member is not None,
                size=self._control.size(settings),
            )
            return Hello(job=self.rules.job, name=name, rank=0, application=current)

        self.link.open(self._address, self._user_secret, hello, self.rules.pulse_seconds)
        started_at = warned_at = unanswered_at = time.monotonic()
        while client.roster is None and self.link.refusal is None:
            problem = client.problem
            if isinstance(problem, HandshakeError) and problem.reason == "secret":
                return (
                    f"The lighthouse at {self._url} holds another secret than {socket.gethostname()}. Copy "
                    f"the file that `lighthouse` named as it started to {user_secret_path()} here."
                )
            if not isinstance(problem, ConnectionResetError):
                unanswered_at = time.monotonic()
            keeps_hanging_up = time.monotonic() - unanswered_at > _HANG_UP_SECONDS
            if keeps_hanging_up or isinstance(problem, HandshakeError | WrongProtocolError):
                return (
                    f"What answers at {self._url} is not this version's lighthouse. Install "
                    f"torchtitan-monarch {__version__} on its host too. {_HOW_TO_START}."
                )
            if time.monotonic() - started_at > settings.outage_timeout_seconds:
                return f"Nothing answers at {self._url} ({client.problem}). {_HOW_TO_START}."
            if time.monotonic() - warned_at > _WARN_SECONDS:
                warned_at = time.monotonic()
                logger.warning("Waiting for the lighthouse at %s: %s", self._url, client.problem)
            time.sleep(0.02)
        return self.link.refusal
