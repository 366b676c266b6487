"""What `launch` leaves in a rank's process for the script to find."""

import contextlib
from dataclasses import dataclass, field
from typing import Literal

from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.ft.replica.interfaces import SupervisedRankContext
from torchtitan_monarch.store.settings import CheckpointSettings


@dataclass
class LaunchedJob:
    """Carries the job into the script, whose `loop.Run` or mixin finds it through `current`."""

    settings: FaultToleranceConfig
    checkpointing: CheckpointSettings
    context: SupervisedRankContext
    log_freq: int
    stage: Literal["before", "built", "training", "stopped", "complete"] = "before"
    """Where the script is, with respect to its loop."""

    around_loop: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    """The script's exceptions pass through this stack. An iterator never sees those of its loop's body."""


_current: LaunchedJob | None = None


def current() -> LaunchedJob | None:
    """Return the job, or None unless `launch` has started this process."""
    return _current


def set_current(launched: LaunchedJob) -> None:
    global _current
    _current = launched
