"""Release 1 counts a batch in rows, and TorchTitan 0.4 in tokens. A row's length is known only at the end."""

import dataclasses
from fractions import Fraction
from typing import Any

from torchtitan_monarch.adapters.titan.compat.keys_0_3.layer import Layer
from torchtitan_monarch.errors import ConfigError

_LENGTH, _ROWS, _STEP_ROWS = "training.seq_len", "training.local_batch_size", "training.global_batch_size"
_MICROBATCH_ROWS = "parallelism.pipeline_parallel_microbatch_size"
_TOKENS, _STEP_TOKENS = "training.num_tokens_per_microbatch_per_dp_rank", "training.num_tokens_per_train_step"
_NUM_MICROBATCHES = "parallelism.num_pp_microbatches"
_REPLACED_BY = {
    _LENGTH: "training.max_context_length",
    _ROWS: _TOKENS,
    _STEP_ROWS: _STEP_TOKENS,
    _MICROBATCH_ROWS: _NUM_MICROBATCHES,
}


class BatchKeys:
    """Of two spellings of a setting, the later layer's counts."""

    def __init__(self, recipe: Any) -> None:
        self._recipe = recipe
        self._in_rows: dict[str, int] = {}
        self._in_tokens: set[str] = set()

    def take(self, layer: Layer) -> None:
        for old, new in _REPLACED_BY.items():
            value = layer.take(old, int)
            if layer.get(new) is not None:
                if value is not None:
                    raise ConfigError(f"{old} and {new} are one setting; remove one.")
                self._in_rows.pop(old, None)
                self._in_tokens.add(new)
            elif value is not None:
                if value < 1 and old != _STEP_ROWS:
                    raise ConfigError(f"{old} is {value}; set it to 1 or more.")
                self._in_rows[old] = value
                self._in_tokens.discard(new)

    def settle(self, config: Any) -> None:
        """A new `seq_len` keeps the recipe's rows, and a new `max_context_length` its tokens."""
        given, training, degrees = self._in_rows, config.training, config.parallelism
        old, old_degrees = self._recipe.training, self._recipe.parallelism
        length = given.get(_LENGTH, training.max_context_length)
        scale = Fraction(length, old.max_context_length) if _LENGTH in given else 1
        had_stages, has_stages = (each.pipeline_parallel_degree > 1 for each in (old_degrees, degrees))

        old_microbatch = old.num_tokens_per_microbatch_per_dp_rank * scale
        whole = old_microbatch * (old_degrees.num_pp_microbatches if had_stages else 1)
        whole = given[_ROWS] * length if _ROWS in given else whole
        count = degrees.num_pp_microbatches
        if _TOKENS in self._in_tokens:
            if has_stages and _MICROBATCH_ROWS in given:
                raise ConfigError(
                    f"{_MICROBATCH_ROWS} counts rows and {_TOKENS} tokens; set {_NUM_MICROBATCHES}."
                )
            tokens = training.num_tokens_per_microbatch_per_dp_rank
        elif not has_stages:
            tokens = whole
        elif _NUM_MICROBATCHES in self._in_tokens:
            tokens = Fraction(whole, max(count, 1)) if _ROWS in given else old_microbatch
        else:
            tokens = old_microbatch if had_stages else length
            tokens = given[_MICROBATCH_ROWS] * length if _MICROBATCH_ROWS in given else tokens
            count = _whole_number(Fraction(whole, tokens), _ROWS, _MICROBATCH_ROWS)

        step = training.num_tokens_per_train_step
        if _STEP_ROWS in given:
            step = max(given[_STEP_ROWS] * length, -1) or -1
        elif step > 0 and _STEP_TOKENS not in self._in_tokens:
            step = _whole_number(step * scale, _STEP_TOKENS, "the recipe's length")
        tokens = _whole_number(tokens, _ROWS, _NUM_MICROBATCHES)
        if min(tokens, length, count) < 1 or step == 0 or step < -1:
            return  # TorchTitan's own checks name it.
        config.parallelism = (
            dataclasses.replace(degrees, num_pp_microbatches=count)
            if count != degrees.num_pp_microbatches
            else degrees
        )
        config.training = dataclasses.replace(
            training,
            max_context_length=length,
            num_tokens_per_microbatch_per_dp_rank=tokens,
            num_tokens_per_train_step=step,
        )


def _whole_number(number: Fraction | int, key: str, divisor: str) -> int:
    if number != int(number):
        raise ConfigError(f"{key} is not a multiple of {divisor}; change one of them.")
    return int(number)
