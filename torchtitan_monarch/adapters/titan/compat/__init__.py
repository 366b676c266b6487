"""The adapter is written for TorchTitan 0.4 on a recent torch, and this package serves all that is older.

- `titan_0_3/` runs the adapter on TorchTitan 0.3.
- `keys_0_3/` translates 0.3's keys, which our docs and TOML files use, when 0.4 is installed.
- `keys_0_2.py` translates the TOML files of TorchTitan 0.1 and 0.2.
- `checkpoints_0_3.py` resumes 0.3's checkpoints on 0.4.
- `older_torch.py` changes or refuses the settings that torch before 2.15 cannot run.

Code outside this package meets TorchTitan 0.3 in three ways:

- It reads a config's fields by 0.4's names, through `as_0_4`. The config's classes are not patched, since a
  user's recipe may tell the releases apart by their attributes.
- A function that 0.3 needs in another form is marked `replaced_on_0_3`.
- A module that cannot even be imported on 0.3 has a twin, and `installed` chooses between the two.

To drop 0.3, delete `titan_0_3/` and `patches/titan_0_3.py`, and the few branches on `is_0_4` that lead to
them. `replaced_on_0_3`, `as_0_4` and `installed` then change nothing, and can go at leisure.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, ParamSpec, TypeVar

from torchtitan_monarch.adapters.versions import is_0_4

if TYPE_CHECKING:
    from torchtitan.trainer import Trainer

P = ParamSpec("P")
R = TypeVar("R")


def replaced_on_0_3(module: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Mark a function for which, on TorchTitan 0.3, its namesake in `titan_0_3/<module>.py` runs."""

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def for_installed_release(*args: P.args, **kwargs: P.kwargs) -> R:
            if is_0_4():
                return function(*args, **kwargs)
            replacement = getattr(
                importlib.import_module(f"{__name__}.titan_0_3.{module}"), function.__name__
            )
            return replacement(*args, **kwargs)

        return for_installed_release

    return decorate


@replaced_on_0_3("config")
def as_0_4(config: Trainer.Config) -> Trainer.Config:
    """Return the config with 0.4's fields.

    On 0.3 that is a view, so never copy it or give it to TorchTitan.
    """
    return config


@replaced_on_0_3("config")
def installed_key(key: str) -> str:
    """Return the installed release's name for a key of TorchTitan 0.4."""
    return key


@replaced_on_0_3("config")
def shown_batch_size(config: Trainer.Config, num_tokens: int) -> int:
    """Return a batch's size in the unit of the installed release's keys, for a message."""
    return num_tokens
