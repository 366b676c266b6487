"""TorchTitan builds a model's config for one length and one sharding, and a file or a flag may change both.

These functions fit the model to such changes. They leave the model that they are given as it is.
"""

import copy
import logging
import re
import sys
from collections.abc import Iterator
from itertools import starmap
from types import ModuleType
from typing import NamedTuple

from torchtitan.config import Configurable, ParallelismConfig, derive
from torchtitan.distributed.cuda_graph import cuda_graphs_supported
from torchtitan.models.base import BaseModel
from torchtitan.models.common import attention
from torchtitan.models.common.attention import FlexInnerAttention, VarlenInnerAttention
from torchtitan.trainer import Trainer

from torchtitan_monarch.adapters.titan.config import queries
from torchtitan_monarch.errors import ConfigError

logger = logging.getLogger(__name__)


class _Node(NamedTuple):
    """A node is one config in a model's tree, with its dotted name and the field that holds it."""

    name: str
    config: Configurable.Config
    parent: Configurable.Config
    field: str


def fit_model(config: Trainer.Config, recipe: Trainer.Config) -> None:
    """Fit the model of `config`, which was built for `recipe`, to the new length, sharding and loader."""
    config.model = with_length(config.model, config.training.max_context_length)
    config.model = _with_sharding(config.model, recipe.parallelism, config.parallelism)
    fit_attention_to_loader(config)


def family_of(model: BaseModel.Config) -> ModuleType | None:
    """Return the package that has the model's `build_model_config`."""
    for model_class in type(model).__mro__:
        package = sys.modules.get(model_class.__module__.rpartition(".")[0])
        if hasattr(package, "build_model_config"):
            return package
    return None


def with_length(model: BaseModel.Config, length: int) -> BaseModel.Config:
    """Return the model for sequences of `length` tokens."""
    old_length = getattr(model, "max_context_length", length)
    if old_length == length:
        return model
    model = copy.deepcopy(model)
    for node in _nodes(model):
        if getattr(node.config, "max_context_length", None) == old_length:
            node.config.max_context_length = length
    return model


def _with_sharding(
    model: BaseModel.Config, old: ParallelismConfig, new: ParallelismConfig
) -> BaseModel.Config:
    """Return the model for the parallelism `new`.

    Each part changes as it does in the family's own flavors.
    """
    if _sharding_choices(old) == _sharding_choices(new):
        return model
    family = family_of(model)
    if family is None:
        raise ConfigError(
            "In TorchTitan 0.4 a model is built for its sequence and expert parallelism, so set "
            "parallelism.enable_sequence_parallel and parallelism.expert_parallel_degree in the recipe."
        )
    changes = {}
    for flavor in family.MODEL_FLAVORS:
        before = _nodes(family.build_model_config(flavor, parallelism=old))
        after = _nodes(family.build_model_config(flavor, parallelism=new))
        for old_node, new_node in zip(before, after, strict=True):
            if fields := _sharding_differences(old_node.config, new_node.config):
                changes[_role_of(old_node)] = (type(new_node.config), fields)
    model = copy.deepcopy(model)
    for node in reversed(list(_nodes(model))):
        if _role_of(node) not in changes:
            continue
        new_class, fields = changes[_role_of(node)]
        part = node.config
        if new_class is not type(part):
            part = derive(part, new_class)
            setattr(node.parent, node.field, part)
        for name, value in fields.items():
            setattr(part, name, value)
    return model


def _sharding_choices(parallelism: ParallelismConfig) -> tuple[bool, bool]:
    """Return the two settings for which a model's config is built."""
    return parallelism.enable_sequence_parallel, parallelism.expert_parallel_degree > 1


def _sharding_differences(old: Configurable.Config, new: Configurable.Config) -> dict[str, object]:
    return {
        name: value
        for name, value in queries.fields_of(new).items()
        if (name == "sharding_config" or isinstance(value, bool)) and value != getattr(old, name, None)
    }


def _role_of(node: _Node) -> tuple[str, type]:
    """Return a key that is equal for the same part of every layer and every flavor."""
    return re.sub(r"\.\d+", "", node.name), type(node.config)


def fit_attention_to_loader(config: Trainer.Config) -> None:
    """A CUDA graph can replay varlen attention only if the loader bounds the documents of a batch.

    ROCm has no CUDA graphs, and keeps varlen attention. So does a controller with no GPU, and each rank then
    calls this again for its own GPU.
    """
    has_graphs = not config.training.disable_cuda_graphs and cuda_graphs_supported()
    if has_graphs and config.dataloader.max_num_documents is None:
        config.model = with_flex_attention(config.model, "dataloader.max_num_documents is unset")


def with_flex_attention(model: BaseModel.Config, reason: str) -> BaseModel.Config:
    """Return the model with flex attention, under the same causal mask, in place of varlen attention."""
    if not _causal_varlen_nodes(model):
        return model
    logger.info("Flex attention replaces varlen attention: %s.", reason)
    model = copy.deepcopy(model)
    for node in _causal_varlen_nodes(model):
        tokens_behind = node.config.window_size[0]
        if tokens_behind == -1:
            flex = derive(node.config, FlexInnerAttention.Config)
        else:
            sliding = attention.SlidingWindowFlexInnerAttention.Config
            flex = derive(node.config, sliding, window_size=tokens_behind + 1)
        setattr(node.parent, node.field, flex)
    return model


def _causal_varlen_nodes(model: BaseModel.Config) -> list[_Node]:
    return [
        node
        for node in starmap(_Node, model.traverse(VarlenInnerAttention.Config))
        if type(node.config) is VarlenInnerAttention.Config and node.config.window_size[1] == 0
    ]


def _nodes(model: BaseModel.Config) -> Iterator[_Node]:
    return starmap(_Node, model.traverse(Configurable.Config, recurse=True))
