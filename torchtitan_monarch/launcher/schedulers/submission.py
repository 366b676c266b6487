"""Helps a scheduler to run this same command inside a cluster: its words, and YAML to carry them."""

import os
import re
import signal
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

import yaml

from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.launcher.job import Job

T = TypeVar("T")

_CONFIG_FOLLOWS = ("train", "--cluster", "--config", "--job.config_file", "--job.config-file")
_PLAIN = re.compile(r"(?!(y|n|yes|no|on|off|true|false|null)$)[a-z/][\w./-]*", re.IGNORECASE | re.ASCII)


def own_command(job: Job, python: str, relocate: Callable[[Path], str]) -> list[str]:
    """Return this process's command, for `python`.

    `relocate` gives a config's or script's path in the cluster.
    """
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    if spec is not None:
        command = [python, "-m", spec.name.removesuffix(".__main__")]
    elif Path(sys.argv[0]).name == "torchtitan-monarch":
        command = [python, "-m", "torchtitan_monarch"]
    elif os.path.isfile(sys.argv[0]):
        command = [python, relocate(Path(sys.argv[0]))]
    else:
        raise ConfigError(
            "This scheduler runs your command again inside the cluster, which a notebook or `python -c` "
            "does not allow. Start the job from a script, or with `torchtitan-monarch train`."
        )
    index = len(sys.argv) - job.num_script_words
    script = sys.argv[index:]
    for word in sys.argv[1:index]:
        if word == "--dry-run":
            continue
        option, equals, value = word.partition("=")
        if command[-1] in _CONFIG_FOLLOWS and os.path.isfile(word):
            word = relocate(Path(word))
        elif equals and option in _CONFIG_FOLLOWS and os.path.isfile(value):
            word = f"{option}={relocate(Path(value))}"
        command.append(word)
    return [*command, *(relocate(Path(path)) for path in script[:1]), *script[1:]]


def heed_ctrl_c() -> None:
    """Stop on SIGINT as a controller does, even in the background of a script, where SIGINT is ignored."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        # YAML readers disagree on what `n`, `1e3` and `0o7` are, so only plain words go unquoted.
        if _PLAIN.fullmatch(text):
            style = None
        elif "\n" in text:
            style = "|"
        else:
            style = '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)


def to_yaml(*documents: Mapping[str, object]) -> str:
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, explicit_start=True, width=1 << 30)


def without_blanks(table: Mapping[str, T]) -> dict[str, T]:
    """Return a table without its unset and empty values."""
    return {key: value for key, value in table.items() if value not in (None, "", [], {})}
