"""Runs the user's script in a rank as `python` would, and holds it to its loop."""

import contextlib
import gc
import io
import linecache
import os
import sys
import types
from typing import TextIO, cast

from torch.optim.optimizer import register_optimizer_step_pre_hook

from torchtitan_monarch.adapters.pytorch import random_state
from torchtitan_monarch.adapters.pytorch.launched import LaunchedJob, set_current
from torchtitan_monarch.adapters.pytorch.workload import Script
from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.errors import ConfigError, FatalError
from torchtitan_monarch.ft.replica.group import limit_waits
from torchtitan_monarch.ft.replica.interfaces import SupervisedRankContext

# All replicas must start from the same weights, so that the first sync moves no state.
_DEFAULT_SEED = 0
_MAX_OWN_STEPS = 20
_USE_THE_API = (
    "A script for `launch` trains in `for batch in torchtitan_monarch.loop.Run(...)`, or with the mixin "
    "of torchtitan_monarch.huggingface."
)


def run(script: Script, settings: FaultToleranceConfig, context: SupervisedRankContext) -> None:
    """Run the script to its end, and raise if it has ended anywhere but after its loop."""
    launched = LaunchedJob(settings, script.checkpointing, context, script.log_freq)
    set_current(launched)
    limit_waits(settings.collective_timeout_seconds)
    random_state.seed_all(_DEFAULT_SEED)
    _refuse_training_alone(launched, script)
    # Or `logs` would lag, and miss the end.
    cast(io.TextIOWrapper, sys.stdout).reconfigure(line_buffering=True)
    stderr = _LastLineRecorder(sys.stderr)
    sys.stderr = stderr
    main = _install_as_main(script)
    with launched.around_loop:
        status: object = None
        try:
            exec(compile(script.source, script.path, "exec", dont_inherit=True), vars(main))
        except SystemExit as request:
            status = request.code
        _check_end(launched, os.path.basename(script.path), status, stderr.last_line)
    # The process is killed next, so files that the script has left open are closed now.
    vars(main).clear()
    gc.collect()


def _install_as_main(script: Script) -> types.ModuleType:
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__ = script.path
    sys.argv[:] = [script.path, *script.arguments]
    sys.path.insert(0, os.path.dirname(os.path.realpath(script.path)))
    # With no time in its entry, tracebacks quote this text whatever becomes of the file.
    lines = [f"{line}\n" for line in script.source.split("\n")]
    linecache.cache[script.path] = (len(script.source), None, lines, script.path)
    return main


def _check_end(launched: LaunchedJob, name: str, status: object, last_line: str) -> None:
    how = "ended"
    if status:
        said = f' after printing "{last_line}"' if last_line else ""
        how = f"exited with status {status}{said}" if isinstance(status, int) else f'exited with "{status}"'
    match launched.stage:
        case "before" | "built":
            raise ConfigError(
                f"{name} {how}, before its loop began. {'' if status else _USE_THE_API}".strip()
            )
        case "training" if status:
            raise RuntimeError(f"{name} {how}, inside its loop.")
        case "training":
            raise ConfigError(
                f"{name} left its loop before training was complete, by `break`, `return` or `exit`. To end "
                "the job early, call run.finish() and go on until the loop ends by itself."
            )
        case "complete" if status:
            raise FatalError(f"{name} {how}, after its loop.")


def _refuse_training_alone(launched: LaunchedJob, script: Script) -> None:
    """Stop a script that does not use our API, which would train in every replica to no purpose."""
    num_steps = 0

    def count(*_: object) -> None:
        nonlocal num_steps
        if launched.stage != "before":
            return
        num_steps += 1
        if num_steps > _MAX_OWN_STEPS:
            name = os.path.basename(script.path)
            raise ConfigError(f"{name} has taken {_MAX_OWN_STEPS} optimizer steps by itself. {_USE_THE_API}")

    launched.around_loop.callback(register_optimizer_step_pre_hook(count).remove)


class _LastLineRecorder:
    """A stream that remembers its last line, in which a script that exits has usually said why."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.last_line = ""

    def write(self, text: str) -> int:
        with contextlib.suppress(IndexError):
            self.last_line = text.strip().splitlines()[-1][:300]
        return self._stream.write(text)

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)
