"""These are TorchTitan's checkpointer and validator, with an `enable` key.

TorchTitan turns either off by setting it to None, which forgets its settings. But a later file or flag may
turn it on again, and a job that is stopped saves in `checkpoint.folder` even if checkpoints are off.
"""

from dataclasses import dataclass

from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.validator import Validator


class SwitchedCheckpointer(CheckpointManager):
    """Adds an `enable` key to TorchTitan's checkpointer, whose settings then survive being turned off."""

    @dataclass(kw_only=True, slots=True)
    class Config(CheckpointManager.Config):
        """Builds the real component only if `enable` is set."""

        enable: bool = False

        def build(self, **arguments: object) -> "CheckpointManager | _Off":
            return CheckpointManager.Config.build(self, **arguments) if self.enable else _Off()


class SwitchedValidator(Validator):
    """Adds an `enable` key to TorchTitan's validator, whose settings then survive being turned off."""

    @dataclass(kw_only=True, slots=True)
    class Config(Validator.Config):
        """Builds the real component only if `enable` is set."""

        enable: bool = False

        def build(self, **arguments: object) -> "Validator | _Off":
            return Validator.Config.build(self, **arguments) if self.enable else _Off()


class _Off:
    """Stands in for a checkpointer or a validator that is off, and does nothing."""

    def _decline(self, *args: object, **kwargs: object) -> bool:
        return False

    load = save = maybe_wait_for_staging = close = should_validate = _decline
