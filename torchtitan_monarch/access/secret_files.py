"""Makes and reads the files that hold secrets.

A job has a secret of its own. A daemon or a `lighthouse` command outlives jobs, so it uses the user's
secret, which is made at first use in the user's config folder.
"""

import contextlib
import os
import secrets
import tempfile
from pathlib import Path

from torchtitan_monarch.errors import ConfigError

VARIABLE = "TORCHTITAN_MONARCH_SECRET_FILE"
"""Names another place for the user's secret."""

_MIN_LENGTH = 32


def new_secret() -> str:
    return secrets.token_hex(32)


def user_secret_path() -> Path:
    if path := os.environ.get(VARIABLE):
        return Path(path).absolute()
    folder = os.environ.get("XDG_CONFIG_HOME", "")
    if not os.path.isabs(folder):
        folder = os.path.expanduser("~/.config")
    return Path(folder, "torchtitan-monarch", "secret")


def user_secret() -> str:
    """Return the user's secret. If several processes make the secret at once, all get the same secret."""
    path = user_secret_path()
    try:
        if not path.exists():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError):
                create_private_file(path, f"{new_secret()}\n".encode())
        status = path.stat()
    except OSError as error:
        raise ConfigError(
            f"Cannot keep your secret in {path} ({error.strerror}); "
            f"set {VARIABLE} to a path that you can write."
        ) from None
    if status.st_uid not in (0, os.geteuid()):
        raise ConfigError(
            f"{path} belongs to another user, who could then run code as you; "
            "replace it with a file of your own."
        )
    if status.st_mode & 0o077:  # A copy often loses its mode.
        with contextlib.suppress(OSError):  # A Kubernetes Secret is mounted read-only.
            path.chmod(0o600)
    return read_secret(path)


def read_secret(path: Path) -> str:
    """Return the secret in a file, without a byte order mark or the white space around it."""
    try:
        secret = path.read_text(encoding="utf-8-sig", errors="replace").strip()
    except OSError as error:
        raise ConfigError(f"Cannot read the secret in {path} ({error.strerror}).") from None
    if len(secret) < _MIN_LENGTH or not (secret.isascii() and secret.isprintable()):
        raise ConfigError(
            f"{path} does not hold a secret, which is one line of at least {_MIN_LENGTH} ASCII characters; "
            "copy the file again, or delete it to have a new one made."
        )
    return secret


def create_private_file(path: Path, contents: bytes) -> None:
    """Make a file that only its owner can read, whole or not at all. Raises `FileExistsError` if it exists.

    A link is atomic, also on NFS.
    """
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=f".{path.name}.") as draft:
        draft.write(contents)
        draft.flush()
        os.fsync(draft.fileno())
        os.link(draft.name, path)
