"""From a TOML file and flags to a config: the recipe, then each file, then the flags."""

import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torchtitan_monarch.adapters.titan.compat import keys_0_2
from torchtitan_monarch.adapters.titan.config import base, building
from torchtitan_monarch.config import files, overlay
from torchtitan_monarch.config import flags as flag_syntax
from torchtitan_monarch.config.overlay import Table
from torchtitan_monarch.errors import ConfigError

logger = logging.getLogger(__name__)

FLAGS = "command line"
MAX_FILES = 16


def resolve(name_or_path: str, flags: list[str], extend: Callable[..., Any]) -> Any:
    """`extend(config, recipes=...)` adds the plugin's tables to the recipe's config."""
    with overlay.naming(FLAGS):
        flag_table = flag_syntax.parse(flags)
    layers, base_config = _read_layers(files.find(name_or_path), flag_table)
    for _, table in layers:
        _make_initial_path_absolute(table)
    # Up to here nothing has imported torch, so a broken file is refused at once.
    return building.build(building.ConfigSource(base_config, layers, extend))


def check_syntax(name_or_path: str, flags: list[str]) -> None:
    """Refuse what `resolve` would before it imports torch."""
    with overlay.naming(FLAGS):
        flag_table = flag_syntax.parse(flags)
    _read_layers(files.find(name_or_path), flag_table)


def _make_initial_path_absolute(table: Table) -> None:
    """TorchTitan refuses a relative one, although every other path may be."""
    for checkpoint in (table.get("checkpoint"), table.get("checkpointer")):
        path = checkpoint.get("initial_load_path") if isinstance(checkpoint, dict) else None
        if isinstance(path, str) and path.strip() not in ("", "none", "None") and "://" not in path:
            checkpoint["initial_load_path"] = os.path.abspath(path.strip())  # type: ignore[index]


def _read_layers(path: Path, flag_table: Table) -> tuple[list[tuple[str, Table]], base.BaseConfig]:
    """Every (source, table), lowest precedence first, and the recipe under them."""
    layers = [(FLAGS, flag_table)]
    bases = [(FLAGS, _take_base(FLAGS, flag_table))]
    chain: list[Path] = []
    while True:
        if path.resolve() in [seen.resolve() for seen in chain]:
            cycle = " -> ".join(map(str, [*chain, path]))
            raise ConfigError(f"[base] goes in a circle ({cycle}); make one of them name a recipe.")
        if len(chain) == MAX_FILES:
            raise ConfigError(f"{chain[0]}: [base] chains more than {MAX_FILES} files; merge some.")
        chain.append(path)
        table = files.read(path)
        source = str(path)
        if keys_0_2.is_legacy(table):
            source += " (in its native form)"
            with overlay.naming(str(path)):
                table, notes = keys_0_2.translate(table, flag_table if len(chain) == 1 else None)
            for note in notes:
                logger.warning("%s: %s", path, note)
        own = _take_base(source, table)
        layers.insert(0, (source, table))
        with overlay.naming(str(path)):
            parent = _parent_file(own, path)
        if parent is None:
            bases.insert(0, (source, own))
            return layers, overlay.apply(base.BaseConfig(), bases)
        bases.insert(0, (source, {key: own[key] for key in own.keys() - {"module", "config"}}))
        path = parent


def _take_base(source: str, table: Table) -> Table:
    own = table.pop("base", {})
    if not isinstance(own, dict):
        raise ConfigError(
            f'{source}: base is not a table; write [base], then module = "..." and config = "...".'
        )
    overlay.apply(base.BaseConfig(), [(source, own)], "base")
    return own


def _parent_file(own: Table, path: Path) -> Path | None:
    """The TOML file that a `[base]` table names. None if it names a Python recipe."""
    module, name = own.get("module"), own.get("config")
    if name is None:
        return None
    if module is None:
        try:
            return files.find(name, path.parent)
        except ConfigError as error:
            raise ConfigError(f"base.config: {error} For a Python recipe, add base.module.") from None
    if module == base.PACKAGE and name != "quickstart":
        return files.find(name, path.parent) if name.endswith(".toml") else files.shipped().get(name)
    return None
