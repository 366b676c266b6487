"""Probes a host's GPUs before a replica starts there, and reads the versions of their libraries.

`probe_devices` is the entry point. The functions that load a driver run in a child process (`child.call`).
"""

import contextlib
import ctypes
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_size_t
from typing import NamedTuple

from torchtitan_monarch.rocm import child, devices, libraries, table, topology
from torchtitan_monarch.rocm.driver import DriverError, GpuDriver
from torchtitan_monarch.rocm.table import DevicePointer

GIB = 1 << 30
COPY_BYTES = 1 << 20
# The driver reclaims a killed process's memory a little after the process is gone.
RELEASE_SECONDS = 10.0
_ALL_MEMORY = 1 << 50
TIMEOUT_SECONDS = 30.0
STEADY_SECONDS = 60.0
LONGEST_RELEASE_SECONDS = 1800.0
_SMALLEST_FALL_BYTES = 16 << 20


class DeviceFault(NamedTuple):
    """Says what keeps a replica from starting on a host."""

    detail: str
    held_bytes: int | None = None
    """The GPU memory that is still in use, if the fault may pass once a dead process has let go."""


def is_free(free_bytes: int, total_bytes: int) -> bool:
    """Return whether a GPU is unused, allowing for the probe's own context and what the driver reserves."""
    return total_bytes - free_bytes <= max(2 * GIB, total_bytes // 20)


def _await_free_memory(driver: GpuDriver, seconds: float) -> DeviceFault | None:
    deadline = time.monotonic() + seconds
    free = c_size_t()
    total = c_size_t()
    while True:
        driver.cuMemGetInfo(byref(free), byref(total))
        if is_free(free.value, total.value):
            return None
        if time.monotonic() >= deadline:
            held = total.value - free.value
            return DeviceFault(
                f"another process still holds {held / GIB:.1f} of {total.value / GIB:.1f} GiB", held
            )
        time.sleep(0.02)


def _copy_and_read_back(driver: GpuDriver) -> DeviceFault | None:
    sent = os.urandom(COPY_BYTES)
    received = ctypes.create_string_buffer(COPY_BYTES)
    pointer = DevicePointer()
    driver.cuMemAlloc(byref(pointer), COPY_BYTES)
    driver.cuMemcpyHtoD(pointer, sent, COPY_BYTES)
    driver.cuMemcpyDtoH(received, pointer, COPY_BYTES)
    driver.cuMemFree(pointer)
    return None if received.raw == sent else DeviceFault("a copy to its memory read back changed")


def check_device(
    driver: GpuDriver, index: int, shared: bool, seconds: float = RELEASE_SECONDS
) -> DeviceFault | None:
    """Check that a GPU returns a copy intact and, unless it is `shared`, frees its memory in `seconds`."""
    try:
        with driver.context(index):
            fault = None if shared else _await_free_memory(driver, seconds)
            return fault or _copy_and_read_back(driver)
    except DriverError as error:
        if error.status == driver.CUDA_ERROR_OUT_OF_MEMORY:  # Not even the probe's context fits.
            return DeviceFault(str(error), _ALL_MEMORY)
        return DeviceFault(str(error))


def first_problem(platform: str, library: str, indices: list[int], shared: bool) -> DeviceFault | None:
    """Check the GPUs that this process sees, which its parent knows as `indices`."""
    try:
        driver = GpuDriver(platform, library)
    except DriverError as error:
        return DeviceFault(str(error))
    with contextlib.suppress(DriverError):  # Each GPU's check meets the error again.
        driver.cuInit(0)
    child.await_go_ahead()
    with ThreadPoolExecutor(len(indices)) as pool:
        faults = list(pool.map(lambda local: check_device(driver, local, shared), range(len(indices))))
    return combine(dict(zip(indices, faults, strict=True)))


def combine(faults: dict[int, DeviceFault | None]) -> DeviceFault | None:
    """Name the first GPU with a lasting fault, or else the first with any. Held memory adds up."""
    found = {index: fault for index, fault in faults.items() if fault is not None}
    if not found:
        return None
    for index, fault in found.items():
        if fault.held_bytes is None:
            return DeviceFault(f"GPU {index}: {fault.detail}")
    index = next(iter(found))
    held_bytes = sum(fault.held_bytes or 0 for fault in found.values())
    return DeviceFault(f"GPU {index}: {found[index].detail}", held_bytes)


def library_versions(
    platform: str, driver_library: str, collective_library: str
) -> dict[str, list[int] | str]:
    """Return the version of the driver and of NCCL or RCCL, or for each the reason why it does not load."""
    versions: dict[str, list[int] | str] = {}
    try:
        versions["driver"] = list(GpuDriver(platform, driver_library).version())
    except DriverError as error:
        versions["driver"] = str(error)
    try:
        number = ctypes.c_int()
        ctypes.CDLL(collective_library).ncclGetVersion(byref(number))
        versions["collectives"] = [number.value // 10000, number.value // 100 % 100, number.value % 100]
    except OSError as error:
        versions["collectives"] = str(error)
    return versions


def probe_devices(
    indices: Sequence[int] | None, shared: bool = False, await_exit: Callable[[], object] = lambda: None
) -> DeviceFault | None:
    """Return what is wrong with these of the visible GPUs (None: all), or None if nothing is.

    Each GPU must give a context and return a copy intact. Unless `shared`, its memory must be free.
    The driver loads while `await_exit` waits for the GPUs' last users, and no GPU is tried before it returns.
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
            first_problem,
            platform,
            library,
            indices,
            shared,
            environ=environ,
            seconds=TIMEOUT_SECONDS,
            meanwhile=await_exit,
        )
    except child.ChildError as error:
        return DeviceFault(f"the probe of GPUs {indices} failed: {error}")
    return DeviceFault(*found) if found else None


class ReleaseWatch:
    """Decides whether to probe a host again, instead of giving up on the host.

    A driver can take minutes to reclaim a killed process's memory. The wait goes on while that falls.
    """

    def __init__(self) -> None:
        self._began_at: float | None = None
        self._fell_at = 0.0
        self._least_bytes = 0

    def is_worth_waiting(self, held_bytes: int | None, now: float) -> bool:
        """Take the `held_bytes` of the latest probe's fault, and return whether to probe again."""
        if held_bytes is None:
            return False
        if self._began_at is None or held_bytes <= self._least_bytes - _SMALLEST_FALL_BYTES:
            self._fell_at = now
            self._least_bytes = held_bytes
        if self._began_at is None:
            self._began_at = now
        return now - self._fell_at < STEADY_SECONDS and now - self._began_at < LONGEST_RELEASE_SECONDS
