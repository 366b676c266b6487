"""TorchTitan 0.4 builds a model's config for one length and one sharding, which a file may then change."""

import copy
import dataclasses
import logging
import re
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from torchtitan.config import Configurable, derive
from torchtitan.models.common import attention
from torchtitan.models.common.attention import FlexInnerAttention, VarlenInnerAttention

from torchtitan_monarch.errors import ConfigError

logger = logging.getLogger(__name__)


def family_of(model: Any) -> ModuleType | None:
    """The package that has the model's `build_model_config`."""
    packages = (sys.modules.get(each.__module__.rpartition(".")[0]) for each in type(model).__mro__)
    return next((package for package in packages if hasattr(package, "build_model_config")), None)


def with_length(model: Any, length: int) -> Any:
    if (old := getattr(model, "max_context_length", length)) == length:
        return model
    model = copy.deepcopy(model)
    for _, node, _, _ in _nodes(model):
        if getattr(node, "max_context_length", None) == old:
            node.max_context_length = length
    return model


def with_sharding(model: Any, old: Any, new: Any) -> Any:
    """For the parallelism `new`. Each part changes as that part does in the family's own flavors."""
    if _sharding_choices(old) == _sharding_choices(new):
        return model
    if (family := family_of(model)) is None:
        raise ConfigError(
            "In TorchTitan 0.4 a model is built for its sequence and expert parallelism, so set "
            "parallelism.enable_sequence_parallel and parallelism.expert_parallel_degree in the recipe."
        )
    changes = {}
    for flavor in family.MODEL_FLAVORS:
        before, after = (_nodes(family.build_model_config(flavor, parallelism=each)) for each in (old, new))
        for (name, was, _, _), (_, now, _, _) in zip(before, after, strict=True):
            if fields := _differences(was, now):
                changes[_place(name), type(was)] = type(now), fields
    model = copy.deepcopy(model)
    for name, node, parent, field in reversed(list(_nodes(model))):
        kind, fields = changes.get((_place(name), type(node)), (type(node), {}))
        if kind is not type(node):
            setattr(parent, field, node := derive(node, kind))
        for key, value in fields.items():
            setattr(node, key, value)
    return model


def _sharding_choices(parallelism: Any) -> tuple[bool, bool]:
    return parallelism.enable_sequence_parallel, parallelism.expert_parallel_degree > 1


def _differences(was: Any, now: Any) -> dict[str, Any]:
    values = {field.name: getattr(now, field.name) for field in dataclasses.fields(now)}
    return {
        key: value
        for key, value in values.items()
        if (key == "sharding_config" or isinstance(value, bool)) and value != getattr(was, key, None)
    }


def _place(name: str) -> str:
    """The same for every layer."""
    return re.sub(r"\.\d+", "", name)


def suit_attention_to_loader(config: Any) -> None:
    """A CUDA graph can replay varlen attention only if the loader bounds the documents of a batch."""
    if config.dataloader.max_num_documents is None and not config.training.disable_cuda_graphs:
        config.model = with_flex_attention(config.model, "dataloader.max_num_documents is unset")


def with_flex_attention(model: Any, reason: str) -> Any:
    """Flex attention under the same causal mask, in place of varlen attention."""
    if not _causal_varlen(model):
        return model
    logger.info("Flex attention replaces varlen attention: %s.", reason)
    model = copy.deepcopy(model)
    for node, parent, field in _causal_varlen(model):
        if (behind := node.window_size[0]) == -1:
            setattr(parent, field, derive(node, FlexInnerAttention.Config))
        else:
            sliding = attention.SlidingWindowFlexInnerAttention.Config
            setattr(parent, field, derive(node, sliding, window_size=behind + 1))
    return model


def _causal_varlen(model: Any) -> list[tuple[Any, Any, str]]:
    return [
        (node, parent, field)
        for _, node, parent, field in model.traverse(VarlenInnerAttention.Config)
        if type(node) is VarlenInnerAttention.Config and node.window_size[1] == 0
    ]


def _nodes(model: Any) -> Iterator[tuple[str, Any, Any, Any]]:
    return model.traverse(Configurable.Config, recurse=True)
