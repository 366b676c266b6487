"""The Lighthouse is TorchFT's quorum server, which forms each new membership."""

import os
import secrets

from torchtitan_monarch import net
from torchtitan_monarch.ft.patches.lighthouse_import import server_class

# A replica that is dead, frozen or excused sends no heartbeats, so only the slow are waited for.
_JOIN_TIMEOUT_MS = 24 * 3600 * 1000
_TICK_MS = 20
ONE_HOST_HEARTBEAT_TIMEOUT_MS = 500
HEARTBEAT_TIMEOUT_MS = 2000


class Lighthouse:
    """The server listens on a free port of `host`. It leaves `min_replica_size` to the replicas."""

    def __init__(self, host: str) -> None:
        os.environ.setdefault("RUST_LOG", "WARN")  # At INFO the server prints every ballot.
        timeout_ms = ONE_HOST_HEARTBEAT_TIMEOUT_MS if host == net.LOOPBACK else HEARTBEAT_TIMEOUT_MS
        self._server = server_class()(
            f"{host}:0",
            min_replicas=1,
            join_timeout_ms=_JOIN_TIMEOUT_MS,
            quorum_tick_ms=_TICK_MS,
            heartbeat_timeout_ms=timeout_ms,
        )
        # The server names this host by its hostname, whatever it is bound to.
        self.url = f"http://{host}:{self._server.address().rpartition(':')[2]}"

    def new_url(self) -> str:
        """Return the URL with a new fragment. A ballot is signed for one URL, and counts under no other."""
        return f"{self.url}#{secrets.token_hex(4)}"

    def close(self) -> None:
        self._server.shutdown()
