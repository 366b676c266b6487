"""A TorchTitan job as the launcher runs it. Importing this does not import torch."""

import gc
import importlib
import itertools
import sys
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import cloudpickle

from torchtitan_monarch.adapters.titan import patches
from torchtitan_monarch.adapters.titan.config.deferred import DeferredRecipe, Rebuild
from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.ft.replica.workload import Train

if TYPE_CHECKING:
    from torchtitan_monarch.ft.replica.interfaces import RankContext


@dataclass(frozen=True)
class TitanWorkload:
    pickled_config: bytes = field(repr=False)
    """The recipe's config as the controller resolved it, so editing the TOML cannot change a restart.

    If it depends on the GPU, this is a `Rebuild`, which has the file's tables as they were read.
    """

    recipes: tuple[tuple[str, str], ...]
    preloader = f"{__name__}:preload"
    has_epilogue = False

    @classmethod
    def of(cls, config: Any, recipes: tuple[tuple[str, str], ...], tables: dict[str, Any]) -> "TitanWorkload":
        recipes = recipes or _recipe_on_command_line()
        for recipe in recipes:
            if isinstance(recipe, DeferredRecipe):
                config = Rebuild.of(recipe, config, tables)
        recipes = tuple(recipe for recipe in recipes if not isinstance(recipe, DeferredRecipe))
        return cls(cloudpickle.dumps(config), recipes)

    def load_config(self) -> Any:
        for module, function in self.recipes:
            getattr(importlib.import_module(module), function)()
        config = cloudpickle.loads(self.pickled_config)
        return config.run() if isinstance(config, Rebuild) else config

    def load(self) -> Train:
        from torchtitan_monarch.adapters.titan.patches import no_final_sleep

        gc.disable()  # As TorchTitan will. Collections are a fifth of the time that imports take.
        patches.install()
        no_final_sleep.install()
        from torchtitan_monarch.adapters.titan import process
        from torchtitan_monarch.adapters.titan.trainer import build_trainer

        gc.freeze()
        process.init_logger()
        config = patches.adapt(self.load_config())
        config.metrics.disable_color_printing = True

        def train(settings: FaultToleranceConfig, context: "RankContext") -> None:
            trainer = build_trainer(config, settings, context)
            trainer.train()
            trainer.close()

        return train


def preload_torchtitan() -> None:
    """The part of `preload` that the controller needs too."""
    patches.install()
    importlib.import_module("torchtitan.trainer")


def preload() -> None:
    preload_torchtitan()
    importlib.import_module("torchtitan_monarch.adapters.titan.trainer")
    importlib.import_module("torchtitan_monarch.recipes.quickstart")


def _recipe_on_command_line() -> tuple[tuple[str, str], ...]:
    """The user's function that `torchtitan.train --module M --config F` called, if any."""
    words = [word for argument in sys.argv[1:] for word in argument.split("=", 1)]
    flags = dict(itertools.pairwise(words))
    module, function = flags.get("--module", ""), flags.get("--config", "")
    names = (name for name in (f"{module}.config_registry", module) if name in sys.modules)
    return tuple((name, function) for name in names if function in vars(sys.modules[name]))[:1]
