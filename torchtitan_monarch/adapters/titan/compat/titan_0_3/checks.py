"""TorchTitan 0.3 checks less of its config than 0.4 does, and has other limits on an older torch."""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING

import torch
from torchtitan.distributed import ParallelDims
from torchtitan.models.common.attention import VarlenAttention

from torchtitan_monarch.adapters.titan.config.checks import LEAST_DEGREES
from torchtitan_monarch.adapters.titan.host import ForcedSetting
from torchtitan_monarch.adapters.titan.patches import cpu, older_torch, titan_0_3
from torchtitan_monarch.config.problems import suggest
from torchtitan_monarch.errors import ConfigError

if TYPE_CHECKING:
    from torchtitan.trainer import Trainer

# These models refuse the backend that `forced_model_settings` would give them.
_NEED_SPMD_TYPES = ("transformers_modeling_backend", "muse_glimmer")


def lower_bounds() -> dict[str, dict[str, int]]:
    return {
        "training": {"steps": 1, "seq_len": 1, "local_batch_size": 1, "gc_freq": 1},
        "metrics": {"log_freq": 1},
        "validator": {"freq": 1},
        "lr_scheduler": {"warmup_steps": 0, "decay_ratio": 0, "min_lr_factor": 0, "total_steps": 1},
        "parallelism": LEAST_DEGREES,
    }


def check_optimizer_arguments(config: Trainer.Config, index: int) -> None:
    """A group's arguments are a plain dictionary, so only building the optimizer shows a mistake in them."""
    key = f"optimizer.param_groups.{index}.optimizer_kwargs"
    group = config.optimizer.param_groups[index]
    if group.optimizer_name not in ("Adam", "AdamW"):
        return
    optimizer = getattr(torch.optim, group.optimizer_name)
    accepted = inspect.signature(optimizer).parameters.keys() - {"params"}
    for name in group.optimizer_kwargs.keys() - accepted:
        raise ConfigError(f"{key}.{name} is not a setting; {suggest(name, accepted)}")
    try:
        optimizer([torch.zeros(1)], **group.optimizer_kwargs)
    except (ValueError, TypeError, IndexError, RuntimeError) as error:
        raise ConfigError(f"{key} do not suit {group.optimizer_name}: {error}.") from None


def data_parallel_degree(config: Trainer.Config, num_ranks: int) -> int:
    dims = ParallelDims.from_config(config.parallelism, num_ranks)
    return dims.dp_replicate * dims.dp_shard


def check_model_and_parallelism(config: Trainer.Config) -> None:
    model = config.model_spec
    if model.name in _NEED_SPMD_TYPES and older_torch.RELEASE < (2, 14):
        raise ConfigError(
            f"The model {model.name} does not work on torch {torch.__version__}, whose FSDP "
            "cannot shard for spmd_types; install torch 2.14 or newer."
        )
    degrees = config.parallelism
    if degrees.expert_parallel_degree > 1 and not titan_0_3.can_shard_experts():
        raise _needs_2_13("parallelism.expert_parallel_degree above 1")
    stages_pass_dtensors = degrees.pipeline_parallel_degree > 1 and degrees.tensor_parallel_degree > 1
    if stages_pass_dtensors and not titan_0_3.can_stages_pass_dtensors():
        raise _needs_2_13("Pipeline parallelism together with tensor parallelism")
    if cpu.is_selected() and any(model.model.traverse(VarlenAttention.Config)):
        raise ConfigError('Varlen attention needs a GPU; use a recipe with attn_backend="flex".')


def _needs_2_13(subject: str) -> ConfigError:
    return ConfigError(f"{subject} does not work on torch {torch.__version__}; install torch 2.13 or newer.")


def forced_model_settings(config: Trainer.Config) -> list[ForcedSetting]:
    backend = config.parallelism.spmd_backend
    needs_newer_torch = backend == "spmd_types" and older_torch.RELEASE < (2, 14)
    if older_torch.has_mesh_dims() and not needs_newer_torch:
        return []
    reason = f"FSDP in torch {torch.__version__} cannot shard for {backend}"
    return [ForcedSetting("parallelism.spmd_backend", "partial_dtensor", reason)]


def choose_attention(config: Trainer.Config) -> None:
    """The models of 0.3 default to flex attention."""
