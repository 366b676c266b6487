"""This module knows which releases of torch, TorchTitan, TorchFT and Monarch the package works with."""

import functools
import logging
import re
from collections.abc import Callable, Iterable
from importlib import metadata

from torchtitan_monarch import rocm
from torchtitan_monarch.errors import ConfigError

logger = logging.getLogger(__name__)

# The oldest and the newest supported minor release. A newer torch gets only a warning, because TorchTitan
# runs on it and vendors' images carry pre-releases. pyproject.toml has the same ranges, with no newest torch.
SUPPORTED = {
    "torch": ((2, 11), rocm.NEWEST_TESTED_TORCH),
    "torchtitan": ((0, 3), (0, 4)),
    "torchft": ((0, 2), (0, 2)),
    "torchmonarch": ((0, 7), (0, 7)),
}


def minor_release(version: str) -> tuple[int, ...]:
    """Return (2, 13) for `2.13.0+rocm7.2` and for `2.13.0a0`."""
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])


@functools.cache
def is_0_4() -> bool:
    """Whether TorchTitan 0.4 is installed. If not, it is 0.3, since any other release is refused."""
    check(names=["torchtitan"])
    return minor_release(metadata.version("torchtitan")) == (0, 4)


def check(version_of: Callable[[str], str] = metadata.version, names: Iterable[str] = SUPPORTED) -> None:
    """Refuse a library that is missing or unsupported, without importing any."""
    for name in names:
        oldest, newest = SUPPORTED[name]
        fix = f"pip install '{name}>={oldest[0]}.{oldest[1]},<{newest[0]}.{newest[1] + 1}'"
        try:
            version = version_of(name)
        except metadata.PackageNotFoundError:
            raise ConfigError(f"{name} is not installed; run {fix}.") from None
        if name == "torch" and minor_release(version) > newest:
            _warn_once(rocm.note_on_untested_torch(version))
        elif not oldest <= minor_release(version) <= newest:
            if name == "torch" and _is_for_rocm(version):
                raise ConfigError(
                    f"torch {version} is not supported; install a ROCm build from {oldest[0]}.{oldest[1]} to "
                    f"{newest[0]}.{newest[1]}, as PyTorch's or AMD's instructions say. PyPI's are for CUDA."
                )
            raise ConfigError(f"{name} {version} is not supported; run {fix}.")


@functools.cache
def _warn_once(message: str) -> None:
    logger.warning(message)


def _is_for_rocm(version: str) -> bool:
    """A build from source does not say so in its version."""
    return "rocm" in version or rocm.torch_platform() == "rocm"
