"""This module writes a config as TOML, for `--dry-run` and `migrate`."""

import dataclasses

import tomli_w

from torchtitan_monarch.config import overlay
from torchtitan_monarch.config.values import TypeHint


def dumps(table: overlay.Table) -> str:
    return tomli_w.dumps(table)


def settings(config: object) -> str:
    """Return every setting that has a value."""
    table = _plain(config, None, "")
    assert isinstance(table, dict)
    return dumps(table)


def _plain(value: object, hint: TypeHint, name: str) -> object:
    """Return the value of the field `name` in TOML's types. None stands for a field that is left out."""
    members = {member: label for label, member in overlay.union_members(hint).items()}
    if dataclasses.is_dataclass(value):
        hints = overlay.field_hints(type(value))
        table = {key: _plain(getattr(value, key), hints[key], key) for key in hints}
        label = members.get(type(value)) or _component_label(name, type(value))
        return {key: item for key, item in {overlay.TYPE_KEY: label, **table}.items() if item is not None}
    if value is None:
        return {overlay.TYPE_KEY: members[type(None)]} if members else None
    if isinstance(value, dict):
        return {str(key): _item(item, "") for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_item(item, name) for item in value]
    return value if isinstance(value, bool | int | float | str) else repr(value)


def _item(value: object, name: str) -> object:
    return "none" if value is None else _plain(value, None, name)


def _component_label(name: str, config_class: type) -> str | None:
    if name not in overlay.COMPONENTS:
        return None
    path = f"{config_class.__module__}.{config_class.__qualname__.removesuffix('.Config')}"
    return next((label for label, known in overlay.COMPONENTS[name].items() if known == path), path)
