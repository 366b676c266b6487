"""This module lays tables of settings over a tree of config dataclasses.

`apply` copies each dataclass that a table changes, and checks each value against its field's annotation. It
goes on after a mistake, so that one error names them all.
"""

import copy
import dataclasses
import functools
import importlib
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, Protocol, TypeVar, get_args, get_origin, get_type_hints

from torchtitan_monarch.config import values
from torchtitan_monarch.config.problems import (
    ConfigErrors,
    RefusedSetting,
    gathering,
    messages_of,
    raise_any,
    suggest,
)
from torchtitan_monarch.config.values import TypeHint
from torchtitan_monarch.errors import ConfigError

Table = dict[str, Any]
"""A table as TOML or the flags give it, whose values nothing has checked yet."""

Config = TypeVar("Config")

# The key that chooses a table's class.
TYPE_KEY = "type"
# Short names for it. A union's names come from its annotation, and `module.Class` works anywhere.
COMPONENTS = {
    "dataloader": {
        "indexed": "torchtitan_monarch.recipes.indexed.IndexedLoader",
        "local_text": "torchtitan_monarch.recipes.dataloader.LocalTextLoader",
        "huggingface": "torchtitan.hf_datasets.text_datasets.HuggingFaceTextDataLoader",
    },
    "tokenizer": {
        "bytes": "torchtitan_monarch.recipes.tokenizer.ByteTokenizer",
        "huggingface": "torchtitan.components.tokenizer.HuggingFaceTokenizer",
    },
    "loss": {
        "cross_entropy": "torchtitan.components.loss.CrossEntropyLoss",
        "chunked": "torchtitan.components.loss.ChunkedLossWrapper",
    },
    # The last three are TorchTitan 0.4's.
    "optimizers": {name: f"torchtitan.components.optim.{name}" for name in ("Adam", "AdamW")},
    "activation_remat": {
        "default": "torchtitan.distributed.activation_remat.DefaultActivationRematConfig",
        "full": "torchtitan.distributed.activation_remat.FullActivationRematConfig",
        "regions": "torchtitan.distributed.activation_remat.ActivationRematConfig",
    },
    "context_parallel_load_balancer": {
        "headtail": "torchtitan.distributed.context_parallel.HeadTailCPLoadBalancer",
        "ptrr": "torchtitan.distributed.context_parallel.PTRRFlexAttentionCPLoadBalancer",
    },
}
# Fields that only Python can set.
HIDDEN = ("model", "model_spec", "recipes")


class Translator(Protocol):
    """A translator rewrites tables that may be written for another release of the config's classes."""

    def translate(self, config: object, table: Table) -> Table:
        """Return the table to lay over `config`. The config is a copy, whose own fields may be replaced."""

    def settle(self, config: object) -> None:
        """After the last layer, set what depends on several layers."""


def field_hints(config_class: type) -> dict[str, TypeHint]:
    """Return the annotation of each field that a table can set."""
    hints: dict[str, TypeHint] = {}
    for field in dataclasses.fields(config_class):
        if not field.init or field.name.startswith("_") or field.name in HIDDEN:
            continue
        owner = next(c for c in config_class.__mro__ if field.name in getattr(c, "__annotations__", {}))
        scope = getattr(sys.modules.get(owner.__module__), "__dict__", {})
        # They are resolved one at a time, since a name imported only for type checkers must not spoil the
        # others.
        try:
            hints |= get_type_hints(_OneField(field), scope, dict(vars(owner)), include_extras=True)
        except (NameError, AttributeError, TypeError):
            hints[field.name] = Any
    return hints


class _OneField:
    """Shows `get_type_hints` the annotation of a single field."""

    def __init__(self, field: dataclasses.Field[object]) -> None:
        self.__annotations__ = {field.name: field.type}


def union_members(hint: TypeHint) -> dict[str, type]:
    """Return the classes of a union by the names that TorchTitan's command line gives them."""
    return {
        metadata.name: get_args(member)[0]
        for member in get_args(hint)
        if get_origin(member) is Annotated
        for metadata in member.__metadata__
        if getattr(metadata, "name", None)
    }


