"""An optimizer's state must exist before its first step, so that a joiner has tensors to heal into."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch.optim import Optimizer

from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.settings import flatten
from torchtitan_monarch.ft.state import tensors

# Adamax adds its epsilon to a moment.
_NEGLIGIBLE = 1e-7


def create_state(optimizer: Optimizer) -> None:
    """Step on zero gradients at a rate of zero. Raises unless zeros are as good as a new state."""
    groups = optimizer.param_groups
    configured = [dict(group) for group in groups]
    trained = [weight for group in groups for weight in group["params"] if weight.requires_grad]
    for weight in trained:
        weight.grad = torch.zeros_like(weight)
    for group in groups:
        group.update({key: group[key] * 0 for key in ("lr", "weight_decay") if group.get(key) is not None})
    try:
        optimizer.step()
    except (TypeError, RuntimeError) as error:
        raise _refusal(optimizer, f"it cannot take a plain step ({error})") from error
    for group, before in zip(groups, configured, strict=True):
        if group.get("step") != before.get("step"):
            raise _refusal(optimizer, "it counts its steps outside its state")
        group.update(before)
    for weight in trained:
        weight.grad = None
        for key, value in _leaves(optimizer.state.get(weight, {})):
            if not isinstance(value, torch.Tensor):
                raise _refusal(optimizer, f"its {key!r} is not a tensor")
            if not bool((tensors.local(value).abs() <= (1 if key == "step" else _NEGLIGIBLE)).all()):
                raise _refusal(optimizer, f"its {key!r} does not start from zero, or it has stepped already")


def describe(optimizers: Sequence[Optimizer]) -> dict[str, str]:
    """For a checkpoint to record."""
    groups = [group for each in optimizers for group in each.param_groups]
    values = {
        number: {key: value for key, value in group.items() if key not in ("params", "param_names")}
        for number, group in enumerate(groups)
    }
    kinds = [type(each).__name__ for each in optimizers]
    return dict(flatten("optimizer", {"type": kinds, "group_kwargs": values}))


def _leaves(state: Mapping[str, object]) -> Iterator[tuple[str, object]]:
    for key, value in state.items():
        if isinstance(value, dict):
            yield from _leaves(value)
        elif value is not None:
            yield key, value


def _refusal(optimizer: Optimizer, why: str) -> ConfigError:
    return ConfigError(
        f"This {type(optimizer).__name__} cannot be healed, because {why}. Use a new optimizer whose state "
        "is tensors that start from zero, such as torch's AdamW, Adam, SGD, RMSprop or Adafactor."
    )
