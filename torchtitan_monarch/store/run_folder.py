"""A run's identity, and where a live job's files go when its folder is no longer its own.

A path does not identify a run: people copy, move and delete run folders, and start new runs at old paths.
So a run has an id, in `RUN_DIR/identity.json`. Each process of a job calls `hold` once, and passes a path
through `locate` before it writes there. While the folder has the job's id, that changes nothing. Once it has
not, the job's files go to the folder's new place or, if there is none, to a new folder beside it.

This module needs only the standard library, because the log relay uses it.
"""

import contextlib
import dataclasses
import errno
import fcntl
import json
import os
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from torchtitan_monarch import background
from torchtitan_monarch.errors import ConfigError

IDENTITY_FILE = "identity.json"
IDENTITY_FORMAT = 1
LOCK_FILE = "controller.lock"
HOW_TO_GO_ON = "To go on, start it again with --dump_folder"


@dataclass(frozen=True, kw_only=True)
class Identity:
    """The schema of `identity.json`. Each field is a key on disk, and none has a default."""

    format: int
    id: str
    path: str
    inode: int
    """The folder's path and inode at the last start. A move keeps the inode, and a copy keeps neither."""

    ancestors: list[str]
    """The ids of the runs that this run was copied from. It owns their checkpoints in its folder."""

    fallback_part: str | None
    """The run's subfolder of the fallback. None if the run began with no identity: the path decides."""

    def encode(self) -> str:
        return json.dumps(dataclasses.asdict(self), indent=1) + "\n"


def identify(run_dir: Path) -> Identity | None:
    """Return the identity that a job would have here, or None if the folder has none. Nothing is written."""
    stored = _read(run_dir / IDENTITY_FILE)
    if stored is None or not _is_copy(run_dir, stored):
        return stored
    return _new_identity(run_dir, [*stored.ancestors, stored.id])


def original_of(run_dir: Path) -> Path | None:
    """Return the folder that `run_dir` is a copy of, until a job starts here and gives it an identity."""
    stored = _read(run_dir / IDENTITY_FILE)
    return Path(stored.path) if stored is not None and _is_copy(run_dir, stored) else None


def claim(run_dir: Path) -> Identity:
    """Give a new or copied run its identity, and record where a moved one is.

    Under torchrun every replica calls this at once, and all get the same answer.
    """
    run_dir.mkdir(parents=True, exist_ok=True)
    file = run_dir / IDENTITY_FILE
    stored = _read(file)
    if stored is None:
        new = _new_identity(run_dir, [])
        if (run_dir / "events.jsonl").exists():
            new = dataclasses.replace(new, fallback_part=None)
        return _agree_on(file, new)
    identity = _placed_in(run_dir, stored)
    has_new_path_and_inode = identity.path != stored.path and identity.inode != stored.inode
    if _is_copy(run_dir, stored) or has_new_path_and_inode:
        new = _new_identity(run_dir, [*stored.ancestors, stored.id])
        identity = _placed_in(run_dir, _agree_on(run_dir / f".copy-of-{stored.id}.json", new))
    if identity != stored:
        with _draft_of(file, identity) as draft:
            draft.replace(file)
    return identity


def has_controller(run_dir: Path) -> bool:
    """Return whether a controller holds the folder's lock. On storage with no locks, it seems not to."""
    with contextlib.suppress(OSError), (run_dir / LOCK_FILE).open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _new_identity(run_dir: Path, ancestors: list[str]) -> Identity:
    id = secrets.token_hex(4)
    name = os.path.basename(os.path.abspath(run_dir))
    return Identity(
        format=IDENTITY_FORMAT,
        id=id,
        path=os.path.realpath(run_dir),
        inode=run_dir.stat().st_ino,
        ancestors=ancestors,
        fallback_part=f"{name}-{id}",
    )


def _placed_in(run_dir: Path, identity: Identity) -> Identity:
    return dataclasses.replace(identity, path=os.path.realpath(run_dir), inode=run_dir.stat().st_ino)


