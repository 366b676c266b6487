"""Reads how much host memory this process may still take: the host's, and that of each cgroup around it.

A pod or a SLURM job is killed at its cgroup's limit, however much the host has free. No torch is imported.
"""

import contextlib
import functools
import os
from pathlib import Path
from typing import NamedTuple

PROC = Path("/proc")
COPY_FILE_PREFIX = "torchtitan-monarch-copy-"
"""With the job's id, this is the name of a memory copy's file in `/proc/PID/fd` and `/proc/PID/maps`."""


class MemoryLimit(NamedTuple):
    """This is one bound on the process's memory."""

    name: str
    """For messages: "the host", or "the cgroup" and its path."""

    total_bytes: int
    free_bytes: int
    """Cached files and their inodes count as free, since the kernel can drop them. Shared memory does not."""

    shared_bytes: int


class _CgroupFiles(NamedTuple):
    limits: tuple[str, ...]
    usage: str
    stat_prefix: str


_V1 = _CgroupFiles(("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_")
_V2 = _CgroupFiles(("memory.max", "memory.high"), "memory.current", "")


def memory_limits(proc: Path = PROC) -> list[MemoryLimit]:
    """Return the host's memory first, and then each cgroup's that has a lower limit."""
    info = _read_table(proc / "meminfo")
    kibibytes = (info["MemTotal"], info["MemAvailable"], info.get("Shmem", 0))
    host = MemoryLimit("the host", *(each << 10 for each in kibibytes))
    limits = [host]
    for name, folder, files in _cgroups(proc):
        with contextlib.suppress(OSError, ValueError):  # The root has no such files.
            limit = _read_cgroup(name, folder, files, host.total_bytes)
            if limit is not None:
                limits.append(limit)
    return limits


def bytes_in_memory_copies() -> int:
    """Return the memory that this user's copy stores hold on this host."""
    sizes = {}
    for folder in PROC.glob("[0-9]*/fd"):
        with contextlib.suppress(OSError):
            for file in folder.iterdir():
                with contextlib.suppress(OSError):
                    if os.readlink(file).startswith(f"/memfd:{COPY_FILE_PREFIX}"):
                        status = file.stat()
                        sizes[status.st_ino] = status.st_size
    return sum(sizes.values())


def _read_cgroup(name: str, folder: Path, files: _CgroupFiles, host_bytes: int) -> MemoryLimit | None:
    texts = [(folder / file).read_text().strip() for file in files.limits if (folder / file).exists()]
    total = min([host_bytes, *(int(text) for text in texts if text != "max")])
    if total == host_bytes and files is _V2:
        return None
    stat = _read_table(folder / "memory.stat")
    # In version 1 this also has the limits of the parents that a container cannot see.
    total = min(total, stat.get("hierarchical_memory_limit", total))
    if total == host_bytes:
        return None
    prefix = files.stat_prefix
    cached = sum(stat.get(prefix + key, 0) for key in ("inactive_file", "active_file", "slab_reclaimable"))
    used = int((folder / files.usage).read_text()) - cached
    return MemoryLimit(f"the cgroup {name}", total, max(0, total - used), stat.get(f"{prefix}shmem", 0))


@functools.cache
def _cgroups(proc: Path) -> list[tuple[str, Path, _CgroupFiles]]:
    """Return the name and the folder of this process's memory cgroup, and of each parent that is mounted."""
    try:
        memberships = (proc / "self/cgroup").read_text().splitlines()
        mounts = (proc / "self/mountinfo").read_text(errors="surrogateescape").splitlines()
    except OSError:
        return []
    paths = {}
    for line in memberships:
        _, controllers, path = line.split(":", 2)
        if not controllers:
            paths[_V2] = Path(path)
        elif "memory" in controllers.split(","):
            paths[_V1] = Path(path)
    files = _V1 if _V1 in paths else _V2
    for line in mounts:
        where, _, what = line.partition(" - ")
        if files in paths and _is_mount_of(files, what.split()):
            root, mount_point = map(Path, where.split()[3:5])
            # A container may have its own cgroup mounted under another name than the one that it is told.
            own = paths[files].relative_to(root) if paths[files].is_relative_to(root) else Path()
            return [(str(root / each), mount_point / each, files) for each in (own, *own.parents)]
    return []


def _is_mount_of(files: _CgroupFiles, words: list[str]) -> bool:
    if files is _V2:
        return words[:1] == ["cgroup2"]
    return words[:1] == ["cgroup"] and "memory" in words[-1].split(",")


def _read_table(path: Path) -> dict[str, int]:
    rows = (line.split() for line in path.read_text().splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows if len(row) > 1}
