"""Chooses the address to listen on, and listens only there."""

import errno
import functools
import logging
import os
import socket
import time
from urllib.parse import urlsplit

import psutil

from torchtitan_monarch.errors import ConfigError

logger = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"

_LISTENER_IS_CLOSED = (errno.EBADF, errno.EINVAL, errno.ENOTSOCK)
_ACCEPT_PAUSE_SECONDS = 0.02
_WARNING_SECONDS = 60


def _interfaces() -> dict[str, list[str]]:
    return {
        name: [entry.address for entry in entries if entry.family == socket.AF_INET]
        for name, entries in psutil.net_if_addrs().items()
    }


def interface_address(interface: str) -> str:
    """Return the IPv4 address of a network interface of this host."""
    interfaces = _interfaces()
    if not interfaces.get(interface):
        names = ", ".join(sorted(name for name, addresses in interfaces.items() if addresses))
        raise ConfigError(
            f"fault_tolerance.interface is {interface!r}, which has no IPv4 address on "
            f"{socket.gethostname()}; use one of {names}."
        )
    return interfaces[interface][0]


def _interface_of(address: str) -> str | None:
    return next((name for name, addresses in _interfaces().items() if address in addresses), None)


def address_towards(peer: str) -> str:
    """Return the local address that traffic to `peer`, a host or a URL, leaves from. Nothing is sent."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((urlsplit(peer).hostname or peer, 1))
        return probe.getsockname()[0]


def choose_address(interface: str | None, peer: str) -> str:
    """Return the address on which to meet other replicas, and tell Gloo and NCCL to use its interface too.

    The hostname is never used, because it often resolves to a management network.
    """
    if interface:
        address = interface_address(interface)
    else:
        address = address_towards(peer)
        interface = _interface_of(address)
    if interface:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
    return address


def listen(address: str) -> socket.socket:
    """Return a socket that listens on a free port of `address`."""
    return socket.create_server((address, 0), backlog=1024)


def reserve_port(address: str) -> socket.socket:
    """Return a socket that holds a free port of `address`, for a server in another process to listen on.

    While it is open, Linux gives that port to nobody who asks for any free one. It takes no connections.
    The server must set `SO_REUSEADDR`, as those of Python and Rust do.
    """
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((address, 0))
    return holder


def accept(listener: socket.socket) -> socket.socket | None:
    """Return the next connection, or None if the listener's timeout or a passing error came first.

    Only a closed listener raises `OSError`. After an error such as "too many open files" the connection
    stays in the kernel's queue, and a later call gets it.
    """
    try:
        return listener.accept()[0]
    except (BlockingIOError, TimeoutError, ConnectionAbortedError):
        return None
    except OSError as error:
        if error.errno in _LISTENER_IS_CLOSED:
            raise
        warn_now_and_then(f"A connection has to wait: {error}")
        time.sleep(_ACCEPT_PAUSE_SECONDS)  # The listener is still readable, so its caller would spin.
        return None


def warn_now_and_then(message: str) -> None:
    """Log a warning, but the same message at most about once a minute."""
    _warn_once(message, int(time.monotonic() / _WARNING_SECONDS))


@functools.lru_cache(maxsize=16)
def _warn_once(message: str, period: int) -> None:
    logger.warning("%s", message)


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host, int(port)
