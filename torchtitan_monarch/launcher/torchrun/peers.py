"""A roster under torchrun must know of every process that may hold the model, and whether it is alive.

So each replica's rank 0 enters itself in a registry in the run folder, and keeps a beacon open: a port that
refuses connections once the process is dead, and answers or stays silent while it lives.
"""

import contextlib
import functools
import itertools
import math
import os
import re
import socket
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from torchtitan_monarch import net
from torchtitan_monarch.access import handshake
from torchtitan_monarch.access.gate import Gate
from torchtitan_monarch.access.handshake import SIGNATURE_BYTES, HandshakeError, MessageSigner
from torchtitan_monarch.access.secret_files import create_private_file, new_secret, read_secret, user_secret
from torchtitan_monarch.background import in_background
from torchtitan_monarch.ft.protocol.memory import StoreReport
from torchtitan_monarch.ft.protocol.watchdog import HOST_SILENCE_SECONDS
from torchtitan_monarch.ft.roster.event_loop import EventLoop
from torchtitan_monarch.ft.roster.link.server import LinkServer
from torchtitan_monarch.ft.roster.link.wire import Peer
from torchtitan_monarch.store import run_folder
from torchtitan_monarch.store.schemas import StoredPeer

_PROBE_SECONDS = 2.0
_PROBE_STORE_AGAIN_SECONDS = 0.25
_ATTEMPTS_KEPT = 3


class ProbeResult(NamedTuple):
    """A probe finds a process alive, dead or `unreachable`, which may be either."""

    state: Literal["alive", "dead", "unreachable"]
    roster: str = ""
    """The id of the roster that the process is connected to, if it could say."""


def open_beacon(host: str, name: str, secret: str, roster: Callable[[], str | None]) -> str:
    """Open a port for exactly as long as this process lives, paused or not, and return its address."""
    listener = net.listen(host)
    os.register_at_fork(after_in_child=listener.close)

    def answer(connection: socket.socket, session: MessageSigner) -> None:
        text = (roster() or "").encode()
        with contextlib.suppress(OSError), connection:
            connection.sendall(session.sign(text) + text)

    return Gate("beacon", listener, purpose=f"beacon of {name}", secret=lambda: secret, admit=answer).address


def probe(peer: Peer, secret: str | None = None) -> ProbeResult:
    """Ask a process's beacon whether the process lives. `secret` is the user's by default."""
    secret = secret or user_secret()
    try:
        connection = socket.create_connection(net.split_address(peer.beacon), _PROBE_SECONDS)
    except OSError as error:
        return ProbeResult("dead" if isinstance(error, ConnectionRefusedError) else "unreachable")
    with connection:
        try:
            session = handshake.call(connection, secret, f"beacon of {peer.name}")
            answer = connection.recv(256)
            roster = answer[SIGNATURE_BYTES:]
            session.check(answer[:SIGNATURE_BYTES], roster)
        except HandshakeError as error:
            # A beacon that knows its name but has another secret is on a host with another home folder.
            return ProbeResult("alive" if error.reason == "secret" else "dead")
        except TimeoutError:
            return ProbeResult("alive")
        except OSError:  # The process may have just died, or its gate may be busy. The next probe tells.
            return ProbeResult("unreachable")
    return ProbeResult("alive", roster.decode())


def has_live_replicas(run_dir: Path) -> bool:
    """Say whether a replica that torchrun has started is running in that folder."""
    identity = run_folder.identify(run_dir)
    if identity is None or not (run_dir / "replicas").exists():
        return False
    peers = ProcessRegistry(str(run_dir), identity.id).peers()
    probes = [in_background("probe", functools.partial(probe, peer)) for peer in peers]
    return any(each.result().state == "alive" for each in probes)


def is_refused(address: str) -> bool:
    """Say whether the host at that address answers that nothing listens there."""
    try:
        socket.create_connection(net.split_address(address), _PROBE_SECONDS).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False


@dataclass
class _WatchedStore:
    report: StoreReport
    heard_at: float
    probed_at: float = -math.inf
    """Infinite while a probe is under way."""


