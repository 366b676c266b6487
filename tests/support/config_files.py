"""Helpers for tests of TOML files."""

from pathlib import Path

import pytest

from torchtitan_monarch import config_registry
from torchtitan_monarch.adapters.versions import is_0_4
from torchtitan_monarch.errors import ConfigError

TINY = '[base]\nmodule = "torchtitan_monarch"\nconfig = "quickstart"\nflavor = "tiny"\n'


def by_release(on_0_4, on_0_3):
    """Return whichever value belongs to the installed TorchTitan."""
    return on_0_4 if is_0_4() else on_0_3


def write(folder: Path, text: str, name: str = "job.toml") -> str:
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return str(path)


def refusal(name_or_path: str, *flags: str) -> str:
    """The one line with which loading fails."""
    with pytest.raises(ConfigError) as caught:
        config_registry.load(name_or_path, flags)
    assert "\n" not in str(caught.value)
    return str(caught.value)
