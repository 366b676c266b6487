"""Run this module to write the tables of docs/configuration.md from the dataclasses."""

import ast
import dataclasses
import inspect
import json
import sys
import textwrap
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import get_args, get_origin

from torchtitan_monarch.adapters.titan.config.loading import BaseConfig
from torchtitan_monarch.config import overlay, schema, values

PAGE = Path(__file__).parents[4] / "docs" / "configuration.md"
MARKER = "<!-- Generated from here on by `python -m torchtitan_monarch.adapters.titan.config.reference`. -->"


def updated(page: str) -> str:
    """Return `page`, with everything after the marker made again from the dataclasses."""
    from torchtitan_monarch.recipes.dataloader import LocalTextLoader
    from torchtitan_monarch.recipes.indexed import IndexedLoader

    tables = {
        "base": BaseConfig,
        "monarch": schema.MonarchConfig,
        "fault_tolerance": schema.FaultToleranceConfig,
        "chaos": schema.ChaosConfig,
    }
    sections = [text for name, table in tables.items() for text in section(name, f"`[{name}]`", table)]
    sections += section("dataloader", '`[dataloader]` with `type = "local_text"`', LocalTextLoader.Config)
    sections += section("dataloader", '`[dataloader]` with `type = "indexed"`', IndexedLoader.Config)
    return "\n\n".join([page.partition(MARKER)[0] + MARKER, *sections]) + "\n"


def section(path: str, title: str, config_class: type) -> Iterator[str]:
    """Yield the Markdown for one table, and then for each table nested in it."""
    hints = overlay.field_hints(config_class)
    docstrings = _docstrings(config_class)
    rows = ["| Key | Value | Default | Meaning |", "|---|---|---|---|"]
    nested: list[str] = []
    for field in dataclasses.fields(config_class):
        if field.name not in hints or field.name not in docstrings:
            continue
        if not docstrings[field.name]:
            raise ValueError(f"{config_class.__qualname__}.{field.name} has no docstring; add one below it.")
        key = f"{path}.{field.name}"
        hint = hints[field.name]
        cells = [f"`{field.name}`", _accepts(hint), _default(field), docstrings[field.name]]
        rows.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
        for option in values.alternatives(hint):
            if isinstance(option, type) and dataclasses.is_dataclass(option):
                nested += section(key, f"`[{key}]`", option)
            elif get_origin(option) is list and dataclasses.is_dataclass(get_args(option)[0]):
                nested += section(key, f"`[[{key}]]`", get_args(option)[0])
    yield f"## {title}\n\n" + "\n".join(rows)
    yield from nested


def _accepts(hint: values.TypeHint) -> str:
    words = []
    for option in values.alternatives(hint):
        if get_origin(option) is list:
            words.append(f"a list, each {_accepts(get_args(option)[0])}")
        elif option is not type(None):
            words.append(values.describe(option))
    return " or ".join(words)


def _default(field: dataclasses.Field[object]) -> str:
    value = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    if value is dataclasses.MISSING:
        return "required"
    if dataclasses.is_dataclass(value):
        return "see below"
    return "unset" if value is None else f"`{json.dumps(value, default=str)}`"


def _docstrings(config_class: type) -> dict[str, str]:
    """Return the string under each field, which Python keeps only in the source, or "" if it has none.

    Fields that come from TorchTitan, or exist on only one of its releases, are left out.
    """
    docstrings = {}
    for owner in reversed(config_class.__mro__):
        if not dataclasses.is_dataclass(owner) or not owner.__module__.startswith("torchtitan_monarch."):
            continue
        definition = ast.parse(textwrap.dedent(inspect.getsource(owner))).body[0]
        assert isinstance(definition, ast.ClassDef)
        for pair in pairwise([*definition.body, None]):
            match pair:
                case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                    docstrings[name] = " ".join(text.split())
                case ast.AnnAssign(target=ast.Name(id=name)), _:
                    docstrings.setdefault(name, "")
    return docstrings


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
    print(f"Wrote {PAGE}", file=sys.stderr)
