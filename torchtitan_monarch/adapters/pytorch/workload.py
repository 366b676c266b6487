"""A script as the launcher runs it. Importing this does not import torch."""

import functools
import importlib
import os
import re
import warnings
from dataclasses import dataclass, field
from importlib.util import decode_source

from torchtitan_monarch.adapters import versions
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.replica.workload import Train
from torchtitan_monarch.store.settings import CheckpointSettings


@dataclass(frozen=True)
class Script:
    """Describes a user's script to the launcher, as the `Workload` of the `launch` command."""

    path: str
    source: str = field(repr=False)
    """The text as it was at the launch, so that editing the file cannot change a restart."""

    arguments: tuple[str, ...]
    checkpointing: CheckpointSettings
    log_freq: int
    has_epilogue = True

    @property
    def preloader(self) -> str:
        """Transformers is slow to import, so it is preloaded, unless the script may set its variables."""
        uses_it = re.search(r"^(from|import) (transformers|trl)\b", self.source, re.MULTILINE)
        is_safe = not re.search(r"environ|putenv|dotenv", self.source)
        return f"{__name__}:{'preload_transformers' if uses_it and is_safe else 'preload'}"

    def load(self) -> Train:
        check_versions()
        from torchtitan_monarch.adapters.pytorch import runner

        return functools.partial(runner.run, self)


def check_versions() -> None:
    versions.check(names=["torch", "torchft", "torchmonarch"])


def preload() -> None:
    """Import what every rank needs, once for each host."""
    check_versions()
    importlib.import_module("torchtitan_monarch.adapters.pytorch.runner")
    importlib.import_module("torchtitan_monarch.adapters.pytorch.steps")
    from torchtitan_monarch.adapters.pytorch.patches import private

    private.preload_dynamo()


def preload_transformers() -> None:
    preload()
    importlib.import_module("transformers.trainer")


def read_script(path: str) -> str:
    """Return the script's text, or refuse a file that Python could not run."""
    if os.path.isdir(path):
        raise ConfigError(f"{path} is a folder; name a Python script.")
    if path.endswith(".toml"):
        raise ConfigError(f"{path} is not a Python script; give it to `train`, or to --config.")
    try:
        with open(path, "rb") as file:
            data = file.read()
    except OSError as error:
        raise ConfigError(f"The script {path} cannot be read ({error.strerror}).") from None
    if b"\0" in data:
        raise ConfigError(f"{path} is not a Python script in UTF-8; if it is UTF-16, save it as UTF-8.")
    try:
        with warnings.catch_warnings(action="ignore"):
            compile(data, path, "exec", dont_inherit=True)
        return decode_source(data)
    except SyntaxError as error:
        line = f": {error.text.strip()[:120]!a}" if error.text else ""
        raise ConfigError(f"{path}, line {error.lineno}, is not valid Python ({error.msg}){line}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8; save it as UTF-8.") from None