def apply(
    config: Config,
    layers: list[tuple[str, Table]],
    path: str = "",
    check: Callable[[Config], None] | None = None,
    translator: Translator | None = None,
    former_keys: Mapping[str, str] | None = None,
) -> Config:
    """Return a copy of `config` with each (source, table) laid over it in turn, or raise with every mistake.

    The checks in `__post_init__` and `check` run after the last layer, since a later layer may repair an
    earlier. `path` is the config's own key, and `former_keys` has the present name of each key that is gone.
    Both are for messages.
    """
    overlay = _Overlay(config, path, former_keys or {})
    problems: list[str] = []
    for source, table in layers:
        with gathering(problems), naming(source):
            config = copy.copy(config)
            config = overlay.table(config, translator.translate(config, table) if translator else table, path)
            overlay.raise_problems()
    with gathering(problems), naming(sources(layers)):
        if translator is not None and not problems:
            translator.settle(config)
        overlay.check(config, path)
        overlay.raise_problems()
    if check is not None and overlay.is_whole:
        with gathering(problems), naming(sources(layers)):
            check(config)
    raise_any(problems)
    return config


def refusals(layers: list[tuple[str, Table]]) -> list[str]:
    """Return the mistakes that are known with no config to lay the tables over."""
    return [
        f"{source}: {value}"
        for source, table in layers
        for value in table.values()
        if isinstance(value, RefusedSetting)
    ]


def sources(layers: list[tuple[str, Table]]) -> str:
    """Return what to blame for a mistake that no one layer made."""
    return " with ".join(source for source, table in layers if table)


@contextmanager
def naming(source: str) -> Iterator[None]:
    """Say where the input behind a `ConfigError` came from."""
    try:
        yield
    except ConfigError as error:
        raise ConfigErrors(f"{source}: {each}" if source else each for each in messages_of(error)) from None


class _Overlay:
    """Lays the tables of one call of `apply` over the config, and gathers their mistakes."""

    def __init__(self, root: object, path: str, former_keys: Mapping[str, str]) -> None:
        self._root = root
        self._root_path = path
        self._former_keys = former_keys
        # The copies that tables have changed, by id. Holding them keeps their ids from being reused.
        self._changed: dict[int, object] = {}
        self._problems: list[str] = []
        # The keys that were refused. Their tables keep other values than the user meant.
        self._refused: set[str] = set()
        self.is_whole = True
        """Every field has a value."""

    def raise_problems(self) -> None:
        """Raise the mistakes that have been found since the last call."""
        problems = self._problems
        self._problems = []
        raise_any(problems)

    def table(self, config: Config, table: Table, path: str) -> Config:
        """Return a copy of one dataclass with a table laid over it."""
        config = copy.copy(config)
        self._changed[id(config)] = config
        hints = field_hints(type(config))
        for name, value in table.items():
            key = _join(path, name)
            try:
                if isinstance(value, RefusedSetting):
                    raise ConfigError(str(value))
                if name not in hints:
                    raise self._unknown(key, name, hints)
                value = self._value(getattr(config, name, None), value, hints[name], key)
            except ConfigError as error:
                self._problems += messages_of(error)
                self._refused.add(key)
            else:
                object.__setattr__(config, name, value)
        return config

    def check(self, node: object, path: str) -> None:
        """Run the `__post_init__` of each changed dataclass, the innermost first."""
        if isinstance(node, list):
            for index, item in enumerate(node):
                self.check(item, _join(path, str(index)))
        if id(node) not in self._changed:
            return
        for name in field_hints(type(node)):
            key = _join(path, name)
            if hasattr(node, name):
                self.check(getattr(node, name), key)
                continue
            self.is_whole = False
            if key not in self._refused:
                self._problems.append(f"{key} is missing; it has no default.")
                self._refused.add(key)
        # A rule between settings would blame a value that the user did not give.
        if any(key.startswith(_join(path, "")) for key in self._refused):
            return
        try:
            if hasattr(node, "__post_init__"):
                node.__post_init__()
        except (ValueError, AssertionError, NotImplementedError) as error:
            is_named = isinstance(error, ConfigError) or not path
            self._problems.append(str(error) if is_named else f"[{path}] {error}")
            self._refused.add(path)

    def _value(self, current: object, value: object, hint: TypeHint, key: str) -> object:
        """Return what a field holds after `value` is laid over its `current` value."""
        options = values.alternatives(hint)
        classes = [
            option for option in options if isinstance(option, type) and dataclasses.is_dataclass(option)
        ]
        if classes or dataclasses.is_dataclass(current):
            return self._component(current, value, hint, classes, key)
        if isinstance(value, dict):
            for option in options:
                origin = values.class_of(option)
                args = get_args(option)
                if origin in (dict, Any):
                    return self._mapping(current, value, args[1] if args else Any, key)
                if origin is list and current:
                    assert isinstance(current, Iterable)
                    return self._items(current, value, args[0] if args else Any, key)
        converted = values.convert(value, hint, key, functools.partial(self._value, None))
        return tuple(converted) if isinstance(current, tuple) and isinstance(converted, list) else converted

    def _mapping(self, current: object, table: Table, hint: TypeHint, key: str) -> Table:
        merged = dict(current) if isinstance(current, dict) else {}
        for name, value in table.items():
            merged[name] = self._value(merged.get(name), value, hint, f"{key}.{name}")
        return merged

    def _items(self, current: Iterable[object], table: Table, hint: TypeHint, key: str) -> list[object]:
        """Edit items by index, as in `optimizer.param_groups.0.pattern`."""
        items = list(current)
        for index, value in table.items():
            if index not in map(str, range(len(items))):
                raise ConfigError(
                    f"{key} is a list, with no item {index}; use an index from 0 to {len(items) - 1}, "
                    f"as in {key}.0, or give the whole list."
                )
            items[int(index)] = self._value(items[int(index)], value, hint, f"{key}.{index}")
        return items

    def _component(
        self, current: object, value: object, hint: TypeHint, classes: list[type], key: str
    ) -> object:
        """Lay a table over a nested dataclass. The table may choose another class, or turn it off."""
        is_optional = types.NoneType in values.alternatives(hint)
        if is_optional and value in ("none", "None"):
            return None
        if isinstance(value, str) and value in union_members(hint):
            value = {TYPE_KEY: value}
        if isinstance(value, values.FlagText):
            value = values.parse_flag(value)
        if not isinstance(value, dict):
            raise values.mismatch(key, value, hint)

        table = dict(value)
        chosen = classes[0] if current is None else type(current)
        if TYPE_KEY in table and TYPE_KEY not in field_hints(chosen):
            chosen = _choose(table.pop(TYPE_KEY), hint, classes, key)
        elif current is None and len(classes) > 1:
            raise ConfigError(
                f"{key} is off; set {key}.{TYPE_KEY} to one of: {', '.join(union_members(hint))}."
            )
        if chosen is types.NoneType:
            if table:
                raise ConfigError(f'{key}.{next(iter(table))} has no meaning with type "none"; remove it.')
            return None
        return self.table(current if type(current) is chosen else _defaults(chosen), table, key)

    def _unknown(self, key: str, name: str, hints: dict[str, TypeHint]) -> ConfigError:
        parent = key.removesuffix(name)
        advice = suggest(name, hints)
        if advice.startswith("did you mean"):
            advice = advice.replace("mean ", f"mean {parent}", 1)
        elsewhere = [path for path in _paths(self._root, self._root_path) if path.rpartition(".")[2] == name]
        if len(elsewhere) == 1 and elsewhere != [key]:
            advice = f"did you mean {elsewhere[0]}?"
        if key in self._former_keys:
            advice = f"it is now {self._former_keys[key]}."
        return ConfigError(f"{key} is not a setting; {advice}")


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _paths(node: object, path: str) -> Iterator[str]:
    """Yield the full name of every setting below `node`."""
    if dataclasses.is_dataclass(node):
        children = {name: getattr(node, name, None) for name in field_hints(type(node))}
    elif isinstance(node, list):
        children = {str(index): item for index, item in enumerate(node[:1])}
    else:
        children = node if isinstance(node, dict) else {}
    for name, child in children.items():
        yield _join(path, str(name))
        yield from _paths(child, _join(path, str(name)))


