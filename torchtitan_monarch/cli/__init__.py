"""This package is the `torchtitan-monarch` command.

`parser.py` defines every command's arguments, and names the function that runs the command:

- `training.py` has `train`, `launch` and `migrate`.
- `monitoring.py` has `status`, `report` and `logs`.
- `operations.py` has `scale`, `drain`, `save`, `stop`, `rollback` and `export`.
- `hosts.py` has `doctor` and `lighthouse`.

Every command loads those four files, and torch takes seconds to import. So each function in them imports what
it needs when it is called. The three longest commands continue in `launch.py`, `rollback.py` and `export.py`.
"""

import os
import signal
import sys
from collections.abc import Sequence

from torchtitan_monarch.cli import training
from torchtitan_monarch.cli.parser import build_parser
from torchtitan_monarch.errors import EXIT_BAD_INPUT, ConfigError


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    try:
        return _run(list(sys.argv[1:] if argv is None else argv))
    except ConfigError as error:
        print(f"error: {error}", file=sys.stderr)
        return EXIT_BAD_INPUT
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # As after `| head`. Python would report it again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE


def _run(words: list[str]) -> int:
    # Any setting can be a flag of `train` or `launch`, so those two read their own words.
    if words[:1] == ["train"] and not _asks_for_help(words):
        return training.train(words[1:])
    if words[:1] == ["launch"]:
        flags, script = training.split_script(words[1:])
        if not _asks_for_help(flags):
            return training.launch(flags, script)
        words = ["launch", "--help"]
    arguments = build_parser().parse_args(words)
    return arguments.run(arguments)


def _asks_for_help(words: list[str]) -> bool:
    return "-h" in words or "--help" in words
