"""This is a TorchTitan job as the launcher sees it. Importing the module does not import torch."""

from __future__ import annotations

import gc
import importlib
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import cloudpickle

from torchtitan_monarch.adapters.titan import host, patches
from torchtitan_monarch.adapters.titan.config import entry_point
from torchtitan_monarch.adapters.titan.config.deferred import DeferredRecipe, Rebuild
from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.ft.replica.workload import Train

if TYPE_CHECKING:
    from torchtitan.trainer import Trainer

    from torchtitan_monarch.ft.replica.interfaces import RankContext


@dataclass(frozen=True)
class TitanWorkload:
    """The controller sends this to every rank, which loads it and gets the function that trains."""

    pickled_config: bytes = field(repr=False)
    """The recipe's config as the controller resolved it, so editing the TOML cannot change a restart.

    If it depends on the GPU, this is a `Rebuild`, which has the file's tables as they were read.
    """

    recipes: tuple[tuple[str, str], ...]
    """The (module, function) pairs that a rank calls first, for their side effects."""

    preloader: str = f"{__name__}:preload"
    has_epilogue = False

    @classmethod
    def of(
        cls, config: Trainer.Config, recipes: tuple[tuple[str, str], ...], tables: Mapping[str, object]
    ) -> TitanWorkload:
        """`config` is the recipe's own, and `tables` are the plugin's, by name."""
        recipes = recipes or entry_point.recipes_called()
        for recipe in recipes:
            if isinstance(recipe, DeferredRecipe):
                config = Rebuild.of(recipe, config, tables)
        recipes = tuple(recipe for recipe in recipes if not isinstance(recipe, DeferredRecipe))
        # Some of TorchTitan's recipes import its chat templates, and so OpenAI's client, which is slow.
        preloader = "preload_renderers" if sys.modules.get("renderers") else "preload"
        return cls(cloudpickle.dumps(config), recipes, f"{__name__}:{preloader}")

    def load_config(self) -> Trainer.Config:
        """Return the recipe's own config, in a rank."""
        for module, function in self.recipes:
            getattr(importlib.import_module(module), function)()
        config = cloudpickle.loads(self.pickled_config)
        return config.run() if isinstance(config, Rebuild) else config

    def load(self) -> Train:
        """Import TorchTitan and make the config, which a standby does before it has a slot."""
        from torchtitan_monarch.adapters.titan.patches import noise

        gc.disable()  # TorchTitan will do so too. Collections are a fifth of the time that imports take.
        patches.install()
        noise.skip_final_sleep()
        from torchtitan_monarch.adapters.titan import process
        from torchtitan_monarch.adapters.titan.trainer import build_trainer

        gc.freeze()
        process.init_logger()
        config = host.adapt(self.load_config())
        config.metrics.disable_color_printing = True

        def train(settings: FaultToleranceConfig, context: RankContext) -> None:
            trainer = build_trainer(config, settings, context)
            trainer.train()
            trainer.close()

        return train


def preload_torchtitan() -> None:
    """Do the part of `preload` that the controller needs too."""
    patches.install()
    importlib.import_module("torchtitan.trainer")


def preload() -> None:
    """Import what every rank needs, in the process from which ranks are forked."""
    preload_torchtitan()
    importlib.import_module("torchtitan_monarch.adapters.titan.trainer")
    importlib.import_module("torchtitan_monarch.recipes.quickstart")


def preload_renderers() -> None:
    preload()
    importlib.import_module("renderers")
