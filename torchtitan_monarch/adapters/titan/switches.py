"""A checkpointer and a validator with release 1's `enable`.

TorchTitan 0.4 turns one off by setting it to None, which forgets its settings. A later file or flag may turn
it on again, and a job that is stopped saves in `checkpoint.folder` even if checkpoints are off.
"""

from dataclasses import dataclass
from typing import Any

from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.validator import Validator


class SwitchedCheckpointer(CheckpointManager):
    @dataclass(kw_only=True, slots=True)
    class Config(CheckpointManager.Config):
        enable: bool = False

        def build(self, **arguments: Any) -> Any:
            return CheckpointManager.Config.build(self, **arguments) if self.enable else _Off()


class SwitchedValidator(Validator):
    @dataclass(kw_only=True, slots=True)
    class Config(Validator.Config):
        enable: bool = False

        def build(self, **arguments: Any) -> Any:
            return Validator.Config.build(self, **arguments) if self.enable else _Off()


class _Off:
    def _decline(self, *args: object, **kwargs: object) -> bool:
        return False

    load = save = maybe_wait_for_staging = close = should_validate = _decline
