"""Private names of torch that have no public equivalent."""

import importlib

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

_COMPILED = "_orig_mod"
_WRAPPERS = (_COMPILED, "_checkpoint_wrapped_module")


def canonical_name(name: str) -> str:
    """Return a weight's name without the prefixes of `torch.compile` and activation checkpointing.

    Why: a checkpoint must not depend on the wrappers, and torch keeps their attribute names private.

    Remove when torch has a public function that gives a weight's unwrapped name.
    """
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def unwrap(model: nn.Module) -> nn.Module:
    """Return the module inside `torch.compile` and DDP, whose names a checkpoint has.

    Why: a compiled module keeps the original under a private name.

    Remove when torch has a public way to get the original module.
    """
    if isinstance(model, DistributedDataParallel):
        return unwrap(model.module)
    inner = dict(model.named_children()).get(_COMPILED)
    return model if inner is None else unwrap(inner)


def has_scheduler(optimizer: Optimizer) -> bool:
    """Say whether some scheduler was built on the optimizer.

    Why: an optimizer does not list its schedulers, but each wraps its `step` and records the first rate.

    Remove when an optimizer can be asked for its schedulers.
    """
    return "step" in vars(optimizer) and "initial_lr" in optimizer.param_groups[0]


def preload_dynamo() -> None:
    """Import torch's compiler, so that the ranks that are forked from this process need not.

    Why: every optimizer imports it at its first use, which takes seconds.

    Remove when torch's optimizers no longer import `torch._dynamo`.
    """
    importlib.import_module("torch._dynamo")
