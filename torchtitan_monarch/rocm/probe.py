"""The health probe before a restart."""

import os
from collections.abc import Sequence

from torchtitan_monarch.rocm import build, child, detect, health, table, topology

TIMEOUT_SECONDS = 30.0


def probe_devices(indices: Sequence[int] | None, shared: bool = False) -> str | None:
    """What is wrong with these of the visible GPUs (None: all), or None if nothing is.

    Each must give a context and return a copy intact. Unless `shared`, its memory must be free.
    """
    platform = detect.detect_platform()
    indices = list(range(detect.count_devices()) if indices is None else indices)
    if platform == "cpu" or not indices:
        return None
    gpus = topology.usable_gpus(platform)
    # Partitions of one card can draw on the same memory, so a neighbour's use would count as a leak.
    shared = shared or len({gpu.pci_address for gpu in gpus}) < len(gpus)
    masked = {**os.environ, **detect.device_environment(indices)}
    environ = {name: value for name, value in masked.items() if value is not None}
    library = build.find_library(table.SONAMES[platform])
    try:
        return child.call(
            health.first_problem, platform, library, indices, shared, environ=environ, seconds=TIMEOUT_SECONDS
        )
    except child.ChildError as error:
        return f"the probe of GPUs {indices} failed: {error}"
