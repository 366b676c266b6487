"""Release 1's groups of parameters, as TorchTitan 0.4's list of optimizers."""

import copy
from typing import Any

from torchtitan.components import optim
from torchtitan.config import derive

from torchtitan_monarch.adapters.titan.compat.keys_0_3.layer import Layer, as_table, no_meaning, parsed
from torchtitan_monarch.config import values
from torchtitan_monarch.config.overlay import Table
from torchtitan_monarch.config.problems import suggest
from torchtitan_monarch.errors import ConfigError

_OLD, _NEW = "optimizer.param_groups", "optim.optimizer.optimizers"
# A new group of release 1 has torch's defaults, and TorchTitan 0.4's AdamW has others.
_DEFAULTS = {"Adam": {}, "AdamW": {"lr": 1e-3, "betas": [0.9, 0.999], "weight_decay": 0.01}}
_IMPLEMENTATIONS: dict[str, Table] = {
    "for-loop": {"fused": False, "foreach": False, "moment_dtype": "parameter"},
    "foreach": {"fused": False, "foreach": True, "moment_dtype": "parameter"},
    "fused": {"fused": True, "foreach": None, "moment_dtype": "parameter"},
    "fused_opt_states_bf16": {"fused": True, "foreach": None, "moment_dtype": "bfloat16"},
}


class OptimizerKeys:
    _implementation: str | None = None

    def take(self, config: Any, layer: Layer) -> None:
        table = layer.take_table("optimizer")
        groups = parsed(table.pop("param_groups", None))
        if (name := table.pop("implementation", None)) is not None:
            self._implementation = _one_of("optimizer.implementation", name, _IMPLEMENTATIONS)
        if table.pop("optimizer_factory_kwargs_by_name", None):
            raise no_meaning("optimizer.optimizer_factory_kwargs_by_name")
        for name in table:
            is_number = name in ("lr", "betas", "eps", "weight_decay")
            advice = (
                f"did you mean {_NEW}.0.{name}?"
                if is_number
                else suggest(name, ["param_groups", "implementation"])
            )
            raise ConfigError(f"optimizer.{name} is not a setting; {advice}")
        if isinstance(groups, list):
            layer.put(_NEW, [_new_group(f"{_OLD}.{index}", each) for index, each in enumerate(groups)], _OLD)
        elif groups is not None:
            edits = as_table(_OLD, groups).items()
            layer.put(_NEW, {index: _edit(config, index, each) for index, each in edits}, _OLD)

    def settle(self, config: Any) -> None:
        if self._implementation is None:
            return
        for each in _own_optimizers(config):
            for name, value in _IMPLEMENTATIONS[self._implementation].items():
                if hasattr(each, name):
                    setattr(each, name, value)


def _new_group(key: str, group: Any) -> Table:
    table = _flattened(key, group)
    if "optimizer_name" not in table:
        raise ConfigError(f"{key}.optimizer_name is missing; it has no default.")
    name = _one_of(f"{key}.optimizer_name", table.pop("optimizer_name"), _DEFAULTS)
    return {"type": name, **_DEFAULTS[name], **table}


def _edit(config: Any, index: str, group: Any) -> Table:
    """Another optimizer keeps the group's numbers, as in release 1."""
    table = _flattened(key := f"{_OLD}.{index}", group)
    if (name := table.pop("optimizer_name", None)) is not None:
        kind = getattr(optim, _one_of(f"{key}.optimizer_name", name, _DEFAULTS)).Config
        optimizers = _own_optimizers(config)
        if index in map(str, range(len(optimizers))):
            optimizers[int(index)] = derive(optimizers[int(index)], kind)
    return table


def _flattened(key: str, group: Any) -> Table:
    table = dict(as_table(key, group))
    return as_table(f"{key}.optimizer_kwargs", table.pop("optimizer_kwargs", {})) | table


def _own_optimizers(config: Any) -> list[Any]:
    """Copies that the recipe does not share."""
    config.optim = copy.copy(config.optim)
    container = config.optim.optimizer = copy.copy(config.optim.optimizer)
    container.optimizers = [copy.copy(each) for each in container.optimizers]
    return container.optimizers


def _one_of(key: str, name: Any, choices: Table) -> str:
    if not isinstance(name, str):
        raise values.mismatch(key, name, str)
    if name not in choices:
        raise ConfigError(f'{key} is "{name}"; {suggest(name, choices)}')
    return str(name)
