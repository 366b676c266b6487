"""Private upstream names that have no public equivalent. Remove each when it gets one."""

from typing import Any


def owner_of(config: Any) -> type:
    """The class that a TorchTitan config builds."""
    return config._owner
