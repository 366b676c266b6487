"""What it takes to run TorchTitan 0.3 on this torch and this host."""

from typing import Any

import torch

from torchtitan_monarch.adapters.titan.patches import cpu, old_pipelining, older_torch, titan_0_3
from torchtitan_monarch.errors import ConfigError

LAZY_IMPORTER = "torchtitan.hf_datasets.text_datasets"
LAZY_NAMES = {"datasets": ("Dataset", "load_dataset"), "datasets.distributed": ("split_dataset_by_node",)}
# These refuse the backend that `required_settings` would give them.
_NEED_SPMD_TYPES = ("transformers_modeling_backend", "muse_glimmer")


def install_first() -> None:
    titan_0_3.install()
    older_torch.install()
    old_pipelining.install()


def install_last() -> None:
    """All of this release's shims are needed before it is imported."""


def required_settings(config: Any) -> list[older_torch.Setting]:
    backend = config.parallelism.spmd_backend
    if older_torch.has_mesh_dims() and not (backend == "spmd_types" and older_torch.RELEASE < (2, 14)):
        return []
    reason = f"FSDP in torch {torch.__version__} cannot shard for {backend}"
    return [("parallelism.spmd_backend", "partial_dtensor", reason)]


def adapt_model(config: Any) -> None:
    """This release's models need no change."""


def check(config: Any) -> None:
    """Refuse the models and the parallelisms that no shim can give this torch or this host."""
    _check_torch(config)
    if cpu.is_selected():
        _check_cpu(config)


def _check_torch(config: Any) -> None:
    from torch.distributed.fsdp._fully_shard import _fsdp_common

    if config.model_spec.name in _NEED_SPMD_TYPES and older_torch.RELEASE < (2, 14):
        raise ConfigError(
            f"The model {config.model_spec.name} does not work on torch {torch.__version__}, whose FSDP "
            "cannot shard for spmd_types; install torch 2.14 or newer."
        )
    degrees = config.parallelism
    if degrees.expert_parallel_degree > 1 and not hasattr(_fsdp_common, "ShardPlacementResult"):
        missing = "parallelism.expert_parallel_degree above 1"
    elif (
        min(degrees.pipeline_parallel_degree, degrees.tensor_parallel_degree) > 1
        and not old_pipelining.has_mesh_argument()
    ):
        missing = "Pipeline parallelism together with tensor parallelism"
    else:
        return
    raise ConfigError(f"{missing} does not work on torch {torch.__version__}; install torch 2.13 or newer.")


def _check_cpu(config: Any) -> None:
    from torchtitan.models.common.attention import VarlenAttention

    if any(config.model_spec.model.traverse(VarlenAttention.Config)):
        raise ConfigError('Varlen attention needs a GPU; use a recipe with attn_backend="flex".')
