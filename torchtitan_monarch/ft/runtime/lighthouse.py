"""TorchFT's quorum server."""

import os
import signal
from typing import Any

from torchtitan_monarch import net
from torchtitan_monarch.adapters.titan.shims import private
from torchtitan_monarch.errors import EXIT_COMPLETED, ConfigError

# Heartbeats remove the dead and the watchdog removes the hung, so the slow are waited for.
_JOIN_TIMEOUT_MS = 24 * 3600 * 1000
_TICK_MS = 20
ONE_HOST_HEARTBEAT_TIMEOUT_MS = 500
HEARTBEAT_TIMEOUT_MS = 2000


def start(bind: str) -> tuple[Any, str]:
    """The server and its URL. The replicas enforce `min_replica_size`, so they can say what is missing."""
    os.environ.setdefault("RUST_LOG", "WARN")  # At INFO it prints every ballot.
    host, _ = net.split_address(bind)
    timeout_ms = ONE_HOST_HEARTBEAT_TIMEOUT_MS if host == net.LOOPBACK else HEARTBEAT_TIMEOUT_MS
    server = private.lighthouse_server_class()(
        bind,
        min_replicas=1,
        join_timeout_ms=_JOIN_TIMEOUT_MS,
        quorum_tick_ms=_TICK_MS,
        heartbeat_timeout_ms=timeout_ms,
    )
    url = server.address()  # It names this host by its hostname, whatever it is bound to.
    return server, url if host in ("0.0.0.0", "[::]") else f"http://{host}:{url.rpartition(':')[2]}"


def serve(bind: str) -> int:
    """Serve replicas that run under torchrun, until interrupted."""
    signals = {signal.SIGINT, signal.SIGTERM}
    signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    try:
        server, url = start(bind)
    except (RuntimeError, ValueError) as error:
        raise ConfigError(
            f"Cannot listen on {bind!r} ({error}); pass --bind HOST:PORT with a free port."
        ) from error
    print(f"export TORCHFT_LIGHTHOUSE={url}", flush=True)
    signal.sigwait(signals)
    server.shutdown()
    return EXIT_COMPLETED
