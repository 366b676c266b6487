"""The health probe before a restart."""

import os
from collections.abc import Sequence

from torchtitan_monarch.rocm import child, devices, health, libraries, table, topology
from torchtitan_monarch.rocm.health import DeviceFault

TIMEOUT_SECONDS = 30.0
STEADY_SECONDS = 60.0
LONGEST_RELEASE_SECONDS = 1800.0
_SMALLEST_FALL_BYTES = 16 << 20


def probe_devices(indices: Sequence[int] | None, shared: bool = False) -> DeviceFault | None:
    """What is wrong with these of the visible GPUs (None: all), or None if nothing is.

    Each must give a context and return a copy intact. Unless `shared`, its memory must be free.
    """
    platform = devices.detect_platform()
    indices = list(range(devices.count_devices()) if indices is None else indices)
    if platform == "cpu" or not indices:
        return None
    gpus = topology.usable_gpus(platform)
    # Partitions of one card can draw on the same memory, so a neighbour's use would count as a leak.
    shared = shared or len({gpu.pci_address for gpu in gpus}) < len(gpus)
    masked = {**os.environ, **devices.device_environment(indices)}
    environ = {name: value for name, value in masked.items() if value is not None}
    library = libraries.find_library(table.SONAMES[platform])
    try:
        found = child.call(
            health.first_problem, platform, library, indices, shared, environ=environ, seconds=TIMEOUT_SECONDS
        )
    except child.ChildError as error:
        return DeviceFault(f"the probe of GPUs {indices} failed: {error}")
    return DeviceFault(*found) if found else None


class ReleaseWatch:
    """Decides whether to probe a host again, instead of giving up on it.

    A driver can take minutes to reclaim a killed process's memory. The wait goes on while the figure falls.
    """

    def __init__(self) -> None:
        self._began_at: float | None = None
        self._fell_at = 0.0
        self._least_bytes = 0

    def is_worth_waiting(self, held_bytes: int | None, now: float) -> bool:
        """Call it with the `held_bytes` of each probe's fault in turn."""
        if held_bytes is None:
            return False
        if self._began_at is None or held_bytes <= self._least_bytes - _SMALLEST_FALL_BYTES:
            self._fell_at = now
            self._least_bytes = held_bytes
        if self._began_at is None:
            self._began_at = now
        return now - self._fell_at < STEADY_SECONDS and now - self._began_at < LONGEST_RELEASE_SECONDS
