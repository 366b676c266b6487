"""A config that depends on the GPU: the controller's is a draft, and each rank builds the one that trains."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torchtitan_monarch.adapters.titan import layout
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.settings import flatten

Place = tuple[Any, ...]

# The controller has acted on these, or all ranks must agree on them, so no rank may find other values.
_SETTLED = ("monarch", "fault_tolerance", "chaos", "checkpoint", "training.steps", "debug.seed")


class DeferredRecipe(tuple[str, str]):
    """The entry of `config.recipes` whose result was only a draft. It reads as any other entry."""

    build: Callable[[], Any]
    draft: dict[Place, object]


def defer(config: Any, build: Callable[[], Any], module: str, function: str | None) -> Any:
    # The entry for the base's function is the last, and a base with only a flavor has none.
    others = config.recipes[:-1] if function else config.recipes
    entry = DeferredRecipe(config.recipes[-1] if function else (module, "model_registry"))
    entry.build, entry.draft = build, dict(_outline(config, ()))
    config.recipes = (*others, entry)
    return config


@dataclasses.dataclass(frozen=True)
class Rebuild:
    """What a rank is sent in place of the draft."""

    build: Callable[[], Any]
    edits: list[tuple[Place, object]]
    """What Python code changed in the draft after it was built."""

    settled: dict[str, str]
    num_ranks: int

    @classmethod
    def of(cls, recipe: DeferredRecipe, config: Any, tables: dict[str, Any]) -> "Rebuild":
        """`config` is the recipe's own, and `tables` are the plugin's."""
        settings = _children(config) | tables
        edits = [edit for name, value in settings.items() for edit in _edits(recipe.draft, value, (name,))]
        edits.append((("dump_folder",), config.dump_folder))  # A recipe may put the time in it.
        monarch = tables["monarch"]
        return cls(
            recipe.build, edits, _settled(settings), monarch.hosts_per_replica * monarch.procs_per_host
        )

    def run(self) -> Any:
        """The recipe's own config, for this process's GPU."""
        from torchtitan_monarch.adapters.titan.checks import check_replica_config
        from torchtitan_monarch.adapters.titan.upstream import derive

        try:
            config = self.build()
        except ValueError as error:  # As TorchTitan says that a GPU does not suit.
            raise ConfigError(f"The job cannot be built for this node's GPU: {error}") from error
        for place, value in self.edits:
            _set(config, place, value)
        own = _settled(_children(config))
        for key in own | self.settled:
            if own.get(key) != self.settled.get(key):
                raise ConfigError(
                    f"The recipe makes {key} {own.get(key)} on this node and {self.settled.get(key)} on the "
                    "controller's host, which must agree; set it in the TOML file."
                )
        # The controller has found `load_step`, which a run that has gone on may since have deleted.
        checked = copy.copy(config)
        if checkpoint := layout.value_of(config, "checkpoint"):
            setattr(checked, layout.key_of("checkpoint"), dataclasses.replace(checkpoint, load_step=-1))
        check_replica_config(checked, config.fault_tolerance, self.num_ranks)
        return derive(config, config.recipe_type)


def _settled(settings: dict[str, Any]) -> dict[str, str]:
    settled: dict[str, str] = {}
    for key in map(layout.key_of, _SETTLED):
        table, *names = key.split(".")
        settled.update(flatten(key, functools.reduce(getattr, names, settings[table])))
    return settled


def _children(node: Any) -> dict[Any, Any]:
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {field.name: getattr(node, field.name, None) for field in dataclasses.fields(node)}
    if isinstance(node, list):
        return dict(enumerate(node))
    return dict(node) if isinstance(node, dict) else {}


def _mark(node: Any) -> object:
    """Equal for two nodes that differ at most in their children. The draft keeps a leaf's id in use."""
    if children := _children(node):
        return type(node), tuple(children)
    is_plain = isinstance(node, bool | int | float | str | tuple | list | dict | None)
    return (type(node), repr(node)) if is_plain or dataclasses.is_dataclass(node) else (id(node), node)


def _outline(node: Any, place: Place) -> Iterator[tuple[Place, object]]:
    yield place, _mark(node)
    for name, child in _children(node).items():
        yield from _outline(child, (*place, name))


def _edits(draft: dict[Place, object], node: Any, place: Place) -> Iterator[tuple[Place, object]]:
    if draft.get(place) != _mark(node):
        yield place, node
        return
    for name, child in _children(node).items():
        yield from _edits(draft, child, (*place, name))


def _set(config: Any, place: Place, value: object) -> None:
    node = parent = config
    for name in place:
        if name not in (children := _children(node)):
            raise ConfigError(
                f"{'.'.join(map(str, place))} was changed after the job was loaded, and the recipe has no "
                "such setting on this node's GPU; make the change in the recipe."
            )
        parent, node = node, children[name]
    if isinstance(parent, list | dict):
        parent[place[-1]] = value
    else:
        object.__setattr__(parent, place[-1], value)
