"""TorchFT's quorum server."""

import importlib.machinery
import importlib.util
import os
import secrets
import sys
from typing import Any

from torchtitan_monarch import net

# A replica that is dead, frozen or excused sends no heartbeats, so only the slow are waited for.
_JOIN_TIMEOUT_MS = 24 * 3600 * 1000
_TICK_MS = 20
ONE_HOST_HEARTBEAT_TIMEOUT_MS = 500
HEARTBEAT_TIMEOUT_MS = 2000


class Lighthouse:
    """Listens on a free port of `host`. It leaves `min_replica_size` to the replicas."""

    def __init__(self, host: str) -> None:
        os.environ.setdefault("RUST_LOG", "WARN")  # At INFO it prints every ballot.
        self._server = server_class()(
            f"{host}:0",
            min_replicas=1,
            join_timeout_ms=_JOIN_TIMEOUT_MS,
            quorum_tick_ms=_TICK_MS,
            heartbeat_timeout_ms=ONE_HOST_HEARTBEAT_TIMEOUT_MS
            if host == net.LOOPBACK
            else HEARTBEAT_TIMEOUT_MS,
        )
        # It names this host by its hostname, whatever it is bound to.
        self.url = f"http://{host}:{self._server.address().rpartition(':')[2]}"

    def new_url(self) -> str:
        """Return its URL with a new fragment. A ballot is signed for one URL, and counts under no other."""
        return f"{self.url}#{secrets.token_hex(4)}"

    def close(self) -> None:
        self._server.shutdown()


def server_class() -> Any:
    """`torchft.coordination.LighthouseServer` without importing `torchft`, which imports torch.

    That would add seconds to each restart of the Lighthouse, during which no sync can start.
    """
    name = "torchft._torchft"
    if name not in sys.modules:
        package = importlib.util.find_spec("torchft")
        assert package is not None
        spec = importlib.machinery.PathFinder.find_spec(name, package.submodule_search_locations)
        assert spec is not None and spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name].LighthouseServer
