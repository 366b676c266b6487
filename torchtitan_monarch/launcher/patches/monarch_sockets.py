"""Keeps the other users of a machine off Monarch's abstract Unix sockets, which have no permissions."""

import ctypes
import errno
import mmap
import os
import socket
import struct
import sys
import traceback
from pathlib import Path

from torchtitan_monarch.access.gate import RefusalLog
from torchtitan_monarch.errors import ConfigError

_ACCEPT = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int, use_errno=True
)
_CREDENTIALS = struct.Struct("iII")


def admit_only_this_user() -> None:
    """Make Monarch's Unix listeners in this process hang up on other users. Call it before any is opened.

    Why: a worker or a client opens an abstract socket for its processes, and another for each spawn. No
    setting changes that, and Monarch does not ask who calls. So this points the library's imported `accept4`
    at a function that asks the kernel.

    Remove when Monarch checks its callers.
    """
    import monarch._rust_bindings

    libc = ctypes.CDLL(None, use_errno=True)
    library = os.path.realpath(monarch._rust_bindings.__file__)
    slots = _find_pointers(library, _address_of(libc.accept4))
    if not slots:
        raise ConfigError(
            f"Cannot keep other users off the sockets of the Monarch in {library}; "
            "install the torchmonarch wheel from PyPI."
        )
    for slot in slots:
        page = ctypes.c_void_p(slot - slot % mmap.PAGESIZE)
        if libc.mprotect(page, mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_WRITE):
            raise OSError(ctypes.get_errno(), "cannot guard Monarch's sockets")
        ctypes.c_void_p.from_address(slot).value = _address_of(_accept_this_user)
        libc.mprotect(page, mmap.PAGESIZE, mmap.PROT_READ)


def _address_of(function: object) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


def _find_pointers(library: str, target: int) -> list[int]:
    """Return where the library's table of imports holds `target`. The loader leaves that table read-only."""
    pointer = struct.pack("P", target)
    found = []
    for line in Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines():
        span, permissions, offset, *_, path = line.split(maxsplit=5)
        # The mapping at offset 0 has the constants, which are large and hold no pointers.
        if path == library and permissions == "r--p" and int(offset, 16):
            start, end = (int(address, 16) for address in span.split("-"))
            memory = ctypes.string_at(start, end - start)
            index = memory.find(pointer)
            while index >= 0:
                found.append(start + index)
                index = memory.find(pointer, index + len(pointer))
    return found


_accept = _ACCEPT(("accept4", ctypes.CDLL(None)))
_refusals = RefusalLog("Monarch", lambda message: print(message, file=sys.stderr, flush=True))


@_ACCEPT
def _accept_this_user(listener: int, address: int | None, length: int | None, flags: int) -> int:
    """Stand in for `accept4`. To Monarch, a refused caller looks like a caller that gave up."""
    descriptor = _accept(listener, address, length, flags)
    if descriptor < 0:
        return descriptor
    try:
        user = _user_at_other_end(descriptor)
        if user in (None, 0, os.geteuid()):
            return descriptor
        _refusals.add(f"a connection from user {user}", "it is not the job's user")
    except Exception:  # It must not escape, because ctypes would then return any number.
        traceback.print_exc()
    os.close(descriptor)
    ctypes.set_errno(errno.ECONNABORTED)
    return -1


def _user_at_other_end(descriptor: int) -> int | None:
    """Return the caller's user id, or None if this is no Unix socket."""
    sock = socket.socket(fileno=descriptor)
    try:
        if sock.family != socket.AF_UNIX:
            return None
        credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        return _CREDENTIALS.unpack(credentials)[1]
    finally:
        sock.detach()