def _defaults(config_class: type) -> object:
    """Return an instance that is not checked yet, and lacks the fields that have no default."""
    config: object = object.__new__(config_class)
    for field in dataclasses.fields(config_class):
        if field.default_factory is not dataclasses.MISSING:
            object.__setattr__(config, field.name, field.default_factory())
        elif field.default is not dataclasses.MISSING:
            object.__setattr__(config, field.name, field.default)
    return config


def _choose(name: object, hint: TypeHint, classes: list[type], key: str) -> type:
    """Return the config class that a table's `type` names."""
    members = union_members(hint)
    short_names = COMPONENTS.get(key.rstrip(".0123456789").rpartition(".")[2], {})
    name = str(name)
    if name in members:
        return members[name]
    module, _, attribute = short_names.get(name, name).rpartition(".")
    if not module or module.startswith("."):
        raise ConfigError(f'{key}.{TYPE_KEY} is "{name}"; {suggest(name, [*members, *short_names])}')
    try:
        component = getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError) as error:
        raise ConfigError(f'{key}.{TYPE_KEY} "{name}" cannot be imported ({error}).') from None
    chosen = getattr(component, "Config", component)
    # A field that is annotated with a protocol, as a dataset's is, takes any config.
    is_config = isinstance(chosen, type) and dataclasses.is_dataclass(chosen)
    if not (is_config and issubclass(chosen, tuple(classes) or object)):
        raise ConfigError(f'{key}.{TYPE_KEY} "{name}" is another kind of class; name one that fits {key}.')
    return chosen
