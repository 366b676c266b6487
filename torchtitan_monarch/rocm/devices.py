"""Which platform this process trains on, and which GPUs it sees."""

import os
from collections.abc import Mapping, Sequence

from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.rocm import libraries, masks, topology

PLATFORMS = ("rocm", "cuda", "cpu")
OVERRIDES = ("GPU_PLATFORM", "MONARCH_GPU_PLATFORM")
VENDORS = {"rocm": "AMD", "cuda": "NVIDIA"}


def requested_platform(environ: Mapping[str, str]) -> tuple[str, str] | None:
    """The overriding variable and its platform, if one is set."""
    choices = {name: environ[name].strip().lower() for name in OVERRIDES if environ.get(name, "").strip()}
    for name, choice in choices.items():
        if choice not in PLATFORMS:
            raise ConfigError(f'{name} is "{environ[name]}"; set it to rocm, cuda or cpu, or unset it.')
    if len(set(choices.values())) > 1:
        both = " and ".join(f"{name}={choice}" for name, choice in choices.items())
        raise ConfigError(f"{both} disagree; unset one of them.")
    return next(iter(choices.items()), None)


def _uuids(platform: str) -> list[str]:
    return [gpu.uuid for gpu in topology.usable_gpus(platform)]


def detect_platform() -> str:
    """One of "rocm", "cuda" and "cpu": torch's own, if it has a GPU to use. Creates no GPU context."""
    name, choice = requested_platform(os.environ) or (None, None)
    if choice == "cpu":
        return "cpu"
    torch = libraries.torch_build()
    if choice not in (None, torch.platform):
        raise ConfigError(
            f"{name}={choice}, but torch {torch.version} is a {torch.platform} build; "
            f"install a {choice} build of torch, or unset {name}."
        )
    uuids = _uuids(torch.platform)
    if masks.visible(torch.platform, os.environ, uuids):
        return torch.platform
    if choice is None:
        return "cpu"
    if uuids:
        raise ConfigError(
            f"{name}={choice}, but the masks hide every GPU ({masks.describe(os.environ)}); unset them."
        )
    raise ConfigError(
        f"{name}={choice}, but this process can open no {VENDORS[choice]} GPU; "
        f"`torchtitan-monarch doctor` says why. To train on the CPU, unset {name}."
    )


def count_devices() -> int:
    """GPUs that this process sees under its masks. Creates no GPU context."""
    platform = detect_platform()
    return len(masks.visible(platform, os.environ, _uuids(platform)))


def device_environment(indices: Sequence[int]) -> dict[str, str | None]:
    """The variables to set (None: unset) so that a process sees exactly these of the visible GPUs.

    On the CPU platform they hide every GPU.
    """
    platform = detect_platform()
    return masks.select(platform, os.environ, _uuids(platform), () if platform == "cpu" else indices)
