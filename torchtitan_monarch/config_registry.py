"""TorchTitan's `--module torchtitan_monarch` finds this module. `--config` is a TOML file's path or name."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from torchtitan_monarch import plugin
from torchtitan_monarch.adapters.titan import host
from torchtitan_monarch.adapters.titan.config import checks, entry_point, loading
from torchtitan_monarch.errors import EXIT_BAD_INPUT, ConfigError

if TYPE_CHECKING:
    from torchtitan_monarch.adapters.titan.config import JobConfig


def load(name_or_path: str, flags: Sequence[str] = ()) -> JobConfig:
    """Return the `Trainer.Config` of a TOML file: its recipe, then its tables, then `flags`.

    The result is the same on any host. `plugin.validate` and `check_files` say whether it can run on this
    one.
    """
    return loading.resolve(name_or_path, list(flags), plugin.with_fault_tolerance)


def check_files(config: JobConfig) -> None:
    """If this host will train, refuse a missing checkpoint, tokenizer or dataset, and what it cannot run."""
    check_initial_checkpoint(config)
    if _trains_here(config):
        host.check(config)
        checks.check_local_files(config)


def check_initial_checkpoint(config: JobConfig) -> None:
    """If this host will train, refuse a missing `checkpoint.initial_load_path`."""
    if _trains_here(config):
        checks.check_initial_checkpoint(config)


def _trains_here(config: JobConfig) -> bool:
    return not config.monarch.enable or config.monarch.scheduler == "local"


def __getattr__(name: str) -> Callable[[], JobConfig]:
    """TorchTitan looks `--config` up as a function of this module, so every name is a recipe."""
    # Tools probe modules for names like these.
    if name.startswith("_") and not name.endswith(".toml"):
        raise AttributeError(name)

    # The work happens in the call, since TorchTitan hides what goes wrong during the import.
    def recipe() -> JobConfig:
        try:
            flags = entry_point.flags_given_with(name)
            config = load(name, entry_point.flags_to_apply(flags or []))
            if flags is not None:
                check_files(config)
                entry_point.declare_final(config)
        except ConfigError as error:
            print(f"error: {error}", file=sys.stderr)
            sys.exit(EXIT_BAD_INPUT)
        return config

    return recipe