def _is_copy(run_dir: Path, stored: Identity) -> bool:
    """Return whether the original is still in place. Inodes alone would mislead on another mount."""
    if stored.path == os.path.realpath(run_dir):
        return False

    def fingerprint(folder: Path) -> tuple[int, int]:
        """The result is the same through two mounts of one folder, whose device numbers differ."""
        return folder.stat().st_ino, (folder / IDENTITY_FILE).stat().st_ctime_ns

    try:
        original = Path(stored.path)
        return _id_in(original) == stored.id and fingerprint(original) != fingerprint(run_dir)
    except OSError:
        return False


def _read(file: Path) -> Identity | None:
    try:
        fields = json.loads(file.read_bytes())
        if fields["format"] > IDENTITY_FORMAT:
            raise ConfigError(f"{file} has format {fields['format']}; upgrade torchtitan-monarch.")
        for field in dataclasses.fields(Identity):
            if field.name not in fields:
                raise KeyError(field.name)
        return Identity(**fields)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, TypeError, KeyError) as error:
        raise ConfigError(
            f"{file} is damaged, or is another program's ({error!r}). Restore it from a backup, or move it "
            "away: the next start makes a new one."
        ) from None


def _id_in(run_dir: Path) -> str | None:
    try:
        stored = _read(run_dir / IDENTITY_FILE)
    except ConfigError as error:  # It may be half-way through a copy, so it says nothing either way.
        raise OSError(errno.EIO, str(error)) from None
    return stored.id if stored else None


def _agree_on(file: Path, proposal: Identity) -> Identity:
    """Return the identity of the first process to make the file. A link is atomic, also on NFS."""
    with _draft_of(file, proposal) as draft:
        try:
            os.link(draft, file)
        except FileExistsError:
            return _read(file) or proposal
        except OSError:  # Storage with no links serves only a controller, which holds the folder's lock.
            draft.replace(file)
    return proposal


@contextlib.contextmanager
def _draft_of(file: Path, identity: Identity) -> Iterator[Path]:
    draft = file.with_name(f".{IDENTITY_FILE}.{secrets.token_hex(4)}")
    try:
        with draft.open("x") as output:
            output.write(identity.encode())
            output.flush()
            os.fsync(output.fileno())
        yield draft
    finally:
        draft.unlink(missing_ok=True)


