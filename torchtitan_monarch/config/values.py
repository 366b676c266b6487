"""This module checks a TOML value, or the text of a flag, against a field's annotation."""

import json
import math
import types
from collections.abc import Callable
from dataclasses import is_dataclass
from typing import Annotated, Any, Literal, TypeAlias, Union, get_args, get_origin

import tomli

from torchtitan_monarch.errors import ConfigError

TypeHint: TypeAlias = object
"""An annotation, such as `int` or `list[str] | None`."""

_SCALAR_NAMES: dict[TypeHint, str] = {
    bool: "true or false",
    int: "an integer",
    float: "a number",
    str: "a string",
}


class FlagText(str):
    """Marks text from the command line, whose type only the field that receives it can tell."""


def alternatives(hint: TypeHint) -> list[TypeHint]:
    """Return the members of a union, or the one type, without `Annotated` wrappers."""
    if get_origin(hint) is Annotated:
        return alternatives(get_args(hint)[0])
    if get_origin(hint) in (Union, types.UnionType):
        return [option for member in get_args(hint) for option in alternatives(member)]
    return [hint]


def class_of(hint: TypeHint) -> TypeHint:
    """Return `list` for `list[str]`, and a plain class as it is."""
    return get_origin(hint) or hint


def describe(hint: TypeHint) -> str:
    """Say what a field accepts, in words."""
    words = []
    for option in alternatives(hint):
        if option in _SCALAR_NAMES:
            words.append(_SCALAR_NAMES[option])
        elif option is types.NoneType:
            words.append('"none"')
        elif get_origin(option) is Literal:
            words += map(json.dumps, get_args(option))
        elif class_of(option) in (list, tuple):
            words.append("a list")
        elif is_dataclass(option) or class_of(option) is dict:
            words.append("a table")
        else:
            words.append("a Python object, in a recipe")
    return " or ".join(dict.fromkeys(words))


def mismatch(key: str, value: object, hint: TypeHint) -> ConfigError:
    """Return the error for a value that does not have its field's type."""
    shown = json.dumps(value, default=str, ensure_ascii=False)
    shown = shown if len(shown) <= 60 else shown[:57] + "..."
    advice = f"set it to {describe(hint)}"
    if _is_needlessly_quoted(value, hint):
        advice += ", without quotes"
    return ConfigError(f"{key} is {shown}; {advice}.")


def _is_needlessly_quoted(value: object, hint: TypeHint) -> bool:
    """Whether a TOML string spells a number or a boolean that the field would take."""
    if type(value) is not str:
        return False
    spelled = type(parse_flag(value))
    return spelled in (bool, int, float) and spelled in alternatives(hint)


def parse_flag(text: str) -> object:
    """Return a flag's text as the TOML value that it spells, or else as a string."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    for parse in (int, float, lambda text: tomli.loads(f"value = {text}")["value"]):
        try:
            return parse(text)
        except (ValueError, RecursionError):
            continue
    return str(text)


def convert(
    value: object, hint: TypeHint, key: str, convert_item: Callable[[object, TypeHint, str], object]
) -> object:
    """Return `value` as the type `hint`. `convert_item(item, hint, key)` converts the items of a list."""
    options = alternatives(hint)
    for option in options:
        if get_origin(option) is Literal and isinstance(value, str) and value in get_args(option):
            return str(value)
    if types.NoneType in options and value in ("none", "None"):
        return None
    if isinstance(value, FlagText):
        value = _read_flag(value, options)
    if isinstance(value, float) and math.isnan(value):
        raise mismatch(key, value, hint)

    for option in options:
        if _fits(value, option):
            return value
        if class_of(option) in (list, tuple) and isinstance(value, list):
            hints = _item_hints(option, len(value))
            if len(hints) == len(value):
                items = [convert_item(item, hints[i], f"{key}.{i}") for i, item in enumerate(value)]
                return tuple(items) if class_of(option) is tuple else items
    if float in options and type(value) is int and abs(value) < 2**63:
        return float(value)
    if int in options and type(value) is float and value.is_integer():
        return int(value)  # As in `steps = 1e4`.
    raise mismatch(key, value, hint)


def _fits(value: object, option: TypeHint) -> bool:
    """Whether a value needs no conversion. Types are compared exactly, since Python has `True == 1`."""
    if get_origin(option) is Literal:
        return any(value == choice and type(value) is type(choice) for choice in get_args(option))
    return option is Any or (option in _SCALAR_NAMES and type(value) is option)


def _item_hints(sequence: TypeHint, length: int) -> tuple[TypeHint, ...]:
    """Return the type of each item. A tuple of fixed length has its own number of them."""
    args = get_args(sequence)
    if class_of(sequence) is tuple and args and args[-1] is not Ellipsis:
        return args
    return (args[0] if args else Any,) * length


def _read_flag(text: str, options: list[TypeHint]) -> object:
    if str in options:
        return str(text)
    if any(class_of(option) in (list, tuple) for option in options) and text[:1] != "[":
        return [FlagText(item.strip()) for item in text.split(",") if item.strip()]
    return parse_flag(text)
