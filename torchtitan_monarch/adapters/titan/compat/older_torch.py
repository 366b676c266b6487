"""The parts of torch 2.15 that TorchTitan 0.4 uses and older releases lack."""

import dataclasses
import functools
import importlib.util
import inspect
import sys
from types import ModuleType
from typing import Any

import torch
from torch.distributed import pipelining
from torch.distributed.fsdp import MixedPrecisionPolicy

from torchtitan_monarch.adapters.titan.patches import older_torch
from torchtitan_monarch.adapters.titan.patches.tools import rebind
from torchtitan_monarch.errors import ConfigError

# The oldest torch on which each of these can be above 1.
_OLDEST = {
    "tensor_parallel_degree": (2, 14),
    "context_parallel_degree": (2, 14),
    "expert_parallel_degree": (2, 14),
    "pipeline_parallel_degree": (2, 15),
}
_ANNOTATIONS = "torch.cuda._graph_annotations"


def install_before_import() -> None:
    # Only pipelining uses these. Remove when the oldest supported torch is 2.15.
    for name in ("PipelineStageInfo", "analyze_pipeline_activation_liveness"):
        vars(pipelining).setdefault(name, object)

    # It only words an error of torch_remat's. Torch 2.13 alone lacks it.
    vars(torch._C).setdefault("_set_storage_data_ptr_access_error_msg", lambda storage, message: None)

    # Remove these two when the oldest supported torch is 2.13.
    if importlib.util.find_spec(_ANNOTATIONS) is None:
        sys.modules[_ANNOTATIONS] = ModuleType(_ANNOTATIONS)
        vars(sys.modules[_ANNOTATIONS])["get_kernel_annotations"] = dict
    if "recompile_limit" not in inspect.signature(torch.compile).parameters:
        _accept_recompile_limit()


def install_after_import() -> None:
    from torchtitan.distributed import fsdp

    if "param_dtype_override_fn" not in {field.name for field in dataclasses.fields(MixedPrecisionPolicy)}:
        fsdp.MixedPrecisionPolicy = _policy_without_override
    if older_torch.RELEASE < (2, 14):
        resolve = fsdp.resolve_fsdp_mesh
        # FSDP then takes plain parameters, and reads the mesh as (replicate, shard), which `check` ensures.
        rebind("resolve_fsdp_mesh", resolve, lambda *args, **kwargs: (resolve(*args, **kwargs)[0], None))


def _accept_recompile_limit() -> None:
    compile_function = torch.compile

    @functools.wraps(compile_function)
    def compile_with_limit(*args: Any, recompile_limit: int = 0, **kwargs: Any) -> Any:
        limits = torch._dynamo.config
        limits.recompile_limit = max(limits.recompile_limit, recompile_limit)
        return compile_function(*args, **kwargs)

    torch.compile = compile_with_limit  # type: ignore[assignment]


def _policy_without_override(*, param_dtype_override_fn: object = None, **settings: Any) -> Any:
    if param_dtype_override_fn is not None:
        raise _too_old("A model that gives some weights another precision", (2, 15))
    return MixedPrecisionPolicy(**settings)


def check(config: Any) -> None:
    """Refuse what no shim can give this torch."""
    for key, oldest in _OLDEST.items():
        if getattr(config.parallelism, key) > 1 and oldest > older_torch.RELEASE:
            raise _too_old(f"parallelism.{key} above 1", oldest)


def _too_old(subject: str, oldest: tuple[int, int]) -> ConfigError:
    return ConfigError(
        f"{subject} does not work with TorchTitan 0.4 on torch {torch.__version__}; install torch "
        f"{oldest[0]}.{oldest[1]} or newer, or run pip install 'torchtitan<0.4'."
    )
