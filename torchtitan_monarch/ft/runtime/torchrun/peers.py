"""How the processes of a job under torchrun are found in the run folder, and told alive from dead."""

import contextlib
import itertools
import os
import re
import secrets
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from torchtitan_monarch import background, net
from torchtitan_monarch.ft.runtime.link.wire import Peer

_PROBE_SECONDS = 2.0
_ATTEMPTS_KEPT = 3


class Sighting(NamedTuple):
    state: Literal["alive", "dead", "unreachable"]
    roster: str = ""
    """The one that it is connected to, if it could say."""


def light_beacon(host: str, name: str, roster: Callable[[], str | None]) -> str:
    """A port that is open for exactly as long as this process lives, also while it is paused."""
    listener = net.listen(host)
    os.register_at_fork(after_in_child=listener.close)

    def answer() -> None:
        for connection in net.connections(listener):
            with contextlib.suppress(OSError), connection:
                connection.sendall(f"{name} {roster() or ''}".encode())

    background.keep_running("beacon", answer)
    return f"{host}:{listener.getsockname()[1]}"


def look_for(peer: Peer) -> Sighting:
    try:
        connection = socket.create_connection(net.split_address(peer.beacon), _PROBE_SECONDS)
    except OSError as error:
        return Sighting("dead" if isinstance(error, ConnectionRefusedError) else "unreachable")
    with connection:
        try:
            name, _, roster = connection.recv(256).decode(errors="replace").partition(" ")
        except OSError as error:
            return Sighting("alive" if isinstance(error, TimeoutError) else "dead")
    return Sighting("alive", roster) if name == peer.name else Sighting("dead")


class Register:
    """A file for each attempt at each slot."""

    def __init__(self, run_dir: str) -> None:
        self._folder = Path(run_dir, "replicas")
        self._folder.mkdir(parents=True, exist_ok=True)

    def token(self) -> str:
        """The first replica to come makes it."""
        with contextlib.suppress(FileExistsError):
            self._create("token", secrets.token_hex(32).encode())
        return (self._folder / "token").read_text()

    def sign(self, peer: Peer) -> int:
        """Returns the number of this attempt."""
        earlier = [attempt for slot, attempt in self._files() if slot == peer.slot]
        for attempt in itertools.count(max(earlier, default=-1) + 1):
            with contextlib.suppress(FileExistsError):
                self._create(f"replica-{peer.slot}.{attempt}.json", msgspec.json.encode(peer))
                break
        for old in sorted(earlier)[:-_ATTEMPTS_KEPT]:
            (self._folder / f"replica-{peer.slot}.{old}.json").unlink(missing_ok=True)
        return attempt

    def peers(self) -> tuple[Peer, ...]:
        peers = []
        for path in self._files().values():
            with contextlib.suppress(OSError, msgspec.DecodeError):
                peers.append(msgspec.json.decode(path.read_bytes(), type=Peer))
        return tuple(peers)

    def _files(self) -> dict[tuple[int, int], Path]:
        matches = {
            re.fullmatch(r"replica-(\d+)\.(\d+)\.json", p.name): p for p in self._folder.glob("*.json")
        }
        return {(int(match[1]), int(match[2])): path for match, path in matches.items() if match}

    def _create(self, name: str, contents: bytes) -> None:
        """Whole or not at all, and never over another's. A link is atomic, also on NFS."""
        draft = self._folder / f".{name}.{secrets.token_hex(4)}"
        try:
            draft.touch(mode=0o600)
            draft.write_bytes(contents)
            os.link(draft, self._folder / name)
        finally:
            draft.unlink(missing_ok=True)
