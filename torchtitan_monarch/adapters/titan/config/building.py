"""Call the recipe and lay the tables over it, on a host that may lack the GPUs that it asks about."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torchtitan_monarch import rocm
from torchtitan_monarch.adapters.titan import patches
from torchtitan_monarch.adapters.titan.config import base, checks, deferred
from torchtitan_monarch.config import overlay
from torchtitan_monarch.config.problems import ConfigErrors, messages_of
from torchtitan_monarch.errors import ConfigError

if TYPE_CHECKING:
    from torchtitan_monarch.adapters.titan.patches.gpu_questions import StandIn

logger = logging.getLogger(__name__)

# A module is imported once, so a second job of this process would not hear it ask.
_asked_on_import: set[str | None] = set()


@dataclass(frozen=True)
class ConfigSource:
    """All that a config is made from. The tables are as they were read, whatever becomes of the files."""

    base: base.BaseConfig
    layers: list[tuple[str, overlay.Table]]
    extend: Callable[..., Any]

    def build(self) -> Any:
        patches.install()
        from torchtitan_monarch.adapters.titan.pretrained import job as pretrained
        from torchtitan_monarch.recipes.dataloader import hold_out_for_validation

        try:
            with overlay.naming(self.layers[0][0]):
                recipe, recipes = base.build(self.base)
                if self.base.hf_model is not None:
                    pretrained.apply(recipe, self.base.hf_model, [table for _, table in self.layers])
                config = self.extend(recipe, recipes=recipes)
        except ConfigError as error:
            raise ConfigErrors([*messages_of(error), *overlay.refusals(self.layers)]) from None
        translator = patches.of_this_release("recipes").translator_for(config)
        layers = self.layers if self.base.module else [pretrained.WITH_NO_RECIPE, *self.layers]
        config = overlay.apply(config, layers, check=checks.check_values, translator=translator)
        with overlay.naming(overlay.sources(self.layers)):
            pretrained.check(config)
        if self.base.flavor or self.base.hf_model or any("loss" in table for _, table in self.layers):
            base.match_loss_to_model(config)
        hold_out_for_validation(config)
        return config

    def names_a_cluster(self) -> bool:
        tables = [table.get("monarch") for _, table in self.layers]
        monarch = {key: value for each in tables if isinstance(each, dict) for key, value in each.items()}
        return str(monarch.get("enable")).lower() == "true" and monarch.get("scheduler", "local") != "local"


def build(source: ConfigSource) -> Any:
    """If the recipe asks about the GPU and the ranks run elsewhere, the result has them build it again."""
    patches.install()
    from torchtitan_monarch.adapters.titan.patches import gpu_questions

    failures: dict[StandIn | None, Exception] = {}
    suits_another_gpu = False
    for stand_in in _answerers(source):
        config = None
        with gpu_questions.listening(stand_in) as questions:
            try:
                config = source.build()
            except Exception as error:
                failures[stand_in] = error
        if questions.were_asked_by_an_import:
            _asked_on_import.add(source.base.module)
        depends_on_gpu = (
            questions.were_asked or source.base.asks_about_gpu or source.base.module in _asked_on_import
        )
        if config is None:
            if not depends_on_gpu:
                raise failures[stand_in]
        elif depends_on_gpu and config.monarch.enable and config.monarch.scheduler != "local":
            logger.warning(
                "The job's settings depend on the GPU, so each rank will build them again on its own. "
                "Those shown here are for %s.",
                "this host" if stand_in is None else f"an {stand_in.name}",
            )
            return deferred.defer(config, source.build, str(source.base.module), source.base.config)
        elif stand_in is None or not depends_on_gpu:
            return config
        else:
            suits_another_gpu = True
    raise _explain(source, failures, suits_another_gpu)


def _answerers(source: ConfigSource) -> list["StandIn | None"]:
    """Who answers the recipe's questions, the likeliest to be like the nodes first. None is this host."""
    import torch

    from torchtitan_monarch.adapters.titan.patches import cpu
    from torchtitan_monarch.adapters.titan.patches.gpu_questions import STAND_INS

    _, platform = rocm.requested_platform(os.environ) or (None, "cuda" if torch.version.cuda else "rocm")
    stand_ins = sorted(STAND_INS, key=lambda gpu: gpu.platform != platform)
    if platform != "cpu" and cpu.is_selected() and source.names_a_cluster():
        return [*stand_ins, None]
    return [None, *stand_ins]


def _explain(
    source: ConfigSource, failures: dict["StandIn | None", Exception], suits_another: bool
) -> ConfigError:
    if suits_another:
        problem = (
            f"the job needs a GPU that this host lacks ({failures[None]}). Run it on such a host, or set "
            "monarch.enable and monarch.scheduler to submit it to a cluster."
        )
        return ConfigError(f"{source.layers[0][0]}: {problem}")
    # With a GPU that suits the recipe, what remains are the mistakes in the tables.
    mistakes = [error for gpu, error in failures.items() if gpu and isinstance(error, ConfigError)]
    if mistakes:
        return min(mistakes, key=lambda error: len(str(error)))
    error = next(error for gpu, error in failures.items() if gpu)
    return ConfigError(
        f"{source.layers[0][0]}: the recipe fails here, even when told of a GPU ({error!r}). "
        "It may ask about the GPU, but must not use one until the trainer is built."
    )