class HeldFolder:
    """One process's view of its job's run folder, which follows the folder if somebody moves it.

    Any thread may call the methods, which use the storage and raise `OSError`. There is no lock, because a
    thread that is stuck on frozen storage would hold it. Threads that race come to the same answer.
    """

    def __init__(self, path: Path, identity: Identity, job: str) -> None:
        self.path = path
        self.identity = identity
        self.job = job
        self._descriptor: int | None = None
        """The folder, open since it was first seen. The descriptor follows the folder when that is moved."""

        self._device: int | None = None
        self._refuge: Path | None = None
        self._last_place = path

    def look(self) -> None:
        """Take note of the folder, which can be followed only once it has been seen."""
        with contextlib.suppress(OSError):
            if _id_in(self.path) == self.identity.id:
                self._remember()

    def find(self) -> Path:
        """Return where the job's files go now."""
        self._last_place = self._find()
        return self._last_place

    def explain(self, place: Path) -> str:
        """Return what a user is told once `find` has given another place."""
        if place != self._refuge:
            what = f"The run folder {self.path} was moved to {place}, so the job saves there and ends."
        else:
            what = (
                f"The run folder {self.path} was deleted, or holds another run now, so the job saves in "
                f"{place} and ends."
            )
        return f"{what} {HOW_TO_GO_ON} {place}"

    def _find(self) -> Path:
        if self._refuge is not None:
            return self._refuge
        id_here = _id_in(self.path)
        if id_here == self.identity.id and not self._is_replaced():
            self._remember()
            return self.path
        if (moved := self._moved_to()) is not None:
            return moved
        nearest = next(folder for folder in (self.path, *self.path.parents) if folder.exists())
        if id_here is None and nearest.stat().st_dev != self._device and not self._is_deleted():
            raise OSError(errno.ENOENT, f"the storage of {self.path} is not mounted")
        return self._make_refuge(nearest)

    def _remember(self) -> None:
        if self._descriptor is None:
            self._descriptor = os.open(self.path, os.O_RDONLY)
        self._device = self.path.stat().st_dev

    def _is_deleted(self) -> bool:
        """Tell a deletion from an outage, where the path is a link to another file system."""
        return self._descriptor is not None and os.fstat(self._descriptor).st_nlink == 0

    def _is_replaced(self) -> bool:
        """Return whether a copy, such as a backup, has taken the folder's place."""
        if self._descriptor is None:
            return False
        try:
            held = os.fstat(self._descriptor)
        except OSError:  # A file server's failover can void the descriptor.
            self._descriptor = None
            return False
        now = self.path.stat()
        if os.path.samestat(held, now) or held.st_dev != now.st_dev:
            return False
        return held.st_nlink == 0 or self._moved_to() is not None

    def _moved_to(self) -> Path | None:
        """Return the folder's new place. This host's kernel knows that, unless another host has moved it."""
        if self._descriptor is None:
            return None
        with contextlib.suppress(OSError):
            held = os.fstat(self._descriptor)
            named = Path(os.readlink(f"/proc/self/fd/{self._descriptor}"))
            for place in (self._last_place, named, *self.path.parent.glob("*")):
                with contextlib.suppress(OSError):
                    if os.path.samestat(held, place.stat()) and _id_in(place) == self.identity.id:
                        return place
        return None

    def _make_refuge(self, nearest: Path) -> Path:
        """Make a new folder on the run folder's file system. Every process of the job picks the same name."""
        is_mount_point = nearest == self.path and self.path.parent.stat().st_dev != nearest.stat().st_dev
        parent = self.path if is_mount_point else self.path.parent
        refuge = parent / f"{self.path.name}.saved-{self.job}"
        refuge.mkdir(parents=True, exist_ok=True)
        _agree_on(refuge / IDENTITY_FILE, _placed_in(refuge, self.identity))
        self._refuge = refuge
        return refuge


_held: dict[Path, HeldFolder] = {}


def hold(run_dir: Path, identity: Identity, job: str) -> HeldFolder:
    """From now on this process writes under `run_dir` only while the folder has that identity."""
    path = Path(os.path.abspath(run_dir))
    held = _held[path] = HeldFolder(path, identity, job)
    background.start("run folder", held.look)
    return held


def release(run_dir: Path) -> None:
    """Undo `hold`."""
    _held.pop(Path(os.path.abspath(run_dir)), None)


def holder_of(path: Path) -> HeldFolder | None:
    """Return the held run folder that contains the path, if any. This makes no storage call."""
    absolute = Path(os.path.abspath(path))
    return next((_held[folder] for folder in (absolute, *absolute.parents) if folder in _held), None)


def locate(path: Path) -> Path:
    """Return where a file or folder of a held run is now. Any other path is returned as it is."""
    held = holder_of(path)
    if held is None or (place := held.find()) == held.path:
        return path
    absolute = Path(os.path.abspath(path))
    return absolute if absolute.is_relative_to(place) else place / absolute.relative_to(held.path)


def describe_hold(path: Path) -> str:
    """Return the text for `take_over_hold`, in another process that writes to that path."""
    held = holder_of(path)
    return json.dumps(held and [str(held.path), dataclasses.asdict(held.identity), held.job])


def take_over_hold(description: str) -> None:
    """Hold the folder that another process holds, given that process's `describe_hold`."""
    if fields := json.loads(description):
        path, identity, job = fields
        hold(Path(path), Identity(**identity), job)
