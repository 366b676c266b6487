"""What it takes to run TorchTitan on this torch and this host. Importing it does not import torch."""

import functools
import importlib
import logging
from typing import Any

from torchtitan_monarch.adapters import versions

logger = logging.getLogger(__name__)


_BY_RELEASE = {
    "batches": (
        "torchtitan_monarch.adapters.titan.compat.titan_0_3.batches",
        "torchtitan_monarch.adapters.titan.batches",
    ),
    "parsed_flags": (
        "torchtitan_monarch.adapters.titan.compat.titan_0_3.entry_point",
        "torchtitan_monarch.adapters.titan.config.entry_point",
    ),
    "recipes": (
        "torchtitan_monarch.adapters.titan.compat.titan_0_3.catalog",
        "torchtitan_monarch.adapters.titan.config.catalog",
    ),
    "shims": (
        "torchtitan_monarch.adapters.titan.compat.titan_0_3.checks",
        "torchtitan_monarch.adapters.titan.host",
    ),
    "trainer": (
        "torchtitan_monarch.adapters.titan.compat.titan_0_3.engine",
        "torchtitan_monarch.adapters.titan.engine",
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

    import torchtitan_monarch.adapters.titan.patches.cpu as cpu
    import torchtitan_monarch.adapters.titan.patches.lazy_imports as lazy_imports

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

    import torchtitan_monarch.adapters.titan.patches.cpu as cpu

    of_this_release("shims").check(config)
    if cpu.is_selected():
        cpu.check(config)


def adapt(config: Any) -> Any:
    """Change, in place, the settings of a `Trainer.Config` that cannot work here, and return it.

    Call it in the process that trains, whose host may differ from the controller's. It raises
    `ConfigError` for what no change can make work.
    """
    check(config)

    import torchtitan_monarch.adapters.titan.patches.cpu as cpu
    import torchtitan_monarch.adapters.titan.patches.older_torch as old_torch
    import torchtitan_monarch.adapters.titan.patches.peak_flops as peak_flops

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
