"""The batch's and the optimizer's keys have another form in TorchTitan 0.4, and not only other names.

Each class here takes its keys out of every layer in turn, and settles them on the config after the last.
"""

import copy
import dataclasses
from collections.abc import Collection
from fractions import Fraction

from torchtitan.components import optim
from torchtitan.components.optim.optimizer import BaseOptimizer
from torchtitan.config import derive
from torchtitan.trainer import Trainer

from torchtitan_monarch.adapters.titan.compat.keys_0_3.layer import Layer, as_table, no_meaning, parsed
from torchtitan_monarch.config import values
from torchtitan_monarch.config.overlay import TYPE_KEY, Table
from torchtitan_monarch.config.problems import suggest
from torchtitan_monarch.errors import ConfigError

_LENGTH = "training.seq_len"
_ROWS = "training.local_batch_size"
_STEP_ROWS = "training.global_batch_size"
_MICROBATCH_ROWS = "parallelism.pipeline_parallel_microbatch_size"
_TOKENS = "training.num_tokens_per_microbatch_per_dp_rank"
_STEP_TOKENS = "training.num_tokens_per_train_step"
_NUM_MICROBATCHES = "parallelism.num_pp_microbatches"
_REPLACED_BY = {
    _LENGTH: "training.max_context_length",
    _ROWS: _TOKENS,
    _STEP_ROWS: _STEP_TOKENS,
    _MICROBATCH_ROWS: _NUM_MICROBATCHES,
}

_GROUPS = "optimizer.param_groups"
_OPTIMIZERS = "optim.optimizer.optimizers"
# A new group of TorchTitan 0.3 has torch's defaults, and 0.4's AdamW has others.
_GROUP_DEFAULTS = {"Adam": {}, "AdamW": {"lr": 1e-3, "betas": [0.9, 0.999], "weight_decay": 0.01}}
_IMPLEMENTATIONS: dict[str, Table] = {
    "for-loop": {"fused": False, "foreach": False, "moment_dtype": "parameter"},
    "foreach": {"fused": False, "foreach": True, "moment_dtype": "parameter"},
    "fused": {"fused": True, "foreach": None, "moment_dtype": "parameter"},
    "fused_opt_states_bf16": {"fused": True, "foreach": None, "moment_dtype": "bfloat16"},
}


class BatchKeys:
    """TorchTitan 0.3 counts a batch in rows and 0.4 in tokens, and any layer may change a row's length.

    So the rows are remembered, and converted after the last layer. Of a setting's two spellings, the later
    layer's counts.
    """

    def __init__(self, recipe: Trainer.Config) -> None:
        self._recipe = recipe
        self._old_keys: dict[str, int] = {}
        """The values of 0.3's keys that are in force."""

        self._new_keys: set[str] = set()
        """0.4's keys that are in force. Their values are on the config."""

    def take(self, layer: Layer) -> None:
        for old, new in _REPLACED_BY.items():
            value = layer.take_as(old, int)
            if layer.get(new) is not None:
                if value is not None:
                    raise ConfigError(f"{old} and {new} are one setting; remove one.")
                self._old_keys.pop(old, None)
                self._new_keys.add(new)
            elif value is not None:
                if value < 1 and old != _STEP_ROWS:
                    raise ConfigError(f"{old} is {value}; set it to 1 or more.")
                self._old_keys[old] = value
                self._new_keys.discard(new)

    def settle(self, config: Trainer.Config) -> None:
        """A new `seq_len` keeps the recipe's rows, and a new `max_context_length` keeps its tokens."""
        length = self._old_keys.get(_LENGTH, config.training.max_context_length)
        scale = Fraction(1)
        if _LENGTH in self._old_keys:
            scale = Fraction(length, self._recipe.training.max_context_length)
        exact_tokens, num_microbatches = self._microbatches(config, length, scale)
        step_tokens = self._step_tokens(config, length, scale)
        tokens = _whole_number(exact_tokens, _ROWS, _NUM_MICROBATCHES)
        if min(tokens, length, num_microbatches) < 1 or step_tokens == 0 or step_tokens < -1:
            return  # TorchTitan's own checks name the mistake.
        if num_microbatches != config.parallelism.num_pp_microbatches:
            config.parallelism = dataclasses.replace(config.parallelism, num_pp_microbatches=num_microbatches)
        config.training = dataclasses.replace(
            config.training,
            max_context_length=length,
            num_tokens_per_microbatch_per_dp_rank=tokens,
            num_tokens_per_train_step=step_tokens,
        )

    def _microbatches(
        self, config: Trainer.Config, length: int, scale: Fraction
    ) -> tuple[Fraction | int, int]:
        """Return the tokens of a microbatch, and the number of microbatches in a pipeline."""
        given = self._old_keys
        count = config.parallelism.num_pp_microbatches
        has_pipeline = config.parallelism.pipeline_parallel_degree > 1
        if _TOKENS in self._new_keys:
            if has_pipeline and _MICROBATCH_ROWS in given:
                raise ConfigError(
                    f"{_MICROBATCH_ROWS} counts rows and {_TOKENS} tokens; set {_NUM_MICROBATCHES}."
                )
            return config.training.num_tokens_per_microbatch_per_dp_rank, count

        had_pipeline = self._recipe.parallelism.pipeline_parallel_degree > 1
        recipe_tokens = self._recipe.training.num_tokens_per_microbatch_per_dp_rank * scale
        if _ROWS in given:
            pass_tokens = given[_ROWS] * length
        elif had_pipeline:
            pass_tokens = recipe_tokens * self._recipe.parallelism.num_pp_microbatches
        else:
            pass_tokens = recipe_tokens

        if not has_pipeline:
            return pass_tokens, count
        if _NUM_MICROBATCHES in self._new_keys:
            tokens = Fraction(pass_tokens, max(count, 1)) if _ROWS in given else recipe_tokens
            return tokens, count
        if _MICROBATCH_ROWS in given:
            tokens = given[_MICROBATCH_ROWS] * length
        elif had_pipeline:
            tokens = recipe_tokens
        else:
            tokens = length  # 0.3's default is one row.
        return tokens, _whole_number(Fraction(pass_tokens, tokens), _ROWS, _MICROBATCH_ROWS)

    def _step_tokens(self, config: Trainer.Config, length: int, scale: Fraction) -> int:
        """Return the global batch in tokens, or -1 if it follows from the ranks."""
        if _STEP_ROWS in self._old_keys:
            rows = self._old_keys[_STEP_ROWS]
            return rows * length if rows > 0 else -1
        tokens = config.training.num_tokens_per_train_step
        if tokens > 0 and _STEP_TOKENS not in self._new_keys:
            return _whole_number(tokens * scale, _STEP_TOKENS, "the recipe's length")
        return tokens


