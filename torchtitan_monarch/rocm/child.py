"""Calls into GPU libraries from a short-lived process.

Such a call can hang or crash its caller, and it fixes the caller's device mask for good.
"""

import json
import subprocess
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

from torchtitan_monarch import background

# No site-packages, so it starts in milliseconds. It leaves through _exit to skip the runtime's teardown.
_MAIN = """
import importlib, json, os, sys
root, module, name, arguments = sys.argv[1:]
sys.path.append(root)
answer = os.dup(1)
os.dup2(2, 1)
result = getattr(importlib.import_module(module), name)(*json.loads(arguments))
os.write(answer, json.dumps(result).encode())
os._exit(0)
"""


T = TypeVar("T")


class ChildError(RuntimeError):
    """The child hung or crashed."""


def await_go_ahead() -> None:
    """In the child, wait until the caller's `meanwhile` has returned."""
    sys.stdin.read()


def call(
    function: Callable[..., T],
    *arguments: object,
    environ: Mapping[str, str],
    seconds: float,
    meanwhile: Callable[[], object] = lambda: None,
) -> T:
    """Call a function that needs only this package and the standard library, and return its result.

    The arguments and the result travel as JSON, so a tuple arrives as a list. `meanwhile` is called while
    the child starts, and `seconds` count from its return.
    """
    root = Path(__file__).parents[__name__.count(".")]
    target = [str(root), function.__module__, function.__name__, json.dumps(arguments)]
    child = subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", _MAIN, *target],
        env=environ,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
    )
    try:
        meanwhile()
        answer, errors = child.communicate(timeout=seconds)  # This closes its input first.
    except subprocess.TimeoutExpired:
        child.kill()
        # A process that is stuck in the kernel driver does not die when killed.
        background.start("reaper", child.communicate)
        raise ChildError(f"no answer within {seconds:g} s") from None
    if child.returncode:
        ending = f"signal {-child.returncode}" if child.returncode < 0 else f"status {child.returncode}"
        raise ChildError(f"it ended with {ending} {errors[-500:]}".strip())
    return json.loads(answer)
