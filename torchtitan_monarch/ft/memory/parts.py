"""What a rank and a copy store both handle: files of shared memory, the parts in them, and their errors."""

import ctypes
import fcntl
import mmap
import os
import threading
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from torchtitan_monarch.ft.protocol.memory import CopyName, RankCopy
from torchtitan_monarch.ft.state.memory_limits import COPY_FILE_PREFIX

_HUGE_PAGE_BYTES = 2 << 20
_MADV_COLLAPSE = 25
_MAP_FIXED = 0x10
_NUM_THREADS = 4

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)


class CopyStoreError(ConnectionError):
    """A copy store is gone, does not answer, or has refused. Training can always go on."""


class NoRoomError(CopyStoreError):
    """The host has too little memory. The message is for the user, and has the figures and the fix."""


no_forks = threading.RLock()
"""While a thread holds this lock, no other thread forks."""

_files: "weakref.WeakSet[MemoryFile]" = weakref.WeakSet()


class MemoryFile:
    """This is a file that has no path, so its memory is freed when its last user ends, however that happens.

    A forked process, such as a loader's worker, inherits neither the descriptor nor a mapping. The file
    closes when the object is dropped. It can grow and never shrinks, so every mapping stays valid.
    """

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._close = weakref.finalize(self, os.close, fd)
        self._close.atexit = False
        _files.add(self)

    @classmethod
    def create(cls, job: str) -> "MemoryFile":
        with no_forks:
            file = cls(os.memfd_create(COPY_FILE_PREFIX + job, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING))
        fcntl.fcntl(file.fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
        return file

    def allocate(self, start: int, num_bytes: int) -> None:
        """Grow the file from its end at `start`, and take the new pages now: huge ones, from Linux 6.1 on.

        With those a GPU's driver pins a buffer in half the time, and a killed rank's exit takes a tenth.
        """
        end = start + num_bytes
        pages = range(start + -start % _HUGE_PAGE_BYTES, end - _HUGE_PAGE_BYTES + 1, _HUGE_PAGE_BYTES)
        if pages:
            os.ftruncate(self.fd, max(end, os.fstat(self.fd).st_size))
            memory = self.map(end)
            address = ctypes.addressof(ctypes.c_ubyte.from_buffer(memory))

            def make_huge(offsets: range) -> None:
                for offset in offsets:
                    # The kernel needs one small page to begin with, and would copy any others.
                    os.pwrite(self.fd, b"\0", offset)
                    _libc.madvise(address + offset, _HUGE_PAGE_BYTES, _MADV_COLLAPSE)

            with ThreadPoolExecutor(_NUM_THREADS, "allocate") as pool:
                list(pool.map(make_huge, (pages[first::_NUM_THREADS] for first in range(_NUM_THREADS))))
        os.posix_fallocate(self.fd, start, num_bytes)

    def map(self, num_bytes: int) -> memoryview:
        """Map the file's first bytes, for as long as any view of them lives.

        Python's own `mmap` would keep a descriptor, which a fork inherits, and may not align huge pages.
        """
        room_bytes = num_bytes + _HUGE_PAGE_BYTES
        with no_forks:
            address = room = _libc.mmap(None, room_bytes, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
            if room != -1:
                protection = mmap.PROT_READ | mmap.PROT_WRITE
                aligned = room + -room % _HUGE_PAGE_BYTES
                address = _libc.mmap(aligned, num_bytes, protection, mmap.MAP_SHARED | _MAP_FIXED, self.fd, 0)
            if address == -1:
                raise CopyStoreError(f"its memory cannot be mapped: {os.strerror(ctypes.get_errno())}")
            _libc.madvise(room, room_bytes, mmap.MADV_DONTFORK)
        _libc.madvise(address, num_bytes, mmap.MADV_DONTDUMP)
        array = (ctypes.c_ubyte * num_bytes).from_address(address)
        weakref.finalize(array, _unmap, os.getpid(), room, room_bytes).atexit = False
        return memoryview(array).cast("B")


def _unmap(owner: int, address: int, num_bytes: int) -> None:
    if os.getpid() == owner:  # A fork may have something else at that address.
        _libc.munmap(address, num_bytes)


def _close_in_child() -> None:
    for file in list(_files):
        file._close()
    no_forks.release()


os.register_at_fork(before=no_forks.acquire, after_in_parent=no_forks.release, after_in_child=_close_in_child)


class PartInfo(NamedTuple):
    """A reader needs this to fetch a part from another host."""

    description: bytes
    num_bytes: int


class HeldPart(NamedTuple):
    """This is a sealed part on this host. Nothing has compared it with its digest yet."""

    part: RankCopy
    description: bytes
    file: MemoryFile
    num_bytes: int

    @property
    def memory(self) -> memoryview:
        """Return a new mapping of the part."""
        return self.file.map(self.num_bytes)


def buffer_to_overwrite(held: Sequence[RankCopy | None], rank: int, keep: CopyName | None) -> int:
    """Choose the buffer for a rank's next part: an empty one, or else the oldest that is not of `keep`."""

    def worth(part: RankCopy | None) -> tuple[object, ...]:
        if part is None:
            return (False, False)
        is_kept = keep is not None and part.name.commit_index == keep.commit_index
        return (is_kept, True, part.name.commit_index, part.rank == rank, part.name == keep)

    return min(range(len(held)), key=lambda index: worth(held[index]))
