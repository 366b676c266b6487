"""Makes it safe to add a variable to `os.environ` while native threads read the environment.

Why: glibc before 2.41 frees the list of variables as it adds one, which crashes a thread that is in `getenv`.
Monarch's threads run before a rank learns its mask and its rank, and before TorchTitan sets its variables.

Remove when the oldest supported glibc is 2.41.
"""

import ctypes
import itertools
import os
import threading

_libc = ctypes.PyDLL(None)
_libc.getenv.restype = ctypes.c_char_p
_environ = ctypes.POINTER(ctypes.c_void_p).in_dll(_libc, "environ")
_replace = os.putenv
_lock = threading.RLock()
_never_freed: list[object] = []


def allow_additions_beside_threads() -> None:
    """Call this before any thread starts."""
    os.putenv = _put  # type: ignore[assignment]


def _put(name: str | bytes, value: str | bytes) -> None:
    """Publish a longer list that has the name, if it is new. glibc then only swaps one pointer in it."""
    key = os.fsencode(name)
    with _lock:
        is_valid = key and not {*b"=\0"} & {*key} and b"\0" not in os.fsencode(value)
        if is_valid and _environ and _libc.getenv(key) is None:
            entry = ctypes.create_string_buffer(key + b"=" + os.fsencode(value))
            old = list(itertools.takewhile(bool, map(_environ.__getitem__, itertools.count())))
            longer = (ctypes.c_void_p * (len(old) + 2))(*old, ctypes.addressof(entry))
            _never_freed.extend([entry, longer])
            ctypes.c_void_p.from_buffer(_environ).value = ctypes.addressof(longer)
        _replace(name, value)