def _whole_number(number: Fraction | int, key: str, divisor: str) -> int:
    if number != int(number):
        raise ConfigError(f"{key} is not a multiple of {divisor}; change one of them.")
    return int(number)


class OptimizerKeys:
    """TorchTitan 0.3 has groups of parameters with one `implementation`, and 0.4 has a list of optimizers."""

    def __init__(self) -> None:
        self._implementation: str | None = None

    def take(self, config: Trainer.Config, layer: Layer) -> None:
        table = layer.take_table("optimizer")
        groups = parsed(table.pop("param_groups", None))
        implementation = table.pop("implementation", None)
        if implementation is not None:
            self._implementation = _one_of("optimizer.implementation", implementation, _IMPLEMENTATIONS)
        if table.pop("optimizer_factory_kwargs_by_name", None):
            raise no_meaning("optimizer.optimizer_factory_kwargs_by_name")
        for name in table:
            advice = suggest(name, ["param_groups", "implementation"])
            if name in ("lr", "betas", "eps", "weight_decay"):
                advice = f"did you mean {_OPTIMIZERS}.0.{name}?"
            raise ConfigError(f"optimizer.{name} is not a setting; {advice}")
        if isinstance(groups, list):
            optimizers = [_new_optimizer(f"{_GROUPS}.{index}", group) for index, group in enumerate(groups)]
            layer.put(_OPTIMIZERS, optimizers, _GROUPS)
        elif groups is not None:
            by_index = as_table(_GROUPS, groups)
            edits = {index: _edit_optimizer(config, index, group) for index, group in by_index.items()}
            layer.put(_OPTIMIZERS, edits, _GROUPS)

    def settle(self, config: Trainer.Config) -> None:
        """Give the implementation to every optimizer, including those that a later layer has added."""
        if self._implementation is None:
            return
        for optimizer in _unshare_optimizers(config):
            for name, value in _IMPLEMENTATIONS[self._implementation].items():
                if hasattr(optimizer, name):
                    setattr(optimizer, name, value)


def _new_optimizer(key: str, group: object) -> Table:
    table = _flattened(key, group)
    if "optimizer_name" not in table:
        raise ConfigError(f"{key}.optimizer_name is missing; it has no default.")
    name = _one_of(f"{key}.optimizer_name", table.pop("optimizer_name"), _GROUP_DEFAULTS)
    return {TYPE_KEY: name, **_GROUP_DEFAULTS[name], **table}


def _edit_optimizer(config: Trainer.Config, index: str, group: object) -> Table:
    """Return the table for one of the config's optimizers.

    A change of class is made on the config at once, since in 0.3 that keeps the group's numbers.
    """
    key = f"{_GROUPS}.{index}"
    table = _flattened(key, group)
    name = table.pop("optimizer_name", None)
    if name is not None:
        new_class = getattr(optim, _one_of(f"{key}.optimizer_name", name, _GROUP_DEFAULTS)).Config
        optimizers = _unshare_optimizers(config)
        if index in map(str, range(len(optimizers))):
            optimizers[int(index)] = derive(optimizers[int(index)], new_class)
    return table


def _flattened(key: str, group: object) -> Table:
    """Return a group's settings together with its `optimizer_kwargs`."""
    table = dict(as_table(key, group))
    arguments = as_table(f"{key}.optimizer_kwargs", table.pop("optimizer_kwargs", {}))
    return arguments | table


def _unshare_optimizers(config: Trainer.Config) -> list[BaseOptimizer.Config]:
    """Give the config copies of its optimizers that the recipe does not share, and return their list."""
    config.optim = copy.copy(config.optim)
    container = config.optim.optimizer = copy.copy(config.optim.optimizer)
    container.optimizers = [copy.copy(optimizer) for optimizer in container.optimizers]
    return container.optimizers


def _one_of(key: str, name: object, choices: Collection[str]) -> str:
    if not isinstance(name, str):
        raise values.mismatch(key, name, str)
    if name not in choices:
        raise ConfigError(f'{key} is "{name}"; {suggest(name, choices)}')
    return str(name)
