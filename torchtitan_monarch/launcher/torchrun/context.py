"""Under torchrun no controller prepares a rank, so it joins the roster and writes the events itself."""

import contextlib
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
from torchtitan_monarch.ft.memory.client import CopyStoreClient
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
from torchtitan_monarch.launcher.patches import agent_store
from torchtitan_monarch.launcher.start_event import job_started_event
from torchtitan_monarch.launcher.torchrun import copy_store
from torchtitan_monarch.launcher.torchrun.peers import ProcessRegistry, has_live_replicas, open_beacon
from torchtitan_monarch.observe.background_file import BackgroundFile
from torchtitan_monarch.observe.events import EventLog, schema_of, text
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
# Another version's lighthouse hangs up without a word. So may a dying lighthouse, but not for this long.
_HANG_UP_SECONDS = 5.0
_FINAL_ORDERS_SECONDS = 5.0
_RECORD_END_SECONDS = 5.0
_REPLY_SECONDS = 15.0
_CLOSE_LOG_SECONDS = 2.0
_MAX_LOG_BYTES = 16 * 2**20


class _LogCopy(logging.Handler):
    """A replica prints to its own console, so the `logs` command needs a copy in the run folder.

    The handler copies all that goes through `logging`, and never waits for the storage.
    """

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._file = BackgroundFile(path, _MAX_LOG_BYTES)
        self.setFormatter(logging.Formatter("%(asctime)s - %(name)s - %(levelname)s - %(message)s"))
        logging.getLogger().addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        # The file logs its own troubles, and must not be given those.
        if record.name != BackgroundFile.__module__:
            try:
                self.write(self.format(record))
            except Exception:
                self.handleError(record)

    def write(self, text: str) -> None:
        self._file.write(f"{text}\n".encode(errors="replace"))

    def close(self) -> None:
        logging.getLogger().removeHandler(self)
        self._file.close(_CLOSE_LOG_SECONDS)
        super().close()


class _Link(RankLink):
    """Under torchrun the link writes events, the roster's too, and passes on operators' requests.

    The request server's thread calls `ask_roster`. Only the client's thread sets the public fields.
    """

    def __init__(self, log: EventLog) -> None:
        super().__init__()
        self._log = log
        self.refusal: str | None = None
        self.has_final_orders = threading.Event()
        """The roster has told this replica to quit, or that the job has ended."""

        self.is_unwanted = False
        """torchrun should not start this replica again."""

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
        if schema_of(record.event) is events.FaultCostEvent:
            logger.info("%s", text(record.event, events.FaultCostEvent.detail))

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
            self.has_final_orders.set()


