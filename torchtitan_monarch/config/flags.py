"""This module reads command-line settings, in TorchTitan's spelling, into a table like a TOML file's."""

from torchtitan_monarch.config.files import MAX_DEPTH
from torchtitan_monarch.config.overlay import Table
from torchtitan_monarch.config.values import FlagText
from torchtitan_monarch.errors import ConfigError


def parse(flags: list[str]) -> Table:
    """Return `--a.b VALUE`, `--a.b=VALUE`, `--a.b`, `--a.no-b` and `a:choice` as one nested table."""
    table: Table = {}
    pending = list(flags)
    while pending:
        flag = pending.pop(0)
        if not flag.startswith("--"):
            name, colon, choice = flag.partition(":")
            if not colon:
                raise ConfigError(f"{flag} follows no flag; write --section.key VALUE, and a list as A,B.")
            _set(table, [*_split(name), "type"], FlagText(choice))
            continue
        name, equals, text = flag[2:].partition("=")
        path = _split(name)
        if equals:
            _set(table, path, FlagText(text))
        elif pending and not _is_flag(pending[0]):
            _set(table, path, FlagText(pending.pop(0)))
        else:
            *tables, switch = path
            _set(table, [*tables, switch.removeprefix("no_")], not switch.startswith("no_"))
    return table


def _is_flag(word: str) -> bool:
    return word.startswith("--") or word.replace("_", "-").startswith("activation-checkpoint:")


def _split(name: str) -> list[str]:
    path = name.replace("-", "_").split(".")
    if not all(path) or len(path) > MAX_DEPTH:
        raise ConfigError(f"--{name[:60]} names no setting; write --section.key VALUE.")
    return path


def _set(table: Table, path: list[str], value: object) -> None:
    for name in path[:-1]:
        table = table.setdefault(name, {})
        if not isinstance(table, dict):
            raise ConfigError(f"--{'.'.join(path)} conflicts with a flag that sets all of {name}; drop one.")
    table[path[-1]] = value
