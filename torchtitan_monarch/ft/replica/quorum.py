"""A replica's dealings with TorchFT's Lighthouse: heartbeats, and asking for a quorum.

This uses `torchft.coordination`, the layer beneath `torchft.Manager`. The `Manager` hides who is
in a quorum, chooses donors by step number alone, listens on every interface, cannot be interrupted
while it connects a group, and goes on sending heartbeats for a process that hangs.

The Lighthouse serves anyone, so each ballot is signed for its URL and its sender's id. A stranger can then
only repeat a ballot where it was cast, which the protocol takes for one that came late.
"""

import base64
import hmac
import logging
import secrets
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import msgspec
from torchft.coordination import LighthouseClient

from torchtitan_monarch import background
from torchtitan_monarch.access.gate import REPORT_SECONDS, RefusalLog
from torchtitan_monarch.access.handshake import sign
from torchtitan_monarch.ft.protocol.messages import VERSION, Ballot

logger = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 0.1
_CALL_TIMEOUT = timedelta(seconds=2)
# A request that timed out still counts towards the next quorum, which would then wait for us in vain.
_QUORUM_TIMEOUT = timedelta(days=20)
_KEY = f"ballot{VERSION}"
_BALLOTS = msgspec.msgpack.Decoder(Ballot)


class LighthouseSession:
    """Rank 0's. Until `leave`, that Lighthouse keeps each quorum waiting for this replica."""

    def __init__(self, url: str, secret: str, on_heartbeat: Callable[[bool], None]) -> None:
        self._url = url
        self._secret = secret
        self._refusals = RefusalLog(f"A replica at the Lighthouse {url}")
        self._on_heartbeat = on_heartbeat
        self._id = f"replica:{secrets.token_hex(8)}"
        self._client: LighthouseClient | None = None
        self._changed = threading.Condition()
        self._has_left = False
        self._warned_at = float("-inf")
        background.start_vital("heartbeat", self._keep_beating)

    def leave(self) -> None:
        with self._changed:
            self._has_left = True
            self._changed.notify_all()

    def ask(self, ballot: Ballot) -> tuple[Ballot, ...] | None:
        """Every member's ballot, or None if the request failed."""
        with self._changed:
            self._changed.wait_for(lambda: self._has_left or self._client is not None)
            if self._has_left or (client := self._client) is None:
                return None
        text = base64.b64encode(msgspec.msgpack.encode(ballot)).decode()
        data = {_KEY: text, "signature": self._sign(self._id, text)}
        try:
            quorum = client.quorum(self._id, _QUORUM_TIMEOUT, step=ballot.parent.index, data=data)
        except (RuntimeError, TimeoutError) as error:
            if time.monotonic() - self._warned_at > REPORT_SECONDS:  # A stranger can fail every answer.
                self._warned_at = time.monotonic()
                logger.warning("Lost the Lighthouse at %s: %s", self._url, error)
            return None
        ballots = (self._ballot_of(member) for member in quorum.participants)
        return tuple(ballot for ballot in ballots if ballot is not None)

    def _ballot_of(self, member: Any) -> Ballot | None:
        """None for a stranger, whose data may be any JSON."""
        match member.data:
            case {"signature": str(signature), **rest} if isinstance(text := rest.get(_KEY), str):
                if signature.isascii() and hmac.compare_digest(
                    signature, self._sign(member.replica_id, text)
                ):
                    return _BALLOTS.decode(base64.b64decode(text))
        self._refusals.add("a ballot", "it is not signed with this job's secret")
        return None

    def _sign(self, sender: str, text: str) -> str:
        return sign(self._secret, "ballot", self._url, sender, text).hex()

    def _keep_beating(self) -> None:
        was_answered = True
        while not self._has_left:
            client = self._client
            try:
                client = client or LighthouseClient(self._url.partition("#")[0], _CALL_TIMEOUT)
                client.heartbeat(self._id, _CALL_TIMEOUT)
            except (RuntimeError, TimeoutError):
                client = None
            if was_answered != (client is not None) and not self._has_left:
                self._on_heartbeat(was_answered := client is not None)
            with self._changed:
                self._client = client
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._has_left, _HEARTBEAT_SECONDS)
