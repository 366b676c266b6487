"""This module finds a TOML file and reads it."""

import codecs
import os
from pathlib import Path

import tomli

from torchtitan_monarch.config.overlay import Table
from torchtitan_monarch.config.problems import suggest
from torchtitan_monarch.errors import ConfigError

MAX_BYTES = 2**20
MAX_DEPTH = 16


def shipped() -> dict[str, Path]:
    """Return the files of `train_configs/` by name.

    A wheel has them in the package, and a checkout beside it.
    """
    package = Path(__file__).parents[1]
    folder = package / "train_configs"
    folder = folder if folder.is_dir() else package.parent / "train_configs"
    return {file.stem: file for file in sorted(folder.glob("*.toml"))}


def find(name_or_path: str, relative_to: Path = Path()) -> Path:
    """Return the file at a path, or else the shipped one of that name."""
    path = relative_to / os.path.expanduser(name_or_path)
    if os.path.exists(path) and not os.path.isdir(path):
        return path
    names = shipped()
    name = name_or_path.removeprefix("train_configs/").removesuffix(".toml")
    if name in names:
        return names[name]
    if os.path.isdir(path):
        raise ConfigError(f"{path} is a folder; name a TOML file, or one of: {', '.join(names)}.")
    nearby = [str(file) for file in path.parent.glob("*.toml")][:20] if os.path.isdir(path.parent) else []
    raise ConfigError(f"{path} is not a file or a shipped config; {suggest(name_or_path, [*names, *nearby])}")


def read(path: Path) -> Table:
    """Return the tables of a TOML file."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path} cannot be read ({error.strerror}).") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{path} is over 1 MiB, too large for a config; check that it is the right file.")

    too_deep = ConfigError(f"{path} nests more than {MAX_DEPTH} levels deep; no setting does.")
    text = _decode(path, data)
    try:
        table = tomli.loads(text)
    except RecursionError:
        raise too_deep from None
    except tomli.TOMLDecodeError as error:
        # Escaped, so that a no-break space or a curly quote shows.
        line = ascii(text.split("\n")[error.lineno - 1].rstrip("\r")[:120])
        raise ConfigError(f"{path}, line {error.lineno}, is not valid TOML ({error.msg}): {line}") from None
    except ValueError as error:
        raise ConfigError(f"{path} is not valid TOML: {error}.") from None
    if _is_deeper_than(MAX_DEPTH, table):
        raise too_deep
    return table


def _is_deeper_than(depth: int, value: object) -> bool:
    """Whether `value` holds something more than `depth` levels of tables and lists below it."""
    if depth < 0:
        return True
    if isinstance(value, dict):
        value = list(value.values())
    return isinstance(value, list) and any(_is_deeper_than(depth - 1, item) for item in value)


def _decode(path: Path, data: bytes) -> str:
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: this is not UTF-8; save the file as UTF-8.") from None
