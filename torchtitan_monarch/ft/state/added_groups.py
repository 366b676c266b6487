"""Parameter groups that join an optimizer in mid-run, and their learning rates.

A replica that replaces another gets such a group from its peers, and not from the script. It must then run
the group's schedule as they do, and put up with a script that goes on to add the same group itself.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.patches import add_param_group, private_names
from torchtitan_monarch.ft.state.inner import ParamGroup

RATE_RATIO = "lr_ratio"
"""The key of an added group's rate, as a multiple of the first group's at the time when it was added."""


def options_of(group: ParamGroup) -> dict[str, object]:
    """Return the group's settings as plain values. Any others are left to the optimizer's defaults."""
    options: dict[str, object] = {}
    for key, value in group.items():
        if isinstance(value, torch.Tensor) and value.numel() == 1:
            options[key] = value.item()
        elif key not in ("params", "param_names") and _is_plain(value):
            options[key] = value
    return options


def set_options(group: ParamGroup, options: Mapping[str, object]) -> None:
    """Give the group the settings that `options_of` has returned."""
    for key, value in options.items():
        if isinstance(group.get(key), torch.Tensor):  # A compiled step has captured it.
            group[key].fill_(value)
        else:
            group[key] = tuple(value) if isinstance(value, list) else value


def add(optimizer: Optimizer, weights: Mapping[str, torch.Tensor], options: Mapping[str, object]) -> None:
    """Add a group of these weights to the optimizer."""
    has_names = "param_names" in optimizer.param_groups[0]
    group: ParamGroup = {"params": list(weights.items() if has_names else weights.values())}
    set_options(group, options)
    optimizer.add_param_group(group)


def extend(group: ParamGroup, weights: Mapping[str, torch.Tensor]) -> None:
    """Append the weights to a group."""
    group["params"].extend(weights.values())
    if "param_names" in group:
        group["param_names"].extend(weights)


def drop_duplicates(group: ParamGroup) -> None:
    """Drop repeated weights, because the script may append weights that came from a peer already."""
    group["params"][:] = {id(weight): weight for weight in group["params"]}.values()
    if "param_names" in group:
        group["param_names"][:] = dict.fromkeys(group["param_names"])


def take_over(optimizer: Optimizer, schedulers: Sequence[LRScheduler], num_at_start: int) -> None:
    """Schedule the groups after the first `num_at_start`, and let the script add them a second time."""
    if len(optimizer.param_groups) == num_at_start:
        return
    for scheduler in schedulers:
        schedule(scheduler, num_at_start)
    on_repeat = functools.partial(_drop_last_entries, optimizer, schedulers)
    add_param_group.ignore_repeats(optimizer, num_at_start, on_repeat)


def schedule(scheduler: LRScheduler, num_at_start: int) -> None:
    """Give each added group an entry in the scheduler's lists, so that it follows the first group's curve."""
    groups = scheduler.optimizer.param_groups
    first = groups[0]
    for index in range(num_at_start, len(groups)):
        group = groups[index]
        if RATE_RATIO in group:
            continue
        first_rate = float(first["lr"]) or float(first["initial_lr"]) or 1.0
        group[RATE_RATIO] = float(group["lr"]) / first_rate
        given = [rates[index] for rates in _lists(scheduler, "base_lrs") if index < len(rates)]
        usual = group.get("initial_lr", group[RATE_RATIO] * float(first["initial_lr"]))
        group["initial_lr"] = given[0] if given else usual
    for rates in _lists(scheduler, "base_lrs"):
        rates[num_at_start:] = [group["initial_lr"] for group in groups[num_at_start:]]
    for curves in _lists(scheduler, "lr_lambdas"):
        _check_same_curve(curves[0], curves[num_at_start:], scheduler.last_epoch)
        curves[num_at_start:] = [curves[0]] * (len(groups) - num_at_start)


def _check_same_curve(
    first: Callable[[int], float], added: Sequence[Callable[[int], float]], step: int
) -> None:
    steps = (step // 2, step, step + 1)
    if any(curve is not first and curve(each) != first(each) for curve in added for each in steps):
        raise ConfigError(
            "A parameter group was added with an lr_lambda of its own, which a replica that replaces this "
            "one would not have. Give it the first group's, or put the group in the optimizer from the "
            "start, with its weights frozen."
        )


def _drop_last_entries(optimizer: Optimizer, schedulers: Sequence[LRScheduler]) -> None:
    """Make room in the schedulers' lists, which the script will extend for a group that they have."""
    for scheduler in schedulers:
        for entries in (*_lists(scheduler, "base_lrs"), *_lists(scheduler, "lr_lambdas")):
            del entries[len(optimizer.param_groups) - 1 :]


def _lists(scheduler: LRScheduler, name: str) -> Iterator[list]:
    """Yield that list of the scheduler, and of those that it chains."""
    if hasattr(scheduler, name):
        yield getattr(scheduler, name)
    for inner in private_names.chained_schedulers(scheduler):
        yield from _lists(inner, name)


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, bool | int | float | str | None)
