"""A replica's membership of TorchFT's Lighthouse: heartbeats, and asking for a quorum.

This uses `torchft.coordination`, the layer beneath `torchft.Manager`. The `Manager` hides who is
in a quorum, chooses donors by step number alone, listens on every interface, and cannot be
interrupted while it connects a group.
"""

import functools
import logging
import secrets
import time
from datetime import timedelta
from typing import Any

from torchft.coordination import LighthouseClient, ManagerServer

from torchtitan_monarch.ft.protocol.verdict import Ballot
from torchtitan_monarch.ft.runtime.threads import in_background, result_unless
from torchtitan_monarch.supervision import Member, Supervisor

logger = logging.getLogger(__name__)

_HEARTBEAT_INTERVAL = timedelta(milliseconds=100)
_CONNECT_TIMEOUT = timedelta(seconds=2)
_RECONNECT_SECONDS = 0.05
# A request that timed out still counts towards the next quorum, which would then wait for us in vain.
_QUORUM_TIMEOUT = timedelta(days=20)


class QuorumClient:
    """Rank 0's. Once it has joined, the other replicas wait for this one at each sync."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._heartbeats: Any = None
        self._client: Any = None
        self._id = ""
        self._lighthouse: str | None = None
        self.joined_at = 0.0

    def join(self, member: Member) -> None:
        """Start heartbeats, which need no GIL, to the current Lighthouse. Waits for one to be up."""
        while self._client is None or self._lighthouse != self._supervisor.view().lighthouse:
            self.leave()
            self._lighthouse = self._supervisor.view().lighthouse
            if self._lighthouse is None or not self._connect(self._lighthouse, member):
                time.sleep(_RECONNECT_SECONDS)

    def leave(self) -> None:
        if self._heartbeats is not None:
            self._heartbeats.shutdown()
        self._heartbeats = self._client = None

    def ask(self, ballot: Ballot) -> list[Ballot] | None:
        """Every member's ballot, or None if the Lighthouse was lost. Call `join` first."""
        request = functools.partial(
            self._client.quorum, self._id, _QUORUM_TIMEOUT, step=ballot.index, data=ballot.to_json()
        )
        try:
            quorum = result_unless(in_background("quorum", request), self._is_replaced)
        except (RuntimeError, TimeoutError) as error:
            logger.warning("Lost the Lighthouse at %s: %s", self._lighthouse, error)
            self.leave()
            return None
        return [Ballot.from_json(member.data) for member in quorum.participants if member.data]

    def _is_replaced(self) -> str | None:
        return "it was replaced" if self._supervisor.view().lighthouse != self._lighthouse else None

    def _connect(self, lighthouse: str, member: Member) -> bool:
        host = self._supervisor.host
        self._id = f"replica{member.slot}.{member.attempt}:{secrets.token_hex(4)}"

        def connect() -> tuple[Any, Any]:
            heartbeats = ManagerServer(
                replica_id=self._id,
                lighthouse_addr=lighthouse,
                hostname=host,
                bind=f"{host}:0",
                store_addr="",
                world_size=1,
                heartbeat_interval=_HEARTBEAT_INTERVAL,
                connect_timeout=_CONNECT_TIMEOUT,
                quorum_retries=0,
            )
            return heartbeats, LighthouseClient(lighthouse, _CONNECT_TIMEOUT)

        try:
            self._heartbeats, self._client = result_unless(in_background("join", connect), self._is_replaced)
        except (RuntimeError, TimeoutError) as error:
            logger.warning("Waiting for the Lighthouse at %s: %s", lighthouse, error)
            return False
        self.joined_at = time.monotonic()
        return True