class TorchrunRankContext:
    """A rank that torchrun has started gets its address, its secrets and its link from this `RankContext`.

    The training thread makes the context. Another thread calls `on_end` if the training thread is stuck.
    """

    logs_metrics = False

    def __init__(
        self,
        settings: FaultToleranceConfig,
        checkpointing: CheckpointSettings,
        total_steps: int,
        shared_settings: dict[str, str],
    ) -> None:
        """Raise `ConfigError` if no lighthouse is named, or a controller has the run folder."""
        self._url = os.environ.get("TORCHFT_LIGHTHOUSE", "")
        self._address = _address_of(self._url)
        self._settings = settings
        self._checkpointing = checkpointing
        self._shared_settings = shared_settings
        self._control = ControlFolder(checkpointing.run_dir)
        self._attempt = 0
        self._request_server: RequestServer | None = None
        self._log_copy: _LogCopy | None = None
        self._copy_store: CopyStoreClient | None = None
        self._agent = copy_store.find_agent()
        if self._agent is None and settings.enable_memory_copies:
            raise ConfigError(
                "fault_tolerance.enable_memory_copies is true, but no agent of torchrun's has started this "
                "process, so nothing here would outlive it. Start it with torchrun, or unset the key."
            )
        run_dir = Path(checkpointing.run_dir)
        if run_folder.has_controller(run_dir):
            raise ConfigError(f"A controller is running in {run_dir}; stop it or choose another dump_folder.")
        identity = run_folder.claim(run_dir)
        self._registry = ProcessRegistry(checkpointing.run_dir, identity.id)
        self._log = EventLog(checkpointing.run_dir)
        self._training_thread = threading.current_thread()
        self.name = f"replica-{settings.replica_id}"
        self.token = self._registry.token()
        self._user_secret = user_secret()
        signed_pickles.install(self.token)
        agent_store.use_fresh_keys()
        self.host = net.choose_address(settings.interface, self._url)
        self.backend = rocm.prepare_worker(None, settings.process_group, None)
        self.link = _Link(self._log)
        job = sign(self.token, "job").hex()[:8]
        run_folder.hold(run_dir, identity, job)
        self._run = identity.id
        self.rules = rules_of(job, settings, checkpointing, total_steps=total_steps, monarch=None)

    def on_ranks_met(self) -> None:
        """Join before the model is built, so that the others wait and a refusal comes early."""
        ranks = Ranks()
        name = ranks.from_first(lambda: f"{self.name}-{secrets.token_hex(4)}")
        processes = ranks.gather((os.getpid(), socket.gethostname()))
        problem = ranks.from_first(lambda: self._join(name, processes))
        if problem:
            self._log.close()
            raise ConfigError(problem)
        store = None
        if self._agent is not None and self._settings.enable_memory_copies is not False:
            store = copy_store.AgentsStore(self._agent, self.rules.job, self.token)
        ranks.gather(None)
        if store is not None:
            self._copy_store = store.attach(self._address, self._user_secret, self._settings)
        if ranks.rank == 0:
            link = self.link
            self._request_server = RequestServer(
                name, self._settings, self._checkpointing, link.ask_roster, lambda: bool(link.client.roster)
            )
        else:
            hello = Hello(job=self.rules.job, name=name, rank=ranks.rank)
            self.link.open(self._address, self._user_secret, lambda: hello, self.rules.pulse_seconds)

    def open_copy_store(self) -> CopyStoreClient | None:
        return self._copy_store

    def on_ready(self, replica: object) -> None:
        for number in (signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, lambda number, frame: self.link.note_preemption())

    def on_taking(self, commit: Commit, checkpointing: CheckpointSettings) -> None:
        """Nothing of ours ends a frozen process under torchrun."""

    def fault_point(self, phase: FaultPhase, step: int) -> None:
        """[chaos] needs the controller."""

    def on_end(self, end: End, step: int) -> None:
        """Close the run's files, and exit with a status that tells torchrun whether to start again."""
        if int(os.environ["RANK"]) == 0:
            has_roster = not end.is_alone and self.link.has_final_orders.wait(_FINAL_ORDERS_SECONDS)
            if end.speaks_for_job and not has_roster:
                self._log.emit(events.JobFinishedEvent(status=end.ending, step=step))
            self._record_end(end)
        if self._copy_store is not None:
            self._copy_store.leave(is_saved=end.ending != "failed")
        if self._request_server is not None:
            self._request_server.close()
        if self._log_copy is not None:
            self._log_copy.write(end.failure.detail if end.failure else closing_line(end.ending))
            self._log_copy.close()
        self._log.close()
        if threading.current_thread() is not self._training_thread:  # The training thread is stuck.
            print(f"error: {end.failure.detail if end.failure else end.ending}", file=sys.stderr, flush=True)
            os._exit(self._status_after_stop() if end.ending == "stopped" else EXIT_FAILED)
        if end.ending == "stopped":
            raise SystemExit(self._status_after_stop())

    def _status_after_stop(self) -> int:
        if self._request_server is not None and self._request_server.has_lost_folder:
            return EXIT_FAILED  # The same command would not resume the run.
        if self.link.is_unwanted:
            return EXIT_COMPLETED  # After any other status torchrun would start the replica again.
        return EXIT_STOPPED

    def _record_end(self, end: End) -> None:
        """Spare the next launch a wait for this host, unless the storage is down."""
        slot = self._settings.replica_id
        recording = in_background(
            "record end", lambda: self._registry.record_end(slot, self._attempt, end.closes_epoch)
        )
        wait([recording], _RECORD_END_SECONDS)

    def _try_storage(self) -> str | None:
        """Return why the job should not start. A job that is under way is joined whatever the trial finds."""
        try:
            warnings = try_storage(self._checkpointing)
        except ConfigError as error:
            if not has_live_replicas(Path(self._checkpointing.run_dir)):
                return str(error)
            warnings = [str(error)]
        for warning in warnings:
            logger.warning("%s", warning)
        return None

    def _join(self, name: str, processes: list[tuple[int, str]]) -> str | None:
        """On rank 0, register this attempt and ask the roster for its slot. Return why not, if that fails.

        `processes` has the pid and the host of each rank.
        """
        is_restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
        if not is_restart and (refusal := self._try_storage()):
            return refusal
        slot = self._settings.replica_id
        beacon = open_beacon(self.host, name, self._user_secret, lambda: self.link.client.roster)
        self._attempt = self._registry.register(Peer(name=name, slot=slot, beacon=beacon))
        log = f"logs/{self.rules.job}/replica-{slot}-attempt-{self._attempt}.log"
        self._log_copy = _LogCopy(Path(self._checkpointing.run_dir, log))
        logger.info("%s", self._settings.sync_note)
        saved_step = step_to_restore(self._checkpointing)
        request = JoinRequest(
            version=__version__,
            member=Member(slot, self._attempt),
            rules=self.rules,
            settings=self._shared_settings | {"the number of ranks (--nproc-per-node)": str(len(processes))},
            beacon=beacon,
            num_ranks=len(processes),
            location={
                "pids": [pid for pid, _ in processes],
                "hosts": list(dict.fromkeys(host for _, host in processes)),
                "log": log,
            },
            job_started=job_started_event(
                self._settings,
                self.rules,
                run=self._run,
                saved_step=saved_step,
                size=self._control.size(self._settings),
                total_steps=self.rules.total_steps,
                platform=rocm.detect_platform(),
            ),
            saved_step=saved_step,
            run_dir=os.path.abspath(self._checkpointing.run_dir),
            is_restart=is_restart,
        )
        self.link.open(
            self._address, self._user_secret, lambda: self._hello(name, request), self.rules.pulse_seconds
        )
        return self._await_welcome()

    def _hello(self, name: str, request: JoinRequest) -> Hello:
        """A later connection may be to a new roster, so each gets what the run folder says by then."""
        last_epoch = EpochClaims(Path(self._checkpointing.run_dir)).last
        current = replace(
            request,
            peers=self._registry.peers(last_epoch),
            last_epoch=last_epoch,
            was_admitted=self.link.member is not None,
            size=self._control.size(self._settings),
        )
        return Hello(job=self.rules.job, name=name, rank=0, join_request=current)

    def _await_welcome(self) -> str | None:
        """Wait for the lighthouse's first answer. Return why the replica cannot join, if it cannot."""
        client = self.link.client
        started_at = warned_at = hanging_up_since = time.monotonic()
        while client.roster is None and self.link.refusal is None:
            problem = client.problem
            if isinstance(problem, HandshakeError) and problem.reason == "secret":
                return (
                    f"The lighthouse at {self._url} holds another secret than {socket.gethostname()}. Copy "
                    f"the file that `lighthouse` named as it started to {user_secret_path()} here."
                )
            if not isinstance(problem, ConnectionResetError):
                hanging_up_since = time.monotonic()
            keeps_hanging_up = time.monotonic() - hanging_up_since > _HANG_UP_SECONDS
            if keeps_hanging_up or isinstance(problem, HandshakeError | WrongProtocolError):
                return (
                    f"What answers at {self._url} is not this version's lighthouse. Install "
                    f"torchtitan-monarch {__version__} on its host too. {_HOW_TO_START}."
                )
            if time.monotonic() - started_at > self._settings.outage_timeout_seconds:
                return f"Nothing answers at {self._url} ({client.problem}). {_HOW_TO_START}."
            if time.monotonic() - warned_at > _WARN_SECONDS:
                warned_at = time.monotonic()
                logger.warning("Waiting for the lighthouse at %s: %s", self._url, client.problem)
            time.sleep(0.02)
        return self.link.refusal


def _address_of(url: str) -> str:
    """Return the HOST:PORT of the lighthouse's URL, or raise `ConfigError`."""
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        if parts.hostname and parts.port:
            return f"{parts.hostname}:{parts.port}"
    raise ConfigError(
        f"A replica needs TORCHFT_LIGHTHOUSE=http://HOST:PORT. {_HOW_TO_START}, or set "
        "monarch.enable = true to have everything started for you."
    )
