"""This package makes a job's config from a TorchTitan recipe, TOML files and flags, and checks it.

Begin with `loading.py`. Importing the package does not import torch.
"""

from typing import TYPE_CHECKING

from torchtitan_monarch.config.schema import ChaosConfig, FaultToleranceConfig, MonarchConfig

if TYPE_CHECKING:
    from torchtitan.trainer import Trainer

    class JobConfig(Trainer.Config):
        """Describes to type checkers the config that `plugin.with_fault_tolerance` returns.

        The real class is made at run time, since it derives from the recipe's own config class.
        """

        monarch: MonarchConfig
        fault_tolerance: FaultToleranceConfig
        chaos: ChaosConfig
        recipes: tuple[tuple[str, str], ...]
        """The (module, function) pairs that each replica calls first."""

        recipe_type: type[Trainer.Config]
        """The recipe's own config class, which has none of these fields."""
