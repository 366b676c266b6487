"""TorchTitan is written for torch 2.15, and these patches give older releases the parts that they lack.

`compat/older_torch.py` changes or refuses the settings for which no patch is enough.
"""

import dataclasses
import functools
import importlib.util
import inspect
import sys
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.fsdp
from torch.distributed import pipelining
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.nn.attention import flex_attention

from torchtitan_monarch.adapters import versions
from torchtitan_monarch.adapters.titan.patches.tools import rebind
from torchtitan_monarch.errors import ConfigError

RELEASE = versions.minor_release(torch.__version__)


def install_for_both_releases() -> None:
    _add_set_timeout()
    _add_mesh_dims()
    _accept_separate_full_blocks()


def install_before_0_4_is_imported() -> None:
    _add_pipelining_names()
    _add_storage_error_message()
    _add_graph_annotations()
    _accept_recompile_limit()
    _accept_complex_cat_option()


def install_after_0_4_is_imported() -> None:
    _accept_dtype_override()
    _shard_plain_parameters()


def has_mesh_dims() -> bool:
    """Whether this torch has a `DataParallelMeshDims` of its own."""
    return torch.distributed.fsdp.DataParallelMeshDims is not DataParallelMeshDims


def too_old(subject: str, oldest: tuple[int, int]) -> ConfigError:
    """Return the error for something that TorchTitan 0.4 can do only from torch `oldest` on."""
    return ConfigError(
        f"{subject} does not work with TorchTitan 0.4 on torch {torch.__version__}; install torch "
        f"{oldest[0]}.{oldest[1]} or newer, or run pip install 'torchtitan<0.4'."
    )


def _add_set_timeout() -> None:
    """Add `torch.distributed.set_timeout`.

    Why: TorchTitan calls it after the first step, and older releases have it under a private name.

    Remove when the oldest supported torch is 2.14.
    """
    if not hasattr(dist, "set_timeout"):
        dist.set_timeout = dist.distributed_c10d._set_pg_timeout  # type: ignore[attr-defined]


@dataclasses.dataclass(frozen=True)
class DataParallelMeshDims:
    """Stands in for torch's class of that name, so that TorchTitan imports. FSDP never gets an instance."""

    shard: object = None
    replicate: object = None


def _add_mesh_dims() -> None:
    """Add FSDP's `DataParallelMeshDims`.

    Why: TorchTitan does not import without it.

    Remove when the oldest supported torch is 2.13.
    """
    if not hasattr(torch.distributed.fsdp, "DataParallelMeshDims"):
        torch.distributed.fsdp.DataParallelMeshDims = DataParallelMeshDims  # type: ignore


def _accept_separate_full_blocks() -> None:
    """Drop the argument `separate_full_blocks` on its way to flex attention.

    Why: older releases lack it, and always separate the blocks. Only batch-invariant mode, which the trainer
    refuses, asks them not to.

    Remove when the oldest supported torch is 2.13.
    """
    if "separate_full_blocks" in inspect.signature(flex_attention.create_block_mask).parameters:
        return
    from torchtitan.models.common import attention

    create = attention.create_attention_mask

    @functools.wraps(create)
    def create_attention_mask(*args: object, separate_full_blocks: bool = True, **kwargs: object) -> object:
        return create(*args, **kwargs)

    rebind("create_attention_mask", create, create_attention_mask)


def _add_pipelining_names() -> None:
    """Add placeholders for two names in `torch.distributed.pipelining`.

    Why: TorchTitan always imports them. Only a pipeline uses them, and that is refused on this torch.

    Remove when the oldest supported torch is 2.15.
    """
    for name in ("PipelineStageInfo", "analyze_pipeline_activation_liveness"):
        vars(pipelining).setdefault(name, object)


def _add_storage_error_message() -> None:
    """Add a private function of torch, as one that does nothing.

    Why: torch_remat calls it in the first step, only to word an error, and torch 2.13 alone lacks it.

    Remove when the oldest supported torch is 2.14.
    """
    vars(torch._C).setdefault("_set_storage_data_ptr_access_error_msg", lambda storage, message: None)


