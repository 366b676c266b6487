"""What `--module torchtitan_monarch` finds: `--config` is a TOML path or the name of a shipped file."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from torchtitan_monarch import plugin
from torchtitan_monarch.adapters.titan import patches
from torchtitan_monarch.adapters.titan.config import checks, loading
from torchtitan_monarch.errors import EXIT_BAD_INPUT, ConfigError


def load(name_or_path: str, flags: Sequence[str] = ()) -> Any:
    """The `Trainer.Config` of a TOML file: its recipe, then its tables, then `flags`.

    It is the same on any host. `plugin.validate` and `check_files` say whether it can run on this one.
    """
    return loading.resolve(name_or_path, list(flags), plugin.with_fault_tolerance)


def check_files(config: Any) -> None:
    """If this host will train, refuse a missing checkpoint, tokenizer or dataset, and what it cannot run."""
    check_initial_checkpoint(config)
    if _trains_here(config):
        patches.check(config)
        checks.check_local_files(config)


def check_initial_checkpoint(config: Any) -> None:
    if _trains_here(config):
        checks.check_initial_checkpoint(config)


def _trains_here(config: Any) -> bool:
    return not config.monarch.enable or config.monarch.scheduler == "local"


def _flags_for(name: str) -> list[str] | None:
    """This process's other flags, if it was started with `--config name` and not for `--help`."""
    flags: list[str] = []
    chosen = {}
    words = iter(sys.argv[1:])
    for word in words:
        option, equals, value = word.partition("=")
        if option in ("--module", "--config"):
            chosen[option] = value if equals else next(words, "")
        else:
            flags.append(word)
    return flags if chosen.get("--config") == name and not {"-h", "--help"} & set(flags) else None


def __getattr__(name: str) -> Callable[[], Any]:
    # Tools probe modules for names like these.
    if name.startswith("_") and not name.endswith(".toml"):
        raise AttributeError(name)

    # The work happens in the call, since TorchTitan hides what goes wrong during the import.
    def recipe() -> Any:
        try:
            flags = _flags_for(name)
            config = load(name, patches.of_this_release("parsed_flags").ours(flags or []))
            if flags is not None:
                check_files(config)
                patches.of_this_release("parsed_flags").mark_as_final(config)
        except ConfigError as error:
            print(f"error: {error}", file=sys.stderr)
            sys.exit(EXIT_BAD_INPUT)
        return config

    return recipe
