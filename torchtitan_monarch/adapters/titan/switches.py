"""These are TorchTitan's checkpointer and validator, with an `enable` key.

TorchTitan turns either off by setting it to None, which forgets its settings. But a later file or flag may
turn it on again, and a job that is stopped saves in `checkpoint.folder` even if checkpoints are off.
"""

from dataclasses import dataclass

from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.validator import Validator


class SwitchedCheckpointer(CheckpointManager):
    """This checkpointer keeps its settings while it is off."""

    @dataclass(kw_only=True, slots=True)
    class Config(CheckpointManager.Config):
        """These are TorchTitan's settings, and `enable`."""

        enable: bool = False

        def build(self, **arguments: object) -> "CheckpointManager | _Off":
            return CheckpointManager.Config.build(self, **arguments) if self.enable else _Off()


class SwitchedValidator(Validator):
    """This validator keeps its settings while it is off."""

    @dataclass(kw_only=True, slots=True)
    class Config(Validator.Config):
        """These are TorchTitan's settings, and `enable`."""

        enable: bool = False

        def build(self, **arguments: object) -> "Validator | _Off":
            return Validator.Config.build(self, **arguments) if self.enable else _Off()


class _Off:
    """This stands in for either component, and does nothing."""

    def _decline(self, *args: object, **kwargs: object) -> bool:
        return False

    load = save = maybe_wait_for_staging = close = should_validate = _decline