def _add_graph_annotations() -> None:
    """Add the module of CUDA graphs' annotations, which stays empty, and the option that asks for them.

    Why: TorchTitan does not import without the module, and gives the option to every capture.

    Remove when the oldest supported torch is 2.13.
    """
    name = "torch.cuda._graph_annotations"
    if importlib.util.find_spec(name) is None:
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name])["get_kernel_annotations"] = dict
    initialize = torch.cuda.graph.__init__
    if "enable_annotations" in inspect.signature(initialize).parameters:
        return

    @functools.wraps(initialize)
    def initialize_without(*args: Any, enable_annotations: bool = False, **kwargs: Any) -> None:
        initialize(*args, **kwargs)

    torch.cuda.graph.__init__ = initialize_without  # type: ignore[method-assign]


def _accept_recompile_limit() -> None:
    """Have `torch.compile` take `recompile_limit`, by raising the limit of the whole process.

    Why: TorchTitan passes it as its attention module is imported.

    Remove when the oldest supported torch is 2.13.
    """
    if "recompile_limit" in inspect.signature(torch.compile).parameters:
        return
    compile_function = torch.compile

    @functools.wraps(compile_function)
    def compile_with_limit(*args: Any, recompile_limit: int = 0, **kwargs: Any) -> object:
        limits = torch._dynamo.config
        limits.recompile_limit = max(limits.recompile_limit, recompile_limit)
        return compile_function(*args, **kwargs)

    torch.compile = compile_with_limit  # type: ignore[assignment]


def _accept_complex_cat_option() -> None:
    """Have `torch.compile` drop Inductor's option `max_complex_pointwise_cat_inputs`, if Inductor lacks it.

    Why: TorchTitan's compiled regions set it, and an unknown option is an error. It only chooses a kernel.

    Remove when the oldest supported torch is 2.13.
    """
    if RELEASE >= (2, 13):
        return
    name = "max_complex_pointwise_cat_inputs"
    compile_function = torch.compile

    @functools.wraps(compile_function)
    def compile_without(*args: Any, options: dict[str, Any] | None = None, **kwargs: Any) -> object:
        from torch._inductor import config

        if options and not hasattr(config, name):
            options = {key: value for key, value in options.items() if key != name}
        return compile_function(*args, options=options, **kwargs)

    torch.compile = compile_without  # type: ignore[assignment]


def _accept_dtype_override() -> None:
    """Drop `param_dtype_override_fn` from FSDP's policy if it is None, and refuse any other value.

    Why: TorchTitan always passes it.

    Remove when the oldest supported torch is 2.15.
    """
    from torchtitan.distributed import fsdp

    if any(field.name == "param_dtype_override_fn" for field in dataclasses.fields(MixedPrecisionPolicy)):
        return

    def make_policy(*, param_dtype_override_fn: object = None, **settings: Any) -> MixedPrecisionPolicy:
        if param_dtype_override_fn is not None:
            raise too_old("A model that gives some weights another precision", (2, 15))
        return MixedPrecisionPolicy(**settings)

    fsdp.MixedPrecisionPolicy = make_policy


def _shard_plain_parameters() -> None:
    """Give FSDP its mesh without the names of the data-parallel dimensions.

    Why: given those names, FSDP refuses plain parameters. Without them it reads the mesh as (replicate,
    shard), which is right because `compat/older_torch.py` refuses every other dimension on this torch.

    Remove when the oldest supported torch is 2.14.
    """
    from torchtitan.distributed import fsdp

    if RELEASE >= (2, 14):
        return
    resolve = fsdp.resolve_fsdp_mesh

    def resolve_without_dims(*args: object, **kwargs: object) -> tuple[object, None]:
        return resolve(*args, **kwargs)[0], None

    rebind("resolve_fsdp_mesh", resolve, resolve_without_dims)
