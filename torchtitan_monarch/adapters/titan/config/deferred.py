"""A recipe may depend on the GPU, which the controller's host may lack. Each rank then builds it again.

The controller's config is only a draft. Python code may change that draft before the job starts, so `defer`
notes how the draft looked, `Rebuild.of` finds the changes, and `Rebuild.run` makes them again on the rank.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from torchtitan_monarch.adapters.titan.compat import as_0_4, installed_key
from torchtitan_monarch.adapters.titan.config.checks import check_replica_config
from torchtitan_monarch.config.schema import MonarchConfig
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.settings import flatten

if TYPE_CHECKING:
    from torchtitan.trainer import Trainer

    from torchtitan_monarch.adapters.titan.config import JobConfig

FieldPath = tuple[object, ...]
"""The field names, list indices and dictionary keys that lead from a config to one of its nodes."""

# The controller has acted on these, or all ranks must agree on them, so no rank may find other values.
_SETTLED = ("monarch", "fault_tolerance", "chaos", "checkpointer", "training.steps", "debug.seed")


class DeferredRecipe(tuple[str, str]):
    """Marks the (module, function) entry of `config.recipes` whose result was only a draft."""

    build: Callable[[], JobConfig]
    draft: dict[FieldPath, object]
    """The signature of each node of the draft, as it was built."""


def defer(config: JobConfig, build: Callable[[], JobConfig], module: str, function: str | None) -> JobConfig:
    """Make `config` a draft, which each rank will replace with the result of `build`."""
    others = list(config.recipes)
    # The entry for the base's function is the last, and a base with only a flavor has none.
    entry = DeferredRecipe(others.pop() if function else (module, "model_registry"))
    entry.build = build
    entry.draft = dict(_signatures(config, ()))
    config.recipes = (*others, entry)
    return config


@dataclasses.dataclass(frozen=True)
class Rebuild:
    """Lets a rank build the config for its own GPU. The controller sends it in place of the draft."""

    build: Callable[[], JobConfig]
    edits: list[tuple[FieldPath, object]]
    """What Python code changed in the draft after it was built."""

    settled: dict[str, str]
    """The controller's values of the settings that no rank may change."""

    num_ranks: int

    @classmethod
    def of(cls, recipe: DeferredRecipe, config: Trainer.Config, tables: Mapping[str, object]) -> Rebuild:
        """Compare the draft with `config`, which is the recipe's own, and with the plugin's `tables`."""
        settings = {**_children(config), **tables}
        edits = [edit for name, value in settings.items() for edit in _edits(recipe.draft, value, (name,))]
        edits.append((("dump_folder",), config.dump_folder))  # A recipe may put the time in it.
        monarch = tables["monarch"]
        assert isinstance(monarch, MonarchConfig)
        num_ranks = monarch.hosts_per_replica * monarch.procs_per_host
        return cls(recipe.build, edits, _settled(settings), num_ranks)

    def run(self) -> Trainer.Config:
        """Return the recipe's own config, for this process's GPU."""
        from torchtitan_monarch.adapters.titan.upstream import derive

        try:
            config = self.build()
        except ValueError as error:  # This is how TorchTitan says that a GPU does not suit.
            raise ConfigError(f"The job cannot be built for this node's GPU: {error}") from error
        for path, value in self.edits:
            _set(config, path, value)
        self._check_agreement(config)
        check_replica_config(_without_load_step(config), config.fault_tolerance, self.num_ranks)
        return derive(config, config.recipe_type)

    def _check_agreement(self, config: JobConfig) -> None:
        here = _settled(_children(config))
        for key in here | self.settled:
            if here.get(key) != self.settled.get(key):
                raise ConfigError(
                    f"The recipe makes {key} {here.get(key)} on this node and {self.settled.get(key)} on the "
                    "controller's host, which must agree; set it in the TOML file."
                )


def _without_load_step(config: JobConfig) -> JobConfig:
    """The controller has found `load_step`, whose checkpoint the run may since have pruned."""
    config = copy.copy(config)
    if checkpointer := as_0_4(config).checkpointer:
        as_0_4(config).checkpointer = dataclasses.replace(checkpointer, load_step=-1)
    return config


def _settled(settings: Mapping[str, object]) -> dict[str, str]:
    settled: dict[str, str] = {}
    for key in map(installed_key, _SETTLED):
        table, *names = key.split(".")
        settled.update(flatten(key, functools.reduce(getattr, names, settings[table])))
    return settled


def _children(node: object) -> dict[Any, object]:
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {field.name: getattr(node, field.name, None) for field in dataclasses.fields(node)}
    if isinstance(node, list):
        return dict(enumerate(node))
    return dict(node) if isinstance(node, dict) else {}


def _signature(node: object) -> object:
    """Return a value that is equal for two nodes which differ at most in their children."""
    if children := _children(node):
        return type(node), tuple(children)
    is_plain = isinstance(node, bool | int | float | str | tuple | list | dict | None)
    if is_plain or dataclasses.is_dataclass(node):
        return type(node), repr(node)
    return id(node), node  # Holding the node keeps its id from being reused.


def _signatures(node: object, path: FieldPath) -> Iterator[tuple[FieldPath, object]]:
    yield path, _signature(node)
    for name, child in _children(node).items():
        yield from _signatures(child, (*path, name))


def _edits(
    draft: dict[FieldPath, object], node: object, path: FieldPath
) -> Iterator[tuple[FieldPath, object]]:
    """Yield the outermost nodes, at or below `node`, that differ from the draft's."""
    if draft.get(path) != _signature(node):
        yield path, node
        return
    for name, child in _children(node).items():
        yield from _edits(draft, child, (*path, name))


def _set(config: JobConfig, path: FieldPath, value: object) -> None:
    node: object = config
    for name in path:
        parent = node
        children = _children(parent)
        if name not in children:
            raise ConfigError(
                f"{'.'.join(map(str, path))} was changed after the job was loaded, and the recipe has no "
                "such setting on this node's GPU; make the change in the recipe."
            )
        node = children[name]
    if isinstance(parent, list | dict):
        parent[name] = value  # type: ignore[call-overload]
    else:
        object.__setattr__(parent, str(name), value)
