"""Wraps the trainer's checkpointer, so that TorchTitan's loop drives the session."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torchtitan.components.checkpointer import CheckpointManager


class JoiningCheckpointer:
    """Stands in for the checkpointer. The job, not the trainer, decides what to load and when to save."""

    def __init__(self, inner: CheckpointManager, join: Callable[[], None]) -> None:
        self._inner = inner
        self._join = join

    def __getattr__(self, name: str) -> object:
        return getattr(self._inner, name)

    def load(self, step: int = -1) -> bool:
        """Join the job, where TorchTitan would load a checkpoint."""
        self._join()
        return True

    def save(self, curr_step: int, last_step: bool = False) -> bool:
        """Save nothing, because one replica saves for all, at a commit."""
        return False