class StoreWatch:
    """No lease tells this roster that a copy store is gone. So it probes each store that has hung up.

    Only the event loop's thread calls it. Times are by the roster's clock.
    """

    def __init__(self, loop: EventLoop, server: LinkServer, on_gone: Callable[[str], None]) -> None:
        self._loop = loop
        self._server = server
        self._on_gone = on_gone
        self._stores: dict[str, _WatchedStore] = {}

    def hear(self, name: str, report: StoreReport, now: float) -> None:
        store = self._stores.setdefault(name, _WatchedStore(report, now))
        store.heard_at = now

    def silent_hosts(self, now: float) -> frozenset[str]:
        """Return the hosts on which no store is heard. A host has a store for each agent."""
        stores = self._stores.values()
        heard = {store.report.host for store in stores if now - store.heard_at < HOST_SILENCE_SECONDS}
        return frozenset(store.report.host for store in stores) - heard

    def probe_the_absent(self, now: float) -> None:
        for name, store in self._stores.items():
            # The longer that a store has been away, the less often it is probed.
            interval = max(_PROBE_STORE_AGAIN_SECONDS, (now - store.heard_at) / 4)
            if not self._server.is_connected(name) and now - store.probed_at > interval:
                store.probed_at = math.inf
                probing = functools.partial(is_refused, store.report.address)
                self._loop.offload(probing, functools.partial(self._on_probed, name, now))

    def _on_probed(self, name: str, began_at: float, outcome: Future[bool]) -> None:
        self._stores[name].probed_at = began_at
        if outcome.result() and not self._server.is_connected(name):
            del self._stores[name]
            self._on_gone(name)


class ProcessRegistry:
    """`RUN_DIR/replicas` has a file for each recent attempt at each slot, which also numbers the attempts.

    replica-SLOT.ATTEMPT.json     The attempt has started. It holds a `StoredPeer`.
    replica-SLOT.ATTEMPT.ended    The attempt has ended in good order.
    epoch-N.closed                The whole job has ended in good order, in that epoch.
    secret-RUN                    The job's secret.
    """

    def __init__(self, run_dir: str, run: str) -> None:
        """`run` is the id of the folder's identity."""
        self._folder = Path(run_dir, "replicas")
        self._folder.mkdir(parents=True, exist_ok=True)
        self._run = run

    def token(self) -> str:
        """Return the job's secret, which the first replica makes. A copy of the folder gets a new one."""
        path = self._folder / f"secret-{self._run}"
        with contextlib.suppress(FileExistsError):
            create_private_file(path, new_secret().encode())
        return read_secret(path)

    def register(self, peer: Peer) -> int:
        """Enter a process as the next attempt at its slot, and return that attempt's number."""
        stored = StoredPeer(name=peer.name, slot=peer.slot, beacon=peer.beacon, run=self._run)
        contents = msgspec.json.encode(stored)
        earlier = [attempt for slot, attempt in self._files() if slot == peer.slot]
        for attempt in itertools.count(max(earlier, default=-1) + 1):
            with contextlib.suppress(FileExistsError):
                create_private_file(self._folder / f"replica-{peer.slot}.{attempt}.json", contents)
                break
        for old in sorted(earlier)[:-_ATTEMPTS_KEPT]:
            for suffix in ("json", "ended"):
                (self._folder / f"replica-{peer.slot}.{old}.{suffix}").unlink(missing_ok=True)
        return attempt

    def record_end(self, slot: int, attempt: int, closed_epoch: int) -> None:
        """Record that this attempt has ended, and with an epoch above 0, that its whole job has.

        That also speaks for the job's processes that were lost on the way, and could record nothing.
        """
        if closed_epoch:
            (self._folder / f"epoch-{closed_epoch}.closed").touch()
        (self._folder / f"replica-{slot}.{attempt}.ended").touch()
        for path in self._folder.glob("epoch-*.closed"):
            if int(path.stem.removeprefix("epoch-")) < closed_epoch:
                path.unlink(missing_ok=True)

    def peers(self, last_epoch: int = 0) -> tuple[Peer, ...]:
        """Return the processes that registered here, and not in a folder of which this is a copy."""
        is_closed = (self._folder / f"epoch-{last_epoch}.closed").exists()
        peers = []
        for path in self._files().values():
            with contextlib.suppress(OSError, msgspec.DecodeError):
                stored = msgspec.json.decode(path.read_bytes(), type=StoredPeer)
                if stored.run == self._run:
                    has_ended = is_closed or path.with_suffix(".ended").exists()
                    peers.append(Peer(stored.name, stored.slot, stored.beacon, has_ended))
        return tuple(peers)

    def _files(self) -> dict[tuple[int, int], Path]:
        """Return each attempt's file, by slot and attempt."""
        files = {}
        for path in self._folder.glob("*.json"):
            match = re.fullmatch(r"replica-(\d+)\.(\d+)\.json", path.name)
            if match:
                files[int(match[1]), int(match[2])] = path
        return files
