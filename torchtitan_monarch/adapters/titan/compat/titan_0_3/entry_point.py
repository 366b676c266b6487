"""TorchTitan 0.3's `torchtitan.train` makes a flag of every config field, and parses them with tyro."""

from typing import Annotated

import tyro

from torchtitan_monarch.config.schema import FaultToleranceConfig

# This keeps each switch a pair of flags on TorchTitan's command line, although it may be unset.
for _name, _hint in FaultToleranceConfig.__annotations__.items():
    if _hint == bool | None:
        FaultToleranceConfig.__annotations__[_name] = Annotated[bool | None, tyro.conf.DisallowNone]


def flags_to_apply(flags: list[str]) -> list[str]:
    """We apply them all, since tyro knows neither `[base]` nor the keys of TorchTitan 0.2."""
    return flags


def declare_final(config: object) -> None:
    from torchtitan_monarch.adapters.titan.patches import titan_0_3

    titan_0_3.skip_next_parse(config)


def type_of_recipes_field() -> object:
    return Annotated[tuple, tyro.conf.Suppress]
