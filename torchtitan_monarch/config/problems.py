"""These helpers gather the mistakes in a config, so that one run reports them all."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torchtitan_monarch.errors import ConfigError


class ConfigErrors(ConfigError):
    """Reports one or more mistakes at once, each on its own line."""

    def __init__(self, messages: Iterable[str]) -> None:
        self.messages = list(dict.fromkeys(messages))
        super().__init__(self.messages)

    def __str__(self) -> str:
        return "\n".join(self.messages)


class RefusedSetting(str):
    """Stands in a translated table for a setting that has no translation. Its text is the message."""


def messages_of(error: ConfigError) -> list[str]:
    return error.messages if isinstance(error, ConfigErrors) else [str(error)]


@contextmanager
def gathering(messages: list[str]) -> Iterator[None]:
    """Add a `ConfigError` to `messages`, and go on after the block."""
    try:
        yield
    except ConfigError as error:
        messages += messages_of(error)


def raise_any(messages: list[str]) -> None:
    if messages:
        raise ConfigErrors(messages)


def suggest(name: str, valid: Iterable[str]) -> str:
    """Return the end of a message about an unknown `name`: the nearest valid one, or all of them."""
    by_folded = {choice.lower(): choice for choice in valid}
    nearest = difflib.get_close_matches(name.lower(), by_folded, n=1)
    if nearest:
        return f"did you mean {by_folded[nearest[0]]}?"
    return f"use one of: {', '.join(sorted(by_folded.values()))}." if by_folded else "remove it."
