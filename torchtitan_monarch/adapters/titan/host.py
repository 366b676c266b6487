"""A config may ask for more than this host or its torch can do. This module changes or refuses such settings.

Call it in the process that trains, whose host may differ from the controller's.
"""

from __future__ import annotations

import functools
import logging
from typing import TYPE_CHECKING, NamedTuple

from torchtitan_monarch.adapters.titan import patches
from torchtitan_monarch.adapters.titan.compat import as_0_4, replaced_on_0_3
from torchtitan_monarch.adapters.titan.config import queries
from torchtitan_monarch.errors import ConfigError

if TYPE_CHECKING:
    from torchtitan.trainer import Trainer

logger = logging.getLogger(__name__)


class ForcedSetting(NamedTuple):
    """A setting that must have this value here, and the reason that the log gives."""

    key: str
    value: object
    reason: str


def check(config: Trainer.Config) -> None:
    """Refuse a config that no change can make work on this host."""
    patches.install()
    from torchtitan_monarch.adapters.titan.patches import cpu

    check_model_and_parallelism(config)
    if cpu.is_selected():
        _check_for_cpu(config)


def adapt(config: Trainer.Config) -> Trainer.Config:
    """Change in place the settings that cannot work here, and return the config. It calls `check` first."""
    check(config)
    from torchtitan_monarch.adapters.titan.compat import older_torch
    from torchtitan_monarch.adapters.titan.patches import cpu, peak_flops

    peak_flops.install()
    forced = older_torch.forced_settings(config) + forced_model_settings(config)
    if cpu.is_selected():
        forced += _forced_by_cpu(config)
    for setting in forced:
        _force(config, setting)
    optim = as_0_4(config).optim
    if optim.enable_cuda_graph and config.training.disable_cuda_graphs:
        _force(config, ForcedSetting("optim.enable_cuda_graph", False, "it needs the passes' graph"))
    choose_attention(config)
    return config


def _force(config: Trainer.Config, setting: ForcedSetting) -> None:
    *tables, name = setting.key.split(".")
    table = functools.reduce(getattr, tables, config)
    if getattr(table, name) != setting.value:
        setattr(table, name, setting.value)
        logger.info("%s is set to %r: %s.", setting.key, setting.value, setting.reason)


def _check_for_cpu(config: Trainer.Config) -> None:
    """Refuse what needs attention kernels that only GPUs have."""
    if config.parallelism.context_parallel_degree > 1:
        raise ConfigError("Context parallelism needs GPUs; set parallelism.context_parallel_degree to 1.")
    if queries.model_family(config) == "transformers_modeling_backend":
        raise ConfigError(
            "The model transformers_modeling_backend needs a GPU, for the backward pass of its attention; "
            "on the CPU, use one of TorchTitan's own models, such as qwen3."
        )


def _forced_by_cpu(config: Trainer.Config) -> list[ForcedSetting]:
    forced = [
        ForcedSetting("training.disable_cuda_graphs", True, "there is no GPU"),
        ForcedSetting("training.enable_cpu_offload", False, "the model is on the CPU already"),
    ]
    if as_0_4(config).optim.ema is not None:
        forced.append(ForcedSetting("optim.ema.offload_to_cpu", False, "the model is on the CPU already"))
    if config.training.dtype == "float32":
        reason = "most CPUs emulate bfloat16, slowly"
        forced.append(ForcedSetting("training.mixed_precision_param", "float32", reason))
    return forced


@replaced_on_0_3("checks")
def check_model_and_parallelism(config: Trainer.Config) -> None:
    """Refuse the models and the kinds of parallelism that TorchTitan cannot run on this torch."""
    from torchtitan_monarch.adapters.titan.compat import older_torch

    older_torch.check_parallelism(config)


@replaced_on_0_3("checks")
def forced_model_settings(config: Trainer.Config) -> list[ForcedSetting]:
    """Return what this host forces on the way in which the model is compiled or sharded."""
    from torchtitan_monarch.adapters.titan.patches import cpu

    if not cpu.is_selected():
        return []
    return [
        ForcedSetting("model.local_compile_regions", [], "compiling for the CPU takes longer than it saves")
    ]


@replaced_on_0_3("checks")
def choose_attention(config: Trainer.Config) -> None:
    """Replace varlen attention, which the models default to, wherever this host cannot run it."""
    import torch

    from torchtitan_monarch.adapters.titan.compat import older_torch
    from torchtitan_monarch.adapters.titan.config import fitting
    from torchtitan_monarch.adapters.titan.patches import cpu

    if cpu.is_selected():
        config.model = fitting.with_flex_attention(config.model, "there is no GPU")
    elif not older_torch.has_varlen_options():
        config.model = fitting.with_flex_attention(
            config.model, f"torch {torch.__version__} is too old for it"
        )
    else:
        fitting.fit_attention_to_loader(config)
