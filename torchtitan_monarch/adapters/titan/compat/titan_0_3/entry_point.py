"""Keep `torchtitan.train` from parsing flags that this package has applied already.

Its parser knows neither `[base]` nor the 0.2 names, so the two entry points would differ.
Remove when a config registry can return a final config.
"""

from typing import Annotated, Any

import tyro

from torchtitan_monarch.config.schema import FaultToleranceConfig

HiddenTuple = Annotated[tuple, tyro.conf.Suppress]
# Keeps it a pair of flags on TorchTitan's command line, although it may be unset.
FaultToleranceConfig.__annotations__["outer_nesterov"] = Annotated[bool | None, tyro.conf.DisallowNone]


def ours(flags: list[str]) -> list[str]:
    """Those of `torchtitan.train`'s flags that this package applies."""
    return flags


def mark_as_final(config: object) -> None:
    """Make the next parse return `config` as it is, if that is the config being parsed."""
    parse = tyro.cli

    def parse_once(*args: Any, **kwargs: Any) -> Any:
        tyro.cli = parse
        return config if kwargs.get("default") is config else parse(*args, **kwargs)

    tyro.cli = parse_once  # type: ignore[assignment]
