"""A translation edits one file's or one command line's nested tables, by dotted keys."""

import copy
from typing import TypeVar, cast

from torchtitan_monarch.config import values
from torchtitan_monarch.config.overlay import Table
from torchtitan_monarch.errors import ConfigError

T = TypeVar("T")


class Layer:
    """Holds a copy of one file's or command line's tables. TOML has no None, so None means an absent key."""

    def __init__(self, table: Table) -> None:
        self.table = copy.deepcopy(table)

    def get(self, key: str) -> object:
        node: object = self.table
        for name in key.split("."):
            node = node.get(name) if isinstance(node, dict) else None
        return node

    def take(self, key: str) -> object:
        """Remove a setting and return its value, unchecked."""
        value = self.get(key)
        if value is None:
            return None
        parent, _, name = key.rpartition(".")
        table = self.get(parent) if parent else self.table
        assert isinstance(table, dict)
        del table[name]
        return value

    def take_as(self, key: str, hint: type[T]) -> T | None:
        """Remove a setting and return its value, which must convert to the type `hint`."""
        value = self.take(key)
        return None if value is None else cast(T, convert(value, hint, key))

    def take_table(self, key: str) -> Table:
        """Remove a table and return it. An absent table is empty."""
        return as_table(key, self.take(key) or {})

    def put(self, key: str, value: object, origin: str) -> None:
        """Add a setting that was translated from the key `origin`. Refuse a layer that has both."""
        if isinstance(value, dict) and isinstance(self.get(key), dict):
            for name, item in value.items():
                self.put(f"{key}.{name}", item, f"{origin}.{name}")
            return
        *parents, name = key.split(".")
        node = self.table
        for parent in parents:
            if isinstance(node, dict):
                node = node.setdefault(parent, {})
        if not isinstance(node, dict) or name in node:
            raise ConfigError(f"{origin} and {key} are one setting; remove one.")
        node[name] = value

    def move(self, old: str, new: str) -> None:
        """Give a setting another key, if the layer has that setting."""
        value = self.take(old)
        if value is not None:
            self.put(new, value, old)


def convert(value: object, hint: values.TypeHint, key: str) -> object:
    """Return a value, and the items of a list, as the type `hint`."""
    return values.convert(value, hint, key, convert)


def parsed(value: object) -> object:
    """Return a flag's text as the TOML value that it spells, and any other value as it is."""
    return values.parse_flag(value) if isinstance(value, values.FlagText) else value


def as_table(key: str, value: object) -> Table:
    """Return the value of `key`, which must be a table or a flag that spells one."""
    table = parsed(value)
    if not isinstance(table, dict):
        raise values.mismatch(key, value, dict)
    return table


def no_meaning(subject: str, fix: str = "remove it") -> ConfigError:
    return ConfigError(f"{subject} has no meaning in TorchTitan 0.4; {fix}.")
