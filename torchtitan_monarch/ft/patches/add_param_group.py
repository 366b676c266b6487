"""Let a script add a parameter group that its optimizer has been given already.

Why: a replica gets an added group from its peers, in a sync or a heal. Its script may reach its own call of
`add_param_group` afterwards, and torch refuses a weight that is in two groups.

Remove when torch's optimizers have a hook for `add_param_group`.
"""

import functools
from collections.abc import Callable

import torch
from torch.optim import Optimizer


def ignore_repeats(optimizer: Optimizer, num_at_start: int, on_repeat: Callable[[], None]) -> None:
    """Have this optimizer call `on_repeat`, and add nothing, for weights that its later groups all hold."""
    if "add_param_group" not in vars(optimizer):
        add_once = functools.partial(_add_unless_present, optimizer, num_at_start, on_repeat)
        optimizer.add_param_group = add_once  # type: ignore[method-assign]


def _add_unless_present(
    optimizer: Optimizer, num_at_start: int, on_repeat: Callable[[], None], param_group: dict
) -> None:
    given = param_group["params"]
    entries = [given] if isinstance(given, torch.Tensor) else list(given)
    param_group["params"] = entries  # A generator can be read only once.
    wanted = {id(entry[1] if isinstance(entry, tuple) else entry) for entry in entries}
    present = {id(weight) for group in optimizer.param_groups[num_at_start:] for weight in group["params"]}
    if wanted and wanted <= present:
        on_repeat()
    else:
        type(optimizer).add_param_group(optimizer, param_group)
