"""The daemon is a host's end of a lease. It runs a Monarch worker, and cleans up after that worker."""

import contextlib
import ctypes
import os
import queue
import resource
import shutil
import signal
import socket
import subprocess
import sys
import time
from dataclasses import asdict
from pathlib import Path

import psutil

from torchtitan_monarch import net
from torchtitan_monarch.access.gate import Gate
from torchtitan_monarch.access.handshake import HandshakeError, MessageSigner
from torchtitan_monarch.access.secret_files import read_secret, user_secret, user_secret_path
from torchtitan_monarch.config.fitness import Fitness
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.launcher import monarch_access, monarch_settings, processes
from torchtitan_monarch.launcher.host import checks
from torchtitan_monarch.launcher.host.compile_cache import CompileCache
from torchtitan_monarch.launcher.host.pid_folder import PidFolder, make_private_folder
from torchtitan_monarch.launcher.host.template import Template
from torchtitan_monarch.launcher.schedulers.lease import (
    CONNECT_SECONDS,
    HOST_MODULE,
    PURPOSE,
    SAVE_SECONDS,
    WORKER_START_SECONDS,
    LeaseConnection,
    LeaseMessage,
    software,
)
from torchtitan_monarch.rocm import ReleaseWatch

_POLL_SECONDS = 0.1
_CALL_SECONDS = 30.0
_PR_SET_CHILD_SUBREAPER = 36


def _log(line: str) -> None:
    print(time.strftime("%F %T"), line, flush=True)


