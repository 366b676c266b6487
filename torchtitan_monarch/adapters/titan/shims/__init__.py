"""What it takes to run TorchTitan on this torch and this host. Importing it does not import torch."""

import functools
import importlib
import logging
from typing import Any

from torchtitan_monarch.adapters import versions

logger = logging.getLogger(__name__)


_BY_RELEASE = {
    "batches": (
        "torchtitan_monarch.adapters.titan.v03.batches",
        "torchtitan_monarch.adapters.titan.v04.batches",
    ),
    "parsed_flags": (
        "torchtitan_monarch.adapters.titan.v03.parsed_flags",
        "torchtitan_monarch.adapters.titan.v04.parsed_flags",
    ),
    "recipes": (
        "torchtitan_monarch.adapters.titan.v03.recipes",
        "torchtitan_monarch.adapters.titan.v04.recipes",
    ),
    "shims": (
        "torchtitan_monarch.adapters.titan.v03.shims",
        "torchtitan_monarch.adapters.titan.v04.shims",
    ),
    "trainer": (
        "torchtitan_monarch.adapters.titan.v03.trainer",
        "torchtitan_monarch.adapters.titan.v04.trainer",
    ),
}


def of_this_release(name: str) -> Any:
    """The module of that name for whichever TorchTitan is installed."""
    for_0_3, for_0_4 = _BY_RELEASE[name]
    return importlib.import_module(for_0_4 if versions.is_0_4() else for_0_3)


@functools.cache
def install() -> None:
    """Check the versions and apply the shims, before or after TorchTitan is imported."""
    versions.check()

    import torchtitan_monarch.adapters.titan.shims.cpu as cpu
    import torchtitan_monarch.adapters.titan.shims.lazy_imports as lazy_imports

    cpu.hide_gpus_if_asked()
    own = of_this_release("shims")
    own.install_first()
    if cpu.is_selected():
        cpu.install()
    lazy_imports.install(own.LAZY_IMPORTER, own.LAZY_NAMES)
    own.install_last()


def check(config: Any) -> None:
    """Refuse a `Trainer.Config` that no change can make work on this host."""
    install()

    import torchtitan_monarch.adapters.titan.shims.cpu as cpu

    of_this_release("shims").check(config)
    if cpu.is_selected():
        cpu.check(config)


def adapt(config: Any) -> Any:
    """Change, in place, the settings of a `Trainer.Config` that cannot work here, and return it.

    Call it in the process that trains, whose host may differ from the controller's. It raises
    `ConfigError` for what no change can make work.
    """
    check(config)

    import torchtitan_monarch.adapters.titan.shims.cpu as cpu
    import torchtitan_monarch.adapters.titan.shims.old_torch as old_torch
    import torchtitan_monarch.adapters.titan.shims.peak_flops as peak_flops

    peak_flops.install()
    required = old_torch.required_settings(config) + of_this_release("shims").required_settings(config)
    if cpu.is_selected():
        required += cpu.required_settings(config)
    for name, value, reason in required:
        *tables, key = name.split(".")
        table = functools.reduce(getattr, tables, config)
        if getattr(table, key) != value:
            setattr(table, key, value)
            logger.info("%s is set to %r: %s.", name, value, reason)
    of_this_release("shims").adapt_model(config)
    return config
