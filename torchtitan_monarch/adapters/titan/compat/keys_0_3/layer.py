"""One layer's nested table, changed by dotted keys."""

import copy
from typing import Any

from torchtitan_monarch.config import values
from torchtitan_monarch.config.overlay import Table
from torchtitan_monarch.errors import ConfigError


class Layer:
    def __init__(self, table: Table) -> None:
        self.table = copy.deepcopy(table)

    def get(self, key: str) -> Any:
        """None if it is absent, since TOML has no such value."""
        node: Any = self.table
        for name in key.split("."):
            node = node.get(name) if isinstance(node, dict) else None
        return node

    def take(self, key: str, hint: Any = None) -> Any:
        """Remove it, and return it as the type `hint`."""
        if (value := self.get(key)) is None:
            return None
        parent, _, name = key.rpartition(".")
        del (self.get(parent) if parent else self.table)[name]
        if hint is None:
            return value
        return _convert(value, hint, key)

    def take_table(self, key: str) -> Table:
        return as_table(key, self.take(key) or {})

    def put(self, key: str, value: Any, origin: str) -> None:
        """`origin` is the key that `value` was translated from."""
        if isinstance(value, dict) and isinstance(self.get(key), dict):
            for name, item in value.items():
                self.put(f"{key}.{name}", item, f"{origin}.{name}")
            return
        *parents, name = key.split(".")
        node = self.table
        for parent in parents:
            node = node.setdefault(parent, {}) if isinstance(node, dict) else node
        if not isinstance(node, dict) or name in node:
            raise ConfigError(f"{origin} and {key} are one setting; remove one.")
        node[name] = value


def _convert(value: Any, hint: Any, key: str) -> Any:
    return values.convert(value, hint, key, _convert)


def parsed(value: Any) -> Any:
    return values.parse_flag(value) if isinstance(value, values.FlagText) else value


def as_table(key: str, value: Any) -> Table:
    if not isinstance(table := parsed(value), dict):
        raise values.mismatch(key, value, dict)
    return table


def no_meaning(subject: str, fix: str = "remove it") -> ConfigError:
    return ConfigError(f"{subject} has no meaning in TorchTitan 0.4; {fix}.")