class HostDaemon:
    """Serves one controller at a time, which either calls the daemon (`listen`) or is called by it (`call`).

    All runs on the main thread, but for the gate's thread, which reads the secret and queues proved callers.
    """

    def __init__(self, secret_file: Path | None, rack: str | None) -> None:
        """Without a job's `secret_file`, the daemon serves the controllers that hold the user's secret."""
        self._secret_file = secret_file
        self._rack = rack
        self._secret = ""
        self._has_notice = False
        self._passed_notice_at = 0.0
        self._is_abandoned = False
        """A lease has ended with no word from its controller."""

        self._callers: queue.Queue[tuple[socket.socket, MessageSigner]] = queue.Queue()
        # Orphans then stay descendants of the daemon, which can kill them before they hold on to a GPU.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        # SLURM gives a job the login node's soft limit, which is often too low for RDMA.
        _, most_locked = resource.getrlimit(resource.RLIMIT_MEMLOCK)
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (most_locked, most_locked))
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_has_notice", True))

    def listen(self, address: tuple[str, int], idle_seconds: float | None) -> None:
        """Serve controllers until SIGTERM. With `idle_seconds`, end when dismissed or idle that long."""
        if self._secret_file is None:  # A job's file may not be there yet.
            self._read_secret()
        try:
            listener = socket.create_server(address, backlog=1024)
        except OSError as error:
            raise ConfigError(
                f"Cannot listen on {address[0]}:{address[1]} ({error.strerror}); "
                "pass an address of this host, with a free port."
            ) from None
        gate = Gate(
            "daemon",
            listener,
            purpose=PURPOSE,
            secret=self._read_secret,
            admit=lambda sock, signer: self._callers.put((sock, signer)),
            report=_log,
        )
        _log(f"Listening on {gate.address}, with the secret in {self._secret_file or user_secret_path()}")
        used_at = time.monotonic()
        while not self._has_notice and (idle_seconds is None or time.monotonic() - used_at < idle_seconds):
            if (connection := self._accept(_POLL_SECONDS)) is None:
                continue
            with contextlib.suppress(OSError), contextlib.closing(connection):
                request = connection.receive(CONNECT_SECONDS)
                if "dismiss" in request and idle_seconds is not None:
                    return
                self._serve(connection, request)
            used_at = time.monotonic()

    def call(self, address: tuple[str, int], ticket: str, name: str) -> bool:
        """Call a controller, and serve it once. `ticket` names the request that this host was started for.

        Returns whether the controller may want this host again: it is still there, and no notice has come.
        """
        deadline = time.monotonic() + _CALL_SECONDS
        while True:
            try:
                connection = LeaseConnection.dial(address, self._read_secret())
                break
            except (ConfigError, HandshakeError) as error:  # NFS may show an older file for a while.
                if time.monotonic() > deadline:
                    raise ConfigError(
                        f"{name} and the controller at {address[0]}:{address[1]} have no secret in common "
                        f"({error}). Put dump_folder on a file system that all hosts share."
                    ) from None
                time.sleep(1)
            except OSError as error:
                if isinstance(error, ConnectionRefusedError) or time.monotonic() > deadline:
                    raise ConfigError(
                        f"{name} cannot reach the controller at {address[0]}:{address[1]} ({error}). If "
                        "it is running, open the firewall or give it an address that this host can reach."
                    ) from None
                time.sleep(1)
        with contextlib.suppress(OSError), contextlib.closing(connection):
            connection.send(ticket=ticket, host=name)
            while not self._has_notice:  # The request's other hosts may be slower to start.
                if (request := connection.poll(_POLL_SECONDS)) is not None:
                    self._serve(connection, request)
                    return not (self._has_notice or self._is_abandoned)
        return False

    def _read_secret(self) -> str:
        """Read the file anew for each caller, so that a copied or replaced secret needs no restart."""
        self._secret = user_secret() if self._secret_file is None else read_secret(self._secret_file)
        return self._secret

    def _accept(self, seconds: float) -> LeaseConnection | None:
        """Return the next caller that has proved the secret, if one comes in that time."""
        with contextlib.suppress(queue.Empty, OSError):
            return LeaseConnection(*self._callers.get(timeout=seconds))
        return None

    def _serve(self, connection: LeaseConnection, request: LeaseMessage) -> None:
        """Serve one lease: refuse a controller that does not match, check this host, and run the worker."""
        if request.get("software") != software():
            theirs = request.get("software")
            return connection.send(unfit=f"has {software()}, and the controller {theirs}; install the same.")
        marker = str(request.get("marker"))
        if not os.path.exists(marker):
            return connection.send(
                unfit=f"does not see {marker}; put dump_folder on a file system that all hosts share."
            )
        variables = {}
        if "needs" in request:
            is_survey = request.get("survey") is not None
            fitness = (
                checks.examine(request) if is_survey else self._examine_until_settled(connection, request)
            )
            connection.send(fitness=asdict(fitness), is_refused=bool(fitness.why_unfit) and not is_survey)
            if is_survey:
                return checks.serve_survey(connection, request, self._secret, lambda: self._has_notice)
            if fitness.why_unfit:
                return _log(f"This host is unfit: {fitness.why_unfit}")
            # A rank that finds its GPU gone then fails. Otherwise it would train on the CPU.
            variables["GPU_PLATFORM"] = fitness.platform
        with contextlib.ExitStack() as stack:
            if cache := request.get("compile_cache"):
                opened = CompileCache(cache["name"], Path(cache["archive"]))
                variables |= stack.enter_context(contextlib.closing(opened)).open()
            reserved = stack.enter_context(net.reserve_port(connection.socket.getsockname()[0]))
            self._run_worker(connection, request, variables, *reserved.getsockname())

    def _examine_until_settled(self, connection: LeaseConnection, request: LeaseMessage) -> Fitness:
        """Check this host, and again while the GPU memory that an earlier process held is falling."""
        watch = ReleaseWatch()
        while True:
            fitness = checks.examine(request)
            if self._has_notice or not watch.is_worth_waiting(fitness.held_bytes, time.monotonic()):
                return fitness
            _log(f"Waiting for the GPUs to be free: {fitness.why_unfit}")
            connection.send(is_checking=True)

    def _run_worker(
        self,
        connection: LeaseConnection,
        request: LeaseMessage,
        variables: dict[str, str],
        host: str,
        port: int,
    ) -> None:
        """Run a Monarch worker on this port until the lease ends, and leave no process behind."""
        outage = request.get("outage")
        outage_seconds = outage if isinstance(outage, int | float) and outage > 0 else 0.0
        connection.outlast(outage_seconds + SAVE_SECONDS)
        address = f"{request.get('identity')}@tls://{host}:{port}"
        _log(f"Leased to the controller at {connection.socket.getpeername()[0]}")
        ranks = PidFolder(make_private_folder())
        preloader = request.get("preloader")
        key = monarch_access.authority_key(self._secret, str(request.get("job")))
        variables = variables | monarch_access.write_certificates(ranks.folder, key, host)
        template = Template.start(preloader) if isinstance(preloader, str) else None
        environment = {**os.environ, **monarch_settings.outlasting(outage_seconds), **ranks.environment}
        worker = subprocess.Popen(
            [sys.executable, "-m", HOST_MODULE, "--lifeline", "--outlast-sigterm", "--", address],
            env={**environment, **variables, **(template.environment if template else {})},
            stdin=subprocess.PIPE,
            start_new_session=True,
        )
        try:
            is_released = False
            if self._await_port(worker, (host, port)):
                connection.send(worker=address, num_cores=len(os.sched_getaffinity(0)), rack=self._rack)
                is_released = self._await_release(connection, worker, ranks)
            if is_released:
                why = "the controller released this host"
            else:
                why = f"its Monarch worker ended with status {worker.poll()}"
                connection.send(ended=why)
        except OSError as error:
            why = error.strerror or str(error)
            self._is_abandoned = True
            if isinstance(error, ConnectionError):  # After a timeout, the ranks have had their time.
                self._let_ranks_save(worker, ranks, outage_seconds)
            self._let_worker_spill(worker, ranks)
        finally:
            self._kill_all(worker, ranks)
            shutil.rmtree(ranks.folder, ignore_errors=True)
            if template is not None:
                template.close()
        _log(f"The lease is over: {why}")

    def _await_port(self, worker: subprocess.Popen[bytes], address: tuple[str, int]) -> bool:
        deadline = time.monotonic() + WORKER_START_SECONDS
        while worker.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError), socket.create_connection(address, CONNECT_SECONDS):
                return True
            time.sleep(_POLL_SECONDS)
        return False

    def _await_release(
        self, connection: LeaseConnection, worker: subprocess.Popen[bytes], ranks: PidFolder
    ) -> bool:
        """Return True if the controller releases the host, and False if the worker ends. Raises `OSError`."""
        busy = f"it is leased to the controller at {connection.socket.getpeername()[0]}"
        has_told = False
        while worker.poll() is None:
            if "release" in (connection.poll(_POLL_SECONDS) or {}):
                return True
            self._do_upkeep(worker, ranks, busy)
            if self._has_notice and not has_told:
                has_told = True
                connection.send(notice=True)
                _log("SIGTERM: the replica is to leave at its next commit")
        return False

    def _let_ranks_save(self, worker: subprocess.Popen[bytes], ranks: PidFolder, seconds: float) -> None:
        if ranks.alive():
            _log(f"The controller is gone; waiting up to {seconds:.0f} s for its ranks to save and end")
        busy = "the ranks of a dead controller are still saving"
        ranks.wait_for_ranks(seconds, lambda: self._do_upkeep(worker, ranks, busy))

    def _let_worker_spill(self, worker: subprocess.Popen[bytes], ranks: PidFolder) -> None:
        """Close the worker's lifeline, and wait while it writes any memory copy that is not on disk."""
        assert worker.stdin is not None
        worker.stdin.close()
        deadline = time.monotonic() + SAVE_SECONDS
        while worker.poll() is None and time.monotonic() < deadline:
            self._do_upkeep(worker, ranks, "the memory copies of a dead controller are still being saved")
            time.sleep(_POLL_SECONDS)

    def _do_upkeep(self, worker: subprocess.Popen[bytes], ranks: PidFolder, busy: str) -> None:
        """Turn another controller away, pass a notice on, and reap an orphan."""
        if (rival := self._accept(0)) is not None:
            with contextlib.suppress(OSError), contextlib.closing(rival):
                rival.poll(_POLL_SECONDS)
                rival.send(busy=busy)
        # Repeated, because a rank ignores SIGTERM until it has a slot.
        if self._has_notice and time.monotonic() - self._passed_notice_at > 1:
            for rank in ranks.alive():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(rank.pid, signal.SIGTERM)
            self._passed_notice_at = time.monotonic()
        orphan = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if orphan is not None and orphan.si_pid != worker.pid:
            os.waitpid(orphan.si_pid, 0)

    def _kill_all(self, worker: subprocess.Popen[bytes], ranks: PidFolder) -> None:
        victims = ranks.kill()
        for child in psutil.Process().children():
            with contextlib.suppress(psutil.NoSuchProcess):
                victims += processes.kill_tree(processes.identify(child.pid))
        processes.wait_for_exit(victims)
        worker.communicate()
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
